"""Whether another arm than a Franka shows the policy the base and the flange that DROID has.

DROID's arms work along their base's x axis. Their flange's z axis runs along the fingers, which
open along its y axis, and the wrist camera is on its -x side. So with the fingers down and the
camera nearest the base, the flange has a roll of 180°, and no pitch or yaw.
"""

import math
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from praxis_ros.doctor.findings import Finding, ok, warning
from praxis_ros.errors import PraxisError
from praxis_ros.inputs import Values
from praxis_ros.rigs import kinematics, pose
from praxis_ros.rigs.grippers import FRANKA_HAND, FRANKA_TCP, known_gripper
from praxis_ros.settings.declaration import POSE_COMMANDS, ArmSettings

USUAL_POSE = "the fingers down and opening sideways, and the wrist camera nearest the base"
# Beyond these, in rad, the arm is not in DROID's usual pose.
MAX_BEARING, MAX_TILT, MAX_YAW = math.radians(60), math.radians(45), math.radians(30)
ALIGNED = math.radians(3)


def check_alignment(group: str, arm: ArmSettings, flange: Values, urdf: str) -> Finding:
    """`flange` is the measured pose, as the policy sees it."""
    if abs(bearing := math.atan2(flange[1], flange[0])) > MAX_BEARING:
        text = f"the {group} is {math.degrees(bearing):.0f}° from x, along which DROID's arms work"
        offset = _turned(arm.base_offset, -_nearest(bearing, math.pi / 2))
        return warning(
            "frames", text, f"If your table is there, set {group}.base_offset to {offset}"
        )
    if pose.rpy_to_matrix(flange[3:])[2, 2] > -math.cos(MAX_TILT):
        text = f"the z axis of the {group}'s flange does not point down, as DROID's does at a start"
        fix = f"Put the arm with {USUAL_POSE}. If it is so, {group}.tool_frame needs z along them"
        return warning("frames", text, fix)

    is_hand = known_gripper("droid", arm.gripper.joint) is FRANKA_HAND
    mount = FRANKA_TCP[5] * is_hand  # a Franka Hand is turned on the flange
    turn, basis = mount - flange[5], "judged by the present pose"
    if (opening := _opening_angle(arm, urdf)) is None:
        turn = _nearest(turn, math.pi / 4) * (abs(math.remainder(turn, math.tau)) > MAX_YAW)
    else:  # the fingers are symmetric, so only the pose tells the camera's side
        exact = math.pi / 2 + mount - opening
        turn, basis = exact + _nearest(turn - exact, math.pi), "judged by the URDF's fingers"
    if abs(turn := math.remainder(turn, math.tau)) < ALIGNED:
        return ok("frames", f"the {group}'s tool is aligned with DROID's flange, {basis}")
    text = f"the {group}'s tool is turned {math.degrees(turn):.0f}° from DROID's flange, {basis}"
    fix = (
        f"If the arm has {USUAL_POSE}, set {group}.pose.offset to {_turned(arm.pose.offset, turn)}"
    )
    if arm.command.type in POSE_COMMANDS:
        fix += f", and {group}.command.offset to {_turned(arm.command.offset, turn)}"
    return warning("frames", text, fix)


def _opening_angle(arm: ArmSettings, urdf: str) -> float | None:
    """The direction in which the fingers open, around the flange's z axis from its x axis."""
    with suppress(PraxisError, KeyError):  # no URDF, or one without the gripper
        model = kinematics.parse_urdf(urdf)
        joint = model.joints[arm.gripper.joint]
        chain = model.chain(arm.tool_frame, joint.child)
        finger = chain.transform(np.zeros(len(chain.joint_names)))
        x, y, z = (pose.pose_to_transform(arm.pose.offset) @ finger)[:3, :3] @ joint.axis
        if abs(z) < 0.1:
            return math.atan2(y, x) + math.pi / 2 * (joint.kind != "prismatic")
    return None


def _nearest(angle: float, step: float) -> float:
    return round(angle / step) * step


def _turned(offset: Sequence[float], angle: float) -> list[float]:
    turned = pose.pose_to_transform([0, 0, 0, 0, 0, angle]) @ pose.pose_to_transform(offset)
    return [round(value, 6) + 0.0 for value in pose.transform_to_pose(turned).tolist()]
