"""What the doctor examines: a bag here, a live graph in `live.py`."""

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple, Protocol

import yaml

from praxis_ros.bags import Bag, Message, Topic
from praxis_ros.control import Stop
from praxis_ros.inputs import SECOND, Kind
from praxis_ros.replay.sources import decode_input, timed_messages
from praxis_ros.settings.declaration import ArmSettings


class TopicEndpoint(NamedTuple):
    """A publisher or a subscriber."""

    node: str  # empty in a bag
    type: str
    reliable: bool
    latched: bool


class TopicSource(Protocol):
    place: str  # "the bag" or "the graph"
    topics: Mapping[str, Topic]  # in a graph, `count` is the number of publishers
    is_live: bool

    def publishers(self, topic: str) -> list[TopicEndpoint]: ...

    def subscribers(self, topic: str) -> list[TopicEndpoint]:
        """Those that may act on a command, so no recorder or viewer."""

    def controller_blockers(self, arm: ArmSettings, resolve: Callable[[str], str]) -> list[Stop]:
        """A missing gripper action server, and a Servo that would scale twists."""

    def listen(self, topics: Mapping[str, Kind], use_sim_time: bool) -> Iterator[Message]:
        """Messages on those topics, for the duration that the user asked for."""

    def rate_hz(self, topic: str) -> float | None:
        """After `listen`: the topic's rate, if `listen` skipped messages."""


class BagTopicSource:
    place, is_live = "the bag", False

    def __init__(self, bag: Bag, seconds: float | None) -> None:
        self.bag, self._seconds = bag, seconds
        self.topics: Mapping[str, Topic] = bag.topics

    def publishers(self, topic: str) -> list[TopicEndpoint]:
        """rosbag2 wrote QoS policies as numbers until Jazzy, and since then as words."""
        found = self.topics[topic]
        try:
            return [
                TopicEndpoint(
                    "",
                    found.type,
                    reliable=offer["reliability"] not in ("2", "best_effort"),
                    latched=offer["durability"] in ("1", "transient_local"),
                )
                for offer in yaml.load(found.qos, yaml.BaseLoader) or ()
            ]
        except (yaml.YAMLError, LookupError, TypeError, ValueError, RecursionError):
            return []

    def subscribers(self, topic: str) -> list[TopicEndpoint]:
        return []

    def controller_blockers(self, arm: ArmSettings, resolve: Callable[[str], str]) -> list[Stop]:
        return []

    def listen(self, topics: Mapping[str, Kind], use_sim_time: bool) -> Iterator[Message]:
        first = None
        for message in timed_messages(self.bag, topics, use_sim_time):
            if first is None and not topics[message.topic].latched:
                first = message.time_ns
            if (
                self._seconds
                and first is not None
                and message.time_ns - first > self._seconds * SECOND
            ):
                return
            yield Message(message.time_ns, message.topic, decode_input(self.bag, message))

    def rate_hz(self, topic: str) -> float | None:
        return None
