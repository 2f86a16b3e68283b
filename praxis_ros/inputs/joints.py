"""Joint positions by name, from `JointState` messages in any order, with extras or in parts."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from praxis_ros.inputs.comparison import SourceComparison
from praxis_ros.inputs.duplicate_publishers import DuplicatePublisherDetector, duplicate_publisher
from praxis_ros.inputs.faults import (
    InputCheck,
    InputError,
    InputFault,
    InputSource,
    damaged,
    implausible,
)
from praxis_ros.inputs.newest import NewestMessage
from praxis_ros.inputs.reading import SECOND, Stream
from praxis_ros.settings.declaration import ArmSettings, Guard

MAX_SOURCES = 64
MAX_TURNS = 10**6  # unwrapping a larger reading would cost later ones their precision
# How far two publishers must differ. A gripper's figures are fractions of its travel.
DUPLICATE_ANGLE, DUPLICATE_CLOSURE = 0.05, 0.25
SOURCES_ANGLE, SOURCES_CLOSURE = 0.1, 0.15
MAX_SPEED = 5.0  # rad/s or travels/s


class _JointSource:
    """The messages of one topic that name the same joints."""

    def __init__(self, topic: str, use_stamps: bool) -> None:
        self.topic, self.newest = topic, NewestMessage(use_stamps)
        self.positions: dict[str, float] = {}  # of this arm's joints; NaN if the message is damaged
        self.damage: InputError | None = None
        self.duplicates = {
            InputCheck.DUPLICATE_PUBLISHER: DuplicatePublisherDetector(DUPLICATE_ANGLE, MAX_SPEED),
            InputCheck.DUPLICATE_GRIPPER_PUBLISHER: DuplicatePublisherDetector(
                DUPLICATE_CLOSURE, MAX_SPEED
            ),
        }


class JointInput:
    def __init__(
        self,
        group: str,
        arm: ArmSettings,
        topics: Sequence[str],
        needed: Sequence[str],
        guard: Guard,
    ) -> None:
        """The arm's joints that are not `needed` are kept if they come, for comparisons."""
        self._arm, self._topics, self._needed, self._guard = arm, topics, needed, guard
        self._group, self._names = group, (*arm.joints, arm.gripper.joint)
        self._travel = abs(arm.gripper.closed - arm.gripper.open)
        # The last angle of each joint whose driver may wrap it, as Kinova's does at half a turn.
        self.continuous: dict[str, float] = {}
        self.clear()

    def follow(self, guard: Guard) -> None:
        self._guard = guard

    def clear(self) -> None:
        # By topic and joint names, the least recently received first.
        self._sources: dict[tuple[str, frozenset[str]], _JointSource] = {}
        self._comparisons: dict[str, SourceComparison[float]] = {}
        self._damage: InputError | None = None  # of any message since the last read
        self._nameless: dict[str, int] = {}  # by topic: positions in its last message, if unnamed

    def receive(self, topic: str, message: Any, now: int) -> None:
        names, values = list(message.name), message.position
        if not len(values):  # velocities or efforts only
            return
        if not any(names):
            self._receive_nameless(topic, len(values))
            return
        self._nameless.pop(topic, None)
        key = (topic, frozenset(names))
        source = self._sources.pop(key, None) or _JointSource(topic, self._guard.use_stamps)
        self._sources[key] = source
        if len(self._sources) > MAX_SOURCES:
            del self._sources[next(iter(self._sources))]

        ours = [name for name in self._names if name in key[1]]
        if damage := self._damage_of(topic, names, values, len(key[1]) < len(names)):
            positions = dict.fromkeys(ours, math.nan)
            if not key[1].isdisjoint(self._needed) and self._guard.check_damage:
                self._damage = damage
        else:
            positions = {name: float(values[names.index(name)]) for name in ours}
            self._unwrap(positions)
        late = source.newest.offer(message, now)
        if not damage:
            self._detect_duplicates(source, positions, late, now)
        if not late:
            source.positions, source.damage = positions, damage

    def read(self, streams: list[Stream]) -> tuple[dict[str, float], int] | None:
        """Each needed joint's newest position, and the arm's time. None if one is missing."""
        names, positions, times = self._needed, dict[str, float](), []
        damage, self._damage = self._damage, None
        for source in self._newest_first():
            found = [name for name in names if name in source.positions and name not in positions]
            if not found:
                continue
            name = source.topic if len(found) == len(names) else _part(source.topic, found)
            stream = source.newest.stream(name, source.topic)
            is_gripper = found == [self._arm.gripper.joint]
            streams.append(stream._replace(is_gripper=is_gripper, group=self._group))
            damage = damage or source.damage
            positions.update((name, source.positions[name]) for name in found)
            if not is_gripper:  # a slow gripper says nothing of the arm's speed
                times.append(source.newest.time)
        missing = [name for name in names if name not in positions]
        if missing and self._nameless:
            damage = damage or _nameless(*next(iter(self._nameless.items())))
        if damage:
            raise damage.with_traceback(None)  # it may be raised at every tick
        if not missing:
            return positions, min(times, default=0)
        place = " or ".join(self._topics)
        received = sorted({name for _, names in self._sources for name in names})
        if received:
            place = f"{', '.join(missing)} on {place} (it has {', '.join(received[:24])})"
        streams.append(Stream(place, False, None, topics=tuple(self._topics)))
        return None

    def fresh_arm(self, now: int) -> tuple[list[float], int] | None:
        """The arm's joints and the oldest's time, if all are fresh and finite."""
        positions, oldest = dict[str, float](), now
        for source in self._fresh(now):
            if any(name in source.positions and name not in positions for name in self._arm.joints):
                positions, oldest = source.positions | positions, source.newest.time
        joints = [positions.get(name, math.nan) for name in self._arm.joints]
        return (joints, oldest) if all(map(math.isfinite, joints)) else None

    def reset_comparisons(self) -> None:
        for comparison in self._comparisons.values():
            comparison.reset()

    def faults(self, now: int) -> Iterator[InputFault]:
        for source in self._sources.values():
            for check, detector in source.duplicates.items():
                if detector.detected(now):
                    is_arm = check is InputCheck.DUPLICATE_PUBLISHER
                    what = "the arm's joints" if is_arm else self._arm.gripper.joint
                    yield self._duplicate(check, source.topic, what)
        fresh = self._fresh(now)
        if len(fresh) > 1:
            found = [fault for name in self._needed if (fault := self._compare(name, fresh, now))]
            yield from found[:1]

    def _duplicate(self, check: InputCheck, topic: str, what: str) -> InputFault:
        return duplicate_publisher(self._group, InputSource(topic, (topic,)), what, check)

    def _unwrap(self, positions: dict[str, float]) -> None:
        for name, last in self.continuous.items():
            if abs(angle := positions.get(name, math.nan)) < MAX_TURNS * math.tau:
                turns = round((last - angle) / math.tau)
                self.continuous[name] = positions[name] = angle + turns * math.tau

    def _newest_first(self) -> list[_JointSource]:
        return sorted(self._sources.values(), key=lambda source: source.newest.time)[::-1]

    def _fresh(self, now: int) -> list[_JointSource]:
        oldest = now - self._guard.max_state_age * SECOND
        return [s for s in self._newest_first() if s.newest.time >= oldest and not s.damage]

    def _compare(self, name: str, fresh: list[_JointSource], now: int) -> InputFault | None:
        sources = [source for source in fresh if name in source.positions]
        if len(sources) < 2:
            return None
        # By value, so that it does not matter which of them happens to be the newer.
        low, *_, high = sorted(sources, key=lambda source: source.positions[name])
        if name not in self._comparisons:
            is_gripper = name == self._arm.gripper.joint
            margin = SOURCES_CLOSURE * self._travel if is_gripper else SOURCES_ANGLE
            self._comparisons[name] = SourceComparison[float](lambda a, b: [abs(a - b)], [margin])
        one, other = low.positions[name], high.positions[name]
        if not self._comparisons[name].differ(now, one, other, low.newest.time - high.newest.time):
            return None
        check = InputCheck.DISAGREEMENT
        if low.topic == high.topic:
            return self._duplicate(check, low.topic, f"{name}, at {one:.3g} and {other:.3g}")
        text = f"{name} is {one:.3g} on {low.topic} and {other:.3g} on {high.topic}"
        fix = "Keep only the driver's own topics in joint_topics: a merged one may hold old values"
        return implausible(check, self._group, (low.topic, high.topic), text, fix)

    def _detect_duplicates(
        self, source: _JointSource, positions: dict[str, float], late: int, now: int
    ) -> None:
        groups = (
            (InputCheck.DUPLICATE_PUBLISHER, self._needed[:-1], 1.0),
            (InputCheck.DUPLICATE_GRIPPER_PUBLISHER, self._needed[-1:], self._travel),
        )
        for check, group, unit in groups:
            sample = [positions[name] / unit for name in group if name in positions]
            source.duplicates[check].add(sample, now, late)

    def _damage_of(
        self, topic: str, names: list[str], values: Any, repeats: bool
    ) -> InputError | None:
        if len(values) != len(names):
            text = f"{topic}: a message has {len(names)} names and {len(values)} positions"
            return InputError(text, "Check the arm's driver", topic)
        for name in self._needed if repeats and self._guard.check_damage else ():
            if names.count(name) > 1:
                text = f"{topic}: a message names {name} twice"
                return damaged(text, "Give each joint a name of its own", topic)
        return None

    def _receive_nameless(self, topic: str, count: int) -> None:
        """A message without names is this arm's, and damaged, if it has as many positions."""
        self._nameless[topic] = count
        for (place, names), source in self._sources.items():
            ours = place == topic and not names.isdisjoint(self._needed)
            if ours and len(source.newest.message.position) == count and self._guard.check_damage:
                self._damage = _nameless(topic, count)


def _nameless(topic: str, count: int) -> InputError:
    text = f"{topic}: messages come with {count} positions and no names"
    return InputError(text, "Make the driver fill in `name`", topic)


def _part(topic: str, joints: list[str]) -> str:
    return f"{topic} ({joints[0]}{', ...' if len(joints) > 1 else ''})"
