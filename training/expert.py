"""The scripted demonstrator. It has no memory, so it has an answer for any state, mistakes too.

It grips only what it has seen close by, lifts only what it has seen held, and leaves only what it
has seen let go: overlap blends arm and gripper at different rates, so no chunk can time the two.
"""

from typing import NamedTuple

import numpy as np

from praxis_ros.control import RATE_HZ
from praxis_ros.inputs import Values
from praxis_ros.rigs import pose
from praxis_ros.sim.cell import FLANGE_TO_FINGERTIPS, Cell
from praxis_ros.sim.model import FINGER_OPEN
from praxis_ros.sim.scene import CUBE_SIDE

ROWS = 24
SPEED, TURN_SPEED, CLOSING_SPEED = 0.28, 0.8, 2.5  # m/s, rad/s, closures/s
SETTLING = 0.2  # s: the time constant of the last centimetres
HOVER, CARRY = 0.08, 0.19  # m: fingertips above the cube while off to its side; above the table
GRIPPING = (0.36, 0.6)  # the closure with a cube between the fingers
DOWN = pose.rpy_to_matrix((np.pi, 0, 0))


class Truth(NamedTuple):
    """What the simulator knows at one tick or, with a leading axis, at many."""

    hand: Values  # x, y, z of the fingertips, then roll, pitch and yaw from pointing down
    closure: Values
    cubes: Values  # x, y, z and yaw for each colour
    held: Values  # 1 or 0 for each colour


def read_truth(cell: Cell) -> Truth:
    hand, (centres, rotations) = cell.flange() @ FLANGE_TO_FINGERTIPS, cell.cubes()
    closure = 1 - cell.joints()[0][-2] / FINGER_OPEN
    # Whichever face is up, four times the heading of a level edge is the same.
    yaws = np.angle(((rotations[:, 0] + 1j * rotations[:, 1]) ** 4).sum(axis=1)) / 4
    between = np.abs((centres - hand[:3, 3]) @ hand[:3, :3]) < (0.028, 0.01, 0.028)
    return Truth(
        np.concatenate([hand[:3, 3], pose.matrix_to_rpy(hand[:3, :3] @ DOWN.T)]),
        np.array(closure),
        np.column_stack([centres, yaws]),
        np.array(between.all(axis=1) & (GRIPPING[0] < closure < GRIPPING[1]), np.float64),
    )


def plan(truth: Truth, colour: int) -> tuple[Values, Values]:
    """For (n,) ticks: the flange's next targets (n, ROWS, 4, 4), and the gripper's (n, ROWS)."""
    hand, closure, cube = truth.hand.copy(), truth.closure.copy(), truth.cubes[:, colour]
    lifting, carrying = truth.held[:, colour] > 0, truth.held.any(axis=1)
    put_height = CUBE_SIDE / 2 + 0.003
    # From below the funnel it only backs off. Overlap would drop a retreat that ends in the chunk.
    height = hand[:, 2] - cube[:, 2]
    retreat = HOVER * _ramp(np.minimum(_funnel(hand, closure, cube), 0.06) - height, 0.015, 0.035)
    hands, grips = [], []
    for _ in range(ROWS):
        way, turn = cube[:, :3] - hand[:, :3], cube[:, 3] - hand[:, 5]
        aside = np.linalg.norm(way[:, :2], axis=1)
        above = np.maximum(_funnel(hand, closure, cube), retreat)
        grip = _ramp(aside + above + np.abs(way[:, 2]), 0.02, 0.008) * _ramp(height, 0.04, 0.025)
        way[:, 2] += above
        clear = np.maximum(_ramp(hand[:, 2], 0.045, 0.08), _ramp(aside, 0.035, 0.02))
        way[:, :2] *= (clear * ~carrying)[:, None]
        way[:, 2] = np.where(carrying, np.where(lifting, CARRY, put_height) - hand[:, 2], way[:, 2])
        grip = np.where(carrying, _ramp(hand[:, 2] - put_height, 0.004, 0.012), grip)
        grip = np.maximum(grip, lifting)

        hand[:, :3] += _step(way, SPEED)
        hand[:, 3:5] -= _step(hand[:, 3:5], TURN_SPEED)
        hand[:, 5:] += _step((turn * clear * ~carrying)[:, None], TURN_SPEED)
        reach = CLOSING_SPEED / RATE_HZ
        closure += np.clip(np.minimum(grip, GRIPPING[0]) - closure, -reach, reach)
        hands.append(hand.copy())
        grips.append(grip)
    return flange_of(np.stack(hands, axis=1)), np.stack(grips, axis=1)


def flange_of(hand: Values) -> Values:
    transform = pose.pose_to_transform(hand)
    transform[..., :3, :3] = transform[..., :3, :3] @ DOWN
    return np.asarray(transform @ np.linalg.inv(FLANGE_TO_FINGERTIPS))


def _funnel(hand: Values, closure: Values, cube: Values) -> Values:
    """The height above the cube to keep: the hand sinks only as it lines up, and only if open."""
    aside, turn = np.linalg.norm(cube[:, :2] - hand[:, :2], axis=1), cube[:, 3] - hand[:, 5]
    amiss = aside + 0.03 * np.abs(turn) + 0.5 * np.maximum(closure - GRIPPING[1], 0)
    return np.asarray(HOVER * _ramp(amiss, 0.008, 0.04) + 0.4 * np.minimum(aside, 0.25))


def _ramp(value: Values, zero_at: float, one_at: float) -> Values:
    return np.clip((value - zero_at) / (one_at - zero_at), 0, 1)


def _step(way: Values, speed: float) -> Values:
    length = np.linalg.norm(way, axis=1, keepdims=True) + 1e-9
    return np.asarray(way / length * speed / RATE_HZ * np.tanh(length / (speed * SETTLING)))
