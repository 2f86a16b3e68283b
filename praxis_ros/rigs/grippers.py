"""The grippers that are recognised by their joint's name, with their usual drivers' values."""

import math
import re
from typing import NamedTuple

FRANKA_TCP = (0.0, 0.0, 0.1034, 0.0, 0.0, -math.pi / 4)  # as seen from the flange


class KnownGripper(NamedTuple):
    joint: str  # a pattern for the end of its name
    rigs: tuple[str, ...]  # where that name identifies it; empty for all
    open: float
    closed: float
    length: float  # m from the tool frame to the fingertips; on pose rigs, from the policy's frame
    floor: float | None  # m: the workspace's floor that keeps them off a table at z = 0
    widest: float = 1.5  # the longest plausible travel, as a multiple of this one


FRANKA_HAND = KnownGripper(r"(fr3|panda|fer).*finger_joint[12]", (), 0.04, 0.0, 0.112, 0.115)
ROBOTIQ_2F85 = KnownGripper("robotiq_85_left_knuckle_joint", (), 0.0, 0.7929, 0.174, 0.18)
XARM_GRIPPER = KnownGripper("drive_joint", (), 0.0, 0.85, 0.172, 0.18)
YAM_FINGERS = KnownGripper("joint[78]", ("yam",), -0.04695, 0.0, 0.012, 0.015)
# The points of so101_new_calib.urdf's range that the policy was trained with. The jaw opens wider.
SO101_JAW = KnownGripper("", ("so101",), 0.634, -0.148, 0.0, None, widest=3.0)


def known_gripper(rig: str, joint: str) -> KnownGripper | None:
    for gripper in (FRANKA_HAND, ROBOTIQ_2F85, XARM_GRIPPER, YAM_FINGERS, SO101_JAW):
        if rig in (gripper.rigs or (rig,)) and re.search(f"{gripper.joint}$", joint):
            return gripper
    return None
