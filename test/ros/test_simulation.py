"""The real node and the trained checkpoint, with the simulated cell over DDS."""

import csv
import json
import math
import signal
import subprocess
import sys
from pathlib import Path

import cv2
import pytest
from geometry_msgs.msg import PoseStamped
from support.browser import open_page
from support.ros_graph import PATIENCE, PATIENT, until

from export_tools.demo.cache import demo_bundle
from praxis_ros.cli import main

CONFIG = Path(__file__).parents[2] / "config/sim.yaml"
# Only the limits on time give way to a busy machine.
TIMES = {name: value for name, value in PATIENT.items() if not name.endswith("_speed")}


@pytest.fixture
def sim(graph, request):
    log, words = graph.folder / "sim.log", getattr(request, "param", ())
    with log.open("w") as file:
        process = graph.spawn("praxis_ros", "sim", "--namespace", graph.namespace, *words, log=file)
    yield log
    process.send_signal(signal.SIGINT)
    assert process.wait(PATIENCE) == 0 and "Traceback" not in log.read_text()


def wait_for_pick(graph, is_picked):
    """Counted in chunks, since a busy machine is slow with each."""
    for count in range(12):
        graph.until(lambda n=count: is_picked() or int(graph.status("inference")["chunks"]) > n)
    assert is_picked()


@pytest.mark.slow
def test_first_motion_can_be_rehearsed_on_praxis_sim(graph, sim):
    values = TIMES | {"dry_run": True}
    arguments = [word for name, value in values.items() for word in ("-p", f"{name}:={value}")]
    plans = graph.listen("praxis/plan", "nav_msgs/msg/Path")
    graph.launch(config=["-p", f"config:={CONFIG}"], arguments=arguments, bundle=demo_bundle())
    graph.status("guard", inputs_good="true")
    assert graph.call("start").success
    graph.until(lambda: plans)
    assert plans[0].poses[-1].pose.position.z < plans[0].poses[0].pose.position.z - 0.05

    assert graph.call("stop").success
    assert graph.set_parameter("dry_run", False).successful
    assert graph.set_parameter("task", "Pick up the blue cube").successful
    assert graph.call("start").success
    wait_for_pick(graph, lambda: "picked up" in sim.read_text())
    assert "The blue cube is picked up" in sim.read_text()
    assert set(graph.finish()["stop_counts"]) == {"requested"}


@pytest.mark.slow
@pytest.mark.parametrize("sim", [["--arm=ur5", "--seed=1"]], indirect=True)
def test_the_ur5_picks_up_a_cube_through_joint_trajectories(graph, sim):
    arguments = [word for name, value in TIMES.items() for word in ("-p", f"{name}:={value}")]
    config = ["-p", f"config:={CONFIG.with_name('sim_ur5.yaml')}"]
    picked = graph.listen("picked", "std_msgs/msg/String")
    cubes = graph.listen("cubes", "geometry_msgs/msg/PoseArray")
    graph.launch(config=config, arguments=arguments, bundle=demo_bundle())
    graph.status("guard", inputs_good="true")
    assert (answer := graph.call("start")).success, answer.message
    wait_for_pick(graph, lambda: picked and picked[-1].data == "red")
    graph.until(lambda: cubes and cubes[-1].poses[0].position.z > 0.09)
    assert set(graph.finish()["stop_counts"]) == {"requested"}
    assert "ignored" not in sim.read_text()


@pytest.mark.parametrize(
    ("sim", "rig"), [([f"--rig={rig}"], rig) for rig in ("so101", "yam")], indirect=["sim"]
)
def test_a_kinematic_rig_follows_a_node_with_its_shipped_config(graph, sim, rig):
    values = PATIENT | {"simulated_robot": True}
    arguments = [word for name, value in values.items() for word in ("-p", f"{name}:={value}")]
    topic = "right/joint_states" if rig == "yam" else "joint_states"
    states = graph.listen(topic, "sensor_msgs/msg/JointState")
    config = ["-p", f"config:={CONFIG.with_name(f'{rig}.yaml')}"]
    graph.launch(rig=rig, config=config, arguments=arguments)
    graph.status("guard", inputs_good="true")
    before = graph.until(lambda: states)[0].position[:-1]  # DDS may find the node's reader first
    assert (answer := graph.call("start")).success, answer.message
    graph.until(lambda: math.dist(before, states[-1].position[:-1]) > 0.02)
    assert set(graph.finish()["stop_counts"]) == {"requested"}


def test_praxis_sim_shows_itself_and_ignores_a_command_that_is_not_a_number(graph, sim):
    frames = graph.listen("spectator/image_raw", "sensor_msgs/msg/Image")
    message = PoseStamped()
    message.pose.position.x = float("nan")

    def is_ignored():
        graph.publish("target_pose", "geometry_msgs/msg/PoseStamped", message)
        return "a command is ignored" in sim.read_text()

    until(is_ignored, sim.read_text)
    assert until(lambda: frames)[0].height == 360


@pytest.mark.slow
def test_the_demo_picks_two_cubes_and_the_guard_stops_it_without_a_camera(graph, tmp_path):
    script = f"""if True:
        import sys
        from export_tools.demo import cell
        from praxis_ros.cli import main
        start = cell.running_node
        cell.running_node = lambda bundle, output, values: start(bundle, output, values | {TIMES})
        sys.exit(main())
    """
    output = tmp_path / "demo"
    command = [sys.executable, "-c", script, "demo", "--output", str(output)]
    done = subprocess.run(command, env=graph.environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.endswith(f"Open {output / 'report.html'}\n")
    summary = json.loads((output / "summary.json").read_text())
    assert (summary["episodes"], summary["successes"], summary["torch_loaded"]) == (3, 2, False)
    assert summary["stop_counts"] == {"stale_input": 1}
    with (output / "episodes.csv").open(newline="") as file:
        assert [row["cause"] for row in csv.DictReader(file)] == ["picked", "picked", "stale_input"]
    config = (output / "config.yaml").read_text()
    assert [word for word in ("speed", "workspace", "distance", "angle") if word in config] == []

    video = cv2.VideoCapture(str(output / "video.webm"))
    assert video.get(cv2.CAP_PROP_FRAME_COUNT) > 50 and video.read()[1].std() > 20
    html, console = open_page(output / "report.html", tmp_path / "report.png")
    assert console == [] and "<video" in html


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--seed", "-1"], "--seed must be"),
        (["--namespace", "a b"], "--namespace must be"),
        (["--rig", "yam", "--arm", "ur5"], "are for --rig droid"),
    ],
)
def test_praxis_sim_refuses_mistakes(capsys, words, message):
    assert main(["sim", *words]) == 2
    assert message in capsys.readouterr().err
