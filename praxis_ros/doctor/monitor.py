"""Passes a source's messages through the node's own inputs and guard, and keeps what they show."""

from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from praxis_ros.bags import Message
from praxis_ros.control import Cause, Stop
from praxis_ros.control.input_guard import InputGuard
from praxis_ros.doctor.topic_source import TopicSource
from praxis_ros.inputs import SECOND, Frame, Inputs, Kind, Reading, Values
from praxis_ros.inputs.reading import Damaged, OtherPublisher
from praxis_ros.replay.sources import tick_through
from praxis_ros.settings import Settings

MAX_FAULTS = 20
MAX_JOINTS = 256
SETTLING_TICKS = 15  # cameras open with dark frames, and one topic's joints come in parts


@dataclass
class Traffic:
    """One topic's messages."""

    first: int
    last: int
    newest: Any
    count: int = 0
    longest_gap: int = 0
    stamp: int = 0
    backward_stamps: int = 0
    total_delay: int = 0  # from stamps to arrivals

    def add(self, time: int, message: Any) -> None:
        self.longest_gap = max(self.longest_gap, time - self.last)
        self.count, self.last, self.newest = self.count + 1, time, message
        if hasattr(message, "header"):
            stamp = message.header.stamp.sec * SECOND + message.header.stamp.nanosec
            self.backward_stamps += stamp < self.stamp
            self.stamp, self.total_delay = stamp, self.total_delay + time - stamp

    @property
    def rate_hz(self) -> float:
        return (self.count - 1) * SECOND / (self.last - self.first) if self.last > self.first else 0


@dataclass
class FaultCount:
    stop: Stop  # the first of its kind
    seconds: float  # when
    ticks: int = 0


class JointRanges:
    """The lowest and highest position of each joint, by topic, in the order first received."""

    def __init__(self) -> None:
        self.by_topic: dict[str, dict[str, tuple[float, float]]] = {}
        self.starts: dict[tuple[str, str], float] = {}  # the first position, by topic and joint
        self._with_efforts: set[str] = set()

    def add(self, topic: str, message: Any) -> None:
        ranges = self.by_topic.setdefault(topic, {})
        for name, value in zip(message.name, message.position, strict=False):
            if (name in ranges or len(ranges) < MAX_JOINTS) and abs(value) < float("inf"):
                low, high = ranges.get(name, (value, value))
                ranges[name] = float(min(low, value)), float(max(high, value))
                self.starts.setdefault((topic, name), float(value))
        if topic not in self._with_efforts and any(message.effort):
            self._with_efforts.add(topic)

    def holds_only_efforts(self, topic: str) -> bool:
        """Franka's topic of external torques has the arm's names, and zeros for positions."""
        spans = list(self.by_topic[topic].values())
        return topic in self._with_efforts and len(spans) > 2 and not np.any(spans)

    def merged(self) -> dict[str, tuple[float, float]]:
        return {name: span for ranges in self.by_topic.values() for name, span in ranges.items()}


class InputMonitor:
    def __init__(self, settings: Settings, inputs: Inputs) -> None:
        self.traffic: dict[str, Traffic] = {}
        self.joints = JointRanges()
        self.unused_joints = JointRanges()  # of topics that the config does not name
        self.faults: dict[tuple[Hashable, Cause], FaultCount] = {}
        self.frames: dict[str, Frame] = {}
        self.state: Values | None = None  # the first one
        self.last: Reading | None = None
        self.ticks = 0
        self._settings, self._inputs = settings, inputs
        self._guard = InputGuard(settings.guard)
        self._start = self._now = 0

    def run(self, source: TopicSource, topics: Mapping[str, Kind]) -> None:
        messages = self._counted(source.listen(topics, self._settings.use_sim_time), topics)
        # Ticks begin with the first message, so that one silent topic does not hide the others.
        for now, reading, _ in tick_through(messages, self._inputs, (), lambda item: item.value):
            self._add(now, reading)
        end = max((traffic.last for traffic in self.traffic.values()), default=0)
        if end > self._now:
            self._add(end, self._inputs.read(end))

    def _counted(
        self, messages: Iterator[Message], topics: Mapping[str, Kind]
    ) -> Iterator[Message]:
        for message in messages:
            time, topic, value = message
            is_valid = not isinstance(value, Damaged | OtherPublisher)
            if topic not in self._inputs.topics:
                if is_valid:
                    self.unused_joints.add(topic, value)
                continue
            if not is_valid:
                yield message
                continue
            self.traffic.setdefault(topic, Traffic(time, time, value)).add(time, value)
            if topics[topic] is Kind.JOINTS:
                self.joints.add(topic, value)
            yield message

    def _add(self, now: int, reading: Reading) -> None:
        if not self.ticks:
            self._start = now
        self.ticks, self.last, self._now = self.ticks + 1, reading, now
        for view, frame in reading.frames.items():
            if self.ticks <= SETTLING_TICKS or view not in self.frames:
                self.frames[view] = frame
        if self.state is None and reading.state is not None and np.isfinite(reading.state).all():
            self.state = reading.state
        guard = self._guard
        stops = [guard.stop_topic(reading), guard.unusable(reading)]
        stops += [guard.state_not_finite(reading)]
        stops += [Stop.of(Cause.BAD_INPUT, problem) for problem in reading.more_problems]
        for stop in filter(None, [*stops, *guard.implausible(reading)]):
            self._count(now, stop, (stop.sources, stop.setting))
        for stream in reading.streams:  # by name, since one topic can hold several TF links
            if stream.stamp is not None and (fault := guard.check_stream(now, stream)):
                self._count(now, fault, stream.name)

    def _count(self, now: int, stop: Stop, subject: Hashable) -> None:
        key = (subject, stop.cause)
        if key in self.faults or len(self.faults) < MAX_FAULTS:
            self.faults.setdefault(key, FaultCount(stop, (now - self._start) / SECOND)).ticks += 1
