"""The motion of a whole rig, between the policy's chunks and the guard."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from praxis_ros.inputs import Reading, Values
from praxis_ros.inputs.margins import MarginTracker
from praxis_ros.motion import spline
from praxis_ros.motion.arm import ArmMotion
from praxis_ros.motion.collisions import CollisionModel, collision_model
from praxis_ros.motion.faults import PathFault
from praxis_ros.motion.response import SETTLING_ROWS
from praxis_ros.settings import Settings


@dataclass(frozen=True, slots=True)
class Setpoint:
    """What is sent at a tick, where that is not the policy's row itself."""

    row: Values  # in the rig's values, for the guard and for pose commands
    # For each arm with smooth joint commands: the control points (points, joints) of a spline that
    # begins at this tick. Point 3 is this tick's own, and those after it brake to rest.
    joints: tuple[Values | None, ...]


@dataclass(frozen=True, slots=True)
class Forecast:
    """All that a plan will command, one entry a row. Entry 0 is the present."""

    rows: Values
    faults: list[PathFault]


class Planner:
    """It outlives episodes, so that one which begins while the arm brakes makes no jump."""

    def __init__(
        self, settings: Settings, rate_hz: float, margins: MarginTracker | None = None
    ) -> None:
        self.arms = [
            ArmMotion(settings, group, layout, rate_hz, margins or MarginTracker())
            for group, _, layout in settings.arm_layouts
        ]
        self._settings, self.shapes = settings, any(arm.is_shaped for arm in self.arms)
        self.begin()

    def begin(self, slowdown: int = 1, lags: bool = True) -> None:
        """Drop the plan. `lags`: whether the next ones are the policy's, which expects a lag."""
        self._slowdown, self._lags = slowdown, lags
        self._ticks = self._length = 0  # played of the plan, and in all
        self._has_played = False  # in this tick
        self._row: Values | None = None  # the policy's last
        for arm in self.arms:
            arm.begin()

    def release(self) -> None:
        """The arm may now be anywhere: the next plan begins at its measured joints."""
        for arm in self.arms:
            arm.points = None
        self.begin(self._slowdown, self._lags)

    def advance(self, missed: int) -> None:
        self._ticks, self._has_played = self._ticks + self._has_played, False
        for arm in self.arms:
            arm.advance(missed)

    def plan(self, rows: Values, reading: Reading) -> Forecast | None:
        """`rows` are to be played from this tick on. None if there is nothing to shape or check."""
        assert reading.state is not None
        model = collision_model(self._settings, reading.urdfs)
        if not self.shapes and not isinstance(model, CollisionModel):
            return None
        rows = np.concatenate([rows, np.repeat(rows[-1:], SETTLING_ROWS if self._lags else 2, 0)])
        at, faults = self._ticks / self._slowdown, []
        urdfs = reading.urdfs or [""] * len(self.arms)
        for (arm, joints), urdf in zip(self._measured(reading), urdfs, strict=True):
            faults += arm.plan(rows, reading.state, joints, urdf, at, self._lags)
        self._ticks, self._length = 0, len(rows) * self._slowdown
        foreseen = [arm.foresee(self._slowdown) for arm in self.arms]
        count = max(len(part) for parts in foreseen for part in (*parts, rows) if part is not None)
        sent = _extended(np.concatenate([reading.state[None], rows]), count)
        for arm, (values, joints) in zip(self.arms, foreseen, strict=True):
            faults += arm.overshoots(joints)
            if values is not None:
                sent[:, arm.columns] = _extended(values, len(sent))
        if isinstance(model, CollisionModel):
            columns = []
            for layout, (_, joints) in zip(self._settings.rig.arms, foreseen, strict=True):
                assert joints is not None
                # Fingers close late, or not at all around an object.
                closures = np.clip(sent[:, layout.gripper], 0, reading.state[layout.gripper])
                columns += [_extended(joints, len(sent)), closures]
            faults += filter(None, [model.first_collision(np.column_stack(columns))])
        return Forecast(sent, faults)

    def propose(self, row: Values | None) -> Setpoint | None:
        """For the policy's row, or None while it has none. None once the arms are at rest."""
        self._row = self._row if row is None else row
        if self._row is None or not self.shapes:
            return None
        start, end = self._ticks / self._slowdown, (self._ticks + 1) / self._slowdown
        sent, joints = self._row.copy(), []
        for arm in self.arms:
            values, points = arm.propose(start, end) or (sent[arm.columns], None)
            sent[arm.columns] = values
            joints.append(points)
        self._has_played = True
        if self._are_at_rest(joints) and row is None:
            return None
        return Setpoint(sent, tuple(joints))

    def _are_at_rest(self, joints: list[Values | None]) -> bool:
        return all(
            self._ticks >= self._length if points is None else spline.is_at_rest(points)
            for arm, points in zip(self.arms, joints, strict=True)
            if arm.is_shaped
        )

    def _measured(self, reading: Reading) -> list[tuple[ArmMotion, Values | None]]:
        state = reading.known_state
        assert state is not None
        pairs = zip(self.arms, reading.joints or [None] * len(self.arms), strict=True)
        return [(arm, arm.measured_joints(state, joints)) for arm, joints in pairs]

    def commit(self, setpoint: Setpoint) -> None:
        """It has passed the guard, and is sent."""
        for arm, points in zip(self.arms, setpoint.joints, strict=True):
            arm.points = points

    # After a stop

    def is_braking(self, reading: Reading, untrusted: Collection[str]) -> bool:
        """Whether every trusted arm follows the braking that it was sent, and one still moves."""
        measured = [pair for pair in self._measured(reading) if pair[0].group not in untrusted]
        braking = [
            arm.points
            for arm, joints in measured
            if arm.brakes and arm.points is not None and joints is not None and arm.is_near(joints)
        ]
        return len(braking) == len(measured) and not all(map(spline.is_at_rest, braking))

    def brake_at(self, ticks: float, row: Values) -> Setpoint:
        """For a stop that comes this long after a tick, whose spline would only brake later."""
        for arm in self.arms:
            arm.brake_at(ticks)
        return Setpoint(self.resting_target(row), tuple(arm.points for arm in self.arms))

    def resting_target(self, row: Values) -> Values:
        """Where the controllers take the arms if `row` is the last that they are sent."""
        row = row.copy()
        for arm in self.arms:
            if arm.brakes and arm.points is not None:
                row[arm.columns] = arm.resting_values()
        return row

    def hold(self, row: Values, reading: Reading) -> Setpoint | None:
        """The joints for a hold's row, in which each arm has its measured values or its target."""
        state = reading.known_state
        assert state is not None
        for arm, joints in self._measured(reading):
            if arm.points is not None and joints is not None:
                is_measured = np.array_equal(row[arm.columns], state[arm.columns])
                arm.points = np.tile(joints if is_measured else arm.points[-1], (4, 1))
        return Setpoint(row, tuple(arm.points for arm in self.arms)) if self.shapes else None


def _extended(path: Values, count: int) -> Values:
    """At least `count` entries, by repeating the last."""
    return path[np.minimum(np.arange(max(count, len(path))), len(path) - 1)]
