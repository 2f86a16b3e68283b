"""Processes that are killed, over DDS: commands stop, the cause is named, no child is left."""

import os
import select
import signal
import time

import pytest
from support.ros_graph import PATIENCE, PATIENT, is_alive, nanoseconds, until

DRIVERS = "benchmarks.sim_drivers"
TWIST = "geometry_msgs/msg/TwistStamped"


def is_zero(message):
    return message.twist == type(message.twist)()


def test_a_killed_camera_stops_the_arm_until_it_is_started_again(graph):
    age = PATIENT["guard.max_camera_age"]
    graph.launch({"autostart": True, "arm.pose.source": "franka"})
    targets = graph.listen("target_pose")
    graph.spawn(DRIVERS, "--namespace", graph.namespace, "--parts", "arm", "exterior")
    camera = graph.spawn(DRIVERS, "--namespace", graph.namespace, "--parts", "wrist")
    graph.until(lambda: targets)
    camera.kill()
    camera.wait()
    killed = time.time_ns()
    graph.status("guard", level="error", cause="stale_input", message="wrist/image_raw is")
    graph.status("input wrist/image_raw", level="error")

    graph.spawn(DRIVERS, "--namespace", graph.namespace, "--parts", "wrist")
    graph.status("guard", inputs_good="true", state="stopped")
    times, _ = graph.actions()
    assert times[-1] <= killed + age * 1e9 and len(targets) <= len(times)
    assert graph.call("start").success
    graph.until(lambda: len(targets) > len(times))


def test_inference_that_dies_stops_the_arm_and_is_replaced(graph):
    graph.launch({"autostart": True})
    targets = graph.listen("target_pose")
    graph.drive()
    graph.until(lambda: targets)
    worker = os.pidfd_open(int(graph.status("inference", message="ready")["pid"]))
    signal.pidfd_send_signal(worker, signal.SIGKILL)
    assert select.select([worker], [], [], PATIENCE)[0]  # once its last thread has ended
    dead = time.time_ns()
    os.close(worker)
    graph.status("guard", level="error", cause="inference_failed")
    assert max(graph.actions()[0]) < dead

    assert "loading" in graph.call("start").message
    graph.until(lambda: graph.call("start").success or time.sleep(0.3))
    graph.status("guard", episode="2", state="moving")


def test_inference_that_hangs_times_out_and_is_replaced(graph):
    """It hangs before the first request, so a chunk that is merely slow cannot come first."""
    graph.launch({"guard.inference_timeout": 2.0})
    targets = graph.listen("target_pose")
    graph.drive()
    worker = int(graph.status("inference", message="ready")["pid"])
    graph.status("guard", inputs_good="true")
    os.kill(worker, signal.SIGSTOP)
    assert graph.call("start").success
    graph.status("guard", level="error", cause="inference_timeout")
    assert not graph.actions()[0]

    graph.until(lambda: "loading" in graph.call("start").message or time.sleep(0.3))
    assert not is_alive(worker)
    graph.until(lambda: (graph.call("start").success and targets) or time.sleep(0.3))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGQUIT])
def test_an_interrupted_node_sends_one_zero_and_leaves_no_child(graph, number):
    graph.launch({"arm.command.type": "twist", "schedule.mode": "overlap"})
    twists = graph.listen("target_pose", TWIST)
    graph.listen("target_gripper", "std_msgs/msg/Float64")
    graph.drive()
    worker = int(graph.status("inference", message="ready")["pid"])
    graph.status("guard", inputs_good="true")
    graph.status("outputs", level="ok")
    graph.call("start")
    graph.until(lambda: len(twists) > 2)
    graph.finish(number)
    assert not is_alive(worker)
    until(lambda: is_zero(twists[-1]))
    assert not is_zero(twists[-2])
    assert nanoseconds(twists[-1].header.stamp) > graph.actions()[0][-1]
    graph.status("guard", state="stopped", cause="requested")


def test_a_killed_node_takes_even_a_hung_inference_process_with_it(graph):
    graph.launch()
    worker = int(graph.status("inference", message="ready")["pid"])
    os.kill(worker, signal.SIGSTOP)
    graph.process.kill()
    until(lambda: not is_alive(worker))
