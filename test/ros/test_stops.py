"""A stop is final, and `start` and `/diagnostics` tell the truth. Over DDS."""

import signal
import time
from pathlib import Path

import pytest
from geometry_msgs.msg import PoseStamped
from rclpy.qos import DurabilityPolicy, QoSProfile
from std_msgs.msg import Bool, String
from std_srvs.srv import Trigger
from support.ros_graph import until

LATCHED = QoSProfile(depth=1, durability=DurabilityPolicy.TRANSIENT_LOCAL)
TOPIC = "praxis/stop_request"


def ready(graph, values=None):
    graph.launch(values)
    graph.drive()
    graph.status("guard", inputs_good="true")


def starts(graph):
    return graph.until(lambda: graph.call("start").success or time.sleep(0.1))


def is_suspended(process):
    return Path(f"/proc/{process.pid}/stat").read_text().rpartition(") ")[2][0] == "T"


def test_starts_that_are_still_queued_do_not_undo_a_stop(graph):
    ready(graph)
    start, stop = graph.client("start"), graph.client("stop")
    for _ in range(3):
        graph.process.send_signal(signal.SIGSTOP)
        until(lambda: is_suspended(graph.process))
        sent = [client.call_async(Trigger.Request()) for client in (start, start, start, stop)]
        graph.process.send_signal(signal.SIGCONT)
        graph.until(lambda sent=sent: all(future.done() for future in sent))
        assert "still stopped" in graph.call("reset").message
    assert graph.call("start").success


def test_each_device_holds_its_own_true_even_through_cleanup(graph):
    ready(graph)
    door, pedal = (graph.node.create_publisher(Bool, TOPIC, 10) for _ in "ab")
    graph.status(f"input {TOPIC}", publishers="2")
    graph.until(lambda: door.get_subscription_count() == pedal.get_subscription_count() == 2)
    door.publish(Bool(data=True))
    graph.status(f"input {TOPIC}", level="error")
    assert graph.transition("cleanup") and graph.transition("configure")
    pedal.publish(Bool(data=False))
    graph.next_report()
    assert "stop_topic" in graph.call("start").message

    graph.node.destroy_publisher(door), graph.node.destroy_publisher(pedal)
    graph.status(f"input {TOPIC}", publishers="0", level="error")
    graph.node.create_timer(
        0.1, lambda: graph.publish(TOPIC, "std_msgs/msg/Bool", Bool(data=False))
    )
    starts(graph)


def test_a_stop_that_cannot_be_read_holds_until_its_device_sends_false(graph):
    ready(graph, {"guard.check_damage": False})
    device = graph.node.create_publisher(Bool, TOPIC, 10)
    graph.until(lambda: device.get_subscription_count() == 2)
    starts(graph)
    device.publish(b"\0\1\0\0")
    graph.status("guard", state="stopped", cause="stop_topic", message="no std_msgs/Bool")
    assert "publish false" in graph.call("start").message
    device.publish(Bool(data=False))
    starts(graph)


def test_a_publisher_of_another_type_stops_the_arm_until_it_has_gone(graph):
    ready(graph)
    starts(graph)
    device = graph.node.create_publisher(String, TOPIC, 10)
    graph.status("guard", state="stopped", cause="stop_topic", message="std_msgs/msg/String")
    assert "publish std_msgs/Bool" in graph.call("start").message
    graph.node.destroy_publisher(device)
    graph.status(f"input {TOPIC}", level="ok")
    assert "still stopped" in graph.call("reset").message
    starts(graph)


def test_a_latched_true_cancels_autostart(graph):
    door = graph.node.create_publisher(Bool, TOPIC, LATCHED)
    door.publish(Bool(data=True))
    graph.launch({"autostart": True})
    graph.status(f"input {TOPIC}", level="error")
    door.publish(Bool(data=False))
    graph.drive()
    graph.status("guard", inputs_good="true", permit="none")
    assert graph.finish()["episodes"] == 0


def test_a_silent_heartbeat_stops_the_arm(graph):
    graph.launch({"guard.heartbeat_topics": ["pedal"], "guard.heartbeat_timeout": 3.0})
    graph.drive()
    graph.status("input pedal", level="error", message="no heartbeat")
    graph.status("guard", message="pedal")
    assert "pedal" in graph.call("start").message
    beats = graph.node.create_timer(
        0.05, lambda: graph.publish("pedal", "std_msgs/msg/Bool", Bool(data=False))
    )
    starts(graph)
    beats.cancel()
    graph.status("guard", state="stopped", cause="stop_topic", message="silent")


def test_ctrl_z_sends_the_zero_and_is_a_stop(graph):
    twists = graph.listen("target_pose", "geometry_msgs/msg/TwistStamped")
    ready(graph, {"arm.command.type": "twist", "schedule.mode": "overlap"})
    starts(graph)
    graph.until(lambda: len(twists) > 2)
    graph.process.send_signal(signal.SIGTSTP)
    until(lambda: is_suspended(graph.process))
    until(lambda: twists[-1].twist == type(twists[-1].twist)())
    graph.process.send_signal(signal.SIGCONT)
    assert "still stopped" in graph.call("reset").message
    starts(graph)


def test_a_refusal_names_every_cause(graph):
    graph.launch({"arm.workspace_min": [-0.2, -0.8, 0.5]})
    graph.alter = lambda sent: {topic: sent[topic] for topic in sent if "image" not in topic}
    silent = graph.publisher("wrist/image_raw", "sensor_msgs/msg/Image")
    graph.drive()
    rival = PoseStamped()
    rival.pose.position.x, rival.pose.position.z = 0.5, 0.3  # the arm obeys, and zeros are refused
    graph.node.create_timer(
        0.05, lambda: graph.publish("target_pose", "geometry_msgs/msg/PoseStamped", rival)
    )
    graph.status("guard", level="warn", message="other_commander")
    graph.status("guard", level="warn", message="workspace")
    graph.status("input current_pose", level="ok")
    graph.status("input wrist/image_raw", publishers="1", level="error")
    answer = graph.call("start")
    assert not answer.success and silent.get_subscription_count()
    for cause in (
        "exterior/image_raw",
        "wrist/image_raw",
        "workspace",
        "sending commands",
        "/cell",
    ):
        assert cause in answer.message


@pytest.mark.parametrize("checked", [True, False])
def test_an_idle_publisher_is_tolerated_until_it_sends(graph, checked):
    other = graph.publisher("target_gripper", "std_msgs/msg/Float64")
    ready(graph, {"guard.check_other_commands": checked})
    graph.status("outputs", message="another node also publishes")
    graph.status("outputs", message=f"nothing listens on {graph.namespace}/target_gripper")
    assert graph.call("start").success
    graph.until(lambda: int(graph.status("ticks")["actions"]) > 10)
    graph.node.create_timer(0.05, lambda: other.publish(other.msg_type(data=0.0123)))
    if checked:
        graph.status("guard", state="stopped", cause="other_commander")
    else:
        graph.until(lambda: int(graph.status("ticks")["actions"]) > 40)
    graph.finish()
    assert "ready (live: commands on" in graph.log.read_text()


def test_a_start_warns_if_nothing_listens(graph):
    ready(graph, {"arm.command.type": "twist"})
    answer = graph.call("start")
    assert answer.success and f"nothing listens on {graph.namespace}/target_pose" in answer.message
    assert graph.call("start").message.startswith("already started")


def test_every_change_of_state_is_published(graph):
    reports = graph.listen("/diagnostics", "diagnostic_msgs/msg/DiagnosticArray")
    ready(graph)
    for _ in range(3):
        starts(graph)
        graph.call("stop")

    def permits():
        guards = [r.status[0] for r in list(reports) if graph.namespace[1:] in r.status[0].name]
        return " ".join(v.value for guard in guards for v in guard.values if v.key == "permit")

    graph.until(lambda: permits().count("granted none") == 3)
