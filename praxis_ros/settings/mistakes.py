"""Checks for settings that are valid, and yet would move or guard a real arm wrongly."""

import itertools
import math
import re
from collections.abc import Iterator
from contextlib import suppress
from operator import attrgetter

import numpy as np

from praxis_ros.errors import PraxisError
from praxis_ros.rigs import kinematics, yam
from praxis_ros.rigs.grippers import FRANKA_TCP, known_gripper
from praxis_ros.rigs.pose import Floats
from praxis_ros.settings.declaration import NO_OFFSET, NO_TABLE, ArmSettings, Settings
from praxis_ros.settings.shipped import shipped_config

MAX_TOOL_OFFSET = 1.0  # m; a Franka Hand's is 0.1034 and a Robotiq 2F-85's 0.17
MAX_BASE_OFFSET = 5.0  # m
MAX_JOINT_OFFSET = 1.6  # rad; a wrist may have been homed a quarter turn away
MAX_REACH = 3.0  # m; an FR3 reaches 0.86
OUT_OF_REACH = 1.5  # m; no arm on a table gets to a face of the workspace that is further away
MIN_BASE_DISTANCE = 0.1  # m
FULL_TURN = 2 * math.pi + 0.02  # rad, with room for rounding
FRANKA_ROOT = "base"  # franka_description's root link, which is at link0 unless it was moved
FRANKA_FLANGE = re.compile(r"(fr3|panda|fer)\w*_link8$")
ON_THE_GRIPPER = re.compile(
    r"tcp|grasp|pinch|finger|gripper|robotiq|hand$|(fr3|panda|fer)\w*_ee$", re.IGNORECASE
)
CELL_FRAMES = ("world", "map", "odom", "table")

LENGTH, ANGLE, TIME = "centimetres or millimetres", "degrees", "milliseconds"
# The largest value that suits a real arm, its unit, and the unit that a larger one suggests.
# Every other limit has a declared range that already excludes the wrong units.
LOOSEST = {
    "guard.max_speed": (5.0, "m/s", "cm/s or mm/s"),
    "guard.jump_speed": (10.0, "m/s", "cm/s or mm/s"),
    "guard.max_turn_speed": (12.0, "rad/s", ANGLE),
    "guard.max_joint_speed": (12.0, "rad/s", ANGLE),
    "guard.jump_turn_speed": (25.0, "rad/s", ANGLE),
    "guard.max_following_distance": (0.5, "m", LENGTH),
    "guard.start_margin": (0.2, "m", LENGTH),
    "guard.max_following_angle": (1.6, "rad", ANGLE),
    "guard.joint_margin": (0.8, "rad", ANGLE),
    "guard.max_camera_age": (1.5, "s", TIME),
    "guard.max_state_age": (1.0, "s", TIME),
    "guard.max_stamp_lead": (1.0, "s", TIME),
    "guard.max_tick_gap": (1.0, "s", TIME),
    "guard.frozen_time": (2.5, "s", TIME),
    "guard.following_time": (3.0, "s", TIME),
    "guard.heartbeat_timeout": (3.0, "s", TIME),
    "guard.link_timeout": (10.0, "s", TIME),
    "guard.inference_timeout": (20.0, "s", TIME),
    "guard.start_timeout": (120.0, "s", TIME),
    "max_episode_time": (3600.0, "s", TIME),
}
LOOSEST_OF_AN_ARM = {
    "command.max_joint_acceleration": (50.0, "rad/s²", ANGLE),
    "gripper.min_interval": (3.0, "s", TIME),
    "gripper.max_wait": (10.0, "s", TIME),
}

Problems = Iterator[str | tuple[str, str]]  # each a message, or a message and its fix


def wrong_units(group: str, arm: ArmSettings) -> Problems:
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


def franka_in_other_frame(group: str, arm: ArmSettings) -> Problems:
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


def franka_in_root_frame(group: str, arm: ArmSettings) -> Problems:
    if arm.pose.source == "franka" and arm.base_frame.lstrip("/") == FRANKA_ROOT:
        text = f"the built-in Franka chain takes the frame {FRANKA_ROOT} to be at the arm's link0"
        yield text, f"If your URDF mounts the arm elsewhere, set {group}.pose.source to description"


def unlimited_joints(group: str, arm: ArmSettings, count: int, urdf: Floats | None) -> Problems:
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


def large_positions(group: str, arm: ArmSettings) -> Problems:
    if abs(angle := max(arm.joint_offsets, key=abs, default=0.0)) > MAX_JOINT_OFFSET:
        text = f"{group}.joint_offsets holds {angle:g} rad, as if in degrees or encoder steps"
        yield text, "Give radians; `praxis doctor --calibration FILE` computes them"
    for name, values in (("home", arm.home), ("posture", arm.posture)):
        if abs(value := max(values, key=abs, default=0.0)) > FULL_TURN:
            text = f"{group}.{name} holds {value:g}, as if in degrees, {LENGTH}"
            yield text, "Give metres and radians"
    if arm.table_height > NO_TABLE and abs(arm.table_height) > OUT_OF_REACH:
        yield f"{group}.table_height is {arm.table_height:g} m, as if in {LENGTH}", "Give metres"
    for name, (low, high) in arm.named_boxes.items():
        if (distance := np.linalg.norm(np.clip(0, low, high))) > MAX_REACH:
            text = f"{name} is {distance:.0f} m from the {group}'s base, as if in {LENGTH}"
            yield text, f"Give {group}.boxes in metres"


def loose_limits(settings: Settings) -> Problems:
    of_arms = [(f"{group}.", arm, LOOSEST_OF_AN_ARM) for group, arm in settings.arms.items()]
    for prefix, owner, loosest in (("", settings, LOOSEST), *of_arms):
        for name, (most, unit, mistaken) in loosest.items():
            if (value := attrgetter(name)(owner)) > most:
                text = f"{prefix}{name} is {value:g} {unit}, too much for a real arm"
                yield f"{text}, as if in {mistaken}", f"For a real arm give at most {most:g} {unit}"


def huge_workspace(group: str, arm: ArmSettings) -> Problems:
    faces = [abs(value) for value in arm.workspace_min + arm.workspace_max]
    fix = f"Set {group}.workspace_min and workspace_max to the free space, in metres"
    if max(faces) > MAX_REACH:
        text = f"the {group}'s workspace reaches {max(faces):g} m from its base"
        yield f"{text}, as if in {LENGTH}", fix
    elif min(faces) > OUT_OF_REACH:
        yield f"every face of the {group}'s workspace, even its floor, is out of reach", fix


def length_of_another_gripper(settings: Settings) -> Problems:
    """The defaults suit a Franka Hand. A value that the user has set is taken as measured."""
    for group, arm in settings.arms.items():
        if (known := known_gripper(settings.rig.name, arm.gripper.joint)) is None:
            continue
        mismatch = f"suits a Franka Hand, and {arm.gripper.joint} belongs to another gripper"
        if arm.table_height > NO_TABLE:
            if arm.finger_length == ArmSettings.finger_length != known.length:
                fix = f"Set it to the length of yours, usually {known.length:g} m"
                yield f"the default {group}.finger_length {mismatch}", fix
        elif known.floor and arm.workspace_min[2] == ArmSettings.workspace_min[2] < known.floor:
            fix = f"Set the z of {group}.workspace_min to the table's height plus {known.floor:g} m"
            yield f"the default floor {mismatch}", fix


def not_the_trained_frame(settings: Settings) -> Problems:
    """DROID was trained on the flange, and YAM on the grasp site between its fingers."""
    for group, arm in settings.arms.items():
        frame, offset, rig = arm.tool_frame, f"{group}.pose.offset", settings.rig.name
        is_named = arm.pose.source != "topic"  # a pose topic does not tell its tool frame
        is_trained = frame.endswith("grasp_site") if rig == "yam" else FRANKA_FLANGE.search(frame)
        if arm.pose.offset != NO_OFFSET:
            if arm.pose.source == "franka" or (is_named and is_trained):
                what = "the grasp site" if rig == "yam" else "the flange"
                text = f"{group}.tool_frame is {what} already, and {offset} moves it again"
                yield (
                    text,
                    f"If the controller moves another frame, set only {group}.command.offset",
                )
        elif rig == "yam" and yam.WRIST_FRAME.search(frame):
            text = f"{group}.tool_frame is {frame}, at the wrist, and is taken for the grasp site"
            yield text, f"Set {offset} and command.offset, as {shipped_config('yam.yaml')} does"
        elif rig == "droid" and frame.endswith("flange") and "wrist_3" in arm.joints[-1]:
            text = f"{group}.tool_frame is a UR's {frame}, which has x along the tool, not z"
            yield text, "Set it to tool0"
        elif rig == "droid" and ON_THE_GRIPPER.search(frame):
            text = f"{group}.tool_frame is {frame}, a frame of the gripper"
            tcp = [round(value, 6) for value in FRANKA_TCP]
            fix = f"Set it to the flange, or set {offset}: for a Franka Hand's TCP, to {tcp}"
            yield f"{text}, and is taken for the flange", fix


def misapplied_tcp(group: str, arm: ArmSettings) -> Problems:
    for name, offset in (("pose", arm.pose.offset), ("command", arm.command.offset)):
        for factor, manner in ((2, "twice"), (-1, "backwards")):
            if np.allclose(offset, np.multiply(FRANKA_TCP, factor), rtol=0, atol=0.002):
                text = f"{group}.{name}.offset applies a Franka Hand's TCP {manner}"
                yield text, f"Set it to {[round(value, 6) for value in FRANKA_TCP]}"


def misplaced_arms(settings: Settings) -> Problems:
    for (one, left), (other, right) in itertools.combinations(settings.arms.items(), 2):
        # Poses that are read in one frame of the cell need the same offset.
        shares_frame = left.base_frame == right.base_frame and (
            left.tool_frame != right.tool_frame or left.base_frame in CELL_FRAMES
        )
        fix = f"Set each base_offset, as {shipped_config('yam.yaml')} does"
        if _pose_origin(left) == _pose_origin(right):
            yield f"{one} and {other} read the same arm", "Give each its own topics or frames"
        elif shares_frame:
            continue
        elif math.dist(left.base_offset[:3], right.base_offset[:3]) < MIN_BASE_DISTANCE:
            yield f"{one}.base_offset and {other}.base_offset put both arms on one spot", fix
        elif left.base_offset[1] < right.base_offset[1]:
            yield f"{one}.base_offset is to the right of {other}'s, since y points left", fix


def _pose_origin(arm: ArmSettings) -> object:
    if arm.pose.source == "tf":
        return arm.base_frame, arm.tool_frame
    if arm.pose.source == "topic":
        return arm.pose.topic.lstrip("/")
    return arm.joints, {topic.lstrip("/") for topic in arm.joint_topics}


def unusual_gripper_travel(settings: Settings) -> Problems:
    for group, arm in settings.arms.items():
        gripper = arm.gripper
        if (known := known_gripper(settings.rig.name, gripper.joint)) is None:
            continue
        ratio = (gripper.closed - gripper.open) / (known.closed - known.open)
        if not 0.2 < ratio < known.widest:
            fault = "are inverted" if ratio < 0 else "seem to be in another unit"
            usual = f"is usually open at {known.open:g} and closed at {known.closed:g}"
            fix = "Set those, unless your driver differs"
            yield f"{group}.gripper.open and closed {fault}: {gripper.joint} {usual}", fix
