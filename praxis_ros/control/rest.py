"""Ends an episode once the policy keeps the arms and grippers still (`max_rest_time`)."""

from praxis_ros.control.clock import RATE_HZ
from praxis_ros.control.events import Cause, Stop
from praxis_ros.control.motion_guard import position_of, separation
from praxis_ros.inputs import Values
from praxis_ros.settings import Settings

DISTANCE, ANGLE, CLOSURE = 0.01, 0.05, 0.05  # m, rad, and part of the gripper's travel


class RestTimer:
    """Motion is measured from where the rest began, so that a slow drift is no rest."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._origin: Values | None = None
        self._ticks = 0

    def count(self, state: Values) -> Stop | None:
        """Call at each tick that plays a row: the wait for a chunk is not the policy's rest."""
        settings, limit = self._settings, self._settings.max_rest_time
        if not limit or settings.dry_run:
            return None
        self._ticks += 1
        if self._origin is None or self._has_moved(self._origin, state):
            self._origin, self._ticks = state, 0
        if self._ticks < limit * RATE_HZ * settings.schedule.slowdown:
            return None
        text = f"the arm and gripper have rested for {limit:g} s (max_rest_time)"
        return Stop(Cause.AT_REST, text, setting="max_rest_time")

    def _has_moved(self, origin: Values, state: Values) -> bool:
        for arm in self._settings.rig.arms:
            distance, angle = separation(position_of(arm, origin), position_of(arm, state))
            closure = abs(state[arm.gripper] - origin[arm.gripper])
            if distance > DISTANCE or angle > ANGLE or closure > CLOSURE:
                return True
        return False
