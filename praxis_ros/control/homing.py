"""The slow move to the configured home. It is played as an episode, with all of its checks."""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from praxis_ros.control.clock import RATE_HZ
from praxis_ros.control.episode import Episode
from praxis_ros.control.events import Cause, Progress, Stop, Tick
from praxis_ros.control.inference import Request, Result
from praxis_ros.control.motion_guard import MotionGuard, position_of, separation
from praxis_ros.control.slow_motion import part_way
from praxis_ros.control.stalls import GRIPPER_DEMAND, GRIPPER_NOISE
from praxis_ros.errors import PraxisError
from praxis_ros.inputs import Frame, Reading, Values
from praxis_ros.inputs.margins import MarginTracker
from praxis_ros.motion.planner import Planner
from praxis_ros.rigs import Arm, pose
from praxis_ros.settings import Settings
from praxis_ros.settings.declaration import ArmSettings

TICKS_A_ROW = 4  # so that the whole move is a short plan, which is checked before it begins
RADIANS_A_METRE = 4.0  # `home_speed` of 0.1 m/s also allows 0.4 rad/s
OPENING_ROWS = 4  # about a second, in which only the gripper moves
ARRIVED = 0.02, 0.1  # m, rad; a compliant arm ends a little short


class LastCommand(NamedTuple):
    row: Values  # ours, or a person's
    state: Values  # as measured at that tick


def require_home(settings: Settings) -> None:
    for group, arm in settings.arms.items():
        if not arm.home:
            raise PraxisError(f"{group}.home is not set", "Give the pose or joints to go home to")


def homes_outside_limits(
    settings: Settings, joint_limits: Values | None
) -> Iterator[tuple[str, Stop]]:
    """Each arm whose home the guard would refuse as a target. `joint_limits` is a reading's."""
    reading = Reading({}, None, (), joint_limits=joint_limits)
    for group, arm, layout in settings.arm_layouts:
        if arm.home:
            row = np.zeros(len(settings.rig.value_names))
            row[layout.pose or layout.joints] = _home_values(arm, layout)
            if stop := MotionGuard(settings, group, layout).check_limits(row, reading):
                yield group, stop


def _home_values(arm: ArmSettings, layout: Arm) -> Values:
    """The arm's columns of a row."""
    if layout.pose is None:
        return np.array(arm.home)
    flange = pose.pose_to_transform(arm.base_offset) @ pose.pose_to_transform(arm.home)
    return pose.transform_to_pose(flange)


def kept_grips(settings: Settings, state: Values, last: LastCommand | None) -> tuple[float, ...]:
    """The closure that leaves each gripper as it is now.

    Fingers that hold something read less closed than they were told to be, so the last command
    counts. But it does not if somebody has moved them since.
    """
    grips = []
    for _, arm, layout in settings.arm_layouts:
        grip = measured = float(state[layout.gripper])
        if last is not None and measured > last.state[layout.gripper] - GRIPPER_NOISE:
            grip = max(measured, float(last.row[layout.gripper]))
        grips.append(1.0 if arm.gripper.binary and measured > GRIPPER_DEMAND else grip)
    return tuple(grips)


class HomePath:
    """Takes the policy's place, and answers the first request with the whole move."""

    def __init__(self, settings: Settings, grips: Sequence[float]) -> None:
        self._settings, self._grips = settings, grips
        self._last: LastCommand | None = None  # of the move that a takeover interrupted
        self.begin(None, None)

    def begin(self, task: object, seed: int | None) -> None:
        self._result: Result | None = None
        self.goal: Values | None = None
        self.is_played = False

    def observe(self, frames: Mapping[str, Frame], state: Values, ticks_left: int | None) -> None:
        self._state = state

    def request(self, request: Request) -> None:
        self.is_played = self.goal is not None
        if not self.is_played:
            self._result = Result(request, self._rows(), 0.0)

    def poll(self, now: int) -> Result | None:
        result, self._result = self._result, None
        return result

    def _rows(self) -> Values:
        start, seconds, opens = self._state.copy(), 0.0, False
        self.goal = goal = start.copy()
        grips = kept_grips(self._settings, start, self._last) if self._last else self._grips
        self._last = LastCommand(goal, self._state)
        for (_, arm, layout), grip in zip(self._settings.arm_layouts, grips, strict=True):
            goal[layout.pose or layout.joints] = _home_values(arm, layout)
            start[layout.gripper] = goal[layout.gripper] = 0.0 if arm.home_opens_gripper else grip
            opens |= arm.home_opens_gripper
            distance, angle = separation(position_of(layout, start), position_of(layout, goal))
            seconds = max(seconds, max(distance, angle / RADIANS_A_METRE) / arm.home_speed)
        # Half a cosine, whose peak is `home_speed`.
        count = math.ceil(seconds * math.pi / 2 * RATE_HZ / TICKS_A_ROW) + 1
        parts = [0.0] * OPENING_ROWS * opens + [
            *(1 - np.cos(np.linspace(0, math.pi, count + 1))) / 2
        ]
        return np.array([part_way(self._settings.rig, start, goal, part) for part in parts])


class Homing(Episode):
    """It is not one of the policy's episodes: it has no number, seed, history or time limit."""

    follows_policy = False

    def __init__(
        self,
        settings: Settings,
        planner: Planner,
        margins: MarginTracker,
        grips: Sequence[float],
    ) -> None:
        schedule = dataclasses.replace(settings.schedule, mode="synchronous", slowdown=TICKS_A_ROW)
        guard = dataclasses.replace(settings.guard, slow_speed_limits=False)
        settings = dataclasses.replace(settings, schedule=schedule, guard=guard)
        self._home = HomePath(settings, grips)
        progress = Progress(0, "", None, 0, math.inf)
        super().__init__(settings, self._home, None, progress, planner, margins, True)

    def tick(self, tick: Tick, input_fault: Stop | None, taken_over: bool) -> Stop | None:
        stop = super().tick(tick, input_fault, taken_over)
        tick.request, tick.result, tick.observed, tick.is_homing = None, None, False, True
        if stop is not None and stop.cause is Cause.INFERENCE_TIMEOUT:
            return Stop(Cause.NOT_FOLLOWING, "the arm did not reach its home", fix="Is it blocked?")
        if stop is None and self._home.is_played and not tick.setpoint and self._has_arrived(tick):
            return Stop(Cause.HOMED, "the arm is at its home")
        return stop

    def _has_arrived(self, tick: Tick) -> bool:
        goal, state = self._home.goal, tick.reading.state
        if self._settings.dry_run or goal is None or state is None:
            return self._settings.dry_run
        gaps = [
            separation(position_of(layout, goal), position_of(layout, state))
            for layout in self._settings.rig.arms
        ]
        return bool((np.array(gaps) <= ARRIVED).all())
