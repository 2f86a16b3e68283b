"""Joint commands as a uniform cubic B-spline with one control point a tick.

The curve's velocity and acceleration never exceed the first and second differences of its control
points, so the limits are applied to those. Its acceleration is continuous, and changes by at most
twice its limit in a tick, which limits the jerk. Time is counted in ticks here.
"""

import math
from typing import NamedTuple

import numpy as np

from praxis_ros.rigs.pose import Floats

BASIS = np.array([[1, 4, 1, 0], [-3, 0, 3, 0], [3, -6, 3, 0], [-1, 3, -3, 1]]) / 6
ROUNDING_PASSES = 12
AT_REST = 1e-7  # rad a tick


class StepLimits(NamedTuple):
    velocity: Floats  # of each joint, rad a tick
    acceleration: float  # of any joint, rad a tick²
    flange_acceleration: float  # m a tick²

    def load(self, change: Floats, jacobian: Floats | None) -> Floats:
        """A change of velocity (..., joints) as a share of the tighter acceleration limit.

        `jacobian` (..., 3, joints) gives the flange's motion, where a model of the arm is known.
        """
        share: Floats = np.abs(change).max(axis=-1) / self.acceleration
        if jacobian is None:
            return share
        flange = np.sqrt(np.square(jacobian @ change[..., None]).sum(axis=(-2, -1)))
        return np.maximum(share, flange / self.flange_acceleration)


def round_corners(path: Floats, limits: StepLimits, jacobians: Floats | None) -> Floats:
    """Slow down ahead of a sharp turn or halt, which `follow` alone would overshoot."""
    path = path.copy()
    for _ in range(ROUNDING_PASSES):
        bends = np.diff(path, 2, axis=0)
        is_sharp = limits.load(bends, None if jacobians is None else jacobians[1:-1]) > 1
        if not is_sharp.any():
            break
        path[1:-1] += bends * is_sharp[:, None] / 4
    return path


def follow(
    points: Floats, before: Floats, wanted: Floats, limits: StepLimits, jacobian: Floats | None
) -> Floats:
    """The next control point, for a path that goes from `before` to `wanted` in this tick.

    It is `wanted` if the limits allow. A gap is closed no faster than the arm could then brake.
    """
    last, gap = points[-1], before - points[-1]
    load = float(limits.load(gap, jacobian))
    closing = 1.0 if load <= 1 else (math.sqrt(1 + 8 * load) - 1) / (2 * load)
    step = wanted - before + closing * gap
    speeding = max(1.0, float(np.abs(step / limits.velocity).max()))
    velocity = last - points[-2]
    change = step / speeding - velocity
    excess = max(1.0, float(limits.load(change, jacobian)))
    return wanted if closing == speeding == excess == 1 else last + velocity + change / excess


def with_braking(points: Floats, limits: StepLimits, jacobian: Floats | None) -> Floats:
    """The points, and those that then bring the curve to rest as soon as the limits allow."""
    velocity = points[-1] - points[-2]
    load = max(float(limits.load(velocity, jacobian)), 1.0)
    shares = np.maximum(1 - np.arange(1, math.ceil(load) + 2) / load, 0)  # the last two are zero
    return np.concatenate([points, points[-1] + np.cumsum(shares)[:, None] * velocity])


def restarted(points: Floats, time: float) -> Floats:
    """Three points that begin with the curve's position, velocity and acceleration at 0 to 1."""
    position, velocity = sample(points, time)
    bend = (1 - time, time) @ np.diff(points[:4], 2, axis=0)
    weights: Floats = np.array([(1, -1, 1 / 3), (1, 0, -1 / 6), (1, 1, 1 / 3)])
    return weights @ np.array([position, velocity, bend])


def is_at_rest(points: Floats) -> bool:
    return bool(np.abs(points - points[-1]).max() < AT_REST)


def sample(points: Floats, time: float) -> tuple[Floats, Floats]:
    """Position and velocity. The curve runs from time 0 to `len(points) - 3`."""
    time = min(max(time, 0.0), len(points) - 3)
    segment = min(int(time), len(points) - 4)
    part, coefficients = time - segment, BASIS @ points[segment : segment + 4]
    return (1, part, part**2, part**3) @ coefficients, (0, 1, 2 * part, 3 * part**2) @ coefficients
