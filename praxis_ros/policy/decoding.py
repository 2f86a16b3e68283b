"""Between a rig's rows (SI units) and the network's rows (normalised).

In a network row, an arm with a pose takes ten values: x y z, the first two columns of its rotation
matrix, and the gripper. An arm with joints takes its joints and the gripper. A state is absolute.
An action is relative to the state at the start of its chunk, except for the gripper.
"""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from praxis_ros.bundle.manifest import Normalization
from praxis_ros.rigs import Rig
from praxis_ros.rigs.pose import Floats, matrix_to_rpy, rpy_to_matrix

ROWS_PER_TOKEN = 4
MIN_DEVIATION = 1e-6


def normalize_state(
    rig: Rig, normalization: Normalization, state: ArrayLike
) -> NDArray[np.float32]:
    """One state row of the rig -> one row of the network."""
    state = np.asarray(state, dtype=np.float64)
    parts = []
    for arm in rig.arms:
        if arm.pose is not None:
            pose = state[arm.pose]
            parts += [pose[:3], *rpy_to_matrix(pose[3:]).T[:2]]
        else:
            parts.append(state[arm.joints])
        gripper = state[[arm.gripper]]
        parts.append(gripper.clip(0, 1) if rig.clips_gripper_state else gripper)
    centred = np.concatenate(parts) - normalization.proprio_mean
    return np.asarray(centred / np.maximum(normalization.proprio_std, MIN_DEVIATION), np.float32)


def decode_actions(
    rig: Rig, normalization: Normalization, tokens: ArrayLike, state: ArrayLike, cold: bool
) -> NDArray[np.float32]:
    """The sampler's (6, 4 * D) tokens -> absolute targets, one row of the rig for each tick.

    A cold chunk has 21 rows, because its first token stands for one tick only; any other has 24.
    A network value that is NaN or infinite comes out as NaN, never as a clipped, plausible target.
    """
    state = np.asarray(state, dtype=np.float64)
    rows = np.array(tokens, dtype=np.float64).reshape(-1, len(normalization.action_q01))
    rows[np.isinf(rows)] = np.nan
    if cold:
        rows = np.delete(rows, slice(1, ROWS_PER_TOKEN), axis=0)
    scaled = list(normalization.q99_dims)
    low, high = np.array([normalization.action_q01, normalization.action_q99])[:, scaled]
    rows[:, scaled] = low + (rows[:, scaled].clip(-1, 1) + 1) / 2 * (high - low)

    actions = np.empty((len(rows), len(rig.value_names)), dtype=np.float32)
    for arm in rig.arms:
        if arm.pose is not None:
            move, gripper, rows = rows[:, :9], rows[:, 9], rows[:, 10:]
            actions[:, arm.pose] = _move_pose(state[arm.pose], move)
        else:
            count = len(state[arm.joints])
            move, gripper, rows = rows[:, :count], rows[:, count], rows[:, count + 1 :]
            actions[:, arm.joints] = state[arm.joints] + move
        actions[:, arm.gripper] = gripper.clip(0, 1)
    return actions


def _move_pose(start: Floats, moves: Floats) -> Floats:
    """Shift and turn `start`, both along the base frame's axes, by each row of `moves`."""
    first = _unit(moves[:, 3:6])
    second = _unit(moves[:, 6:9] - first * (first * moves[:, 6:9]).sum(axis=1, keepdims=True))
    turns = np.stack([first, second, np.cross(first, second)], axis=-1)
    return np.hstack([start[:3] + moves[:, :3], matrix_to_rpy(turns @ rpy_to_matrix(start[3:]))])


def _unit(vectors: Floats) -> Floats:
    """A zero vector names no direction, so it gives NaN."""
    with np.errstate(invalid="ignore"):
        return np.asarray(vectors / np.linalg.norm(vectors, axis=1, keepdims=True))
