"""Times operations with CUDA events inside the schedules' graphs, as they run in a real chunk."""

import weakref
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import c_void_p

from praxis_ros.runtime.driver import Driver


class Stopwatch:
    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._laps: dict[str, list[tuple[str, c_void_p, c_void_p]]] = defaultdict(list)
        self.ran: set[str] = set()  # schedules

    @contextmanager
    def lap(self, schedule: str, key: str, stream: int) -> Iterator[None]:
        """Times the launches that `stream` captures inside this block."""
        start = self._mark(stream)
        yield
        self._laps[schedule].append((key, start, self._mark(stream)))

    def milliseconds(self) -> dict[str, float]:
        """For each key, summed over the last run of each schedule. The GPU must be done."""
        totals: dict[str, float] = defaultdict(float)
        for key, start, stop in (lap for schedule in self.ran for lap in self._laps[schedule]):
            totals[key] += self._driver.milliseconds_between(start, stop)
        return totals

    def _mark(self, stream: int) -> c_void_p:
        event = self._driver.capture_event(stream)
        weakref.finalize(self, self._driver.destroy_event, event).atexit = False
        return event
