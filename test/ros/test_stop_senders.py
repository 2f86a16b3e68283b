"""Who sent a stop message, and how often it counts, by what each middleware says of it."""

import hashlib
import random
import time

import pytest
from rclpy.serialization import serialize_message
from rclpy.utilities import get_rmw_implementation_identifier
from std_msgs.msg import Bool, Float64
from support.ros_graph import until

from praxis_ros.inputs import resolve_at_root
from praxis_ros.inputs.stops import StopTopics
from praxis_ros.ros import rcl, stop_topic
from praxis_ros.settings.declaration import Guard

HEADER = b"\0\1\0\0"


def take_as_cyclone(subscription):
    """rmw_cyclonedds gives a local handle for the publisher, no count, and the time of the take."""
    if taken := rcl.take_serialized(subscription):
        handle = hashlib.sha256(taken.publisher).digest()[:8].ljust(rcl.GID_BYTES, b"\0")
        return taken._replace(received=time.time_ns(), sequence=None, publisher=handle)
    return None


class Topic:
    def __init__(self, node):
        self.node, self.heard = node, []
        self.subscription = stop_topic.StopSubscription(node, "stop")
        self.stops = StopTopics(Guard(stop_topic="stop"), resolve_at_root)

    def device(self):
        others = self.node.count_publishers("stop")
        device = self.node.create_publisher(Bool, "stop", 10)
        until(lambda: self.node.count_publishers("stop") > others)
        until(lambda: device.get_subscription_count() == 2)
        return device

    def unplug(self, device):
        others = self.node.count_publishers("stop") - 1
        self.node.destroy_publisher(device)
        until(lambda: self.node.count_publishers("stop") == others)

    def listen(self):
        self.subscription.match_publishers()
        for message in self.subscription.take():
            self.heard.append(message.data)
            self.stops.receive("/stop", message, 0)

    def holds_after(self, device, level):
        count = len(self.heard)
        device.publish(Bool(data=level) if isinstance(level, bool) else level)
        until(lambda: self.listen() or len(self.heard) > count)
        return self.stops.held("/stop", 0) is not None


@pytest.fixture(params=["as it is", "as Cyclone"])
def topic(request, graph, monkeypatch):
    monkeypatch.setattr(stop_topic, "DISCOVERY_SECONDS", 0.0)
    if request.param == "as Cyclone":
        monkeypatch.setattr(stop_topic, "take_serialized", take_as_cyclone)
    topic = Topic(graph.node)
    topic.names_senders = request.param == "as it is" and (
        "cyclone" not in get_rmw_implementation_identifier()
    )
    return topic


def test_each_message_counts_once(topic):
    device, levels = topic.device(), [False, True, True, False, False]
    assert [topic.holds_after(device, level) for level in levels] == levels
    time.sleep(0.2)
    topic.listen()
    assert topic.heard == levels


def test_no_other_node_releases_a_held_pedal(topic):
    pedal, unrelated, third = (topic.device() for _ in range(3))
    assert topic.holds_after(pedal, True)
    topic.listen()
    topic.unplug(unrelated)
    assert topic.holds_after(third, False)
    topic.unplug(pedal)
    assert topic.holds_after(third, False) != topic.names_senders
    topic.unplug(third)
    assert not topic.holds_after(topic.device(), False)


def test_a_pedal_that_the_graph_lists_late_is_not_taken_for_gone(topic, monkeypatch):
    monkeypatch.setattr(stop_topic, "DISCOVERY_SECONDS", 60.0)
    pedal, other = topic.device(), topic.device()
    with monkeypatch.context() as patch:
        patch.setattr(topic.node, "get_publishers_info_by_topic", lambda _: [])
        assert topic.holds_after(pedal, True) and topic.holds_after(other, False)
    topic.listen()
    monkeypatch.setattr(stop_topic, "DISCOVERY_SECONDS", 0.0)
    assert topic.holds_after(other, False)


@pytest.mark.parametrize("data", [HEADER, HEADER + b"\xff"])
def test_only_a_whole_false_is_no_stop(topic, data):
    device = topic.device()
    assert topic.holds_after(device, data)
    assert not topic.holds_after(device, HEADER + b"\0")


def test_a_longer_message_is_no_false():
    assert stop_topic.read_level(serialize_message(Float64(data=1.0))) is None


@pytest.mark.parametrize("seed", range(50))
def test_copies_count_once_even_if_the_senders_clock_is_set_back(seed):
    pick, sent, messages = random.Random(seed), 10**12, []
    for _ in range(40):
        sent += pick.choice([1000] * 8 + [0, -(10**6)])
        messages.append(rcl.Taken(0, sent, None, b"", HEADER + bytes([pick.random() < 0.5])))
    queues, sender, heard = [list(messages), list(messages)], stop_topic.Sender(set(), 0), []
    while any(queues):
        index = pick.choice([index for index, queue in enumerate(queues) if queue])
        heard += sender.levels(index, queues[index].pop(0))
    assert heard == [bool(message.data[4]) for message in messages]


def test_a_true_that_one_subscription_lost_still_stops_the_arm():
    true, false = (rcl.Taken(0, n, None, b"", HEADER + bytes([n == 1])) for n in (1, 2))
    sender = stop_topic.Sender(set(), 0)
    assert sender.levels(1, false) == [False]
    assert sender.levels(0, true) == [True, False] and sender.levels(0, false) == []
