"""A running ROS graph. The doctor publishes no command and changes no parameter."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from rclpy.parameter import Parameter
from rclpy.qos import DurabilityPolicy, ReliabilityPolicy

from praxis_ros.bags import Message, Topic
from praxis_ros.control import Cause, Stop
from praxis_ros.doctor.topic_source import TopicEndpoint
from praxis_ros.inputs import Kind
from praxis_ros.outputs.messages import GRIPPER_ACTIONS
from praxis_ros.ros.listeners import OBSERVERS, ServoUnits, listeners
from praxis_ros.ros.own_node import own_node
from praxis_ros.ros.stop_topic import StopSubscription
from praxis_ros.ros.subscriptions import Subscription, prepare_readers
from praxis_ros.settings.declaration import ArmSettings

# DDS discovery never reports completion, so it counts as done once the graph stops changing. A
# participant that missed our announcement appears only at its own next one, up to 3 s later.
QUIET_SECONDS, MIN_DISCOVERY_SECONDS, MAX_DISCOVERY_SECONDS = 1.5, 3.5, 10.0
MAX_MATCHING_SECONDS = 6.0
POLL_SECONDS = 0.005
SERVO_SECONDS = 2.0  # for its reply

AnySubscription = Subscription | StopSubscription


@contextmanager
def open_graph(seconds: float) -> Iterator["LiveTopicSource"]:
    with own_node("doctor") as (node, executor):
        yield LiveTopicSource(node, executor, seconds)


class LiveTopicSource:
    place, is_live = "the graph", True

    def __init__(self, node: Any, executor: Any, seconds: float) -> None:
        self._node, self._executor, self._seconds = node, executor, seconds
        self._rates: dict[str, float] = {}
        self.topics: Mapping[str, Topic] = {}
        began = time.monotonic()
        end = began + MIN_DISCOVERY_SECONDS
        while (now := time.monotonic()) < min(end, began + MAX_DISCOVERY_SECONDS):
            time.sleep(0.1)
            topics = {}
            for name, types in node.get_topic_names_and_types():
                offers = self.publishers(name)
                topics[name] = Topic(
                    name, offers[0].type if offers else types[0], "cdr", len(offers)
                )
            if topics != self.topics or len(node.get_node_names()) < 2:
                end = max(end, now + QUIET_SECONDS)
            self.topics = topics

    def publishers(self, topic: str) -> list[TopicEndpoint]:
        return [_endpoint(info) for info in self._node.get_publishers_info_by_topic(topic)]

    def subscribers(self, topic: str) -> list[TopicEndpoint]:
        found = self._node.get_subscriptions_info_by_topic(topic)
        return [_endpoint(info) for info in found if not info.node_name.startswith(OBSERVERS)]

    def controller_blockers(self, arm: ArmSettings, resolve: Callable[[str], str]) -> list[Stop]:
        found = []
        if action := GRIPPER_ACTIONS.get(arm.gripper.type):
            name = resolve(arm.gripper.topic)
            offers = self.publishers(f"{name}/_action/feedback")
            if f"{action}_FeedbackMessage" not in (offer.type for offer in offers):
                fix = "Start it, or correct gripper.type and gripper.topic in the config"
                found.append(Stop(Cause.NO_LISTENER, f"no {action} server on {name}", fix=fix))
        if arm.command.type == "twist":
            units = ServoUnits(self._node)
            names = listeners(self._node, resolve(arm.command.topic), units.TYPE)
            end = time.monotonic() + SERVO_SECONDS
            while names and time.monotonic() < end:
                units.watch(names)
                self._executor.spin_once(0.1)
                time.sleep(0.1)
            found += units.blockers()
        return found

    def listen(self, topics: Mapping[str, Kind], use_sim_time: bool) -> Iterator[Message]:
        """Through the node's own subscriptions, so it gets what the node would get."""
        self._node.set_parameters([Parameter("use_sim_time", value=use_sim_time)])
        prepare_readers()
        with ExitStack() as resources:
            streams = {
                name: Subscription(self._node, name, kind)
                for name, kind in topics.items()
                if kind is not Kind.STOP
            }
            subscriptions: dict[str, AnySubscription] = {
                name: streams.get(name) or StopSubscription(self._node, name) for name in topics
            }
            for subscription in subscriptions.values():
                resources.callback(subscription.close)
                subscription.match_publishers()
            # The first messages come late and in a burst, which says nothing about the driver.
            waiting = {name for name, kind in topics.items() if not kind.optional}
            for batch in self._poll(subscriptions, MAX_MATCHING_SECONDS):
                waiting -= {message.topic for message in batch}
                yield from (item for item in batch if _is_sent_once(topics[item.topic]))
                if not waiting and self._node.get_clock().now().nanoseconds:
                    break
            for stream in streams.values():
                stream.measure_rate()
            for batch in self._poll(subscriptions, self._seconds):
                yield from batch
            for name, stream in streams.items():
                stream.measure_rate()
                self._rates[name] = stream.rate_hz

    def rate_hz(self, topic: str) -> float | None:
        return self._rates.get(topic)

    def _poll(
        self, subscriptions: Mapping[str, AnySubscription], seconds: float
    ) -> Iterator[list[Message]]:
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            self._executor.spin_once(POLL_SECONDS)  # only `/clock` has a callback
            taken = [(name, subscription.take()) for name, subscription in subscriptions.items()]
            now = self._node.get_clock().now().nanoseconds
            yield [Message(now, name, item) for name, items in taken for item in items]


def _is_sent_once(kind: Kind) -> bool:
    return kind.latched or kind is Kind.STOP


def _endpoint(info: Any) -> TopicEndpoint:
    return TopicEndpoint(
        node=f"{info.node_namespace.rstrip('/')}/{info.node_name}",
        type=info.topic_type,
        reliable=info.qos_profile.reliability != ReliabilityPolicy.BEST_EFFORT,
        latched=info.qos_profile.durability == DurabilityPolicy.TRANSIENT_LOCAL,
    )
