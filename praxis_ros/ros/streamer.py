"""Sends a spline to a forward controller faster than the ticks come."""

import sys
import threading
import time
from collections.abc import Callable

from praxis_ros.control import PERIOD
from praxis_ros.inputs import SECOND, Values
from praxis_ros.motion import spline
from praxis_ros.ros.process import set_realtime_priority


class Streamer:
    """A thread, so that a tick delays no point. It ends each spline at rest, and then is silent."""

    def __init__(self, rate_hz: float, now: Callable[[], int], priority: int) -> None:
        self._period, self._now = round(SECOND / rate_hz), now
        self._spline: tuple[Values, int, Callable[[int, Values], None]] | None = None
        self._changed, self._is_closed = threading.Condition(), False
        sys.setswitchinterval(0.001)  # s; by default another thread may keep Python's lock for 5 ms
        self._thread = threading.Thread(
            target=self._run, args=[priority], name="streamer", daemon=True
        )
        self._thread.start()

    def play(self, points: Values, start: int, send: Callable[[int, Values], None]) -> None:
        """Replace the spline. It begins at `start`, ns. `send` takes the time and the joints."""
        with self._changed:
            self._spline = points, start, send
            self._changed.notify_all()

    def finish(self, timeout: float) -> None:
        """Wait for the braking to end, and send nothing more."""
        with self._changed:
            self._changed.wait_for(lambda: self._spline is None, timeout)
            self._spline = None

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()
        self._thread.join()

    def _run(self, priority: int) -> None:
        set_realtime_priority(priority)  # as the ticks, or a busy machine makes the points late
        due = 0.0
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._spline is not None or self._is_closed)
                if self._spline is None or self._is_closed:
                    return
                (points, start, send), now = self._spline, self._now()
                ticks = (now + self._period - start) / PERIOD
                if now >= start - PERIOD:  # else the clock has gone back
                    send(now, spline.sample(points, ticks)[0])
                if now < start - PERIOD or ticks >= len(points) - 3:
                    self._spline = None
                    self._changed.notify_all()
            due = max(due + self._period / SECOND, time.monotonic() + self._period / SECOND / 2)
            time.sleep(max(due - time.monotonic(), 0))
