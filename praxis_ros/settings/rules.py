"""The checks on settings beyond one value's type and range. `RULES`, at the end, lists them all."""

from collections.abc import Callable, Iterator
from enum import Enum, auto
from typing import Any, Literal, NamedTuple

from praxis_ros.credentials import TOKEN_VARIABLE, may_hold_secret
from praxis_ros.errors import PraxisError, with_fix
from praxis_ros.rigs.pose import Floats
from praxis_ros.settings import mistakes
from praxis_ros.settings.declaration import (
    JOINT_COMMANDS,
    NO_OFFSET,
    NO_TABLE,
    ArmSettings,
    Command,
    Settings,
)
from praxis_ros.settings.mistakes import Problems
from praxis_ros.settings.shipped import shipped_config

MAX_BOXES = 32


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


def check_rules(settings: Settings) -> None:
    """Raise for the first rule that forbids these settings, whatever they command."""
    for message, fix in find_problems(settings, Severity.ERROR):
        raise PraxisError(message, fix)
    if settings.guard.check_config:
        for message, fix in find_problems(settings, Severity.REFUSED):
            raise PraxisError(
                message, f"{fix}. If it is right as it is, turn guard.check_config off"
            )


def settings_warnings(settings: Settings, joint_limits: Floats | None = None) -> list[str]:
    found = find_problems(settings, Severity.WARNING, joint_limits)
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
    for rule in RULES:
        if severity is ((live and rule.live_severity) or rule.severity):
            for arguments in calls.get(rule.scope, ()):
                for problem in rule.check(*arguments):
                    yield (problem, _example(settings)) if isinstance(problem, str) else problem


def _example(settings: Settings) -> str:
    return f"{shipped_config(f'{settings.rig.name}.yaml')} is a working example"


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
    # Recordings and parameter dumps of 0.1.0 spell out its default floor of 0.
    unset = ArmSettings.workspace_min, (*ArmSettings.workspace_min[:2], 0.0)
    if arm.workspace_min not in unset or arm.workspace_max != ArmSettings.workspace_max:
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


def _invalid_obstacles(group: str, arm: ArmSettings) -> Problems:
    count, rest = divmod(len(arm.boxes), 6)
    if rest or count > MAX_BOXES:
        yield f"{group}.boxes needs 6 values for each box, and takes up to {MAX_BOXES} boxes"
    elif arm.box_names and not len(arm.box_names) == len({*arm.box_names} - {"table"}) == count:
        yield f"{group}.box_names needs {count} different names, other than table"
    elif any((low >= high).any() for low, high in arm.named_boxes.values()):
        yield f"{group}.boxes must give each box's lowest x, y and z, and then its highest"
    if arm.boxes and not (arm.pose.urdf or arm.pose.source == "description"):
        yield f"{group}.boxes needs the arm's URDF; set {group}.pose.source to description"
    if any(len(pair.split()) != 2 for pair in arm.allowed_contacts):
        yield f'{group}.allowed_contacts takes two names in each string, such as "link1 table"'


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


REFUSED_IF_LIVE = Severity.WARNING, Severity.REFUSED
# A rule may rely on the errors above it having been ruled out.
RULES = (
    SettingsRule(_secret_in_address, "settings", Severity.ERROR),
    SettingsRule(_inconsistent_arm, "arms", Severity.ERROR),
    SettingsRule(_inconsistent_pose_arm, "pose arms", Severity.ERROR),
    SettingsRule(_inconsistent_joint_arm, "joint arms", Severity.ERROR),
    SettingsRule(_inconsistent_joints, "arms", Severity.ERROR),
    SettingsRule(_invalid_obstacles, "arms", Severity.ERROR),
    SettingsRule(_invalid_camera, "settings", Severity.ERROR),
    SettingsRule(_shared_topic, "settings", Severity.ERROR),
    SettingsRule(mistakes.wrong_units, "arms", Severity.REFUSED),
    SettingsRule(mistakes.franka_in_other_frame, "pose arms", Severity.REFUSED),
    SettingsRule(mistakes.franka_in_root_frame, "pose arms", Severity.WARNING),
    SettingsRule(mistakes.loose_limits, "settings", *REFUSED_IF_LIVE),
    SettingsRule(mistakes.huge_workspace, "pose arms", *REFUSED_IF_LIVE),
    SettingsRule(mistakes.length_of_another_gripper, "settings", *REFUSED_IF_LIVE),
    SettingsRule(mistakes.not_the_trained_frame, "settings", *REFUSED_IF_LIVE),
    SettingsRule(mistakes.misapplied_tcp, "pose arms", *REFUSED_IF_LIVE),
    SettingsRule(mistakes.misplaced_arms, "settings", *REFUSED_IF_LIVE),
    SettingsRule(mistakes.unlimited_joints, "joint arms", *REFUSED_IF_LIVE),
    SettingsRule(mistakes.large_positions, "arms", *REFUSED_IF_LIVE),
    SettingsRule(mistakes.unusual_gripper_travel, "settings", *REFUSED_IF_LIVE),
)
