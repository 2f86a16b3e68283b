"""Error figures between two runs of a policy. It does not import torch."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from praxis_ros.rigs import get_rig
from praxis_ros.rigs.pose import rpy_to_matrix


class Errors(NamedTuple):
    """Absolute differences as fractions of the action ranges. NaN if any action is not finite."""

    max: float
    mean: float


def compare(rig: str, chunks: Sequence[ArrayLike], expected: Sequence[ArrayLike]) -> Errors:
    errors = np.concatenate(
        [get_rig(rig).errors(a, b) for a, b in zip(chunks, expected, strict=True)]
    )
    return Errors(float(errors.max()), float(errors.mean()))


def rotation_errors(
    rig: str, chunks: Sequence[ArrayLike], expected: Sequence[ArrayLike]
) -> dict[str, float]:
    """The angles between the two runs' orientations. Empty for a rig without a pose.

    Roll, pitch and yaw would overstate them near a pitch of 90 degrees.
    """
    rows, poses = (np.concatenate(x) for x in (chunks, expected)), get_rig(rig).arms
    columns = [arm.pose for arm in poses if arm.pose is not None]
    if not columns:
        return {}
    ours, theirs = (np.array([rpy_to_matrix(x[:, at][:, 3:]) for at in columns]) for x in rows)
    chords = np.linalg.norm(ours - theirs, axis=(-2, -1))  # 8 ** 0.5 * sin(angle / 2)
    degrees = np.degrees(2 * np.arcsin(np.minimum(chords / 8**0.5, 1)))
    return {"max_degrees": float(degrees.max()), "mean_degrees": float(degrees.mean())}
