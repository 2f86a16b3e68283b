"""The node with a real exported bundle: on a real episode, and in the demo."""

import itertools
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from sensor_msgs.msg import Image, JointState
from support import messages
from support.episode import droid_record, droid_ticks
from support.ros_graph import PATIENT, fill, nanoseconds

from praxis_ros.cli import main
from praxis_ros.control import PERIOD

CONFIG = Path(__file__).parents[2] / "config"
JOINTS = [f"fr3_joint{number}" for number in range(1, 8)] + ["fr3_finger_joint1"]


def test_the_droid_episode_over_dds_gives_at_most_one_action_a_period(graph, data_dir, tiny_bundle):
    ticks, record, numbers = droid_ticks(data_dir), droid_record(data_dir), itertools.count()

    def send():
        number, now = next(numbers) % len(ticks), graph.now()
        for view, frame in ticks[number][0].items():
            image = fill(Image(), messages.image(now, frame))
            graph.publish(f"{view}/image_raw", "sensor_msgs/msg/Image", image)
        finger = 0.04 * (1 - record["observation.state.gripper_position"][number])
        positions = [*record["observation.state.joint_position"][number], finger]
        joints = fill(JointState(), messages.joints(now, dict(zip(JOINTS, positions, strict=True))))
        graph.publish("joint_states", "sensor_msgs/msg/JointState", joints)

    files = [f"--params-file {CONFIG / name}.yaml".split(" ", 1) for name in ("sim", "synthetic")]
    values = PATIENT | {"autostart": True}
    arguments = [word for name, value in values.items() for word in ("-p", f"{name}:={value}")]
    targets = graph.listen("target_pose")
    graph.launch(config=itertools.chain(*files), arguments=arguments, bundle=tiny_bundle)
    graph.node.create_timer(1 / 15, send)
    graph.until(lambda: len(targets) > 21 + 24)
    worker = graph.status("inference")["pid"]
    for pid in (worker, graph.process.pid):
        assert "libtorch" not in Path(f"/proc/{pid}/maps").read_text()
    summary = graph.finish()

    assert summary["torch_loaded"] is False and summary["chunks"] >= 3
    assert summary["stop_counts"] == {"requested": 1}  # the shutdown
    assert "synthetic weights" in graph.log.read_text()
    # A busy machine delays ticks or drops them, but no two share a period of the timer.
    stamps = np.array([nanoseconds(target.header.stamp) for target in targets])
    assert (stamps[20:] - stamps[:-20]).min() > 18 * PERIOD


@pytest.mark.slow
def test_the_demo_closes_the_loop_and_its_recording_replays_exactly(graph, tiny_bundle, tmp_path):
    output, again = tmp_path / "it's: a demo", tmp_path / "again"
    script = "import sys; from export_tools.demo import cell; from praxis_ros.cli import main; "
    script += f"cell.SYNTHETIC_LIMITS.update({PATIENT}); sys.exit(main())"
    command = [sys.executable, "-X", "importtime", "-c", script, "demo", "--seconds", "4"]
    command += ["--bundle", str(tiny_bundle), "--output", str(output)]
    done = subprocess.run(command, env=graph.environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr[-3000:]
    assert "weights are synthetic" in done.stdout and " torch\n" not in done.stderr
    summary = json.loads((output / "summary.json").read_text())
    assert summary["actions"] > 0 and summary["torch_loaded"] is False
    assert (output / "report.html").stat().st_size > 10_000

    replay = ["replay", str(output / "run.mcap"), "--bundle", str(tiny_bundle)]
    assert main([*replay, "--output", str(again)]) == 0
    assert (again / "actions.csv").read_bytes() == (output / "actions.csv").read_bytes()


@pytest.mark.parametrize(
    ("words", "message"), [(["--seconds", "nan"], "--seconds must be"), ([], "already holds")]
)
def test_the_demo_refuses_before_it_builds_anything(tmp_path, capsys, words, message):
    (tmp_path / "actions.csv").write_text("mine")
    assert main(["demo", "--output", str(tmp_path), *words]) == 2
    assert message in capsys.readouterr().err and (tmp_path / "actions.csv").read_text() == "mine"
