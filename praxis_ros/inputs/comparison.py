"""Compares two sources of the same quantity, either of which may lag."""

from collections import deque
from collections.abc import Callable, Sequence

from praxis_ros.inputs.reading import SECOND

LAG = 3 * SECOND // 10  # a node that merges topics gives old values new stamps
MARGIN_TIME = SECOND // 15  # an operator's fastest motion covers about a margin in this time


class SourceComparison[Value]:
    """The sources may differ by the margins, and by as far as either has moved within `LAG`."""

    def __init__(
        self, gaps: Callable[[Value, Value], Sequence[float]], margins: Sequence[float]
    ) -> None:
        self._gaps, self._margins = gaps, margins
        self._history: deque[tuple[int, Value, Value]] = deque(maxlen=16)

    def reset(self) -> None:
        """Call after a jump, so that the jump does not count as motion and widen the tolerance."""
        self._history.clear()

    def differ(self, now: int, one: Value, other: Value, skew: int) -> bool:
        """`skew` is the time between the two measurements."""
        history = self._history
        history.append((now, one, other))
        while now - history[0][0] > LAG:
            history.popleft()
        gaps = self._gaps(one, other)
        if not any(gap > margin for gap, margin in zip(gaps, self._margins, strict=True)):
            return False
        moves = [self._gaps(past, one) for _, past, _ in history]
        moves += [self._gaps(past, other) for _, _, past in history]
        unseen = max(abs(skew) - (now - history[0][0]), 0)  # from before the history begins
        return any(
            gap > margin * (1 + unseen / MARGIN_TIME) + max(moved)
            for gap, margin, *moved in zip(gaps, self._margins, *moves, strict=True)
        )
