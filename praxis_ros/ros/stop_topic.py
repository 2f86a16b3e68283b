"""A subscription to a stop topic, which knows who sent each message."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any

from rclpy.node import Node
from rclpy.qos import DurabilityPolicy, QoSProfile, ReliabilityPolicy
from std_msgs.msg import Bool

from praxis_ros.inputs import Kind
from praxis_ros.inputs.stops import StopMessage
from praxis_ros.ros.rcl import GID_BYTES, TakenBool, take_bool
from praxis_ros.ros.subscriptions import NeverExecuted

DEPTH = 256
MAX_SENDERS = 1024
BEST_EFFORT = QoSProfile(depth=DEPTH, reliability=ReliabilityPolicy.BEST_EFFORT)
RELIABLE = QoSProfile(depth=DEPTH)
LATCHED = QoSProfile(depth=DEPTH, durability=DurabilityPolicy.TRANSIENT_LOCAL)
LATCHED_BEST_EFFORT = QoSProfile(
    depth=DEPTH,
    reliability=ReliabilityPolicy.BEST_EFFORT,
    durability=DurabilityPolicy.TRANSIENT_LOCAL,
)


@dataclass
class Sender:
    publishers_at_first_message: set[Hashable]
    newest: int = 0  # sequence numbers
    newest_true: int = 0
    level: bool = False


class StopSubscription:
    """Subscribes with every QoS that a publisher may offer, so that no stop is missed."""

    def __init__(self, node: Node, name: str) -> None:
        self._node, self.name = node, name
        self._group = NeverExecuted()
        self._open: list[tuple[QoSProfile, Any]] = []
        self._senders: dict[Hashable, Sender] = {}
        self._graph_names_senders = False
        self.publishers = 0
        self.problem: str | None = None
        self._subscribe(BEST_EFFORT)
        self._subscribe(RELIABLE)

    def match_publishers(self) -> None:
        found = self._node.get_publishers_info_by_topic(self.name)
        usable = [info.qos_profile for info in found if info.topic_type in Kind.STOP.types]
        others = {info.topic_type for info in found} - set(Kind.STOP.types)
        self.publishers = len(usable)
        self.problem = f"a publisher's type is {min(others)}, not Bool" if others else None
        for qos in usable:
            if qos.durability == DurabilityPolicy.TRANSIENT_LOCAL:
                lossy = qos.reliability == ReliabilityPolicy.BEST_EFFORT
                self._subscribe(LATCHED_BEST_EFFORT if lossy else LATCHED)

    def take(self) -> list[StopMessage]:
        return [message for message, _ in self.take_with_origins()]

    def take_with_origins(self) -> Iterator[tuple[StopMessage, TakenBool]]:
        """What has arrived since the last call, oldest first, each message once."""
        batch = []
        for _, subscription in self._open:
            for _ in range(DEPTH):
                if (taken := take_bool(subscription)) is None:
                    break
                batch.append(taken)
        for taken in sorted(batch, key=lambda item: item.received):
            for level in self._levels(taken):
                yield StopMessage(level, taken.publisher, self._has_gone), taken

    def close(self) -> None:
        while self._open:
            self._node.destroy_subscription(self._open.pop()[1])

    def _subscribe(self, qos: QoSProfile) -> None:
        if not any(qos is known for known, _ in self._open):
            subscription = self._node.create_subscription(
                Bool, self.name, lambda message: None, qos, callback_group=self._group
            )
            self._open.append((qos, subscription))

    def _levels(self, taken: TakenBool) -> list[bool]:
        """Nothing for a duplicate. An out-of-order `true` stops the arm without latching."""
        sender = self._senders.pop(taken.publisher, None) or Sender(self._present())
        self._senders[taken.publisher] = sender
        self._graph_names_senders |= taken.publisher in sender.publishers_at_first_message
        if len(self._senders) > MAX_SENDERS:
            del self._senders[next(iter(self._senders))]
        number = taken.sequence or sender.newest + 1
        levels = []
        if number > sender.newest:
            sender.newest, sender.level, levels = number, taken.data, [taken.data]
        elif taken.data and number > sender.newest_true:
            levels = [True, sender.level]
        if taken.data:
            sender.newest_true = max(sender.newest_true, number)
        return levels

    def _present(self) -> set[Hashable]:
        found = self._node.get_publishers_info_by_topic(self.name)
        return {bytes(info.endpoint_gid[:GID_BYTES]) for info in found}

    def _has_gone(self, publisher: Hashable) -> bool:
        present, sender = self._present(), self._senders.get(publisher)
        if self._graph_names_senders or sender is None or publisher in present:
            return publisher not in present
        # Cyclone DDS gives a publisher one identity in the graph and another in its messages.
        return not sender.publishers_at_first_message or bool(
            sender.publishers_at_first_message - present
        )
