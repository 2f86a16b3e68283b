"""Settings that are allowed, but leave the arm less guarded than their author may think."""

import math
import re
from collections.abc import Iterator
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from praxis_ros.errors import PraxisError
from praxis_ros.rigs import kinematics
from praxis_ros.settings.declaration import NO_OFFSET, ArmSettings, Guard, Settings
from praxis_ros.settings.plausibility import FRANKA_ROOT, FULL_TURN

MAX_REACH = 3.0  # m; an FR3 reaches 0.86
# The most of each limit that can still stop an arm, and the unit that a larger one suggests.
LOOSEST = {
    "max_speed": (5.0, "m/s", "cm/s or mm/s"),
    "max_turn_speed": (12.0, "rad/s", "degrees"),
    "max_joint_speed": (12.0, "rad/s", "degrees"),
    "max_following_distance": (1.0, "m", "centimetres or millimetres"),
    "max_following_angle": (math.pi, "rad", "degrees"),
    "start_margin": (0.5, "m", "centimetres or millimetres"),
    "jump_turn_speed": (50.0, "rad/s", "degrees"),
}
FRANKA_HAND = re.compile(r"(fr3|panda|fer)\w*_(hand|hand_tcp|EE)$")
# A joint's name -> its positions when open and when closed.
KNOWN_GRIPPERS = {
    re.compile(r"(fr3|panda|fer).*finger_joint1$"): (0.04, 0.0),
    re.compile("robotiq_85_left_knuckle_joint$"): (0.0, 0.7929),
}


def settings_warnings(
    settings: Settings, joint_limits: NDArray[np.float64] | None = None
) -> list[str]:
    """Each is a cause and then a fix. `joint_limits` is a reading's, for a URDF on a topic."""
    found = list(_loose_limits(settings.guard))
    for (group, arm), layout in zip(settings.arms.items(), settings.rig.arms, strict=True):
        if layout.joints is None:
            found += _cartesian(group, arm)
        else:
            limits = _urdf_limits(arm) if joint_limits is None else joint_limits[:, layout.joints]
            found += _unlimited_joints(group, arm, limits)
        found += _gripper(group, arm)
    return found


def known_travel(joint: str) -> tuple[float, float] | None:
    """The positions of a well-known gripper's joint, open and closed."""
    return next((ends for name, ends in KNOWN_GRIPPERS.items() if name.search(joint)), None)


def _loose_limits(guard: Guard) -> Iterator[str]:
    for name, (most, unit, mistaken) in LOOSEST.items():
        if (value := getattr(guard, name)) > most:
            yield (
                f"guard.{name} is {value:g} {unit}, which stops no real arm, as if in {mistaken}. "
                f"For a real arm give {unit}; the default is {getattr(Guard, name):g}"
            )


def _cartesian(group: str, arm: ArmSettings) -> Iterator[str]:
    if (reach := max(map(abs, arm.workspace_min + arm.workspace_max))) > MAX_REACH:
        yield (
            f"the {group}'s workspace reaches {reach:g} m from its base, as if in centimetres or "
            f"millimetres. Give {group}.workspace_min and workspace_max in metres"
        )
    if arm.pose.source == "franka" and arm.pose.offset != NO_OFFSET:
        yield (
            f"the built-in Franka chain gives the flange already, and {group}.pose.offset moves "
            f"it again. If the controller moves the TCP, set only {group}.command.offset"
        )
    if FRANKA_HAND.search(arm.tool_frame) and arm.pose.offset == NO_OFFSET:
        yield (
            f"{group}.tool_frame is {arm.tool_frame}, a frame of the hand, and is taken for the "
            f"flange. Set it to link8, or set {group}.pose.offset: for the TCP, to "
            "[0.0, 0.0, 0.1034, 0.0, 0.0, -0.785398]"
        )
    if arm.pose.source == "franka" and arm.base_frame.lstrip("/") == FRANKA_ROOT:
        yield (
            f"the built-in Franka chain takes the frame {FRANKA_ROOT} to be at the arm's link0. "
            f"If your URDF mounts the arm elsewhere, set {group}.pose.source to description"
        )


def _urdf_limits(arm: ArmSettings) -> NDArray[np.float64] | None:
    if arm.pose.source == "urdf":
        with suppress(PraxisError):  # the inputs report it
            return np.array(kinematics.read_urdf(arm.pose.urdf).limits(arm.joints)[:2])
    return None


def _unlimited_joints(
    group: str, arm: ArmSettings, urdf: NDArray[np.float64] | None
) -> Iterator[str]:
    if urdf is None and arm.pose.source != "none":
        return
    low, high = np.full((2, len(arm.joints)), [[-np.inf], [np.inf]]) if urdf is None else urdf
    if arm.joint_min:
        low, high = np.maximum(low, arm.joint_min), np.minimum(high, arm.joint_max)
    spans = zip(arm.joints, high - low, strict=True)
    if free := [name for name, span in spans if span > 2 * FULL_TURN]:
        yield (
            f"there is no limit on {', '.join(free)} within two turns. "
            f"Set {group}.joint_min and {group}.joint_max, in radians"
        )


def _gripper(group: str, arm: ArmSettings) -> Iterator[str]:
    gripper = arm.gripper
    if (ends := known_travel(gripper.joint)) is None:
        return
    share = (gripper.closed - gripper.open) / (ends[1] - ends[0])
    if not 0 < share < 1.5:
        fault = "are inverted" if share < 0 else "seem to be in another unit"
        yield (
            f"{group}.gripper.open and closed {fault}: {gripper.joint} is usually open at "
            f"{ends[0]:g} and closed at {ends[1]:g}. Set those, unless your driver differs"
        )
