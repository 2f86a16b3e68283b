"""The command of the node's systemd unit, run as systemd would run it."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

from support.cell import Cell, cell_settings
from support.manifests import write_bundle
from support.ros_graph import PATIENT

from praxis_ros.settings import dump_settings

UNIT = Path(__file__).parents[2] / "deploy/praxis-node@.service"


def start_unit(graph):
    text = UNIT.read_text().replace("\\\n", " ")
    fields = dict(re.findall(r"^(\w+)=(.*)", text, re.MULTILINE))
    defaults = dict(word.split("=") for word in fields["Environment"].split())
    env_file = {"PRAXIS_CONFIG": "my cell.yaml", "PRAXIS_NAMESPACE": graph.namespace}
    command = [word.replace("$$", "$") for word in shlex.split(fields["ExecStart"])]
    with graph.log.open("w") as log:
        env = graph.environment | defaults | env_file
        graph.process = subprocess.Popen(command, cwd=graph.folder, env=env, stderr=log)


def test_after_a_crash_the_node_comes_back_at_rest_though_its_config_says_autostart(graph):
    node = graph.folder / "ws/install/praxis_ros/lib/praxis_ros/policy_node"
    node.parent.mkdir(parents=True)
    node.write_text('#!/bin/sh\nexec "$PYTHON" -m support.fake_node "$@"')
    node.chmod(0o755)
    (graph.folder / "ws/install/setup.bash").write_text(f"export PYTHON={sys.executable}")
    values = {"autostart": True, "bundle": str(write_bundle(graph.folder / "bundle").path)}
    graph.cell = Cell(cell_settings(values=PATIENT | values | {"record": "recordings/"}))
    (graph.folder / "my cell.yaml").write_text(dump_settings(graph.cell.settings))
    targets = graph.listen("target_pose")
    graph.drive()
    try:
        start_unit(graph)
        graph.status("guard", inputs_good="true")
        graph.state(state="stopped", starts=0)
        assert not targets and graph.call("start").success
        graph.until(lambda: targets)
        graph.state(starts=1)
        graph.process.kill()
        graph.process.wait()

        start_unit(graph)
        graph.state(state="stopped", starts=0)
        targets.clear()
        graph.next_report()
        graph.status("guard", state="stopped", inputs_good="true")
        assert not targets and len(list(graph.folder.glob("recordings/*.mcap"))) == 2
        graph.process.terminate()
        assert graph.process.wait() == 0  # or systemd would count a stop as a failure
    finally:
        graph.process.kill()
