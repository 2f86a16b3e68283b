"""What ros2_controllers' `joint_trajectory_controller` does with its topic, on Jazzy.

It has that controller's default parameters and a position interface. Its action, tolerances and
speed scaling are left out. Times are in seconds.
"""

import bisect
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from praxis_ros.errors import PraxisError
from praxis_ros.inputs import SECOND, Values

# Derivative d of s**k is FACTORS[d, k] * s**POWERS[d, k].
FACTORS = np.array([[math.perm(k, d) for k in range(6)] for d in range(3)], float)
POWERS = np.maximum(np.arange(6) - np.arange(3)[:, None], 0)
# From both ends' n derivatives to the coefficients of a line, a cubic or a quintic.
HERMITE = {
    n: np.linalg.inv(np.vstack([(FACTORS * end**POWERS)[:n, : 2 * n] for end in (0.0, 1.0)]))
    for n in (1, 2, 3)
}


class TrajectoryController:
    """A state is (1 to 3, joints): positions, then perhaps velocities and accelerations."""

    def __init__(self, names: Sequence[str], positions: Values, period: float) -> None:
        self.interpolate_from_desired_state = False
        self._names, self._period = list(names), period
        self._times, self._states = [-math.inf], [np.outer((1, 0, 0), positions)]
        self._commanded = -math.inf, self._states[0]  # at the last update
        self._waiting: tuple[list[float], list[Values]] | None = None  # times from the next update

    def receive(self, message: Any, now: float) -> None:
        """It replaces the whole trajectory. `now` is on the clock of the message's stamp."""
        names, points = list(message.joint_names), message.points
        if sorted(names) != sorted(self._names) or not points:
            raise PraxisError(f"a trajectory needs points, and just the joints {self._names}")
        stamp = _seconds(message.header.stamp)
        times = [_seconds(point.time_from_start) + (stamp and stamp - now) for point in points]
        if any(a >= b for a, b in itertools.pairwise(times)) or (stamp and times[-1] < 0):
            raise PraxisError("a trajectory's times must increase, and not end in the past")
        states, order = [], [names.index(name) for name in self._names]
        for point in points:
            parts = [point.positions, point.velocities, point.accelerations]
            sizes = {len(point.positions), *(len(part) or len(names) for part in parts)}
            if sizes != {len(names)} or len(point.effort):
                raise PraxisError("a point needs a value for each joint, and no effort")
            states.append(np.array(list(itertools.takewhile(len, parts)))[:, order])
        if not all(np.abs(state).max() < 1e6 for state in states):  # left to the real hardware
            raise PraxisError("a trajectory's values are not finite")
        if np.abs(points[-1].velocities).max(initial=0) > np.finfo(np.float32).eps:
            raise PraxisError("the velocity of a trajectory's last point is not zero")
        self._waiting = times, states

    def update(self, now: float, positions: Values, velocities: Values) -> Values:
        """From the measured joints, to the positions that they should have one period on."""
        if self._waiting is not None:
            (times, states), self._waiting = self._waiting, None
            since, before = now, np.array([positions, velocities, 0 * positions])
            if self.interpolate_from_desired_state:  # as the source does, dated a period early
                since, before = max(self._commanded[0], now - self._period), self._commanded[1]
            self._times, self._states = [since, *(now + time for time in times)], [before, *states]
        self._commanded = now, self._sample(now + self._period)
        return np.asarray(self._commanded[1][0])

    def _sample(self, time: float) -> Values:
        after = bisect.bisect(self._times, time, lo=1)
        if after == len(self._times):
            last = self._states[-1]
            return np.vstack([last, np.zeros((3 - len(last), last.shape[1]))])
        (begin, end), (a, b) = self._times[after - 1 : after + 1], self._states[after - 1 :][:2]
        count, scales = min(len(a), len(b)), (end - begin) ** np.arange(3.0)[:, None]
        coefficients = HERMITE[count] @ np.vstack(
            [each[:count] * scales[:count] for each in (a, b)]
        )
        basis = FACTORS * ((time - begin) / (end - begin)) ** POWERS
        return np.asarray(basis[:, : 2 * count] @ coefficients / scales)


def _seconds(time: Any) -> float:
    return float(time.sec + time.nanosec / SECOND)
