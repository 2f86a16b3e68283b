"""The checks on settings beyond one value's type and range. `RULES`, at the end, lists them all."""

import math
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from enum import Enum, auto
from typing import Any, Literal, NamedTuple

import numpy as np

from praxis_ros.credentials import TOKEN_VARIABLE, may_hold_secret
from praxis_ros.errors import PraxisError, with_fix
from praxis_ros.rigs import kinematics
from praxis_ros.rigs.pose import Floats
from praxis_ros.settings.declaration import (
    JOINT_COMMANDS,
    NO_OFFSET,
    NO_TABLE,
    ArmSettings,
    Command,
    Guard,
    Settings,
)

MAX_TOOL_OFFSET = 1.0  # m; a Franka Hand's is 0.1034 and a Robotiq 2F-85's 0.17
MAX_BASE_OFFSET = 5.0  # m
MAX_REACH = 3.0  # m; an FR3 reaches 0.86
FULL_TURN = 2 * math.pi + 0.02  # rad, with room for rounding
FRANKA_ROOT = "base"  # franka_description's root link, which is at link0 unless it was moved
FRANKA_HAND = re.compile(r"(fr3|panda|fer)\w*_(hand|hand_tcp|EE)$")
# The largest value that can still stop a real arm, its unit, and the unit that a larger suggests.
LOOSEST = {
    "max_speed": (5.0, "m/s", "cm/s or mm/s"),
    "max_turn_speed": (12.0, "rad/s", "degrees"),
    "max_joint_speed": (12.0, "rad/s", "degrees"),
    "max_following_distance": (1.0, "m", "centimetres or millimetres"),
    "max_following_angle": (math.pi, "rad", "degrees"),
    "start_margin": (0.5, "m", "centimetres or millimetres"),
    "jump_turn_speed": (50.0, "rad/s", "degrees"),
}
# A joint's name -> its positions when open and when closed.
KNOWN_GRIPPERS = {
    re.compile(r"(fr3|panda|fer).*finger_joint1$"): (0.04, 0.0),
    re.compile("robotiq_85_left_knuckle_joint$"): (0.0, 0.7929),
}

Problems = Iterator[str | tuple[str, str]]  # each a message, or a message and its fix


class Severity(Enum):
    ERROR = auto()  # the settings cannot work
    REFUSED = auto()  # they would move the arm wrongly; `guard.check_config: false` allows them
    WARNING = auto()  # they guard the arm less than their author may think


class SettingsRule(NamedTuple):
    """`check` takes the settings, or an arm's group name and settings.

    For joint arms it also takes the rig's number of joints, and the URDF's limits if known.
    """

    check: Callable[..., Problems]
    scope: Literal["settings", "arms", "pose arms", "joint arms"]
    severity: Severity
    live_severity: Severity | None = None  # when commanding a real arm, if that differs


def check_rules(settings: Settings, *, live: bool = False) -> None:
    """Raise for the first rule that forbids these settings."""
    for message, fix in find_problems(settings, Severity.ERROR, live=live):
        raise PraxisError(message, fix)
    if settings.guard.check_config:
        for message, fix in find_problems(settings, Severity.REFUSED, live=live):
            raise PraxisError(
                message, f"{fix}. If it is right as it is, turn guard.check_config off"
            )


def settings_warnings(
    settings: Settings, joint_limits: Floats | None = None, *, live: bool = False
) -> list[str]:
    found = find_problems(settings, Severity.WARNING, joint_limits, live=live)
    return [with_fix(message, fix) for message, fix in found]


def find_problems(
    settings: Settings,
    severity: Severity,
    joint_limits: Floats | None = None,
    *,
    live: bool = False,
) -> Iterator[tuple[str, str]]:
    """Each problem's message and fix. `joint_limits` is a reading's, for a URDF on a topic."""
    calls: dict[str, list[Any]] = {"settings": [(settings,)], "arms": list(settings.arms.items())}
    for group, arm, layout in settings.arm_layouts:
        if layout.joints is None:
            calls.setdefault("pose arms", []).append((group, arm))
        else:
            limits = None if joint_limits is None else joint_limits[:, layout.joints]
            calls.setdefault("joint arms", []).append((group, arm, layout.joint_count, limits))
    example = f"config/{settings.rig.name}.yaml is a working example"
    for rule in RULES:
        if severity is ((live and rule.live_severity) or rule.severity):
            for arguments in calls.get(rule.scope, ()):
                for problem in rule.check(*arguments):
                    yield (problem, example) if isinstance(problem, str) else problem


def known_travel(joint: str) -> tuple[float, float] | None:
    """The positions of a well-known gripper's joint, open and closed."""
    return next((ends for name, ends in KNOWN_GRIPPERS.items() if name.search(joint)), None)


def _inconsistent_arm(group: str, arm: ArmSettings) -> Problems:
    names = (*arm.joints, arm.gripper.joint)
    if len(set(names)) < len(names) or "" in names:
        yield f"{group}.joints and {group}.gripper.joint must be different, non-empty names"
    if not arm.joint_topics:
        yield f"{group}.joint_topics is empty"
    if not arm.base_frame or not arm.tool_frame or arm.base_frame == arm.tool_frame:
        yield f"{group}.base_frame and {group}.tool_frame must name two different frames"
    if arm.gripper.open == arm.gripper.closed:
        yield f"{group}.gripper.open and {group}.gripper.closed are equal"
    if any(low >= high for low, high in zip(arm.workspace_min, arm.workspace_max, strict=True)):
        yield f"{group}.workspace_min must be below {group}.workspace_max on every axis"
    if arm.pose.source == "urdf" and not arm.pose.urdf:
        yield f"{group}.pose.source is urdf, so {group}.pose.urdf must name a file"
    if arm.pose.source not in ("urdf", "tf", "topic") and arm.pose.urdf:
        yield f"{group}.pose.urdf is given but not used; set {group}.pose.source to urdf"


def _inconsistent_pose_arm(group: str, arm: ArmSettings) -> Problems:
    takes_joints = arm.command.type in JOINT_COMMANDS
    if takes_joints and arm.pose.source not in ("urdf", "description"):
        yield f"joint commands need the arm's URDF: {group}.pose.source must be description or urdf"
    if takes_joints and len(arm.joints) < 6:
        yield f"this rig's targets are poses, which {group}.joints cannot reach with under 6 joints"
    if takes_joints and arm.command.offset != NO_OFFSET:
        yield f"{group}.command.offset is for pose and twist commands; set only {group}.pose.offset"
    if len(arm.home) not in (0, 6):
        yield f"{group}.home must be the flange's x, y, z, roll, pitch and yaw"
    if arm.pose.source == "none":
        yield f"this rig needs the tool's pose: {group}.pose.source cannot be none"
    if arm.pose.source == "franka" and len(arm.joints) != 7:
        yield f"{group}.pose.source is franka, so {group}.joints must list 7 joints"
    if arm.pose.source == "franka" and not arm.tool_frame.endswith("link8"):
        yield (
            f"the built-in Franka chain ends at the flange (link8), not at {arm.tool_frame}; "
            f"use another {group}.pose.source"
        )
    if arm.gripper.type == "with_arm" and not takes_joints:
        yield f"{group}.gripper.type with_arm needs a joint command"
    if (arm.joint_min or arm.joint_max) and not takes_joints:
        yield f"the controller chooses the joints, so {group}.joint_min and joint_max cannot apply"
    if arm.joint_offsets:
        yield f"this rig's targets are poses, so {group}.joint_offsets cannot apply"


def _inconsistent_joint_arm(group: str, arm: ArmSettings, count: int, _: Floats | None) -> Problems:
    if len(arm.joints) != count:
        yield f"{group}.joints must list this rig's {count} joints and lists {len(arm.joints)}"
    if len(arm.joint_offsets) not in (0, count):
        yield f"{group}.joint_offsets needs {count} values, without the gripper's"
    if arm.command.type not in JOINT_COMMANDS:
        yield f"{group}.command.type must be {' or '.join(JOINT_COMMANDS)} on this rig"
    if arm.pose.source not in ("urdf", "description", "none"):
        yield f"{group}.pose.source must be urdf, description or none on this rig"
    default_workspace = ArmSettings.workspace_min, ArmSettings.workspace_max
    if (arm.workspace_min, arm.workspace_max) != default_workspace:
        yield f"this rig's targets are joints: limit them with {group}.joint_min and joint_max"
    if len(arm.home) not in (0, count):
        yield f"{group}.home must list this rig's {count} joints"
    if arm.command.response == "droid":
        yield f"{group}.command.response is for rigs whose targets are poses"
    if arm.table_height > NO_TABLE and arm.pose.source == "none":
        yield f"{group}.table_height needs the arm's URDF; set {group}.pose.source"


def _inconsistent_joints(group: str, arm: ArmSettings) -> Problems:
    count = len(arm.joints)
    if arm.joint_min or arm.joint_max or arm.pose.source == "none":
        if not len(arm.joint_min) == len(arm.joint_max) == count:
            yield f"{group}.joint_min and {group}.joint_max need {count} values each"
        elif any(low >= high for low, high in zip(arm.joint_min, arm.joint_max, strict=True)):
            yield f"{group}.joint_min must be below {group}.joint_max for every joint"
    if len(arm.posture) not in (0, count):
        yield f"{group}.posture needs {count} values, one for each joint"
    is_forward = arm.command.type in ("joint_positions", "joint_state")
    if arm.command.rate != Command.rate and not (is_forward and arm.command.smooth):
        yield f"{group}.command.rate needs smooth commands of type joint_positions or joint_state"


def _invalid_camera(settings: Settings) -> Problems:
    for view, camera in settings.cameras.items():
        group, crop = f"cameras.{view}", camera.crop
        if camera.rotate not in (0, 90, 180, 270):
            yield f"{group}.rotate must be 0, 90, 180 or 270 degrees clockwise, not {camera.rotate}"
        if crop and (len(crop) != 4 or min(crop[:2]) < 0 or min(crop[2:]) < 1):
            yield (
                f"{group}.crop must be x, y, width and height in pixels, such as "
                f"[0, 0, 1280, 720], not {list(crop)}"
            )


def _secret_in_address(settings: Settings) -> Problems:
    """Settings are written to recordings and summaries."""
    if may_hold_secret(settings.server):
        yield "server takes no password, token or query", f"Set {TOKEN_VARIABLE}"


def _shared_topic(settings: Settings) -> Problems:
    topics = {}
    for view, camera in settings.cameras.items():
        part = f" (its part {list(camera.crop)})" if camera.crop else ""  # views may share an image
        topics[f"cameras.{view}.topic"] = camera.topic + part
    for group, arm in settings.arms.items():
        topics[f"{group}.command.topic"] = arm.command.topic
        if arm.gripper.type not in ("with_arm", "none"):
            topics[f"{group}.gripper.topic"] = arm.gripper.topic
    users: dict[str, str] = {}
    for name, topic in topics.items():
        if users.setdefault(topic := topic.lstrip("/"), name) != name:
            yield f"{users[topic]} and {name} are both {topic}; each needs a topic of its own"


def _wrong_units(group: str, arm: ArmSettings) -> Problems:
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
            yield f"{group}.{name} {', and '.join(faults)}", "Give metres and radians"
    for name, limits in (("joint_min", arm.joint_min), ("joint_max", arm.joint_max)):
        if abs(angle := max(limits, key=abs, default=0.0)) > 2 * FULL_TURN:
            yield f"{group}.{name} holds {angle:g} rad, as if in degrees", "Give radians"


def _franka_in_other_frame(group: str, arm: ArmSettings) -> Problems:
    frame = arm.base_frame.lstrip("/")
    if arm.pose.source != "franka" or frame == FRANKA_ROOT:
        return
    # `left_fr3_joint1` and `right_fr3_link0` belong to different arms.
    generic_parts = r"fr3(v2)?|panda|fer|(link|joint)_?\d$|[\W_]"
    prefixes = {re.sub(generic_parts, "", name) for name in (frame, arm.joints[0])} - {""}
    if not frame.endswith("link0") or len(prefixes) > 1:
        text = "the built-in Franka chain begins at the arm's own link0, so its poses are not in"
        sources = f"{group}.pose.source to description, urdf or tf"
        yield f"{text} {frame}", f"Set {group}.base_frame to that link, or {sources}"


def _loose_limits(settings: Settings) -> Problems:
    for name, (most, unit, mistaken) in LOOSEST.items():
        if (value := getattr(settings.guard, name)) > most:
            text = f"guard.{name} is {value:g} {unit}, which stops no real arm, as if in {mistaken}"
            yield text, f"For a real arm give {unit}; the default is {getattr(Guard, name):g}"


def _huge_workspace(group: str, arm: ArmSettings) -> Problems:
    if (reach := max(map(abs, arm.workspace_min + arm.workspace_max))) > MAX_REACH:
        text = f"the {group}'s workspace reaches {reach:g} m from its base"
        fix = f"Give {group}.workspace_min and workspace_max in metres"
        yield f"{text}, as if in centimetres or millimetres", fix


def _not_the_flange(group: str, arm: ArmSettings) -> Problems:
    offset = f"{group}.pose.offset"
    if arm.pose.source == "franka" and arm.pose.offset != NO_OFFSET:
        text = f"the built-in Franka chain gives the flange already, and {offset} moves it again"
        yield text, f"If the controller moves the TCP, set only {group}.command.offset"
    if FRANKA_HAND.search(arm.tool_frame) and arm.pose.offset == NO_OFFSET:
        text = f"{group}.tool_frame is {arm.tool_frame}, a frame of the hand"
        tcp = "[0.0, 0.0, 0.1034, 0.0, 0.0, -0.785398]"
        fix = f"Set it to link8, or set {offset}: for the TCP, to {tcp}"
        yield f"{text}, and is taken for the flange", fix


def _franka_in_root_frame(group: str, arm: ArmSettings) -> Problems:
    if arm.pose.source == "franka" and arm.base_frame.lstrip("/") == FRANKA_ROOT:
        text = f"the built-in Franka chain takes the frame {FRANKA_ROOT} to be at the arm's link0"
        yield text, f"If your URDF mounts the arm elsewhere, set {group}.pose.source to description"


def _unlimited_joints(group: str, arm: ArmSettings, count: int, urdf: Floats | None) -> Problems:
    if urdf is None and arm.pose.source == "urdf":
        with suppress(PraxisError):  # the inputs report a bad URDF
            urdf = np.array(kinematics.read_urdf(arm.pose.urdf).limits(arm.joints)[:2])
    if urdf is None and arm.pose.source != "none":
        return
    low, high = np.full((2, count), [[-np.inf], [np.inf]]) if urdf is None else urdf
    if arm.joint_min:
        low, high = np.maximum(low, arm.joint_min), np.minimum(high, arm.joint_max)
    spans = zip(arm.joints, high - low, strict=True)
    if free := [name for name, span in spans if span > 2 * FULL_TURN]:
        fix = f"Set {group}.joint_min and {group}.joint_max, in radians"
        yield f"there is no limit on {', '.join(free)} within two turns", fix


def _unusual_gripper_travel(group: str, arm: ArmSettings) -> Problems:
    gripper = arm.gripper
    if (ends := known_travel(gripper.joint)) is None:
        return
    if not 0 < (ratio := (gripper.closed - gripper.open) / (ends[1] - ends[0])) < 1.5:
        fault = "are inverted" if ratio < 0 else "seem to be in another unit"
        usual = f"{gripper.joint} is usually open at {ends[0]:g} and closed at {ends[1]:g}"
        fix = "Set those, unless your driver differs"
        yield f"{group}.gripper.open and closed {fault}: {usual}", fix


# A rule may rely on the errors above it having been ruled out.
RULES = (
    SettingsRule(_secret_in_address, "settings", Severity.ERROR),
    SettingsRule(_inconsistent_arm, "arms", Severity.ERROR),
    SettingsRule(_inconsistent_pose_arm, "pose arms", Severity.ERROR),
    SettingsRule(_inconsistent_joint_arm, "joint arms", Severity.ERROR),
    SettingsRule(_inconsistent_joints, "arms", Severity.ERROR),
    SettingsRule(_invalid_camera, "settings", Severity.ERROR),
    SettingsRule(_shared_topic, "settings", Severity.ERROR),
    SettingsRule(_wrong_units, "arms", Severity.REFUSED),
    SettingsRule(_franka_in_other_frame, "pose arms", Severity.REFUSED),
    SettingsRule(_loose_limits, "settings", Severity.WARNING),
    SettingsRule(_huge_workspace, "pose arms", Severity.WARNING),
    SettingsRule(_not_the_flange, "pose arms", Severity.WARNING),
    SettingsRule(_franka_in_root_frame, "pose arms", Severity.WARNING),
    SettingsRule(_unlimited_joints, "joint arms", Severity.WARNING),
    SettingsRule(_unusual_gripper_travel, "arms", Severity.WARNING),
)
