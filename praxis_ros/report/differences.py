"""How far apart two rows of a rig are, in millimetres, degrees and gripper closure."""

import numpy as np

from praxis_ros.inputs import Values
from praxis_ros.recording.writer import Chains
from praxis_ros.rigs import Rig, pose

MEASURES = ("millimetres", "degrees", "gripper")


def separation(rig: Rig, one: Values, other: Values, chains: Chains) -> dict[str, float]:
    """The largest over the arms. Joints give degrees, and millimetres only with a chain."""
    found: dict[str, list[float]] = {name: [] for name in MEASURES}
    for arm, start, end in zip(
        rig.arms, positions(rig, one, chains), positions(rig, other, chains), strict=True
    ):
        if start is not None and end is not None:
            found["millimetres"].append(float(np.linalg.norm(start - end)))
        if arm.pose is None:
            angle = np.abs(one[arm.joints] - other[arm.joints]).max()
        else:
            angle = pose.angle_between(
                *pose.rpy_to_matrix([one[arm.pose][3:], other[arm.pose][3:]])
            )
        found["degrees"].append(float(np.degrees(angle)))
        found["gripper"].append(abs(float(one[arm.gripper] - other[arm.gripper])))
    return {name: float(np.max(values)) for name, values in found.items() if values}


def positions(rig: Rig, row: Values, chains: Chains) -> list[Values | None]:
    """Where each arm's tool is, in millimetres, or None for joints without a chain."""
    found: list[Values | None] = []
    for arm, chain in zip(rig.arms, chains, strict=True):
        if arm.pose is not None:
            found.append(1000 * row[arm.pose][:3])
        else:
            found.append(None if chain is None else 1000 * chain.transform(row[arm.joints])[:3, 3])
    return found


def display_units(rig: Rig) -> list[tuple[str, float]]:
    """For each value: its unit in a report, and the factor that takes it there."""
    units = [("°", 180 / np.pi)] * len(rig.value_names)
    for arm in rig.arms:
        units[arm.gripper] = ("0 open, 1 closed", 1.0)
        if arm.pose is not None:
            units[arm.pose.start : arm.pose.start + 3] = [("mm", 1000.0)] * 3
    return units
