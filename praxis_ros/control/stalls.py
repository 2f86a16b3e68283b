"""Times how long an arm or a gripper has stood still although its target asks it to move."""

from collections.abc import Callable

from praxis_ros.control.clock import PERIOD
from praxis_ros.inputs import SECOND
from praxis_ros.settings.declaration import Gripper

# Fractions of a gripper's travel.
GRIPPER_NOISE = 0.02  # a smaller change of the reading is no motion
GRIPPER_DEMAND = 0.2  # a target further away than this must move it
GRIPPER_OPEN = 0.05  # if it is more closed than this, it may be holding an object


class AxisStall[Value]:
    """One joint, or the tool's position, or its rotation.

    A compliant arm may rest far from its target, under a load or on a table, and stay there while
    the target comes nearer. So the target's motion counts from where it was nearest to the arm.
    """

    def __init__(self, distance: Callable[[Value, Value], float], noise: float, demand: float):
        """A target that moves away by `demand` must move the arm by more than `noise`."""
        self._distance, self._noise, self._demand = distance, noise, demand
        self._rest: tuple[Value, Value] | None = None  # the arm, and its nearest target since
        self._since: int | None = None

    def ignored_for(self, now: int, measured: Value, target: Value) -> float:
        """Seconds. `target` is the last one sent, a tick ago."""
        distance = self._distance
        rest, nearest = self._rest or (measured, measured)
        gap = distance(rest, target)
        if distance(rest, measured) > self._noise:
            rest, nearest, self._since = measured, target, None
        elif gap < distance(rest, nearest):
            nearest = target
        elif self._since is None and min(gap, distance(nearest, target)) > self._demand:
            self._since = now - PERIOD
        self._rest = rest, nearest
        return 0.0 if self._since is None else (now - self._since) / SECOND


class GripperStall:
    """A gripper must open when told to, and must begin to close. It may stop on an object."""

    def __init__(self, gripper: Gripper) -> None:
        self._gripper, self._sends_goals = gripper, gripper.type.endswith("action")
        self._rest: float | None = None
        self._target: float | None = None
        self._target_changed: int | None = None  # the last time, before it asked for this motion
        self._since: int | None = None

    def ignored_for(self, now: int, measured: float, target: float) -> float:
        """Seconds. Both values run from 0, open, to 1, closed."""
        gripper = self._gripper
        target = float(target >= 0.5) if gripper.binary else target
        demand = GRIPPER_DEMAND + gripper.min_change * self._sends_goals
        must_open = measured - target > demand
        must_close = target - measured > demand and measured < GRIPPER_OPEN
        previous, self._target = self._target, target
        if self._rest is None or abs(measured - self._rest) > GRIPPER_NOISE:
            self._rest, self._since = measured, None
        if not (must_open or must_close):
            self._since = None
            if previous is not None and target != previous:
                self._target_changed = now
            return 0.0
        if self._since is None:
            self._since = now - PERIOD
            if self._sends_goals and self._target_changed is not None:
                # A goal waits for the one before it, and a grasp ends only some time after contact.
                wait = max(gripper.min_interval, gripper.max_wait * must_open)
                self._since = max(self._since, self._target_changed + round(wait * SECOND))
        return max(now - self._since, 0) / SECOND
