"""Decides, tick by tick, when to observe, when to ask for a chunk and which row to play."""

from collections import deque
from typing import NamedTuple

import numpy as np

from praxis_ros.control.blend import blend
from praxis_ros.control.clock import RATE_HZ
from praxis_ros.control.events import Action
from praxis_ros.inputs import Values
from praxis_ros.settings import Settings

CHUNK_ROWS = 24
# A chunk loses its first rows to its own round trip, and the rest must outlast the next one.
MAX_OVERLAP_TICKS = CHUNK_ROWS // 2
ROUND_TRIPS_KEPT = 5


def request_stride(settings: Settings) -> int:
    """The rows from one request to the next, which is what a shared policy must plan for."""
    return settings.schedule.stride if settings.schedule.mode == "overlap" else CHUNK_ROWS


class Step(NamedTuple):
    observe: bool
    ticks_left: int | None  # observations after this one until the next request
    request: bool
    action: Action | None


class Scheduler:
    """One episode. It plays one row a tick: a missed tick delays rows and never bursts them."""

    def __init__(self, settings: Settings) -> None:
        self._rig = settings.rig
        self._stride = settings.schedule.stride
        self._row_seconds = settings.schedule.slowdown / RATE_HZ
        self._wants_overlap = settings.schedule.mode == "overlap"
        self.fallback: str | None = None  # why overlap was asked for and is not in use
        self._round_trips: deque[int] = deque(maxlen=ROUND_TRIPS_KEPT)  # in ticks
        self._rows: Values = np.empty((0, len(self._rig.value_names)))
        self._chunk = 0
        self._next_row = 0
        self._request_row = 0
        self._waited: int | None = None  # ticks since the open request, if there is one
        self._asked_at_row = 0

    @property
    def overlapping(self) -> bool:
        return self._wants_overlap and self.fallback is None

    def accept(self, chunk: int, rows: Values) -> Values | None:
        """Take the answer to the open request. Returns the rows now to be played, if any."""
        assert self._waited is not None
        waited, self._waited = self._waited, None
        self._round_trips.append(waited)
        delay = max(self._round_trips)
        plan = self._rows[self._asked_at_row :]  # from the row that ran at the observation
        if len(plan) == 0:
            first_row = 0
        elif waited <= len(plan) and waited < len(rows):
            # Rows whose time has passed are dropped. The prefix always covers them.
            prefix = max(waited, min(delay, CHUNK_ROWS - self._stride))
            rows, first_row = blend(self._rig, plan, rows, prefix), waited
        else:
            # The arm has moved and come to rest since this chunk's observation. Ask afresh.
            self._fall_back(waited)
            self._request_row = self._next_row
            return None
        if delay > MAX_OVERLAP_TICKS:
            self._fall_back(delay)
        else:
            self.fallback = None
        self._rows, self._chunk, self._next_row = rows, chunk, first_row
        self._request_row = len(rows)
        if self.overlapping:
            # Ask before the stride if the rows left would not outlast the round trip by a tick.
            self._request_row = max(first_row, min(self._stride, len(rows) - delay - 1))
        return rows[first_row:]

    def step(self) -> Step:
        row, playing = self._next_row, self._next_row < len(self._rows)
        request = self._waited is None and row >= self._request_row
        if request:
            self._waited, self._asked_at_row = 0, row
        elif self._waited is not None and not playing:
            ran_out = self._asked_at_row < len(self._rows)
            if self.overlapping and (ran_out or self._waited >= MAX_OVERLAP_TICKS):
                self._fall_back(self._waited + 1)
        # Synchronous play keeps the wait out of the history: row 0 has the request's observation.
        observe = request or self.overlapping or (playing and row > 0)
        ticks_left = self._request_row - row if self._waited is None else None
        if self._waited is not None:
            self._waited += 1
        if not playing:
            return Step(observe, ticks_left, request, None)
        self._next_row += 1
        return Step(observe, ticks_left, request, Action(self._rows[row], self._chunk, row))

    def _fall_back(self, ticks: int) -> None:
        if self._wants_overlap:
            reason = (
                f"overlap needs {MAX_OVERLAP_TICKS * self._row_seconds:.1f} s or less"
                if ticks > MAX_OVERLAP_TICKS
                else "the playing chunk ran out"
            )
            self.fallback = (
                f"a chunk took {ticks * self._row_seconds:.2f} s or more and {reason}; "
                "playing synchronously until chunks are quick enough"
            )
