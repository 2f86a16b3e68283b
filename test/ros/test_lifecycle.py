"""Transitions, services and parameters of the node, over DDS."""

import subprocess
import sys
import time

import pytest
from std_msgs.msg import Bool
from support.manifests import TASKS
from support.ros_graph import is_alive, nanoseconds

from praxis_ros.rigs import get_rig
from praxis_ros.settings.parameters import parameters_for


def test_help_starts_no_node():
    command = [sys.executable, "-X", "importtime", "-m", "praxis_ros.ros.main", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120)
    assert done.stdout.startswith("usage: policy_node") and "example: ros2 run" in done.stdout
    assert "rclpy" not in done.stderr


def test_moves_only_when_asked_and_stops_at_once(graph):
    targets = graph.listen("target_pose")
    graph.launch()
    graph.status("guard", message="not ready: missing_input")
    refusal = graph.call("start")
    assert not refusal.success and "exterior/image_raw" in refusal.message
    graph.drive()
    graph.status("guard", inputs_good="true", state="stopped")
    assert graph.lifecycle_state() == "inactive" and not targets

    rests = []
    for start, stop in (
        (lambda: graph.call("start").success, lambda: graph.call("stop").success),
        (lambda: graph.call("start").success, lambda: graph.transition("deactivate")),
        (lambda: graph.transition("activate"), lambda: graph.call("stop").success),
    ):
        started = time.time_ns()
        assert start()
        graph.until(lambda at=started: targets and nanoseconds(targets[-1].header.stamp) > at)
        assert not graph.transition("configure") and graph.lifecycle_state() == "active"
        assert stop()
        stopped = time.time_ns()
        assert "still stopped" in graph.call("reset").message
        graph.next_report()
        rests.append((stopped, time.time_ns()))

    assert graph.finish()["episodes"] == 3
    stamps = [nanoseconds(target.header.stamp) for target in targets]
    assert not any(begin < stamp < end for stamp in stamps for begin, end in rests)
    assert targets[0].header.frame_id == "fr3_link0"


def test_no_action_from_before_a_switch_or_reset_is_published(graph):
    graph.environment["FAKE_CHUNK_SECONDS"] = "0.3"
    graph.launch({"autostart": True, "schedule.mode": "overlap", "schedule.stride": 1})
    grips = graph.listen("target_gripper", "std_msgs/msg/Float64")
    graph.drive()
    graph.until(lambda: len(grips) > 3)  # a chunk is playing, and the next is on its way

    assert graph.set_parameter("task", TASKS[1]).successful
    switched = time.time_ns()
    graph.until(lambda: grips[-1].data == 0.0)  # the fake policy closes for the second task
    assert graph.call("reset").success
    graph.status("guard", episode="3", task=TASKS[1], state="moving")
    refusal = graph.set_parameter("task", "juggle")
    assert not refusal.successful and TASKS[0] in refusal.reason
    graph.state(state="stopped", message="a new task was refused")
    assert graph.call("next_task").message == TASKS[0]
    graph.status("guard", task=TASKS[0], state="stopped")
    graph.finish()
    times, rows = graph.actions()
    assert rows[0, 6] == 0.0
    assert {row[6] for at, row in zip(times, rows, strict=True) if at > switched} == {1.0}


def test_a_dry_run_publishes_the_plan_and_no_commands(graph):
    graph.launch({"dry_run": True, "autostart": True})
    plans, targets = graph.listen("praxis/plan", "nav_msgs/msg/Path"), graph.listen("target_pose")
    graph.drive()
    graph.until(lambda: plans)
    assert len(plans[0].poses) in (21, 24) and plans[0].header.frame_id == "fr3_link0"
    assert graph.node.count_publishers("target_pose") == 0 and not targets
    assert graph.node.count_publishers("target_gripper") == 0

    assert "stop the node" in graph.set_parameter("dry_run", False).reason
    graph.call("stop")
    assert graph.set_parameter("dry_run", False).successful
    assert graph.call("start").message.startswith("started")
    graph.until(lambda: targets)


def test_the_stop_topic_holds_until_released_and_started(graph):
    graph.launch({"autostart": True})
    button = graph.publisher("praxis/stop_request", "std_msgs/msg/Bool")
    graph.drive()
    graph.status("guard", state="moving")
    graph.until(lambda: button.get_subscription_count() == 2)
    button.publish(Bool(data=True))
    graph.status("guard", cause="stop_topic", level="error")
    assert "publish false" in graph.call("start").message
    button.publish(Bool(data=False))
    graph.status("guard", inputs_good="true", state="stopped")
    assert graph.call("start").success
    graph.status("guard", episode="2")


def test_parameters_are_described_checked_and_read_at_configure(graph):
    graph.launch({"autoconfigure": False}, arguments=["-p", "guard.max_speed:=1"])
    assert graph.lifecycle_state() == "unconfigured"
    names = [name for name in parameters_for(get_rig("droid")) if name != "use_sim_time"]
    service = "rcl_interfaces/srv/DescribeParameters"
    described = dict(
        zip(names, graph.call("describe_parameters", service, names=names).descriptors, strict=True)
    )
    assert all(descriptor.description for descriptor in described.values())
    assert described["guard.max_speed"].floating_point_range[0].to_value == 100.0
    answer = graph.call(
        "get_parameters", "rcl_interfaces/srv/GetParameters", names=["guard.max_speed"]
    )
    assert answer.values[0].double_value == 1.0

    assert "guard.max_speed?" in graph.set_parameter("guard.max_sped", 0.5).reason
    assert not graph.set_parameter("guard.max_speed", -1.0).successful
    assert not graph.call("start").success
    assert graph.set_parameter("arm.workspace_min", [1.0, 0.0, 0.0]).successful
    assert not graph.transition("configure")
    assert "workspace_min must be below" in graph.log.read_text()
    assert graph.set_parameter("arm.workspace_min", [0.0, -0.5, 0.0]).successful
    assert graph.transition("configure")
    assert "read at configure" in graph.set_parameter("arm.command.topic", "other").reason

    worker = int(graph.status("inference", message="ready")["pid"])
    assert graph.transition("cleanup") and not is_alive(worker)
    assert graph.set_parameter("output", "").successful
    assert graph.transition("configure")
    graph.drive()
    assert graph.transition("activate")
    graph.status("guard", state="moving")


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("guard.max_camera_aeg:=0.1", "Did you mean guard.max_camera_age?"),
        ("task:=juggle", "has no task 'juggle'"),
        ("bundle:=[", "ROS refused the arguments"),
    ],
)
def test_a_mistake_ends_with_one_message(graph, argument, message):
    graph.launch(arguments=["-p", argument])
    assert graph.process.wait(60) == 2
    log = graph.log.read_text()
    assert log.count(message) == 1 and "Traceback" not in log
    assert not graph.output.exists()
