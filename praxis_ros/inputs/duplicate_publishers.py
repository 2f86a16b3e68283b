"""Detects, from a stream's values, that two publishers alternate on it.

Neither a bag nor rclpy says who sent a message. But the slower publisher's messages show as single
outliers from the faster one's trajectory, each with a similar offset. No real motion does that.
"""

import math
from collections import deque
from collections.abc import Sequence

from praxis_ros.inputs.faults import InputCheck, InputFault, InputSource, implausible
from praxis_ros.inputs.reading import SECOND

WINDOW = 3 * SECOND // 2  # holds two messages of a second publisher at 1 Hz
TOLERANCE = 0.35  # two points count as equal within this fraction of the outlier's offset
PAIR_TOLERANCE = 0.1  # the same for two outliers in a row, as publishers at one rate can give


class DuplicatePublisherDetector:
    """One outlier may be a glitch or a restarted driver. Two within `WINDOW` are a publisher."""

    def __init__(self, min_offset: float, max_speed: float = 0.0) -> None:
        self._min_offset = min_offset  # smaller differences are noise
        self._max_speed = max_speed  # the most that the values change in a second
        self._newest: Sequence[float] | None = None
        self._samples: deque[Sequence[float]] = deque(maxlen=4)
        self._outliers: deque[tuple[int, list[float]]] = deque(maxlen=4)  # time and offset
        self._detected_until = -1

    def detected(self, now: int) -> bool:
        return now <= self._detected_until

    def add(self, sample: Sequence[float], now: int, late: int = 0) -> None:
        """A sample that is `late` (ns) is ignored if it could be an earlier part of the motion."""
        if not late or self._newest is None:
            self._newest = sample
        elif math.dist(sample, self._newest) <= self._max_speed * late / SECOND:
            return
        self._samples.append(sample)
        if len(self._samples) < 3:
            return
        *earlier, before, middle, after = self._samples
        away, tolerance = math.dist(middle, after), TOLERANCE
        if earlier and math.dist(before, middle) < PAIR_TOLERANCE * away:
            before, tolerance = earlier[0], PAIR_TOLERANCE
        away = min(math.dist(before, middle), away)
        if away > self._min_offset and math.dist(before, after) < tolerance * away:
            offset = [b - (a + c) / 2 for a, b, c in zip(before, middle, after, strict=True)]
            self.add_outlier(now, offset, TOLERANCE * away)

    def add_outlier(self, now: int, offset: Sequence[float] = (), within: float = 0.0) -> None:
        """Give no offset for a message whose format or sequence number marks it as an outlier."""
        for time, other in self._outliers:
            is_similar = len(other) == len(offset) and math.dist(offset, other) <= within
            if is_similar and now - time <= WINDOW:
                self._detected_until = now + WINDOW
        self._outliers.append((now, list(offset)))


def duplicate_publisher(
    group: str, source: InputSource, what: str, check: InputCheck = InputCheck.DUPLICATE_PUBLISHER
) -> InputFault:
    message = f"{source.label}: two publishers take turns on {what}"
    fix = "Stop one of them; `ros2 topic info --verbose` names both"
    return implausible(check, group, source.topics, message, fix)
