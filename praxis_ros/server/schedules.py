"""When a session of Runway's protocol predicts, and from which history.

`read` runs on any thread, and `step` on the policy's. `step` returns rows in the client's frame.
"""

import math
from collections import deque
from itertools import cycle
from typing import Any, NamedTuple

import numpy as np

from praxis_ros.bundle.manifest import PolicySettings
from praxis_ros.control.blend import blend
from praxis_ros.control.scheduler import CHUNK_ROWS, ROUND_TRIPS_KEPT
from praxis_ros.errors import PraxisError
from praxis_ros.inference.session import ServablePolicy
from praxis_ros.inputs import Frame, Values
from praxis_ros.policy.canvas import Canvas
from praxis_ros.rigs import get_rig, pose, yam
from praxis_ros.runtime.network import history_ticks
from praxis_ros.server import wire
from praxis_ros.server.embodiments import VIEW_KEYS, Embodiment, Fields, first_of
from praxis_ros.server.query import Query

PLAN_KEY = "action_prefix"
REPORT_TICKS = 15  # after a chunk's end, stop waiting for the client to report its start
# YAM's reach, in the rig's world frame (m), as Runway's server has it.
YAM_BASES = tuple(yam.BASES.values())
YAM_TOOL_LENGTH, YAM_SHOULDER_OUT, YAM_SHOULDER_UP = 0.1347, 0.02, 0.104


class DecodedObservation(NamedTuple):
    fields: Fields
    ticks: list[dict[str, Frame]]  # the tiles of each, oldest first
    state: Values  # of the last tick; the network reads no earlier one
    resets: bool


class OffboardSchedule:
    def __init__(
        self, policy: ServablePolicy, settings: PolicySettings, query: Query, arms: Embodiment
    ) -> None:
        self._policy, self._settings, self._query, self._arms = policy, settings, query, arms
        self._canvas = Canvas(settings)
        self._window = history_ticks(settings.max_context_chunks)
        self._chunks = 0

    def _read(self, observation: Fields, earlier: int) -> DecodedObservation:
        """Decodes the newest tick and `earlier` more, or the newest alone if a stack is shorter."""
        state = self._arms.state(observation)
        stacks = [wire.stack(*first_of(observation, VIEW_KEYS[v])) for v in self._settings.views]
        resets = bool(observation.get("reset_context") or observation.get("__reset_context__"))
        count = 1 if resets or min(map(len, stacks)) <= earlier else earlier + 1
        frames = wire.decoded([stack[tick] for tick in range(-count, 0) for stack in stacks])
        tiles = (np.array(self._canvas.tile(frame)) for frame in frames)
        ticks = [{view: next(tiles) for view in self._settings.views} for _ in range(count)]
        return DecodedObservation(observation, ticks, state, resets)

    def ticks_left(self, sample: DecodedObservation) -> int:
        """Before its `step`: the ticks from this sample to the next prediction."""
        return 0

    def _restart(self) -> None:
        self._policy.reset(self._query.sample_seed + self._chunks)

    def _predict(self) -> Values:
        limit = self._query.max_chunks_per_episode
        if limit is not None and self._chunks >= limit:
            raise PraxisError(f"max_chunks_per_episode={limit} reached")
        rows = np.asarray(self._policy.predict(), np.float64)
        self._chunks += 1
        if not np.isfinite(rows).all():
            raise PraxisError("the policy returned NaN or infinity")  # these clients have no guard
        return self._arms.to_client(rows)


class ChunkedSchedule(OffboardSchedule):
    """Version 1: each request brings the frames of the chunk that was just played."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._played = 0  # rows of the last chunk, if they may become history
        self._history: deque[dict[str, Frame]] = deque(maxlen=self._window)

    def read(self, observation: Fields) -> DecodedObservation:
        return self._read(observation, self._played)

    def step(self, sample: DecodedObservation) -> Values | None:
        *earlier, present = sample.ticks
        if not earlier:
            self._history.clear()
            self._restart()
        # Replay the whole window: the stack's first frame replaces the last request's newest.
        self._history.extend(earlier)
        for tiles in (*self._history, present):
            self._policy.observe(tiles, sample.state)
        rows = self._predict()
        self._played = len(rows) if self._window else 0
        return rows


class PeriodicSchedule(OffboardSchedule):
    """Version 2: the client sends every tick, and most replies have no rows."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._overlaps = self._query.schedule == "rtc"
        self._last: tuple[int, DecodedObservation] | None = None
        self._resets = True
        self._due: int | None = None  # the index of the next prediction; None: the next sample
        # The call id and sample index of a chunk whose start the client has yet to report.
        self._unreported: tuple[int, int] | None = None
        # Buffered until that report, because ticks spent waiting must stay out of the history.
        self._buffered: list[tuple[int, DecodedObservation]] = []
        self._calls: deque[int] = deque(maxlen=ROUND_TRIPS_KEPT)  # ids of calls that predicted
        self._delays: deque[int] = deque([0], maxlen=ROUND_TRIPS_KEPT)  # round trips, in ticks

    def read(self, observation: Fields) -> DecodedObservation:
        return self._read(observation, 0)

    def ticks_left(self, sample: DecodedObservation) -> int:
        index, at_once = sample.fields.get("sample_index"), sample.fields.get("replan_now")
        if self._due is None or sample.resets or at_once or not isinstance(index, int):
            return 0
        return min(max(self._due - index, 0), CHUNK_ROWS)

    def step(self, sample: DecodedObservation) -> Values | None:
        index, call = sample.fields.get("sample_index"), sample.fields.get("call_id")
        if not isinstance(index, int):
            raise PraxisError("a sample needs a whole number in sample_index")
        self._read_timings(sample.fields.get("call_timings") or [])
        self._resets |= sample.resets
        if self._resets or sample.fields.get("replan_now"):
            self._due = self._unreported = None
        if self._last is not None and index <= self._last[0]:
            return None  # it arrived out of order
        self._add(index, sample)
        if self._unreported and self._due is not None and index >= self._due + REPORT_TICKS:
            self._unreported = None
        if self._overlaps or not self._unreported:
            for _, entry in self._buffered:
                self._policy.observe(entry.ticks[0], entry.state)
            self._buffered.clear()
        if self._unreported:
            return None
        if self._due is not None and index < self._due:
            self._policy.work_ahead(self._due - index)
            return None
        rows = self._predict()
        if isinstance(call, int):
            self._calls.append(call)
            if self._due is None or not self._overlaps:
                self._unreported = (call, index)
        self._due = index + (self._query.rtc_stride if self._overlaps else len(rows))
        return self._join(rows, sample.fields.get(PLAN_KEY)) if self._overlaps else rows

    def _add(self, index: int, sample: DecodedObservation) -> None:
        if self._resets:
            self._restart()
            self._resets, self._buffered = False, []
        elif self._last is not None:  # a missing sample is filled with the one before it
            before, filler = self._last
            self._buffered += [
                (i, filler) for i in range(max(before + 1, index - self._window), index)
            ]
        self._last = (index, sample._replace(fields={}))
        self._buffered.append(self._last)

    def _read_timings(self, timings: Any) -> None:
        if not (isinstance(timings, list) and all(isinstance(each, dict) for each in timings)):
            raise PraxisError("call_timings must be a list of maps of call_id and elapsed_sec")
        for timing in timings:
            if (call := timing.get("call_id")) not in self._calls:
                continue
            self._calls.remove(call)
            seconds = wire.numbers("elapsed_sec", timing.get("elapsed_sec"), 1)[0, 0]
            ticks = float(seconds.clip(0, 3600)) * self._settings.rate_hz
            self._delays.append(math.ceil(ticks))
            if self._unreported and self._unreported[0] == call and self._due is not None:
                began = self._unreported[1] + round(ticks)
                self._buffered = [entry for entry in self._buffered if entry[0] > began]
                self._due, self._unreported = self._due + round(ticks), None

    def _join(self, rows: Values, plan: Any) -> Values:
        """Keep the client's plan for the expected round trip, then blend into the new rows."""
        commands = plan.get("actions") if isinstance(plan, dict) else plan or []
        if not isinstance(commands, list) or not all(isinstance(row, dict) for row in commands):
            raise PraxisError(f"{PLAN_KEY} must be a map with a list of `actions`")
        rig, radii = get_rig(self._settings.rig), self._query.rtc_reach_max_m
        prefix = min(max(self._delays), CHUNK_ROWS - self._query.rtc_stride, len(commands))
        if prefix:
            rows = blend(rig, np.array([self._arms.row(row) for row in commands]), rows, prefix)
        if rig.name == "yam":
            for arm, base, reach in zip(rig.arms, YAM_BASES, cycle(radii)):
                _clamp_reach(rows[prefix:, arm.pose], base, reach)
        return rows


def _clamp_reach(poses: Values, base: tuple[float, float, float], reach: float) -> None:
    """Move YAM's targets, in place, until the flange is within `reach` of the shoulder."""
    flange = poses[:, :3] - YAM_TOOL_LENGTH * pose.rpy_to_matrix(poses[:, 3:])[:, :, 2] - base
    heading = np.arctan2(flange[:, 1], flange[:, 0])
    shoulder = YAM_SHOULDER_OUT * np.column_stack([np.cos(heading), np.sin(heading)])
    arm = flange - np.column_stack([shoulder, np.full(len(poses), YAM_SHOULDER_UP)])
    length = np.linalg.norm(arm, axis=1, keepdims=True)
    poses[:, :3] -= arm * (1 - reach / np.maximum(length, reach))
