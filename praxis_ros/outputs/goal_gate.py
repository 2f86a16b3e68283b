"""Limits the rate of gripper action goals, and drops those that change too little."""

from praxis_ros.inputs import SECOND
from praxis_ros.settings.declaration import Gripper

END_ZONE = 0.02  # of the travel


class GoalGate:
    def __init__(self, gripper: Gripper) -> None:
        self._gripper = gripper
        self._sent: tuple[int, float] | None = None  # time and position
        self._rejected = False

    def forget(self) -> None:
        self._sent = None

    def retry(self) -> None:
        """The last goal was rejected, so the next is admitted however little it differs."""
        self._rejected = True

    def admits(self, now: int, position: float) -> bool:
        if self._sent is not None:
            time, last = self._sent
            if 0 <= now - time < self._gripper.min_interval * SECOND:
                return False
            if not (self._rejected or self._differs(last, position)):
                return False
        self._sent, self._rejected = (now, position), False
        return True

    def _differs(self, last: float, position: float) -> bool:
        gripper = self._gripper
        travel = abs(gripper.closed - gripper.open)
        # Reaching an end always counts: a grasp must not stay just short of closed.
        reaches_end = any(
            abs(position - end) <= END_ZONE * travel < abs(last - end)
            for end in (gripper.open, gripper.closed)
        )
        return reaches_end or abs(position - last) > gripper.min_change * travel
