"""Checks that involve more than one setting."""

from collections.abc import Iterator

from praxis_ros import rigs
from praxis_ros.errors import PraxisError
from praxis_ros.settings.declaration import (
    JOINT_COMMANDS,
    POSE_COMMANDS,
    ArmSettings,
    Camera,
    Settings,
)


def check_consistency(settings: Settings) -> None:
    for problem in _problems(settings):
        raise PraxisError(f"{problem}. config/{settings.rig.name}.yaml is a working example")


def _problems(settings: Settings) -> Iterator[str]:
    for (group, arm), layout in zip(settings.arms.items(), settings.rig.arms, strict=True):
        yield from _arm_problems(group, arm)
        if layout.joints is None:
            yield from _cartesian_problems(group, arm)
        else:
            yield from _joint_space_problems(group, arm, layout)

    topics = {}
    for view, camera in settings.cameras.items():
        yield from _camera_problems(f"cameras.{view}", camera)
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


def _camera_problems(group: str, camera: Camera) -> Iterator[str]:
    if camera.rotate not in (0, 90, 180, 270):
        yield f"{group}.rotate must be 0, 90, 180 or 270 degrees clockwise, not {camera.rotate}"
    crop = camera.crop
    if crop and (len(crop) != 4 or min(crop[:2]) < 0 or min(crop[2:]) < 1):
        yield (
            f"{group}.crop must be x, y, width and height in pixels, such as [0, 0, 1280, 720], "
            f"not {list(crop)}"
        )


def _arm_problems(group: str, arm: ArmSettings) -> Iterator[str]:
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


def _cartesian_problems(group: str, arm: ArmSettings) -> Iterator[str]:
    if arm.command.type not in POSE_COMMANDS:
        yield f"this rig's actions are poses: {group}.command.type must be pose or twist"
    if arm.pose.source == "none":
        yield f"this rig needs the tool's pose: {group}.pose.source cannot be none"
    if arm.pose.source == "franka" and len(arm.joints) != 7:
        yield f"{group}.pose.source is franka, so {group}.joints must list 7 joints"
    if arm.pose.source == "franka" and not arm.tool_frame.endswith("link8"):
        yield (
            f"the built-in Franka chain ends at the flange (link8), not at {arm.tool_frame}; "
            f"use another {group}.pose.source"
        )
    if arm.gripper.type == "with_arm":
        yield f"{group}.gripper.type with_arm needs a joint command"
    if arm.joint_min or arm.joint_max:
        yield f"this rig's targets are poses, so {group}.joint_min and joint_max cannot apply"


def _joint_space_problems(group: str, arm: ArmSettings, layout: rigs.Arm) -> Iterator[str]:
    assert layout.joints is not None
    count = layout.joints.stop - layout.joints.start
    if len(arm.joints) != count:
        yield f"{group}.joints must list this rig's {count} joints and lists {len(arm.joints)}"
    if arm.command.type not in JOINT_COMMANDS:
        yield f"{group}.command.type must be {' or '.join(JOINT_COMMANDS)} on this rig"
    if arm.pose.source not in ("urdf", "description", "none"):
        yield f"{group}.pose.source must be urdf, description or none on this rig"
    if (arm.workspace_min, arm.workspace_max) != (
        ArmSettings.workspace_min,
        ArmSettings.workspace_max,
    ):
        yield f"this rig's targets are joints: limit them with {group}.joint_min and joint_max"
    if arm.joint_min or arm.joint_max or arm.pose.source == "none":
        if not len(arm.joint_min) == len(arm.joint_max) == count:
            yield f"{group}.joint_min and {group}.joint_max need {count} values each"
        elif any(low >= high for low, high in zip(arm.joint_min, arm.joint_max, strict=True)):
            yield f"{group}.joint_min must be below {group}.joint_max for every joint"
