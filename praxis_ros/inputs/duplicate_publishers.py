"""Tells from one stream's values that two publishers take turns on it.

Neither a bag nor rclpy says who sent a message. But the slower of two publishers shows as single
samples that lie off the other's course, each time to the same side. No real motion does that.
"""

import math
from collections import deque
from collections.abc import Sequence

from praxis_ros.inputs.reading import SECOND

WINDOW = 3 * SECOND // 2  # a rival at 1 Hz is seen twice in it
LIKENESS = 0.35  # two points are alike within this part of a sample's distance from the course


class Turns:
    """One odd sample may be a glitch or a restarted driver. Two within `WINDOW` are a rival."""

    def __init__(self, gap: float, speed: float = 0.0) -> None:
        self._gap = gap  # smaller differences are noise
        self._speed = speed  # the most that the values change in a second
        self._newest: Sequence[float] | None = None
        self._samples: deque[Sequence[float]] = deque(maxlen=3)
        self._strays: deque[tuple[int, list[float]]] = deque(maxlen=4)  # when, and how far off
        self._until = -1

    def seen(self, now: int) -> bool:
        return now <= self._until

    def add(self, sample: Sequence[float], now: int, late: int = 0) -> None:
        """A sample that is `late` counts only if it cannot be an earlier one of the same motion."""
        if not late or self._newest is None:
            self._newest = sample
        elif math.dist(sample, self._newest) <= self._speed * late / SECOND:
            return
        self._samples.append(sample)
        if len(self._samples) < 3:
            return
        before, middle, after = self._samples
        away = min(math.dist(before, middle), math.dist(middle, after))
        if away > self._gap and math.dist(before, after) < LIKENESS * away:
            offset = [b - (a + c) / 2 for a, b, c in zip(before, middle, after, strict=True)]
            self.add_stray(now, offset, LIKENESS * away)

    def add_stray(self, now: int, offset: Sequence[float] = (), within: float = 0.0) -> None:
        """Without an offset: a message that something else shows to be another publisher's."""
        for time, other in self._strays:
            alike = len(other) == len(offset) and math.dist(offset, other) <= within
            if alike and now - time <= WINDOW:
                self._until = now + WINDOW
        self._strays.append((now, list(offset)))


def rival_message(topic: str, what: str) -> str:
    return (
        f"{topic}: two publishers take turns on {what}. Stop one of them; "
        "`ros2 topic info --verbose` names both (guard.check_sources)"
    )
