"""The stop topics. Each publisher is a device of its own, and holds its true until it lets go."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from praxis_ros.inputs.margins import MarginTracker
from praxis_ros.inputs.reading import SECOND, Stream
from praxis_ros.settings.declaration import Guard


class StopMessage(NamedTuple):
    """A `std_msgs/Bool` and its origin. A bag keeps no origin, so all of its are one device's."""

    data: bool
    publisher: Hashable = None
    has_gone: Callable[[Hashable], bool] = lambda _: False  # of another publisher of the topic


@dataclass
class StopTopic:
    is_heartbeat: bool = False
    holders: dict[Hashable, str] = field(default_factory=dict)  # why, by publisher
    heard: int | None = None  # a heartbeat's last message
    # Each publisher's last message, and whether it had sent one before. A single one is no beat.
    beats: dict[Hashable, tuple[int, bool]] = field(default_factory=dict)


class StopTopics:
    """The node keeps one for its whole life, so that cleanup forgets no true."""

    def __init__(self, guard: Guard, resolve: Callable[[str], str]) -> None:
        self.topics: dict[str, StopTopic] = {}
        self.margins = MarginTracker()
        self._unread: str | None = None  # a true that a false has already followed still stops
        self.follow(guard, resolve)

    def follow(self, guard: Guard, resolve: Callable[[str], str]) -> None:
        """Take new settings. A topic that they still name keeps what it has heard."""
        self._timeout = guard.heartbeat_timeout
        names = {resolve(guard.stop_topic): False}
        names |= {resolve(name): True for name in guard.heartbeat_topics}
        self.topics = {name: self.topics.get(name) or StopTopic() for name in names}
        for name, topic in self.topics.items():
            if topic.is_heartbeat != names[name]:
                self.topics[name] = StopTopic(names[name], topic.holders)

    def receive(self, name: str, message: Any, now: int) -> str | None:
        """The reason, if this message is a new stop and not the repeat of one."""
        topic = self.topics[name]
        data, publisher, has_gone = (
            message if isinstance(message, StopMessage) else StopMessage(bool(message.data))
        )
        if topic.is_heartbeat and now > 0:  # simulated time is 0 until the first `/clock`
            topic.heard, topic.beats[publisher] = now, (now, publisher in topic.beats)
        if not data:
            topic.holders.pop(publisher, None)
            topic.holders = {key: why for key, why in topic.holders.items() if not has_gone(key)}
            return None
        is_new = publisher not in topic.holders
        self._unread = topic.holders[publisher] = (
            f"{name} is true; publish false from the same device to release"
        )
        return self._unread if is_new else None

    def forget_released(self) -> None:
        self._unread = None

    def holding(self, now: int) -> str | None:
        """Why a tick at this time would stop."""
        reasons = [why for name in self.topics if (why := self.held(name, now))]
        return "; ".join(reasons) or self._unread

    def held(self, name: str, now: int) -> str | None:
        topic = self.topics[name]
        return self.silence(name, topic, now) or next(iter(topic.holders.values()), None)

    def read(self, now: int, streams: list[Stream]) -> str | None:
        """As `holding`, for a tick. A heartbeat that has never been heard is a missing input."""
        for name, topic in self.topics.items():
            if topic.is_heartbeat and topic.heard is None:
                streams.append(Stream(name, False, None))
        reason, self._unread = self.holding(now), None
        return reason

    def silence(self, name: str, topic: StopTopic, now: int) -> str | None:
        """A device that falls silent counts as true, so that another's beats cannot hide it."""
        if topic.heard is None:
            return None
        why = f"a heartbeat on {name} has been silent for over {self._timeout:g} s"
        why += " (guard.heartbeat_timeout). Check that device"

        def is_silent(heard: int) -> bool:
            seconds = max(now - heard, 0) / SECOND
            return self.margins.above("guard.heartbeat_timeout", seconds, self._timeout, name)

        for publisher, (heard, repeats) in list(topic.beats.items()):
            topic.beats[publisher] = min(heard, now), repeats  # the clock may have gone back
            if repeats and is_silent(heard):
                self._unread = topic.holders.setdefault(publisher, why)
            if (now - heard) / SECOND > self._timeout:
                del topic.beats[publisher]
        topic.heard = min(topic.heard, now)
        return why if is_silent(topic.heard) else None
