"""Subscriptions that match their publishers, and that are read at the tick.

They stay out of the executor: waking Python for each of a thousand joint messages a second makes
ticks late. The middleware keeps the newest messages, and a tick takes only what it can use.
"""

import time
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

from rclpy.callback_groups import ReentrantCallbackGroup
from rclpy.node import Node
from rclpy.qos import DurabilityPolicy, QoSProfile, ReliabilityPolicy
from rclpy.serialization import deserialize_message
from rosbags.serde import SerdeError

from praxis_ros.bags.bag import typestore
from praxis_ros.inputs import Kind
from praxis_ros.inputs.joint_layouts import JointLayouts
from praxis_ros.inputs.reading import Damaged, OtherPublisher
from praxis_ros.ros.interfaces import interface

# Several publishers may share a joint or TF topic, so a tick must see more than the last message.
DEPTHS = {Kind.IMAGE: 1, Kind.POSE: 1, Kind.FORCE: 1, Kind.DESCRIPTION: 1, Kind.JOINTS: 256}
DEFAULT_DEPTH = 100
SHARED_DEPTHS = {Kind.IMAGE: 4, Kind.POSE: 8}  # with two publishers, to see if both send


class NeverExecuted(ReentrantCallbackGroup):  # type: ignore[misc]
    def can_execute(self, entity: Any) -> bool:
        return False


class TypeAndQos(NamedTuple):
    type: str
    reliable: bool
    latched: bool


def prepare_readers() -> None:
    """The first call takes 0.2 s, which must not fall in a tick."""
    for name in Kind.IMAGE.types:
        typestore().get_msgdef(name)


class Subscription:
    def __init__(self, node: Node, name: str, kind: Kind) -> None:
        self._node, self._name, self.kind = node, name, kind
        self._group = NeverExecuted()
        self._depth = DEPTHS.get(kind, DEFAULT_DEPTH)
        self._open: dict[TypeAndQos, Any] = {}
        self.publishers = 0
        self.problem: str | None = None
        self.rate_hz, self.has_received = 0.0, False
        self._count, self._counted_since = 0, time.monotonic()
        self._sequence: int | None = None
        self._last_take = time.time_ns()
        self._layouts = JointLayouts()
        compressed = kind is Kind.IMAGE and name.endswith("compressed")
        self.requested = TypeAndQos(kind.types[compressed], True, kind.latched)
        self._subscribe(self.requested)

    def match_publishers(self) -> None:
        """Large images need reliable delivery, which a best-effort publisher cannot give."""
        found = self._node.get_publishers_info_by_topic(self._name)
        usable = [info for info in found if info.topic_type in self.kind.types]
        self.publishers, self.problem = len(usable), None
        if not usable:
            if found:
                self.problem = f"its type is {found[0].topic_type}, not {self.kind.types[0]}"
            return
        offers = [info.qos_profile for info in usable]
        latched = [qos.durability == DurabilityPolicy.TRANSIENT_LOCAL for qos in offers]
        wanted = TypeAndQos(
            type=min(info.topic_type for info in usable),
            reliable=all(qos.reliability != ReliabilityPolicy.BEST_EFFORT for qos in offers),
            latched=self.kind.latched and any(latched),
        )
        deepen = self.kind in SHARED_DEPTHS and len(usable) > 1 and self._depth == 1
        if wanted != self.requested or deepen:
            self._depth = SHARED_DEPTHS[self.kind] if deepen else self._depth
            self.close()
            self.requested = wanted
            self._subscribe(wanted)

    def measure_rate(self) -> None:
        now = time.monotonic()
        self.rate_hz = self._count / (now - self._counted_since)
        self._count, self._counted_since = 0, now

    def take(self) -> list[Any]:
        return [message for message, _ in self.take_timed()]

    def take_timed(self) -> list[tuple[Any, int]]:
        """What has arrived since the last call, oldest first, and how long each has waited (ns)."""
        now = time.time_ns()  # the clock of the middleware's own stamps
        since, self._last_take = self._last_take, now
        taken, damaged = self._drain(), Damaged(self.requested.type)
        if self.kind is Kind.JOINTS:
            needed = self._layouts.needed(data for data, _ in taken)
        else:
            needed = [(place, True) for place in range(len(taken))]
        self._count += len(taken)
        self.has_received |= bool(taken)
        messages: list[tuple[Any, int]] = []
        for place, is_whole in needed:
            data, info = taken[place]
            waited = now - arrival(info, since, now)
            step = self._step(info.get("publication_sequence_number"))
            # A queue of one drops messages between ticks. The publisher's own count includes them.
            if self._depth == 1 and self.publishers == 1:
                self._count += max(step - 1, 0)
            if self.kind is Kind.IMAGE and step < 1:
                messages.append((OtherPublisher(), waited))
            messages.append((deserialise(data, damaged.type) if is_whole else damaged, waited))
        return messages

    def close(self) -> None:
        while self._open:
            self._node.destroy_subscription(self._open.popitem()[1])

    def _subscribe(self, wanted: TypeAndQos) -> None:
        if wanted in self._open:
            return
        qos = QoSProfile(depth=self._depth)
        if not wanted.reliable:
            qos.reliability = ReliabilityPolicy.BEST_EFFORT
        if wanted.latched:
            qos.durability = DurabilityPolicy.TRANSIENT_LOCAL
        self._open[wanted] = self._node.create_subscription(
            interface(wanted.type),
            self._name,
            lambda message: None,
            qos,
            callback_group=self._group,
            raw=True,  # otherwise the middleware silently drops what it cannot read
        )

    def _drain(self) -> list[tuple[bytes, dict[str, Any]]]:
        """Each message, and what the middleware knows of it."""
        taken: list[tuple[bytes, dict[str, Any]]] = []
        for subscription in self._open.values():
            with subscription.handle:
                take = partial(subscription.handle.take_message, subscription.msg_type, True)
                taken += islice(iter(take, None), self._depth)
        return taken

    def _step(self, sequence: int | None) -> int:
        """How far the publisher's count is above the last message's. 1 where there is none."""
        last, self._sequence = self._sequence, sequence
        return sequence - last if sequence and last else 1


def arrival(info: dict[str, Any], since: int, now: int) -> int:
    """When a message came, of those that were taken at `now` and not yet there at `since`."""
    if 0 < (received := int(info.get("received_timestamp") or 0)) <= now:
        return received
    # Cyclone DDS gives the time of the take. Use the sender's stamp, within those bounds.
    return min(max(int(info.get("source_timestamp") or 0), since), now)


def deserialise(data: bytes, type_name: str) -> Any:
    """The message, or `Damaged`."""
    if type_name in Kind.IMAGE.types:
        # rosbags leaves the pixels where they are. It refuses spare bytes at the end; ROS does not.
        with suppress(SerdeError, LookupError, ValueError, AssertionError):
            return typestore().deserialize_cdr(memoryview(data), type_name)
    try:
        return deserialize_message(data, interface(type_name))
    except Exception:  # which error it is depends on the middleware, and on where the damage lies
        return Damaged(type_name)
