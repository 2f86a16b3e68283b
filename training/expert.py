"""The scripted demonstrator. It has no memory, so it can label any state, also after a mistake.

Gripping, lifting and leaving each begin only once the step before has been observed: overlap blends
the arm and the gripper at different rates, so a chunk cannot rely on their relative timing.

Like DROID's operators, it leads a soft arm: each target lies up to `LEAD` ahead of where it expects
the arm to be by then.
"""

from typing import NamedTuple

import numpy as np

from praxis_ros.control import RATE_HZ
from praxis_ros.inputs import Values
from praxis_ros.motion.response import DROID_SHARE
from praxis_ros.rigs import pose
from praxis_ros.sim.cell import FLANGE_TO_FINGERTIPS, Cell
from praxis_ros.sim.model import FINGER_OPEN
from praxis_ros.sim.scene import CUBE_SIDE

ROWS = 24
LEAD, TURN_LEAD = 0.05, 0.13  # m, rad. The median lead of four DROID episodes is 30 to 75 mm
CLOSING_SPEED = 2.5  # closures/s
HOVER, CARRY = 0.08, 0.19  # m: fingertips above the cube while off to its side; above the table
GRIPPING = (0.36, 0.6)  # the closure with a cube between the fingers
DOWN = pose.rpy_to_matrix((np.pi, 0, 0))


class GroundTruth(NamedTuple):
    """What the simulator knows at one tick or, with a leading axis, at many."""

    hand: Values  # x, y, z of the fingertips, then roll, pitch and yaw from pointing down
    closure: Values
    cubes: Values  # x, y, z and yaw for each colour
    held: Values  # 1 or 0 for each colour


def read_ground_truth(cell: Cell) -> GroundTruth:
    hand, (centres, rotations) = cell.flange() @ FLANGE_TO_FINGERTIPS, cell.cubes()
    closure = 1 - cell.joints()[0][-2] / FINGER_OPEN
    # Whichever face is up, four times the heading of a level edge is the same.
    yaws = np.angle(((rotations[:, 0] + 1j * rotations[:, 1]) ** 4).sum(axis=1)) / 4
    between = np.abs((centres - hand[:3, 3]) @ hand[:3, :3]) < (0.028, 0.01, 0.028)
    return GroundTruth(
        np.concatenate([hand[:3, 3], pose.matrix_to_rpy(hand[:3, :3] @ DOWN.T)]),
        np.array(closure),
        np.column_stack([centres, yaws]),
        np.array(between.all(axis=1) & (GRIPPING[0] < closure < GRIPPING[1]), np.float64),
    )


def plan(truth: GroundTruth, colour: int) -> tuple[Values, Values]:
    """For (n,) ticks: the flange's next targets (n, ROWS, 4, 4), and the gripper's (n, ROWS)."""
    hand, closure, cube = truth.hand.copy(), truth.closure.copy(), truth.cubes[:, colour]
    lifting, carrying = truth.held[:, colour] > 0, truth.held.any(axis=1)
    put_height = CUBE_SIDE / 2 + 0.003
    # If too low, retreat for the whole chunk: overlap would skip a retreat that ends within it.
    height = hand[:, 2] - cube[:, 2]
    retreat = HOVER * _ramp(
        np.minimum(_approach_height(hand, closure, cube), 0.06) - height, 0.015, 0.035
    )
    targets, grips = [], []
    for _ in range(ROWS):
        offset, turn = cube[:, :3] - hand[:, :3], cube[:, 3] - hand[:, 5]
        offset_xy = np.linalg.norm(offset[:, :2], axis=1)
        above = np.maximum(_approach_height(hand, closure, cube), retreat)
        grip = _ramp(offset_xy + above + np.abs(offset[:, 2]), 0.02, 0.008) * _ramp(
            height, 0.04, 0.025
        )
        offset[:, 2] += above
        clear = np.maximum(_ramp(hand[:, 2], 0.045, 0.08), _ramp(offset_xy, 0.035, 0.02))
        offset[:, :2] *= (clear * ~carrying)[:, None]
        offset[:, 2] = np.where(
            carrying, np.where(lifting, CARRY, put_height) - hand[:, 2], offset[:, 2]
        )
        grip = np.where(carrying, _ramp(hand[:, 2] - put_height, 0.004, 0.012), grip)
        grip = np.maximum(grip, lifting)

        turns = -hand[:, 3:5], (turn * clear * ~carrying)[:, None]
        lead = np.hstack([_at_most(offset, LEAD), *(_at_most(part, TURN_LEAD) for part in turns)])
        targets.append(hand + lead)
        hand += DROID_SHARE * lead
        reach = CLOSING_SPEED / RATE_HZ
        closure += np.clip(np.minimum(grip, GRIPPING[0]) - closure, -reach, reach)
        grips.append(grip)
    return flange_of(np.stack(targets, axis=1)), np.stack(grips, axis=1)


def flange_of(hand: Values) -> Values:
    transform = pose.pose_to_transform(hand)
    transform[..., :3, :3] = transform[..., :3, :3] @ DOWN
    return np.asarray(transform @ np.linalg.inv(FLANGE_TO_FINGERTIPS))


def _approach_height(hand: Values, closure: Values, cube: Values) -> Values:
    """The height to keep above the cube: the hand descends only when aligned and open."""
    offset_xy, turn = np.linalg.norm(cube[:, :2] - hand[:, :2], axis=1), cube[:, 3] - hand[:, 5]
    misalignment = offset_xy + 0.03 * np.abs(turn) + 0.5 * np.maximum(closure - GRIPPING[1], 0)
    return np.asarray(HOVER * _ramp(misalignment, 0.008, 0.04) + 0.4 * np.minimum(offset_xy, 0.25))


def _ramp(value: Values, zero_at: float, one_at: float) -> Values:
    return np.clip((value - zero_at) / (one_at - zero_at), 0, 1)


def _at_most(offset: Values, longest: float) -> Values:
    length = np.linalg.norm(offset, axis=1, keepdims=True) + 1e-9
    return np.asarray(offset / length * longest * np.tanh(length / longest))
