"""A UR5e behind a forward controller, over DDS: commands between the ticks, and `~/home`."""

import os
import signal
import time
from pathlib import Path

import numpy as np
import pytest
from action_msgs.msg import GoalStatus, GoalStatusArray
from rclpy.qos import qos_profile_action_status_default
from std_msgs.msg import Float64MultiArray, String
from support.ros_graph import PATIENT, nanoseconds, until
from support.stiff import StiffCell, stiff_values

from praxis_ros.outputs.messages import COMMAND_TYPES
from praxis_ros.rigs import pose
from praxis_ros.ros.commanders import OtherCommanders
from praxis_ros.ros.state import LATCHED

RATE, JOINT_SPEED = 250.0, 0.5
# The hold at a stop would go back to joints that a busy machine has reported late.
NO_HOLD = {"guard.hold_distance": 0.05, "guard.hold_angle": 0.3}


def ready(graph, kind, values=None):
    """Returns the list of commands, which the arm obeys at once."""
    values = {"arm.command.type": kind, "arm.command.rate": RATE} | NO_HOLD | (values or {})
    graph.launch(stiff_values() | values)
    graph.cell = cell = StiffCell(PATIENT | values, velocity=JOINT_SPEED)
    graph.publish("robot_description", "std_msgs/msg/String", String(data=cell.urdf), LATCHED)
    commands = []

    def obey(message):
        cell.joints = np.array(message.position if kind == "joint_state" else message.data)
        commands.append(message)

    graph.subscribe("target_pose", COMMAND_TYPES[kind], obey)
    graph.drive()
    graph.status("guard", inputs_good="true")
    return commands


@pytest.mark.parametrize("end", ["stop", "shutdown"])
def test_commands_come_between_the_ticks_without_a_jump_and_end_at_rest(graph, end):
    commands = ready(graph, "joint_state", {"schedule.mode": "overlap"})
    is_realtime = graph.status("ticks")["realtime"] == "true"
    threads = [int(path.name) for path in Path(f"/proc/{graph.process.pid}/task").iterdir()]
    assert [os.sched_getparam(each).sched_priority for each in threads].count(10) == 2 * is_realtime
    graph.call("start")
    graph.until(lambda: len(commands) > 500)
    if end == "stop":
        graph.call("stop")
        graph.next_report()
        count = len(commands)
        graph.next_report()
        assert len(commands) == count
    ticks = graph.finish(signal.SIGTERM)["actions"]
    until(lambda: graph.node.count_publishers("target_pose") == 0)
    times = np.array([nanoseconds(each.header.stamp) for each in commands])
    seconds, joints = (times - times[0]) / 1e9, np.array([each.position for each in commands])
    assert 1.5 * ticks < len(commands) <= RATE * seconds[-1] + 2 and (np.diff(times) > 0).all()
    steps = np.abs(np.diff(joints, axis=0)).max(axis=1)
    assert np.ptp(joints, axis=0).max() > 0.02
    assert (steps <= JOINT_SPEED * np.diff(seconds) + 1e-6).all()
    assert steps[-1] / np.diff(seconds)[-1] < 0.02


def test_home_is_reached_beside_an_idle_publisher_and_is_no_episode(graph):
    home = StiffCell().policy.home[:6] + np.array([0.0, 0.06, 0.04, 0.0, 0.0, 0.1])
    graph.publisher("target_pose", COMMAND_TYPES["joint_positions"])  # ours are not taken for its
    ready(graph, "joint_positions", {"arm.home": home.tolist()})
    graph.until(lambda: graph.call("home").success or time.sleep(0.1))
    graph.status("guard", state="stopped", cause="homed")
    graph.next_report()
    flange = graph.cell.chain.transform(graph.cell.joints)
    np.testing.assert_allclose(flange, pose.pose_to_transform(home), atol=5e-3)
    assert graph.state(state="stopped")["episode"] == 0


def test_a_single_command_of_another_node_is_heard_among_a_tick_of_ours(graph):
    kind = COMMAND_TYPES["joint_positions"]
    others, publisher = OtherCommanders(graph.node, "target", kind), graph.publisher("target", kind)
    others.expect(True)
    until(publisher.get_subscription_count)
    for value in range(2 + int(RATE) // 15):
        message = Float64MultiArray(data=[float(value)])
        others.own.extend([message] * (value > 0))
        publisher.publish(message)
    assert [list(each.data) for each in until(others.take)] == [[0.0]]


def test_home_is_refused_where_none_is_set(graph):
    commands = ready(graph, "joint_positions")
    refusal = graph.call("home")
    assert not refusal.success and "arm.home is not set" in refusal.message and not commands


def test_a_goal_of_the_trajectory_controller_is_another_commander(graph):
    """MoveIt moves the arm through the controller's action, and never on its topic."""
    topic, kind = "arm_controller/joint_trajectory", "joint_trajectory"
    graph.launch({"arm.command.type": kind, "arm.command.topic": topic}, "so101")
    graph.drive()
    status = graph.publisher(
        "arm_controller/follow_joint_trajectory/_action/status",
        "action_msgs/msg/GoalStatusArray",
        qos_profile_action_status_default,
    )

    def report(*states):
        status.publish(GoalStatusArray(status_list=[GoalStatus(status=each) for each in states]))

    def starts():
        graph.until(lambda: graph.call("start").success or time.sleep(0.1))
        graph.state(state="moving")

    report(GoalStatus.STATUS_EXECUTING)
    graph.status("guard", inputs_good="true", message="follow_joint_trajectory")
    assert "other_commander" in graph.call("start").message
    report(GoalStatus.STATUS_SUCCEEDED)
    starts()
    report(GoalStatus.STATUS_SUCCEEDED, GoalStatus.STATUS_ACCEPTED)
    graph.state(state="stopped", cause="other_commander")
    graph.node.destroy_publisher(status)  # the controller ends, and never finishes that goal
    starts()
