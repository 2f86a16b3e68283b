"""What a real arm needs before a start, and gets at a stop. Over DDS."""

import signal
import time

import numpy as np
import pytest
import rclpy
import yaml
from geometry_msgs.msg import PoseStamped, TwistStamped
from rclpy.parameter import parameter_value_to_python
from std_msgs.msg import Float64
from support.cell import Cell, cell_settings
from support.manifests import write_bundle
from support.ros_graph import PATIENT, REAL, until

from praxis_ros.bundle.manifest import Origin

SET_BOOL = "std_srvs/srv/SetBool"


def ready(graph, values=None, gripper=True, **launch):
    graph.launch(REAL | (values or {}), **launch)
    graph.drive()
    if gripper:
        graph.listen("target_gripper", "std_msgs/msg/Float64")
    graph.status("guard", inputs_good="true")


def starts(graph):
    graph.until(lambda: graph.call("start").success or time.sleep(0.1))


def test_every_stop_takeover_and_shutdown_leaves_the_target_at_the_arm(graph):
    targets = graph.listen("target_pose")
    ready(graph, {"schedule.mode": "overlap"})

    def lag(sent):
        sent["/current_pose"].pose.position.x = 0.4 + 1e-6 * np.random.random()
        return sent

    graph.alter = lag
    graph.next_report()

    def gap():
        return abs(targets[-1].pose.position.x - 0.4) if targets else 0.0

    for end in (
        lambda: graph.call("stop"),
        lambda: graph.call("takeover", SET_BOOL, data=True),
        lambda: graph.process.send_signal(signal.SIGTERM),
    ):
        graph.call("takeover", SET_BOOL, data=False)
        starts(graph)
        graph.until(lambda: gap() > 0.01)
        end()
        until(lambda: gap() < 1e-5 or time.sleep(0.05))


@pytest.mark.parametrize("origin", [{"synthetic": True}, {"synthetic": False, "notice": "a toy"}])
def test_stand_in_weights_get_only_a_dry_run(graph, origin):
    made = Origin(checkpoint="lab/run", text_encoder="enc", text_padding=32, **origin)
    ready(graph, fake_bundle=write_bundle(graph.folder / "toy", origin=made).path)
    refusal = graph.call("start")
    assert not refusal.success and "simulated_robot" in refusal.message
    assert graph.set_parameter("dry_run", True).successful and graph.call("start").success
    graph.finish()
    assert "no start will be granted" in graph.log.read_text()


def test_limits_too_loose_for_a_real_arm_are_refused(graph):
    ready(graph, {"guard.check_config": True})
    refusal = graph.call("start")
    assert not refusal.success and "guard.max_speed is 100" in refusal.message


def test_without_a_config_the_node_is_a_dry_run_and_stays_one(graph):
    graph.cell = Cell(cell_settings())
    patient = {name: value for name, value in PATIENT.items() if name.endswith(("age", "gap"))}
    graph.launch(config=[word for item in patient.items() for word in ("-p", "%s:=%s" % item)])  # noqa: UP031
    assert graph.state(state="stopped")["dry_run"]
    assert graph.set_parameter("dry_run", False).successful
    graph.status("guard", message="no config describes this robot")
    assert "no config" in graph.call("start").message
    assert "this is a dry run, because no config" in graph.log.read_text()


def test_a_start_needs_a_controller_for_the_gripper_and_a_recorder_is_none(graph):
    recorder = rclpy.create_node(
        "rosbag2_recorder", namespace=graph.namespace, context=graph.context, enable_rosout=False
    )
    recorder.create_subscription(Float64, "target_gripper", print, 1)
    ready(graph, {"autostart": True}, gripper=False)
    graph.status("guard", state="starting", message=f"listens on {graph.namespace}/target_gripper")
    graph.call("stop")
    assert "no_listener" in graph.call("start").message
    graph.listen("target_gripper", "std_msgs/msg/Float64")
    starts(graph)
    graph.state(state="moving")
    recorder.destroy_node()


def test_a_force_stops_the_arm(graph):
    ready(graph, {"arm.force_topic": "wrench"})
    starts(graph)
    graph.state(state="moving")
    graph.cell.force[2] += 45
    graph.status("guard", state="stopped", message="contact")


def test_a_franka_whose_values_never_change_gets_no_start(graph):
    def repeat(sent):
        sent["/current_pose"].pose.position.x = 0.4
        return sent

    graph.alter = repeat
    ready(graph, {"guard.max_state_age": 1.0})
    graph.status("guard", message="identical values")
    assert "frozen_input" in graph.call("start").message


def test_a_unitless_servo_is_refused(graph):
    graph.node.declare_parameter("moveit_servo.command_in_type", "unitless")
    graph.node.create_subscription(TwistStamped, "target_pose", lambda _: None, 1)
    ready(graph, {"arm.command.type": "twist"})
    graph.status("guard", message="unitless")
    assert "speed_units" in graph.call("start").message
    graph.node.set_parameters(
        [rclpy.Parameter("moveit_servo.command_in_type", value="speed_units")]
    )
    starts(graph)
    graph.state(state="moving")


@pytest.mark.parametrize("when", ["in a dry run", "just before the start"])
def test_a_slow_commander_is_noticed_before_the_first_command(graph, when):
    ready(graph, {"dry_run": when == "in a dry run"})
    other = graph.publisher("target_gripper", "std_msgs/msg/Float64")
    graph.node.create_timer(1.0, lambda: other.publish(Float64(data=0.0123)))
    graph.until(lambda: other.get_subscription_count() == 2)
    assert graph.set_parameter("dry_run", False).successful
    graph.call("start")
    graph.status("guard", state="stopped", message="other_commander")
    assert graph.finish()["actions"] == 0


def test_a_configure_during_a_takeover_advertises_no_target(graph):
    ready(graph)
    assert graph.transition("cleanup") and graph.call("takeover", SET_BOOL, data=True).success
    graph.until(lambda: graph.node.count_publishers("target_pose") == 0)
    matches = []
    events = rclpy.event_handler.SubscriptionEventCallbacks(matched=matches.append)
    graph.node.create_subscription(PoseStamped, "target_pose", print, 1, event_callbacks=events)
    assert graph.transition("configure")
    graph.next_report()
    assert not matches
    graph.call("takeover", SET_BOOL, data=False)
    graph.until(lambda: matches)


def test_a_later_argument_wins_over_a_file_that_names_the_node(graph):
    """As `launch_ros` passes them: a parent's files first, and our own arguments in the last."""
    parents, ours = graph.folder / "parents.yaml", graph.folder / "ours.yaml"
    section = {"autostart": True, "dry_run": False, "seed": 1, "guard": {"max_speed": 1.0}}
    parents.write_text(yaml.dump({f"{graph.namespace}/praxis": {"ros__parameters": section}}))
    ours.write_text("/**: {ros__parameters: {autostart: false, guard.max_speed: '0.2'}}")
    graph.launch(arguments=["--params-file", parents, "--params-file", ours, "-p", "dry_run:=on"])
    names = ["autostart", "dry_run", "seed", "guard.max_speed"]
    values = graph.call("get_parameters", "rcl_interfaces/srv/GetParameters", names=names).values
    assert list(map(parameter_value_to_python, values)) == [False, True, 1, 0.2]
