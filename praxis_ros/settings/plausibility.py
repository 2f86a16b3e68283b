"""Values that are well formed, and would still send the arm to the wrong place."""

import math
import re
from collections.abc import Iterator

from praxis_ros.errors import PraxisError
from praxis_ros.settings.declaration import ArmSettings, Settings

MAX_TOOL_OFFSET = 1.0  # m; a Franka Hand's is 0.1034 and a Robotiq 2F-85's 0.17
MAX_BASE_OFFSET = 5.0  # m
FULL_TURN = 2 * math.pi + 0.02  # rad, as people round it
MAX_JOINT_LIMIT = 2 * FULL_TURN
FRANKA_ROOT = "base"  # franka_description's root link, which is at link0 unless it was moved


def check_plausibility(settings: Settings) -> None:
    for group, arm in settings.arms.items() if settings.guard.check_config else ():
        for problem in (*_unit_problems(group, arm), *_frame_problems(group, arm)):
            raise PraxisError(f"{problem}. If it is right as it is, turn guard.check_config off")


def _unit_problems(group: str, arm: ArmSettings) -> Iterator[str]:
    for name, offset, longest in (
        ("pose.offset", arm.pose.offset, MAX_TOOL_OFFSET),
        ("command.offset", arm.command.offset, MAX_TOOL_OFFSET),
        ("base_offset", arm.base_offset, MAX_BASE_OFFSET),
    ):
        length, angle = math.hypot(*offset[:3]), max(offset[3:], key=abs)
        found = {
            f"is {length:g} m long, as if in millimetres or centimetres": length > longest,
            f"turns by {angle:g} rad, as if in degrees": abs(angle) > FULL_TURN,
        }
        if faults := [text for text, applies in found.items() if applies]:
            yield f"{group}.{name} {', and '.join(faults)}. Give metres and radians"
    for name, limits in (("joint_min", arm.joint_min), ("joint_max", arm.joint_max)):
        if abs(angle := max(limits, key=abs, default=0.0)) > MAX_JOINT_LIMIT:
            yield f"{group}.{name} holds {angle:g} rad, as if in degrees. Give radians"


def _frame_problems(group: str, arm: ArmSettings) -> Iterator[str]:
    frame = arm.base_frame.lstrip("/")
    if arm.pose.source != "franka" or frame == FRANKA_ROOT:
        return
    # In a cell of two arms, `left_fr3_joint1` and `right_fr3_link0` belong to different ones.
    owners = {_owner(frame), _owner(arm.joints[0])} - {""}
    if not frame.endswith("link0") or len(owners) > 1:
        yield (
            f"the built-in Franka chain begins at the arm's own link0, so its poses are not in "
            f"{frame}. Set {group}.base_frame to that link, or {group}.pose.source to description, "
            "urdf or tf"
        )


def _owner(name: str) -> str:
    return re.sub(r"fr3(v2)?|panda|fer|(link|joint)_?\d$|[\W_]", "", name)
