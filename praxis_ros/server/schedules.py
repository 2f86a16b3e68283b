"""When a session of Runway's protocol predicts, and from which history.

`read` runs on any thread, and `step` on the policy's. A step gives rows in the client's frame.
"""

import math
from collections import deque
from typing import Any, NamedTuple

import numpy as np

from praxis_ros.bundle.manifest import PolicySettings
from praxis_ros.control.blend import blend
from praxis_ros.control.scheduler import CHUNK_ROWS, ROUND_TRIPS_KEPT
from praxis_ros.errors import PraxisError
from praxis_ros.inputs import Frame, Values
from praxis_ros.policy.canvas import Canvas
from praxis_ros.rigs import get_rig, pose
from praxis_ros.runtime.network import history_ticks
from praxis_ros.server import wire
from praxis_ros.server.embodiments import VIEW_KEYS, Embodiment, Fields, first_of
from praxis_ros.server.query import Query

PLAN_KEY = "action_prefix"
REPORT_TICKS = 15  # past a chunk's end, until the client is no longer expected to say when it began
# YAM's reach, in the rig's world frame (m), as Runway's server has it.
YAM_BASES = ((0.30, 0.305, 0.311), (0.30, -0.305, 0.311))
YAM_TOOL_LENGTH, YAM_SHOULDER_OUT, YAM_SHOULDER_UP, YAM_REACH = 0.1347, 0.02, 0.104, 0.595


class Sample(NamedTuple):
    fields: Fields
    ticks: list[list[Frame]]  # the tiles of each, oldest first
    state: Values  # of the last tick; the network reads no earlier one
    resets: bool


class Schedule:
    def __init__(
        self, policy: Any, settings: PolicySettings, query: Query, arms: Embodiment
    ) -> None:
        self._policy, self._settings, self._query, self._arms = policy, settings, query, arms
        self._canvas = Canvas(settings)
        self._window = history_ticks(settings.max_context_chunks)
        self._chunks = 0

    def _read(self, observation: Fields, earlier: int) -> Sample:
        """With that many ticks before the present, or with none if a stack is too short."""
        state = self._arms.state(observation)
        stacks = [wire.stack(*first_of(observation, VIEW_KEYS[v])) for v in self._settings.views]
        resets = bool(observation.get("reset_context") or observation.get("__reset_context__"))
        count = 1 if resets or min(map(len, stacks)) <= earlier else earlier + 1
        frames = wire.decoded([stack[tick] for tick in range(-count, 0) for stack in stacks])
        tiles = (np.array(self._canvas.tile(frame)) for frame in frames)
        ticks = [[next(tiles) for _ in stacks] for _ in range(count)]
        return Sample(observation, ticks, state, resets)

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


class Chunked(Schedule):
    """Version 1: each request brings the frames of the chunk that was just played."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._played = 0  # rows of the last chunk, if they may become history
        self._history: deque[list[Frame]] = deque(maxlen=self._window)

    def read(self, observation: Fields) -> Sample:
        return self._read(observation, self._played)

    def step(self, sample: Sample) -> Values | None:
        *earlier, present = sample.ticks
        if not earlier:
            self._history.clear()
            self._restart()
        # The whole window again: the stack's first frame replaces the last request's present.
        self._history.extend(earlier)
        for tiles in (*self._history, present):
            self._policy.observe(tiles, sample.state)
        rows = self._predict()
        self._played = len(rows) if self._window else 0
        return rows


class Periodic(Schedule):
    """Version 2: the client sends every tick, and most are answered with nothing."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._overlaps = self._query.schedule == "rtc"
        self._last: tuple[int, Sample] | None = None
        self._resets = True
        self._due: int | None = None  # the index of the next prediction; None: the next sample
        # A chunk that starts when it arrives: its call and index, until the client says when.
        self._unreported: tuple[int, int] | None = None
        self._held: list[tuple[int, Sample]] = []  # meanwhile, as a wait stays out of the history
        self._calls: deque[int] = deque(maxlen=ROUND_TRIPS_KEPT)  # that predicted
        self._delays: deque[int] = deque([0], maxlen=ROUND_TRIPS_KEPT)  # theirs, in ticks

    def read(self, observation: Fields) -> Sample:
        return self._read(observation, 0)

    def step(self, sample: Sample) -> Values | None:
        index, call = sample.fields.get("sample_index"), sample.fields.get("call_id")
        if not isinstance(index, int):
            raise PraxisError("a sample needs a whole number in sample_index")
        self._take_timings(sample.fields.get("call_timings") or [])
        self._resets |= sample.resets
        if self._resets or sample.fields.get("replan_now"):
            self._due = self._unreported = None
        if self._last is not None and index <= self._last[0]:
            return None  # a later one has overtaken it
        self._add(index, sample)
        if self._unreported and self._due is not None and index >= self._due + REPORT_TICKS:
            self._unreported = None
        if self._overlaps or not self._unreported:
            for _, held in self._held:
                self._policy.observe(held.ticks[0], held.state)
            self._held.clear()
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

    def _add(self, index: int, sample: Sample) -> None:
        if self._resets:
            self._restart()
            self._resets, self._held = False, []
        elif self._last is not None:  # a missing sample is filled with the one before it
            before, filler = self._last
            self._held += [(i, filler) for i in range(max(before + 1, index - self._window), index)]
        self._last = (index, sample._replace(fields={}))
        self._held.append(self._last)

    def _take_timings(self, timings: Any) -> None:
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
                self._held = [held for held in self._held if held[0] > began]
                self._due, self._unreported = self._due + round(ticks), None

    def _join(self, rows: Values, plan: Any) -> Values:
        """Follow the client's plan until the answer can have arrived, and leave it smoothly."""
        commands = plan.get("actions") if isinstance(plan, dict) else plan or []
        if not isinstance(commands, list) or not all(isinstance(row, dict) for row in commands):
            raise PraxisError(f"{PLAN_KEY} must be a map with a list of `actions`")
        rig, reach = get_rig(self._settings.rig), self._query.rtc_reach_max_m
        prefix = min(max(self._delays), CHUNK_ROWS - self._query.rtc_stride, len(commands))
        if prefix:
            rows = blend(rig, np.array([self._arms.row(row) for row in commands]), rows, prefix)
        if rig.name == "yam" and reach:
            for arm, base in zip(rig.arms, YAM_BASES, strict=True):
                _pull_within(rows[prefix:, arm.pose], base, YAM_REACH if reach is True else reach)
        return rows


def _pull_within(poses: Values, base: tuple[float, float, float], reach: float) -> None:
    """Move YAM's targets, in place, until the flange is within `reach` of the shoulder."""
    flange = poses[:, :3] - YAM_TOOL_LENGTH * pose.rpy_to_matrix(poses[:, 3:])[:, :, 2] - base
    heading = np.arctan2(flange[:, 1], flange[:, 0])
    shoulder = YAM_SHOULDER_OUT * np.column_stack([np.cos(heading), np.sin(heading)])
    arm = flange - np.column_stack([shoulder, np.full(len(poses), YAM_SHOULDER_UP)])
    length = np.linalg.norm(arm, axis=1, keepdims=True)
    poses[:, :3] -= arm * (1 - reach / np.maximum(length, reach))
