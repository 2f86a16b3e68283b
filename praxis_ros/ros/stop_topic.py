"""A subscription to a stop topic, which knows who sent each message."""

import time
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Any

from rclpy.node import Node
from rclpy.qos import DurabilityPolicy, QoSProfile, ReliabilityPolicy
from std_msgs.msg import Bool

from praxis_ros.inputs import Kind
from praxis_ros.inputs.stops import StopMessage, WrongType
from praxis_ros.ros.rcl import GID_BYTES, Taken, take_serialized
from praxis_ros.ros.subscriptions import NeverExecuted, deserialise

DEPTH = 256
MAX_SENDERS = 1024
DISCOVERY_SECONDS = 1.0  # the graph may list a publisher only after its first message
BOOL_BYTES = range(5, 9)  # a header of four, the value, and up to three of padding
BEST_EFFORT = QoSProfile(depth=DEPTH, reliability=ReliabilityPolicy.BEST_EFFORT)
RELIABLE = QoSProfile(depth=DEPTH)
LATCHED = QoSProfile(depth=DEPTH, durability=DurabilityPolicy.TRANSIENT_LOCAL)
LATCHED_BEST_EFFORT = QoSProfile(
    depth=DEPTH,
    reliability=ReliabilityPolicy.BEST_EFFORT,
    durability=DurabilityPolicy.TRANSIENT_LOCAL,
)


# A message's place among its publisher's: how often their numbers have restarted, and its number.
# Cyclone DDS has no sequence numbers, so there it is the time of sending, which may be set back.
type Place = tuple[int, int]


@dataclass
class Sender:
    """Cyclone DDS names a publisher differently in the graph, so it is any of `candidates`."""

    candidates: set[Hashable]  # the graph's publishers around the time of its first message
    first_heard: float
    is_new: bool = True  # `candidates` may still lack it
    places: dict[int, Place] = field(default_factory=dict)  # of the last message, by subscription
    newest: Place = (0, -1)
    newest_stop: Place = (0, -1)
    level: bool | None = False

    def levels(self, subscription: int, taken: Taken) -> list[bool | None]:
        """Nothing for a copy. A stop that comes out of order stops the arm without latching."""
        restarts, last = self.places.get(subscription, (0, -1))
        number = taken.sequence or taken.sent
        place = self.places[subscription] = restarts + (number <= last), number
        level, levels = read_level(taken.data), []
        if place > self.newest:
            self.newest, self.level, levels = place, level, [level]
        elif level is not False and place > self.newest_stop:
            levels = [level, self.level]
        if level is not False:
            self.newest_stop = max(self.newest_stop, place)
        return levels


def read_level(data: bytes) -> bool | None:
    """None if these bytes are no Bool."""
    message = deserialise(data, Kind.STOP.types[0]) if len(data) in BOOL_BYTES else None
    return bool(message.data) if isinstance(message, Bool) else None


class StopSubscription:
    """Subscribes with every QoS that a publisher may offer, so that no stop is missed."""

    def __init__(self, node: Node, name: str) -> None:
        self._node, self.name = node, name
        self._group = NeverExecuted()
        self._open: list[tuple[QoSProfile, Any]] = []
        self._senders: dict[Hashable, Sender] = {}
        self._graph_names_senders = False
        self._wrong_type = self._reported_type = WrongType()
        self.publishers = 0
        self._subscribe(RELIABLE)
        self._subscribe(BEST_EFFORT)

    def match_publishers(self) -> None:
        found = self._node.get_publishers_info_by_topic(self.name)
        usable = [info.qos_profile for info in found if info.topic_type in Kind.STOP.types]
        others = {info.topic_type for info in found} - set(Kind.STOP.types)
        self.publishers, self._wrong_type = len(usable), WrongType(min(others, default=None))
        for qos in usable:
            if qos.durability == DurabilityPolicy.TRANSIENT_LOCAL:
                lossy = qos.reliability == ReliabilityPolicy.BEST_EFFORT
                self._subscribe(LATCHED_BEST_EFFORT if lossy else LATCHED)
        for sender in self._senders.values():
            if sender.is_new:
                sender.is_new = time.monotonic() - sender.first_heard < DISCOVERY_SECONDS
                sender.candidates |= self._present()

    def take(self) -> list[StopMessage | WrongType]:
        return [message for message, _, _ in self.take_timed()]

    def take_timed(self) -> Iterator[tuple[StopMessage | WrongType, int, int]]:
        """Each new message once, in its publisher's order, with `Taken.received` and `sent`."""
        if self._wrong_type != self._reported_type:
            self._reported_type = self._wrong_type
            yield self._wrong_type, 0, time.time_ns()
        # The reliable subscription comes first: the best-effort one may have lost messages.
        for index, (_, subscription) in enumerate(self._open):
            for taken in islice(iter(partial(take_serialized, subscription), None), DEPTH):
                for level in self._sender(taken.publisher).levels(index, taken):
                    message = StopMessage(level, taken.publisher, self._has_gone)
                    yield message, taken.received, taken.sent

    def close(self) -> None:
        while self._open:
            self._node.destroy_subscription(self._open.pop()[1])

    def _subscribe(self, qos: QoSProfile) -> None:
        if not any(qos is known for known, _ in self._open):
            subscription = self._node.create_subscription(
                Bool, self.name, lambda message: None, qos, callback_group=self._group
            )
            self._open.append((qos, subscription))

    def _sender(self, publisher: Hashable) -> Sender:
        sender = self._senders.pop(publisher, None) or Sender(self._present(), time.monotonic())
        self._senders[publisher] = sender  # last, as the most recently used
        self._graph_names_senders |= publisher in sender.candidates
        if len(self._senders) > MAX_SENDERS:
            del self._senders[next(iter(self._senders))]
        return sender

    def _present(self) -> set[Hashable]:
        found = self._node.get_publishers_info_by_topic(self.name)
        return {bytes(info.endpoint_gid[:GID_BYTES]) for info in found}

    def _has_gone(self, publisher: Hashable) -> bool:
        sender, present = self._sender(publisher), self._present()
        if self._graph_names_senders:
            return publisher not in present
        return not sender.is_new and sender.candidates.isdisjoint(present)
