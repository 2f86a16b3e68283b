"""Unattended episodes on `praxis sim`, with the example's detector and reset command."""

import csv
import itertools
import os
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support.ros_graph import PATIENCE, PATIENT

from export_tools.demo.cache import demo_bundle
from praxis_ros.sim.scene import COLOURS, make_scene

ROOT = Path(__file__).parents[2]
EPISODES = int(os.environ.get("PRAXIS_TEST_EPISODES", "2"))
TIMES = {name: value for name, value in PATIENT.items() if not name.endswith("_speed")}


@pytest.mark.slow
def test_the_table_is_what_the_physics_says(graph):
    remap = ("--ros-args", "-r", f"__ns:={graph.namespace}")
    graph.spawn("praxis_ros", "sim", "--namespace", graph.namespace)
    graph.spawn("examples.sim_judge", "judge", *remap)
    cubes = graph.listen("cubes", "geometry_msgs/msg/PoseArray")
    graph.launch(
        config=["-p", f"config:={ROOT / 'config/sim.yaml'}"],
        arguments=[word for name, value in TIMES.items() for word in ("-p", f"{name}:={value}")],
        bundle=demo_bundle(),
    )
    graph.status("guard", inputs_good="true")
    reset = shlex.join([sys.executable, str(ROOT / "examples/sim_judge.py"), "reset", *remap])
    words = ["--namespace", graph.namespace, "--output", graph.folder / "night", "--home"]
    words += ["--episodes", EPISODES, "--reset", reset, "--set", "guard.heartbeat_timeout=10"]
    done = subprocess.run(
        [sys.executable, "-m", "praxis_ros", "eval", *map(str, words)],
        env=graph.environment,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=EPISODES * 2 * PATIENCE,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    with (graph.folder / "night/episodes.csv").open(newline="") as table:
        rows = list(csv.DictReader(table))
    assert len(rows) == EPISODES

    # The detector reads `picked`. This reads where the cubes were.
    times = np.array([m.header.stamp.sec + m.header.stamp.nanosec / 1e9 for m in cubes[:]])
    places = [[(p.position.x, p.position.y, p.position.z) for p in m.poses] for m in cubes[:]]
    for row in rows:
        start, end = itertools.accumulate((float(row["start"]), float(row["duration_s"])))
        first, last = (np.array(places[times.searchsorted(time) - 1]) for time in (start, end))
        scene = make_scene(int(row["seed"]))
        np.testing.assert_allclose(first[:, :2], scene.cubes[:, :2], atol=0.002)
        lifted = [colour for colour, z in zip(COLOURS, last[:, 2], strict=True) if z > 0.09]
        assert (row["success"] == "1") == (lifted == [row["task"].split()[3]]), row
    assert any(row["success"] == "1" for row in rows)
