"""Checks an arm's measured state: its range, its speed, and its pose against its joints."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from praxis_ros.inputs.comparison import SourceComparison
from praxis_ros.inputs.faults import InputCheck, InputFault, InputSource, implausible
from praxis_ros.inputs.margins import MarginTracker
from praxis_ros.inputs.reading import SECOND, Values
from praxis_ros.rigs import kinematics, pose
from praxis_ros.settings.declaration import NO_OFFSET, ArmSettings, Guard

SHORTEST_STEP = SECOND // 15  # stamps given on receipt can be closer than the measurements were
ZERO = 1e-3  # rad
GRIPPER_REACH = 5.0  # travels beyond either end; the SO-101's jaw opens 1.4 further than `open`
SOURCES_DISTANCE, SOURCES_ANGLE = 0.02, 0.1  # m, rad
FRANKA_JOINTS = re.compile(r"\w*(fr3|panda|fer)\w*_joint1")
CHECK_CONNECTION = "Check that the driver is connected"
HAND_TCP = (0.0, 0.0, 0.1034, 0.0, 0.0, -math.pi / 4)


class ArmMeasurement(NamedTuple):
    time: int  # of the measurement
    joints: Sequence[float]  # empty where the state does not come from them
    flange: Values | None  # 4x4, in the base frame


def franka_chain() -> kinematics.Chain:
    """The FR3 and the Panda have the same geometry, whatever their joints are called."""
    return kinematics.builtin("fr3").chain("fr3_link0", "fr3_link8")


class Plausibility:
    def __init__(
        self, group: str, arm: ArmSettings, guard: Guard, joint_source: InputSource
    ) -> None:
        self._group, self._joint_source = group, joint_source
        self.margins = MarginTracker()
        self._range = [(-math.inf, math.inf)] * len(arm.joints)
        # Forward kinematics, to check a pose that comes from TF or a topic.
        self.flange_from_joints: Callable[[Sequence[float]], Values] | None = None
        if _joints_can_check_pose(arm):
            self.flange_from_joints = franka_chain().transform
        if arm.pose.source == "franka" or self.flange_from_joints is not None:
            models = [kinematics.builtin(name) for name in kinematics.BUILTIN_MODELS]
            limits = np.array([model.limits(list(model.joints)[:7])[:2] for model in models])
            self.set_range(limits[:, 0].min(axis=0), limits[:, 1].max(axis=0))
        self.update_limits(arm, guard)
        self.clear()

    def update_limits(self, arm: ArmSettings, guard: Guard) -> None:
        self._arm, self._guard = arm, guard
        if arm.pose.source == "none":  # the user's limits may be far inside the arm's
            self.set_range(
                np.minimum(arm.joint_min, -math.tau), np.maximum(arm.joint_max, math.tau)
            )

    def clear(self) -> None:
        self._last: ArmMeasurement | None = None
        self._last_read = 0
        self._fell_to_zero = False
        self._comparison = SourceComparison(_gaps, (SOURCES_DISTANCE, SOURCES_ANGLE))

    def set_range(self, lower: Values, upper: Values) -> None:
        # CAD exporters write two zeros for "not set".
        self._range = [
            (low, high) if low < high else (-math.inf, math.inf)
            for low, high in zip(lower.tolist(), upper.tolist(), strict=True)
        ]

    def joints_out_of_range(self, joints: Sequence[float]) -> Iterator[InputFault]:
        rows = list(zip(self._arm.joints, joints, self._range, strict=True))
        # A Panda's range misses zero by only 0.07 rad, so the margin would let all zeros pass.
        zeros = all(abs(value) < ZERO for value in joints)
        margin = ZERO if zeros else self._guard.joint_margin
        for name, value, (low, high) in rows:
            past = max(low - value, value - high, 0.0)
            if not (
                self.margins.above("guard.joint_margin", past, margin, name) or math.isnan(past)
            ):
                continue
            text = f"{name} is at {value:.3f}, outside its range of {low:.3f} to {high:.3f} rad"
            if zeros:
                text = "every joint is 0, where this arm cannot be"
                fix = f"{CHECK_CONNECTION}, and stop any joint_state_publisher"
            elif max(map(abs, joints)) > math.tau and all(
                low - margin <= math.radians(value) <= high + margin
                for _, value, (low, high) in rows
            ):
                text, fix = f"{text}, as if in degrees", "Make the driver publish radians"
            else:
                fix = "Check the driver's units and calibration, or raise guard.joint_margin"
            if self._guard.check_range:
                self._last = None  # returning into range must not count as a jump
            yield self._fault(InputCheck.RANGE, self._joint_source, text, fix)
            return

    def gripper_out_of_range(self, position: float, closure: float) -> Iterator[InputFault]:
        if not -GRIPPER_REACH <= closure <= 1 + GRIPPER_REACH:
            gripper = self._arm.gripper
            yield self._fault(
                InputCheck.RANGE,
                self._joint_source,
                f"{gripper.joint} is at {position:.3g}, far outside its travel of "
                f"{gripper.open:g} to {gripper.closed:g}",
                f"Check the driver's units, and {self._group}.gripper.open and closed",
            )

    def zero_position(self, tool: Values, source: InputSource) -> Iterator[InputFault]:
        """A position of exactly zero is a fault, unless the workspace contains the origin."""
        box = zip(self._arm.workspace_min, self._arm.workspace_max, strict=True)
        if not tool[:3, 3].any() and not all(low < 0 < high for low, high in box):
            text = "the position is all zeros, as in a message that was never filled in"
            yield self._fault(InputCheck.RANGE, source, text, CHECK_CONNECTION)

    def jumps(self, sample: ArmMeasurement, source: InputSource, now: int) -> Iterator[InputFault]:
        last, self._last = self._last, sample
        since_read, self._last_read = now - self._last_read, now
        if last is None:
            return
        seconds = max(sample.time - last.time, since_read, SHORTEST_STEP) / SECOND
        steps = [
            (name, abs(new - old), "rad", "jump_turn_speed")
            for name, new, old in zip(self._arm.joints, sample.joints, last.joints, strict=False)
        ]
        if sample.flange is not None and last.flange is not None:
            distance, angle = _gaps(last.flange, sample.flange)
            steps += [("the flange", distance, "m", "jump_speed")]
            steps += [("the flange", angle, "rad", "jump_turn_speed")]
        jumps = []
        for name, step, unit, setting in steps:
            limit = getattr(self._guard, setting)
            if self.margins.above(f"guard.{setting}", step / seconds, limit, name):
                jumps.append(
                    f"{name} jumped {step:.3f} {unit} in {seconds:.3f} s "
                    f"(guard.{setting} is {limit:g} {unit}/s)"
                )
        # All zeros can be a real pose, but after a jump only in a noise-free simulator.
        zeros = bool(sample.joints) and not any(sample.joints) and self._guard.check_frozen
        self._fell_to_zero = zeros and (self._fell_to_zero or bool(jumps))
        if jumps:
            self._comparison.reset()
            fix = "Check for a second publisher or a driver that restarted"
            yield self._fault(InputCheck.JUMP, source, jumps[0], fix)
        elif self._fell_to_zero:
            text = "every joint jumped to 0 and has stayed there"
            yield self._fault(InputCheck.JUMP, source, text, CHECK_CONNECTION)

    def compare(
        self,
        reported: ArmMeasurement,
        source: InputSource,
        joints: Sequence[float],
        time: int,
        now: int,
    ) -> Iterator[InputFault]:
        """A pose that a topic or TF reports, against where the joints put the flange."""
        assert self.flange_from_joints is not None and reported.flange is not None
        flange = self.flange_from_joints(joints)
        if not self._comparison.differ(now, flange, reported.flange, reported.time - time):
            return
        distance, angle = _gaps(flange, reported.flange)
        text = (
            f"{source.label} puts the flange {distance:.3f} m and {math.degrees(angle):.0f} "
            f"degrees from where {self._joint_source.label} puts it"
        )
        tool = (
            np.linalg.inv(flange) @ reported.flange @ pose.pose_to_transform(self._arm.pose.offset)
        )
        off_hand = _gaps(tool, pose.pose_to_transform(HAND_TCP))
        offset = pose.transform_to_pose(tool)
        if off_hand[0] < SOURCES_DISTANCE and off_hand[1] < SOURCES_ANGLE:
            text, offset = f"{text}: it is the Franka Hand's TCP", np.array(HAND_TCP)
        numbers = ", ".join(str(round(value, 4) + 0.0) for value in offset.tolist())
        fix = f"{self._group}.pose.offset to [{numbers}]"
        if self._arm.pose.urdf:
            fix = f"{self._group}.tool_frame to its link and {fix}"
        fix = f"If it is a frame on the tool, set {fix}; if not, check both drivers"
        topics = source.topics + self._joint_source.topics
        yield implausible(InputCheck.DISAGREEMENT, self._group, topics, text, fix)

    def _fault(self, check: InputCheck, source: InputSource, text: str, fix: str) -> InputFault:
        return implausible(check, self._group, source.topics, f"{source.label}: {text}", fix)


def is_franka(arm: ArmSettings) -> bool:
    has_names = len(arm.joints) == 7 and FRANKA_JOINTS.fullmatch(arm.joints[0])
    return arm.pose.source == "franka" or bool(has_names)


def _joints_can_check_pose(arm: ArmSettings) -> bool:
    """A Franka's joints give the flange in link 0, which Franka's broadcaster calls `base`."""
    is_base = (arm.base_frame, arm.pose.source, arm.base_offset) == ("base", "topic", NO_OFFSET)
    in_link0 = arm.base_frame.endswith("link0") or is_base
    return is_franka(arm) and in_link0 and arm.pose.source in ("tf", "topic")


def _gaps(one: Values, other: Values) -> tuple[float, float]:
    """Metres and radians between two transforms."""
    distance = math.dist(one[:3, 3].tolist(), other[:3, 3].tolist())
    return distance, float(pose.angle_between(one[:3, :3], other[:3, :3]))
