"""Drivers and controllers as they really come, over DDS."""

import cv2
import numpy as np
import pytest
from rclpy.qos import DurabilityPolicy, QoSProfile, qos_profile_sensor_data
from std_msgs.msg import String
from support import interfaces, messages
from support.ros_graph import REAL, fill

from praxis_ros.errors import PraxisError
from praxis_ros.outputs.messages import COMMAND_TYPES
from praxis_ros.ros.interfaces import interface

LATCHED = QoSProfile(depth=1, durability=DurabilityPolicy.TRANSIENT_LOCAL)


def test_best_effort_compressed_and_remapped_cameras_are_matched(graph):
    def as_jpeg(sent):
        raw = sent.pop("/wrist/image_raw")
        pixels = np.full((8, 8, 3), raw.data[0], np.uint8)
        data = cv2.imencode(".jpg", pixels)[1]
        return sent | {"/hand": messages.compressed(graph.cell.now, data, "jpeg")}

    graph.launch({"autostart": True}, arguments=["-r", "wrist/image_raw:=hand"])
    graph.alter = as_jpeg
    graph.drive(qos_profile_sensor_data)
    graph.status("guard", state="moving")
    camera = graph.status("input hand", reliability="best_effort", type="Compressed", level="ok")
    assert 0 <= float(camera["age_s"]) < 5
    graph.until(lambda: float(graph.status("input joint_states")["rate_hz"]) > 0)
    graph.until(lambda: float(graph.status("inference")["chunk_time_s"]) > 0)
    assert int(graph.status("ticks")["missed_ticks"]) >= 0


def test_a_depth_image_and_a_second_commander_are_named(graph):
    depth = np.zeros((4, 4), np.uint16)
    graph.launch({"autostart": True})
    graph.alter = lambda sent: (
        sent | {"/wrist/image_raw": messages.image(graph.cell.now, depth, "16UC1")}
    )
    graph.drive()
    graph.publisher("target_pose", "geometry_msgs/msg/PoseStamped")
    graph.status("guard", state="starting", message="depth image (16UC1)")
    graph.status("input wrist/image_raw", reliability="reliable", level="error")
    graph.status("outputs", message="another node also publishes")
    assert graph.finish()["actions"] == 0


@pytest.mark.parametrize("command", ["joint_positions", "joint_trajectory", "joint_state"])
def test_a_joint_rig_takes_its_urdf_from_a_latched_topic(graph, command):
    names = list("abcde")
    joints = "".join(
        f'<link name="l{i + 1}"/><joint name="{name}" type="revolute"><parent link="l{i}"/>'
        f'<child link="l{i + 1}"/><origin xyz="0 0 0.1"/><axis xyz="0 0 1"/>'
        '<limit lower="-2" upper="2" effort="1" velocity="1"/></joint>'
        for i, name in enumerate(names)
    )
    urdf = String(data=f'<robot name="r"><link name="l0"/>{joints}</robot>')
    graph.publish("robot_description", "std_msgs/msg/String", urdf, LATCHED)
    values = {"pose.source": "description", "base_frame": "l0", "tool_frame": "l5"}
    values |= {"command.type": command, "command.topic": "commands", "gripper.type": "with_arm"}
    graph.launch({"autostart": True} | {f"arm.{k}": v for k, v in values.items()}, "so101")
    commands = graph.listen("commands", COMMAND_TYPES[command])
    paths = graph.listen("praxis/plan", "nav_msgs/msg/Path")
    graph.drive()
    graph.until(lambda: commands and paths)
    graph.finish()
    first = commands[0].points[0] if command == "joint_trajectory" else commands[0]
    [sent] = [getattr(first, n) for n in ("data", "positions", "position") if hasattr(first, n)]
    assert np.abs(graph.actions()[1][:, :5] - sent[:5]).max(axis=1).min() < 1e-8
    assert sent[5] == 0.04
    assert paths[0].poses[0].pose.position.z == pytest.approx(0.5)


def test_two_arms_and_three_cameras(graph):
    graph.launch({"autostart": True}, "yam")
    left, right = graph.listen("left/target"), graph.listen("right/target")
    graph.drive()
    graph.until(lambda: left and right)
    assert left[0].pose.position.y > 0 > right[0].pose.position.y
    assert graph.finish()["rig"] == "yam" and graph.actions()[1].shape[1] == 14


@pytest.mark.slow  # as is each test that may have to build a message package first
def test_the_pose_can_come_from_tf(graph):
    interfaces.provide(graph, "tf2_msgs")
    tf = interface("tf2_msgs/msg/TFMessage")

    def send(topic, stand_in, qos=10):
        link = fill(interface("geometry_msgs/msg/TransformStamped")(), stand_in.transforms[0])
        graph.publish(topic, "tf2_msgs/msg/TFMessage", tf(transforms=[link]), qos)

    send(
        "tf_static", messages.transform(0, "fr3_link7", "fr3_link8", [0, 0, 0.1, 0, 0, 0]), LATCHED
    )
    remaps = ["-r", "/tf:=tf", "-r", "/tf_static:=tf_static"]
    graph.launch({"autostart": True, "arm.pose.source": "tf"}, arguments=remaps)
    elbow = [0.4, 0.1, 0.3, 0, 0, 0]
    graph.node.create_timer(
        0.03, lambda: send("tf", messages.transform(graph.now(), "fr3_link0", "fr3_link7", elbow))
    )
    graph.alter = lambda sent: {k: v for k, v in sent.items() if k != "/current_pose"}
    graph.drive()
    graph.status("guard", state="moving")
    graph.finish()
    assert graph.actions()[1][0, :3] == pytest.approx([0.4, 0.1, 0.4], abs=0.005)


@pytest.mark.slow
@pytest.mark.parametrize(("command", "mode"), [("pose", "POSE"), ("twist", "TWIST")])
def test_servo_is_switched_to_the_command_type(graph, command, mode):
    interfaces.provide(graph, "moveit_msgs")
    service, modes = interface("moveit_msgs/srv/ServoCommandType"), []

    def switch(request, response):
        modes.append(request.command_type)
        response.success = True
        return response

    values = {"arm.command.type": command, "arm.command.servo_service": "servo/switch_command_type"}
    graph.launch(REAL | values | {"autostart": True, "arm.gripper.type": "none"})
    graph.listen("target_pose", COMMAND_TYPES[command])
    graph.drive()
    graph.status("guard", state="starting", message="Servo does not offer")
    graph.node.create_service(service, "servo/switch_command_type", switch)
    graph.until(lambda: modes)
    graph.status("outputs", level="ok")
    assert modes == [getattr(service.Request, mode)]


def test_a_missing_interface_package_names_its_fix():
    with pytest.raises(PraxisError, match=r"apt install ros-\$ROS_DISTRO-absent-msgs"):
        interface("absent_msgs/action/Grip")
