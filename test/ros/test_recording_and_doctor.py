"""The recorder and the doctor on real DDS."""

import json
import re
import signal
import subprocess
import sys

import numpy as np
from support import messages
from support.built import TASKS
from support.cell import Cell, cell_settings
from support.replay import praxis, summary_of

from praxis_ros.settings import dump_settings, load_settings

ROAMING = {"arm.workspace_min": [-50.0] * 3, "arm.workspace_max": [50.0] * 3}


def lifelike(graph, size=(90, 160)):
    """Cameras that never show the same pixels twice, so that every frame counts."""
    random = np.random.default_rng(0)

    def alter(sent):
        for topic in sent:
            if "image" in topic:
                pixels = random.integers(0, 256, (*size, 3), np.uint8)
                sent[topic] = messages.image(graph.cell.now, pixels)
        return sent

    graph.alter = alter


def test_a_live_overlapped_run_replays_exactly_even_after_a_kill(graph, tiny_bundle, tmp_path):
    recording = tmp_path / "run.mcap"
    values = {"schedule.mode": "overlap", "autostart": True, "seed": 11, "record": str(recording)}
    graph.launch(values | ROAMING, bundle=tiny_bundle)
    lifelike(graph)
    targets = graph.listen("target_pose")
    graph.drive()
    for count in (1, 25, 50):
        graph.until(lambda count=count: len(targets) >= count)
    assert graph.set_parameter("task", TASKS[1]).successful
    wanted = len(targets) + 20
    graph.until(lambda: len(targets) >= wanted)
    assert graph.call("stop").success
    graph.next_report()
    graph.process.send_signal(signal.SIGKILL)
    graph.process.wait()

    again = tmp_path / "again"
    assert praxis("replay", recording, "--bundle", tiny_bundle, "--output", again) == 0
    summary = summary_of(again)
    assert (summary["matches_recording"], summary["episodes"]) == (True, 2)
    assert summary["actions"] >= 70
    assert "cut short" in summary["warnings"][0]
    assert (again / "actions.csv").read_bytes() == (graph.output / "actions.csv").read_bytes()


def test_no_episode_starts_once_the_recording_has_ended(graph, tiny_bundle, tmp_path):
    values = {"record": str(tmp_path / "run.mcap"), "record_limit_mb": 1, "autostart": True}
    graph.launch(values | ROAMING, bundle=tiny_bundle)
    lifelike(graph)
    graph.drive()
    graph.until(lambda: "limit" in graph.state()["recording_problem"])
    assert graph.state()["state"] != "stopped"
    assert graph.call("stop").success
    refusal = graph.call("start")
    assert not refusal.success and "record_limit_mb" in refusal.message
    assert graph.set_parameter("record", "").successful
    assert graph.call("start").success


def doctor(graph, *options):
    command = [sys.executable, "-m", "praxis_ros", "doctor", "--live", "--json", "--seconds", "2"]
    command += ["--namespace", graph.namespace, *map(str, options)]
    done = subprocess.run(command, env=graph.environment, capture_output=True, text=True)
    assert done.returncode in (0, 1), done.stderr
    lines = ["{level} {subject}: {text}".format(**found) for found in json.loads(done.stdout)]
    return "\n".join(lines).replace(graph.namespace, "")


def test_the_doctor_examines_a_graph(graph, tmp_path):
    from rclpy.qos import qos_profile_sensor_data

    patient = {"guard.max_camera_age": 5, "guard.max_state_age": 5, "simulated_robot": True}
    graph.cell = Cell(cell_settings(values=patient))
    config = tmp_path / "config.yaml"
    config.write_text(dump_settings(graph.cell.settings))
    lifelike(graph, size=(234, 416))
    graph.publisher("target_pose", "geometry_msgs/msg/PoseStamped")
    graph.listen("target_gripper", "std_msgs/msg/Bool")
    graph.publisher("wrist/image_raw", "sensor_msgs/msg/Image", qos_profile_sensor_data)
    graph.drive(hz=5)
    found = doctor(graph, "--config", config, "--canvas", tmp_path / "canvas.png")
    for expected in (
        "ok topics: /exterior/image_raw: sensor_msgs/msg/Image",
        "warning rates: /joint_states runs at",
        "warning qos: /wrist/image_raw sends large images best effort",
        "ok frames: arm: the flange is at 0.520, 0.000, 0.320 m",
        "ok commands: /cell listens on /target_pose",
        "warning commands: /cell also publishes on /target_pose",
        "error commands: /cell expects std_msgs/msg/Bool on /target_gripper",
    ):
        assert expected in found, found
    assert found.count("error ") == 1, found
    assert (tmp_path / "canvas.png").exists()


def test_the_doctor_finds_the_controllers_that_would_refuse_a_start(graph, tmp_path):
    from geometry_msgs.msg import TwistStamped

    graph.node.declare_parameter("moveit_servo.command_in_type", "unitless")
    graph.node.create_subscription(TwistStamped, "twist", lambda _: None, 1)
    values = {"command.type": "twist", "command.topic": "twist", "gripper.type": "action"}
    options = [f"--set=arm.{name}={value}" for name, value in values.items()]
    graph.cell = Cell(cell_settings())
    graph.drive(hz=5)
    found = doctor(graph, *options, "--canvas", tmp_path / "canvas.png")
    assert "error commands: MoveIt Servo's command_in_type is unitless" in found, found
    assert "error commands: no control_msgs/action/GripperCommand server" in found, found


def test_the_doctor_tells_stop_devices_apart_and_misses_a_heartbeat(graph, tmp_path):
    from rclpy.qos import DurabilityPolicy, QoSProfile
    from std_msgs.msg import Bool

    graph.cell = Cell(cell_settings(values={"guard.heartbeat_topics": ["pedal"]}))
    config = tmp_path / "config.yaml"
    config.write_text(dump_settings(graph.cell.settings))
    graph.drive(hz=5)
    qos = QoSProfile(depth=1, durability=DurabilityPolicy.TRANSIENT_LOCAL)
    door, button = (graph.node.create_publisher(Bool, "praxis/stop_request", qos) for _ in "ab")
    door.publish(Bool(data=True))
    graph.node.create_timer(0.1, lambda: button.publish(Bool(data=False)))
    found = doctor(graph, "--config", config, "--canvas", tmp_path / "canvas.png")
    assert "error topics: no heartbeat came on /pedal" in found, found
    assert re.search(r"stop_request is true.* \((\d+) of \d+ ticks", found)[1] != "1", found


def test_the_doctor_drafts_a_config_from_a_graph(graph, tmp_path):
    graph.cell = Cell(cell_settings())
    lifelike(graph)
    graph.drive()
    found = doctor(graph, "--draft", tmp_path / "draft.yaml", "--canvas", tmp_path / "canvas.png")
    assert "error topics" not in found, found
    settings = load_settings(tmp_path / "draft.yaml")
    assert settings.cameras["wrist"].topic == f"{graph.namespace}/wrist/image_raw"
    assert settings.arms["arm"].pose.topic == f"{graph.namespace}/current_pose"
    assert settings.arms["arm"].joint_topics == (f"{graph.namespace}/joint_states",)
