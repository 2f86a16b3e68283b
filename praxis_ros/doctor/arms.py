"""Checks on each arm: joint names, units, frames and starting position."""

import difflib
import math
from collections.abc import Iterator

import numpy as np

from praxis_ros.control.motion_guard import MotionGuard
from praxis_ros.doctor.alignment import check_alignment
from praxis_ros.doctor.findings import Finding, error, ok, warning
from praxis_ros.doctor.monitor import InputMonitor
from praxis_ros.doctor.survey import is_stale
from praxis_ros.inputs.plausibility import is_franka
from praxis_ros.rigs import pose
from praxis_ros.settings import Settings
from praxis_ros.settings.declaration import ArmSettings

GRIPPER_SLACK = 0.1  # of its travel
POSE_FIX = "Check base_frame, tool_frame and the offsets; if they are right, widen the workspace"
JOINTS_FIX = "Move it inside, or check the driver's zero and units, and the joint limits"


def check_arms(settings: Settings, monitor: InputMonitor) -> Iterator[Finding]:
    ranges = monitor.joints.merged()
    for group, arm, layout in settings.arm_layouts:
        reads_joints = layout.pose is None or arm.pose.source not in ("tf", "topic")
        if ranges:
            needed = arm.joints if reads_joints or arm.pose.urdf else ()
            yield from _joints(group, arm, needed, ranges)
            yield from _stale_copies(group, arm, monitor)
            if layout.pose is not None:  # an SO-101 rests closed
                yield from _gripper_direction(group, arm, monitor)
        if monitor.state is None or monitor.last is None:
            continue
        guard = MotionGuard(settings, group, layout)
        guard.measure(monitor.state)
        if stop := next(guard.check_position(monitor.last), None):
            fix = JOINTS_FIX if layout.pose is None else POSE_FIX
            yield error("frames", f"{group} starts outside its limits: {stop.message}", fix)
        elif layout.pose is not None:
            to_base = np.linalg.inv(pose.pose_to_transform(arm.base_offset))
            flange = pose.pose_to_transform(monitor.state[layout.pose])
            found = pose.transform_to_pose(to_base @ flange)
            place = ", ".join(f"{value:z.3f}" for value in found[:3])
            turn = ", ".join(f"{value:z.0f}" for value in np.degrees(found[3:]))
            frames = f"from {arm.base_frame} to {arm.tool_frame} by {arm.pose.source}"
            yield ok("frames", f"{group}: the flange is at {place} m, turned {turn}°; {frames}")
        if settings.rig.name == "droid" and not is_franka(arm):
            urdf = "".join(monitor.last.urdfs)
            yield check_alignment(group, arm, monitor.state[layout.pose], urdf)
    for stream in monitor.last.streams if monitor.last else ():
        if stream.stamp is None and stream.topics == ("/tf",) and "/tf" in monitor.traffic:
            fix = "Set the arm's base_frame and tool_frame to frames of one tree"
            yield error("frames", f"there is no {stream.name}", fix)


def _stale_copies(group: str, arm: ArmSettings, monitor: InputMonitor) -> Iterator[Finding]:
    """A node that merges topics goes on publishing a joint that it no longer receives."""
    ranges, unused = monitor.joints.merged(), monitor.unused_joints
    for topic, spans in unused.by_topic.items():
        shared = [
            name for name in (*arm.joints, arm.gripper.joint) if name in ranges.keys() & spans
        ]
        stale = [name for name in shared if is_stale(ranges[name], spans[name])]
        if stale and not unused.holds_only_efforts(topic):
            yield warning(
                "joints",
                f"{stale[0]} stays at {ranges[stale[0]][0]:.3g}, while on {topic} it runs from "
                f"{spans[stale[0]][0]:.3g} to {spans[stale[0]][1]:.3g}",
                f"If that is the same robot, set {group}.joint_topics to its drivers' own topics",
            )


def _gripper_direction(group: str, arm: ArmSettings, monitor: InputMonitor) -> Iterator[Finding]:
    gripper = arm.gripper
    starts = [value for (_, name), value in monitor.joints.starts.items() if name == gripper.joint]
    if starts and abs(gripper.closure(starts[0]) - 1) < GRIPPER_SLACK:
        text = f"{gripper.joint} begins at {starts[0]:.3g}, which the config calls closed"
        fix = f"If the gripper is open at {gripper.closed:g}, swap {group}.gripper.open and closed"
        yield warning("joints", f"{text}, so it may be inverted", fix)


def _joints(
    group: str, arm: ArmSettings, needed: tuple[str, ...], ranges: dict[str, tuple[float, float]]
) -> Iterator[Finding]:
    gripper = arm.gripper
    for setting, names in (("joints", needed), ("gripper.joint", (gripper.joint,))):
        if missing := [name for name in names if name not in ranges]:
            nearest = [difflib.get_close_matches(name, ranges, 1, 0)[0] for name in missing]
            yield error(
                "joints",
                f"no joint is named {', '.join(missing)}; there are {', '.join(list(ranges)[:24])}",
                f"Set {group}.{setting}; the nearest names are {', '.join(dict.fromkeys(nearest))}",
            )
        elif names:
            yield ok("joints", f"{group}.{setting}: {', '.join(names)}")
    if large := [n for n in needed if n in ranges and max(map(abs, ranges[n])) > 2 * math.pi]:
        yield warning(
            "joints",
            f"{', '.join(large)} went beyond a full turn, as if in degrees",
            "Make the driver publish radians",
        )
    if gripper.joint in ranges:
        low, high = ranges[gripper.joint]
        ends = sorted((gripper.open, gripper.closed))
        slack = GRIPPER_SLACK * (ends[1] - ends[0])
        if low < ends[0] - slack or high > ends[1] + slack:
            yield warning(
                "joints",
                f"{gripper.joint} ran from {low:.3g} to {high:.3g}, and the config has it open at "
                f"{gripper.open:g} and closed at {gripper.closed:g}",
                f"Set {group}.gripper.open and {group}.gripper.closed",
            )
