"""Joins a new chunk to the one that is playing, as Runway's real-time chunking does."""

import numpy as np

from praxis_ros.inputs import Values
from praxis_ros.rigs import Rig, pose

# Rows over which each difference at the seam fades out.
OFFSET_ROWS = 24
VELOCITY_ROWS = 6
GRIPPER_ROWS = 16


def blend(rig: Rig, plan: Values, new: Values, prefix: int) -> Values:
    """`new`, changed to follow `plan` for `prefix` rows and then to leave it smoothly.

    Row 0 of both belongs to the tick of the observation that `new` was computed from.
    """
    prefix = min(prefix, len(plan), len(new))
    rows = new.copy()
    rows[:prefix] = plan[:prefix]
    count = len(new) - prefix
    if prefix == 0 or count == 0:
        return rows
    for arm in rig.arms:
        linear = arm.joints
        if arm.pose is not None:
            linear = slice(arm.pose.start, arm.pose.start + 3)
            angles = slice(arm.pose.start + 3, arm.pose.stop)
            rows[prefix:, angles] = _blend_rotation(plan[:prefix, angles], new[:, angles])
        rows[prefix:, linear] = _blend_linear(plan[:prefix, linear], new[:, linear])
        old = plan[np.minimum(np.arange(prefix, len(new)), len(plan) - 1), arm.gripper]
        weight = _fade(count, GRIPPER_ROWS)
        rows[prefix:, arm.gripper] = weight * old + (1 - weight) * new[prefix:, arm.gripper]
    return rows


def _fade(count: int, rows: int) -> Values:
    """`count` weights that fall from almost 1 to 0 along half a cosine, `rows` long."""
    index = np.arange(count)
    return np.where(index < rows, (1 + np.cos(np.pi * (index + 1) / (rows + 1))) / 2, 0.0)


def _blend_linear(kept: Values, new: Values) -> Values:
    prefix, count = len(kept), len(new) - len(kept)
    rows: Values = new[prefix:] + _fade(count, OFFSET_ROWS)[:, None] * (kept[-1] - new[prefix - 1])
    if prefix < 2:
        return rows
    velocity = np.diff(kept[-3:], axis=0).mean(axis=0)
    steps = np.diff(rows[:VELOCITY_ROWS], axis=0, prepend=kept[-1:])
    drift = np.cumsum(_fade(len(steps), VELOCITY_ROWS)[:, None] * (velocity - steps), axis=0)
    rows[:VELOCITY_ROWS] += drift
    rows[VELOCITY_ROWS:] += (
        _fade(count - len(steps), OFFSET_ROWS - VELOCITY_ROWS)[:, None] * drift[-1]
    )
    return rows


def _blend_rotation(kept: Values, new: Values) -> Values:
    prefix, matrices = len(kept), pose.rpy_to_matrix(new)
    offset = pose.matrix_to_rotation_vector(pose.rpy_to_matrix(kept[-1]) @ matrices[prefix - 1].T)
    turns = pose.rotation_vector_to_matrix(_fade(len(new) - prefix, OFFSET_ROWS)[:, None] * offset)
    return pose.matrix_to_rpy(turns @ matrices[prefix:])
