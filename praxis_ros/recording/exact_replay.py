"""Replays a recording, and compares the actions, commands and stops with the recorded ones."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

import numpy as np

from praxis_ros.control import (
    Cause,
    Controller,
    InferenceError,
    LinkError,
    Request,
    Result,
    Stop,
    Tick,
)
from praxis_ros.control.events import Event
from praxis_ros.inference.endpoint import Endpoint
from praxis_ros.inference.link import decode_jpeg, pack_tile
from praxis_ros.inputs import Frame, Reading, Values
from praxis_ros.policy.tasks import Task
from praxis_ros.recording.journal import Entry, Run
from praxis_ros.settings import Settings

# How far an action's values (m, rad, gripper closure) may differ on another processor or version.
# Reordered float32 sums give about 1e-6. Ten times that, 0.01 mm, is below an arm's repeatability.
ROUNDING_TOLERANCE = 1e-5
# And a joint command, rad: inverse kinematics may end anywhere within 0.02 mm of its pose, and a
# radian moves the flange by at least 0.02 m.
JOINT_TOLERANCE = 1e-3


class _RecordedController(Controller):
    def position_blockers(self, reading: Reading) -> list[Stop]:
        """Each tick brings the veto that it had live, by the start rules of that release."""
        return []


class ExactReplay:
    """Repeats a recording's events and ticks, and computes every chunk again.

    It is the controller's `Inference`: each chunk is delivered at the tick at which it arrived
    live, so overlap blends the same rows. Without an endpoint every chunk is the recorded one.
    """

    def __init__(
        self, settings: Settings, endpoint: Endpoint | None, run: Run, tolerance: float = 0.0
    ) -> None:
        # The robot's meshes may not be here, so `repeat` takes each collision from the recording.
        settings = replace(settings, guard=replace(settings.guard, check_collisions=False))
        self.controller: Controller = _RecordedController(
            settings, self, bundle_seed=run.policy.seed
        )
        self.controller.episode = run.episodes_before
        self.differing_ticks = 0
        self.largest_difference = (
            0.0  # between two actions' or commands' values, in their own units
        )
        self.copied_chunks = 0  # taken from the recording, because it lost their frames
        self._endpoint, self._tolerance = endpoint, tolerance
        self.calls: tuple[Event, ...] = ()  # before the last tick
        self._answer: Result | None = None
        self._complete = True  # no frame of this episode was lost
        self._live: Tick | None = None
        self._has_holds = run.format_version >= 3
        self._has_played = False

    @property
    def matches(self) -> bool | None:
        """Whether all actions are within the tolerance. None if some chunks were only copied."""
        return False if self.differing_ticks else None if self.copied_chunks else True

    def ticks(self, entries: Iterable[Entry]) -> Iterator[Tick]:
        return map(self.repeat, entries)

    def repeat(self, entry: Entry) -> Tick:
        self._live = live = entry.tick
        self.calls = entry.calls
        for event in entry.calls:
            self.controller.apply(event)
        veto = live.stop if _cause(live) is Cause.COLLISION else live.veto
        tick = self.controller.tick(live.time, live.reading, veto, live.command)
        self._has_played |= live.phase.plays
        # A recording that began while the arm braked may have the hold of an episode that it lacks.
        if self._has_played or live.hold is None:
            self._compare(tick, live)
        return tick

    def begin(self, task: Task | None, seed: int | None) -> None:
        if self._endpoint:
            self._endpoint.begin(task, seed)
        self._complete = True

    def observe(self, frames: Mapping[str, Frame], state: Values, ticks_left: int | None) -> None:
        self._complete &= bool(frames)
        if quality := self.controller.settings.jpeg_quality:  # the server received JPEGs
            frames = {view: decode_jpeg(pack_tile(tile, quality)) for view, tile in frames.items()}
        if self._complete and self._endpoint:
            self._endpoint.observe(frames, state, ticks_left)

    def request(self, request: Request) -> None:
        if self._complete and self._endpoint:
            self._endpoint.request(request)
            self._answer = self._endpoint.poll(request.time)
        else:
            self.copied_chunks += 1

    def poll(self, now: int) -> Result | None:
        assert self._live is not None
        if self._live.failure is not None:
            kind = LinkError if _cause(self._live) is Cause.LINK_LOST else InferenceError
            raise kind(self._live.failure)
        live, answer = self._live.result, self._answer
        return answer if live and answer and answer.request == live.request else live

    def _compare(self, tick: Tick, live: Tick) -> None:
        # Rounding can turn an angle of pi into -pi.
        subtract = self.controller.settings.rig.difference if self._tolerance else np.subtract
        planned = JOINT_TOLERANCE if self._tolerance else 0.0
        same = _cause(tick) == _cause(live) and (tick.action is None) == (live.action is None)
        differences = []  # each with its tolerance
        if tick.action is not None and live.action is not None:
            differences.append((subtract(tick.action.values, live.action.values), self._tolerance))
        if self._has_holds:
            same &= (tick.hold is None) == (live.hold is None)
        if tick.sent is not None and live.sent is not None:
            differences.append((subtract(tick.sent, live.sent), planned))
        if tick.setpoint is not None and live.setpoint is not None:
            for ours, theirs in zip(tick.setpoint.joints, live.setpoint.joints, strict=False):
                if ours is not None and theirs is not None:
                    # Rounding can add a point to the braking, which ends at rest.
                    entries = np.arange(max(len(ours), len(theirs)))
                    ours, theirs = (x.take(entries, 0, mode="clip") for x in (ours, theirs))
                    differences.append((ours - theirs, planned))
        elif not self._tolerance or live.action:  # rounding can bring an arm to rest a tick sooner
            same &= tick.setpoint is live.setpoint
        for values, tolerance in differences:
            difference = float(np.abs(values).max())
            self.largest_difference = max(self.largest_difference, difference)
            same &= difference <= tolerance
        self.differing_ticks += not same


def _cause(tick: Tick) -> Cause | None:
    return tick.stop.cause if tick.stop else None
