"""The simulated robots: their makers' joints and limits, and capsules for a body."""

from collections.abc import Sequence
from dataclasses import replace
from math import inf, pi, tau
from typing import Any, NamedTuple

from praxis_ros.rigs import kinematics
from praxis_ros.rigs.kinematics import Joint

H = pi / 2
WHITE, DARK, STEEL, BLUE = "0.97 0.97 0.98", "0.2 0.21 0.24", "0.72 0.73 0.75", "0.6 0.73 0.82"

type Capsule = tuple[str, float, str]  # its two ends in the link's frame, its radius and colour


class Robot(NamedTuple):
    config: str  # the shipped file with its cell's settings
    joints: Sequence[Joint]  # in a row, from the base frame to the tool frame
    capsules: Sequence[Sequence[Capsule]]  # for the base, then for each moving link
    posture: Sequence[float]  # rad, with the tool pointing at the table
    # For each joint: stiffness (N m/rad), damping (N m s/rad) and the largest torque (N m).
    servos: Sequence[tuple[float, float, float]] = ()
    is_stiff: bool = True
    jaw: Joint | None = None  # its own gripper. Without one, it carries a Franka Hand

    @property
    def names(self) -> list[str]:
        return [each.name for each in self.joints if each.kind != "fixed"]


def joint(
    name: str,
    parent: str,
    child: str,
    origin: tuple[float, ...],
    limits: tuple[float, float, float] | None = None,  # lower, upper, velocity. None: fixed
    axis: tuple[float, ...] = (0, 0, 1),
    kind: str = "revolute",
) -> Joint:
    lower, upper, velocity = limits or (-inf, inf, inf)
    fixed = Joint(name=name, kind="fixed", parent=parent, child=child, origin=origin, axis=axis)
    return (
        replace(fixed, kind=kind, lower=lower, upper=upper, velocity=velocity) if limits else fixed
    )


def _in_a_row(base: str, *rows: tuple[Any, ...]) -> list[Joint]:
    """Each row has the arguments of `joint`, without the parent."""
    parents = [base, *(row[1] for row in rows)]
    return [joint(row[0], parent, *row[1:]) for parent, row in zip(parents, rows, strict=False)]


def _sticks(joints: Sequence[Joint], radius: float) -> list[list[Capsule]]:
    """For each link but the last, a capsule as far as the next joint."""
    return [[("0 0 0 {} {} {}".format(*each.origin), radius, WHITE)] for each in joints]


# Damping over stiffness, with the joints' own 2 N m s/rad, is the 0.28 s of DROID's soft arm.
FRANKA = Robot(
    "sim.yaml",
    list(kinematics.builtin("fr3").joints.values())[:8],
    (
        (("0 0 0.07 0 0 0.1", 0.075, WHITE),),
        (
            ("0 0 -0.175 0 0 -0.165", 0.063, DARK),
            ("0 0 -0.14 0 0 -0.06", 0.06, WHITE),
            ("0 -0.04 0 0 0.04 0", 0.064, WHITE),
        ),
        (("0 -0.05 0 0 -0.16 0", 0.058, WHITE),),
        (("0 0 -0.135 0 0 -0.125", 0.059, DARK), ("0 0 -0.1 0.0825 0 0", 0.056, WHITE)),
        (("0 0 -0.035 0 0 0.035", 0.06, WHITE), ("-0.02 0.02 0 -0.0825 0.1 0", 0.055, WHITE)),
        (("0 0 -0.265 0 0 -0.255", 0.056, DARK), ("0 0 -0.23 0 0.02 -0.03", 0.048, WHITE)),
        (("0 0 -0.03 0 0 0.02", 0.05, WHITE), ("0.02 0 0 0.088 0 0", 0.044, WHITE)),
        (("0 0 -0.02 0 0 0.045", 0.045, WHITE), ("0 0 0.07 0 0 0.08", 0.04, DARK)),
    ),
    (0.0, -0.1, 0.0, -2.2, 0.0, 2.1, pi / 4),
    ((290, 80, 87),) * 4 + ((49.5, 12, 12),) * 3,
    is_stiff=False,
)

# The servos of the stiff arms trail their set points by 20 ms.
UR5 = Robot(  # the e-Series
    "sim_ur5.yaml",
    _in_a_row(
        "base_link",
        ("shoulder_pan_joint", "shoulder_link", (0, 0, 0.1625, 0, 0, pi), (-tau, tau, pi)),
        ("shoulder_lift_joint", "upper_arm_link", (0, 0, 0, H, 0, 0), (-tau, tau, pi)),
        ("elbow_joint", "forearm_link", (-0.425, 0, 0, 0, 0, 0), (-pi, pi, pi)),
        ("wrist_1_joint", "wrist_1_link", (-0.3922, 0, 0.1333, 0, 0, 0), (-tau, tau, pi)),
        ("wrist_2_joint", "wrist_2_link", (0, -0.0997, 0, H, 0, 0), (-tau, tau, pi)),
        ("wrist_3_joint", "wrist_3_link", (0, 0.0996, 0, -H, 0, 0), (-tau, tau, pi)),
        ("wrist_3-tool0", "tool0", (0,) * 6),
    ),
    (
        (("0 0 0.065 0 0 0.07", 0.065, DARK),),
        (("0 0 -0.03 0 0 0.02", 0.06, BLUE), ("0 0 0 0 -0.06 0", 0.056, STEEL)),
        (
            ("0 0 0.12 0 0 0.16", 0.06, BLUE),
            ("-0.06 0 0.138 -0.37 0 0.138", 0.054, STEEL),
            ("-0.425 0 0.1 -0.425 0 0.16", 0.06, BLUE),
        ),
        (
            ("0 0 0 0 0 0.04", 0.055, DARK),
            ("-0.04 0 0.007 -0.36 0 0.007", 0.04, STEEL),
            ("-0.3922 0 -0.005 -0.3922 0 0.04", 0.04, BLUE),
        ),
        (("0 0 -0.05 0 0 -0.02", 0.036, DARK), ("0 0.02 0 0 -0.03 0", 0.04, BLUE)),
        (("0 -0.02 0 0 0.025 0", 0.04, BLUE),),
        (("0 0 -0.04 0 0 -0.03", 0.034, STEEL),),
    ),
    (-0.27, -1.6, 1.7, -1.67, -H, -pi / 3),
    ((20000, 400, 150),) * 3 + ((2000, 38, 28),) * 3,
)

XARM7 = Robot(
    "sim_xarm7.yaml",
    _in_a_row(
        "link_base",
        ("joint1", "link1", (0, 0, 0.267, 0, 0, 0), (-tau, tau, 3.14)),
        ("joint2", "link2", (0, 0, 0, -H, 0, 0), (-2.059, 2.0944, 3.14)),
        ("joint3", "link3", (0, -0.293, 0, H, 0, 0), (-tau, tau, 3.14)),
        ("joint4", "link4", (0.0525, 0, 0, H, 0, 0), (-0.19198, 3.927, 3.14)),
        ("joint5", "link5", (0.0775, -0.3425, 0, H, 0, 0), (-tau, tau, 3.14)),
        ("joint6", "link6", (0, 0, 0, H, 0, 0), (-1.69297, pi, 3.14)),
        ("joint7", "link7", (0.076, 0.097, 0, -H, 0, 0), (-tau, tau, 3.14)),
        ("joint_eef", "link_eef", (0,) * 6),
    ),
    (
        (("0 0 0.063 0 0 0.11", 0.063, WHITE),),
        (("0 0 -0.08 0 -0.02 0", 0.055, WHITE),),
        (("0 0 0.01 0 0 0.05", 0.055, WHITE), ("0 -0.03 0.03 0 -0.15 0", 0.05, WHITE)),
        (("0 0 -0.1 0.0525 0 0", 0.048, WHITE),),
        (("0 0 -0.02 0 0 0.04", 0.048, WHITE), ("0.02 -0.02 0.02 0.0775 -0.13 0", 0.043, WHITE)),
        (("0 0 -0.17 0 0.02 -0.02", 0.04, WHITE),),
        (("0 0 0 0.06 0 0", 0.038, WHITE), ("0.076 -0.01 0 0.076 0.025 0", 0.04, WHITE)),
        (("0 0 -0.04 0 0 -0.03", 0.034, STEEL),),
    ),
    (0.0, 0.1, 0.0, 1.15, 0.0, 1.05, pi / 4),
    ((8000, 160, 50),) * 2 + ((4000, 80, 30),) * 2 + ((2000, 38, 30),) + ((2000, 38, 20),) * 2,
)

_SO101 = _in_a_row(
    "base_link",
    ("shoulder_pan", "shoulder", (0.0388, 0, 0.0624, pi, 0, -pi), (-1.92, 1.92, 10)),
    ("shoulder_lift", "upper_arm", (-0.0304, -0.0183, -0.0542, -H, -H, 0), (-1.745, 1.745, 10)),
    ("elbow_flex", "lower_arm", (-0.1126, -0.028, 0, 0, 0, H), (-1.69, 1.69, 10)),
    ("wrist_flex", "wrist", (-0.1349, 0.0052, 0, 0, 0, -H), (-1.658, 1.658, 10)),
    ("wrist_roll", "gripper_link", (0, -0.0611, 0.0181, H, 0.0487, pi), (-2.744, 2.841, 10)),
    ("gripper_frame_joint", "gripper_frame_link", (-0.0079, -0.0002, -0.0981, 0, pi, 0)),
)
_JAW = joint("gripper", "gripper_link", "jaw", (0.02, 0.019, -0.023, H, 0, 0), (-0.175, 1.745, 10))
SO101 = Robot("so101.yaml", _SO101, _sticks(_SO101, 0.016), (0, -0.29, 0.44, 1, -0.2), jaw=_JAW)

_YAM = _in_a_row(
    "base",
    ("joint1", "link1", (0, 0, 0.068, 0, H, pi), (-2.618, pi, 1), (-1, 0, 0)),
    ("joint2", "link2", (-0.0455, -0.0339, -0.02, 0, 0, -pi), (0, 3.665, 1), (0, 1, 0)),
    ("joint3", "link3", (0, -0.0688, 0.264, 0, 0, -pi), (0, pi, 1), (0, 1, 0)),
    ("joint4", "link4", (-0.06, -0.0688, -0.245, 0, 0, 0), (-1.693, H, 1), (0, 1, 0)),
    ("joint5", "link5", (-0.0405, 0.0339, -0.074, 0, 0, 0), (-H, H, 1), (1, 0, 0)),
    ("joint6", "gripper", (0.0405, 0, -0.0356, 0, 0, 0), (-2.094, 2.094, 1), (0, 0, -1)),
)
YAM = Robot(
    "yam.yaml",
    _YAM,
    [*_sticks(_YAM, 0.022), [("0 0 -0.03 0 0 -0.125", 0.02, DARK)]],
    (0, 1.3, 1.2, -0.8, 0, 0),
    jaw=joint("joint7", "gripper", "tip", (0,) * 6, (-0.04695, 0, 1), (0, 1, 0), "prismatic"),
)

RIGS = {"so101": SO101, "yam": YAM}  # kinematic
ARMS = {"franka": FRANKA, "ur5": UR5, "xarm7": XARM7}  # each with a Franka Hand, for rig droid
