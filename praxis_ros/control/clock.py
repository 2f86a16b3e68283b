"""The 15 Hz grid that observations and commands share. Times are nanoseconds."""

from praxis_ros.inputs import SECOND

RATE_HZ = 15
PERIOD = -(-SECOND // RATE_HZ)  # rounded up


def tick_time(start: int, number: int) -> int:
    return start + number * PERIOD


class TickClock:
    """Places each tick on the grid, to tell how late it is and how many were missed before it."""

    def __init__(self) -> None:
        self._last: int | None = None
        self._due = 0
        self.gap = PERIOD  # since the tick before
        self.missed = 0
        self.lateness = 0
        self.earliness = 0  # of an extra tick, and of the tick after it

    def advance(self, now: int, max_gap: int) -> None:
        self.gap = PERIOD if self._last is None else now - self._last
        if self._last is None or not 0 <= self.gap <= max_gap:
            self._due = now
        self.earliness = max(self._due - now, 0)
        # A regular tick is never early, so one that seems to be shows where the grid really lies.
        self.missed, self.lateness = divmod(max(now - self._due, 0), PERIOD)
        self._due = now - self.lateness + PERIOD
        self._last = now


class SteadyClock:
    """Follows a clock, but carries on by one period when it goes back, as a looping bag's does."""

    def __init__(self) -> None:
        self._offset = 0
        self._last = -1

    def __call__(self, time: int) -> int:
        if time + self._offset <= self._last:
            self._offset = self._last + PERIOD - time
        self._last = time + self._offset
        return self._last
