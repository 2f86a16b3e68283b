"""Franka arms from their published figures, so that a DROID cell needs no URDF."""

from math import pi

from praxis_ros.errors import PraxisError
from praxis_ros.rigs.kinematics.model import Joint, RobotModel
from praxis_ros.rigs.pose import pose_to_transform

# Modified Denavit-Hartenberg parameters of joints 1 to 7, the same on both arms:
# a (m), d (m), alpha (rad).
_GEOMETRY = (
    (0.0, 0.333, 0.0),
    (0.0, 0.0, -pi / 2),
    (0.0, 0.316, pi / 2),
    (0.0825, 0.0, pi / 2),
    (-0.0825, 0.384, -pi / 2),
    (0.0, 0.0, pi / 2),
    (0.088, 0.0, pi / 2),
)
# Joint, parent, child and origin of the flange and of the Franka Hand's frames.
_FIXED = (
    ("joint8", "link7", "link8", (0.0, 0.0, 0.107, 0.0, 0.0, 0.0)),
    ("hand_joint", "link8", "hand", (0.0, 0.0, 0.0, 0.0, 0.0, -pi / 4)),
    ("hand_tcp_joint", "hand", "hand_tcp", (0.0, 0.0, 0.1034, 0.0, 0.0, 0.0)),
)
# Lower (rad), upper (rad), velocity (rad/s).
_LIMITS = {
    "fr3": (
        (-2.9007, 2.9007, 2.62),
        (-1.8361, 1.8361, 2.62),
        (-2.9007, 2.9007, 2.62),
        (-3.077, -0.1169, 2.62),
        (-2.8763, 2.8763, 5.26),
        (0.4398, 4.6216, 4.18),
        (-3.0508, 3.0508, 5.26),
    ),
    "panda": (
        (-2.8973, 2.8973, 2.175),
        (-1.7628, 1.7628, 2.175),
        (-2.8973, 2.8973, 2.175),
        (-3.0718, -0.0698, 2.175),
        (-2.8973, 2.8973, 2.61),
        (-0.0175, 3.7525, 2.61),
        (-2.8973, 2.8973, 2.61),
    ),
}
BUILTIN_MODELS = tuple(_LIMITS)


def builtin(name: str) -> RobotModel:
    """Joints NAME_joint1 to 7; links NAME_link0 to 8 (the flange), NAME_hand and NAME_hand_tcp."""
    if name not in _LIMITS:
        raise PraxisError(
            f"there is no built-in robot model named {name!r}. "
            f"Choose one of {', '.join(BUILTIN_MODELS)}, or give a URDF."
        )
    joints = []
    for index, (a, d, alpha) in enumerate(_GEOMETRY):
        lower, upper, velocity = _LIMITS[name][index]
        position = pose_to_transform((a, 0, 0, alpha, 0, 0)) @ (0, 0, d, 1)
        joints.append(
            Joint(
                name=f"{name}_joint{index + 1}",
                kind="revolute",
                parent=f"{name}_link{index}",
                child=f"{name}_link{index + 1}",
                origin=(*position[:3].tolist(), alpha, 0.0, 0.0),
                lower=lower,
                upper=upper,
                velocity=velocity,
            )
        )
    joints += [
        Joint(
            name=f"{name}_{joint}",
            kind="fixed",
            parent=f"{name}_{parent}",
            child=f"{name}_{child}",
            origin=origin,
        )
        for joint, parent, child, origin in _FIXED
    ]
    return RobotModel(joints, f"the built-in {name} model")
