"""The stop topics. Each publisher's `true` latches until that publisher sends `false`."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from praxis_ros.inputs.faults import InputCheck, InputFault
from praxis_ros.inputs.margins import MarginTracker
from praxis_ros.inputs.reading import SECOND, Damaged, Stream
from praxis_ros.settings.declaration import Guard

SILENCE = "guard.heartbeat_timeout"


class StopMessage(NamedTuple):
    """A `std_msgs/Bool` and its publisher. A bag stores none, so it counts as one publisher."""

    data: bool | None  # None: it cannot be read, which counts as `true`
    publisher: Hashable = None
    has_gone: Callable[[Hashable], bool] = lambda _: False  # whether another publisher has left


class WrongType(NamedTuple):
    """Says that a topic has a publisher of this type, or with None that it no longer has."""

    type: str | None = None


@dataclass
class StopTopic:
    is_heartbeat: bool = False
    holders: dict[Hashable, InputFault] = field(default_factory=dict)  # latched stops by publisher
    wrong_type: InputFault | None = None
    heard: int | None = None  # the time of the last heartbeat from any publisher
    # By publisher: the time of its last message, and whether that was at least its second.
    # A publisher's heartbeat is monitored from its second message on.
    beats: dict[Hashable, tuple[int, bool]] = field(default_factory=dict)


class StopTopics:
    """The node keeps one for its whole life, so that latched stops survive a cleanup."""

    def __init__(self, guard: Guard, resolve: Callable[[str], str]) -> None:
        self.topics: dict[str, StopTopic] = {}
        self.margins = MarginTracker()
        self._unread: InputFault | None = None  # stops the next tick even if it was released since
        self.follow(guard, resolve)

    def follow(self, guard: Guard, resolve: Callable[[str], str]) -> None:
        """Apply new settings. A topic that they still name keeps its latched stops."""
        self._timeout = guard.heartbeat_timeout
        names = {resolve(guard.stop_topic): False}
        names |= {resolve(name): True for name in guard.heartbeat_topics}
        self.topics = {name: self.topics.get(name) or StopTopic() for name in names}
        for name, topic in self.topics.items():
            if topic.is_heartbeat != names[name]:
                self.topics[name] = StopTopic(names[name], topic.holders, topic.wrong_type)

    def receive(self, name: str, message: Any, now: int) -> InputFault | None:
        """The fault, if this message latches a stop. None for `false` and a repeated `true`."""
        topic = self.topics[name]
        setting = "guard.heartbeat_topics" if topic.is_heartbeat else "guard.stop_topic"
        fault = InputFault(InputCheck.STOP_TOPIC, "", "", (name,), setting)
        if isinstance(message, WrongType):
            text = f"{name} has a publisher of {message.type}, whose stops cannot be heard"
            fault = fault._replace(message=text, fix="Have it publish std_msgs/Bool, or end it")
            topic.wrong_type = fault if message.type else None
            self._unread = topic.wrong_type or self._unread
            return topic.wrong_type
        if not isinstance(message, StopMessage):
            message = StopMessage(None if isinstance(message, Damaged) else bool(message.data))
        data, publisher, has_gone = message
        if topic.is_heartbeat and now > 0:  # simulated time is 0 until the first `/clock`
            held = topic.holders.get(publisher)
            is_back = held is not None and held.setting == SILENCE  # so this is not its first
            topic.heard, topic.beats[publisher] = now, (now, is_back or publisher in topic.beats)
        if data is False:
            topic.holders.pop(publisher, None)
            topic.holders = {
                key: fault for key, fault in topic.holders.items() if not has_gone(key)
            }
            return None
        is_new = publisher not in topic.holders
        what = "is true" if data else "had a message that is no std_msgs/Bool"
        text = f"{name} {what}; publish false from the same device to release"
        self._unread = topic.holders[publisher] = fault._replace(message=text)
        return self._unread if is_new else None

    def forget_released(self) -> None:
        self._unread = None

    def holding(self, now: int) -> InputFault | None:
        """Why a tick at this time would stop: the faults of all stop topics, as one."""
        faults = [fault for name in self.topics if (fault := self.held(name, now))]
        if not faults:
            return self._unread
        *others, last = faults
        return last._replace(
            message="; ".join([*map(str, others), last.message]),
            sources=tuple(topic for fault in faults for topic in fault.sources),
        )

    def held(self, name: str, now: int) -> InputFault | None:
        topic = self.topics[name]
        silence = self.silence(name, topic, now)
        return topic.wrong_type or silence or next(iter(topic.holders.values()), None)

    def read(self, now: int, streams: list[Stream]) -> InputFault | None:
        """As `holding`, for a tick. A heartbeat that has never arrived is a missing input."""
        for name, topic in self.topics.items():
            if topic.is_heartbeat and topic.heard is None:
                streams.append(Stream(name, False, None, topics=(name,)))
        reason, self._unread = self.holding(now), None
        return reason

    def silence(self, name: str, topic: StopTopic, now: int) -> InputFault | None:
        """A publisher that times out latches a stop, so that another's heartbeat cannot hide it."""
        if topic.heard is None:
            return None
        setting = SILENCE
        text = f"a heartbeat on {name} has been silent for over {self._timeout:g} s ({setting})"
        fault = InputFault(InputCheck.STOP_TOPIC, "", text, (name,), setting, "Check that device")

        def is_silent(heard: int) -> bool:
            seconds = max(now - heard, 0) / SECOND
            return self.margins.above(setting, seconds, self._timeout, name)

        for publisher, (heard, repeats) in list(topic.beats.items()):
            topic.beats[publisher] = min(heard, now), repeats  # the clock may have gone back
            if repeats and is_silent(heard):
                self._unread = topic.holders.setdefault(publisher, fault)
            if (now - heard) / SECOND > self._timeout:
                del topic.beats[publisher]
        topic.heard = min(topic.heard, now)
        return fault if is_silent(topic.heard) else None
