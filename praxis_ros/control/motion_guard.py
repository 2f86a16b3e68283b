"""The guard's checks on one arm's targets, and on whether the arm follows them."""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from praxis_ros.control.clock import RATE_HZ
from praxis_ros.control.events import Cause, Stop
from praxis_ros.control.stalls import AxisStall, GripperStall
from praxis_ros.inputs import SECOND, Reading, Values
from praxis_ros.inputs.margins import MarginTracker
from praxis_ros.rigs import Arm, pose
from praxis_ros.settings import Settings

# Identical measurements count as frozen only once the target has moved this far.
FROZEN_DISTANCE = 0.02  # m
FROZEN_ANGLE = 0.15  # rad
# An arm must move by more than the first of these once its target has moved away by the second.
RESPONSE_DISTANCES = 0.003, 0.02  # m
RESPONSE_ANGLES = 0.02, 0.1  # rad
REST_SLACK = 0.005  # rad; three steps of an SO-101's encoder
ROUNDING = 1e-6  # actions are float32


class ArmPosition(NamedTuple):
    """One arm's part of a row, ready to be compared."""

    values: list[float]  # x y z roll pitch yaw, or joints
    rotation: Values | None


class MotionGuard:
    """Lives for one episode. It records the margin to every limit, and returns the first stop."""

    def __init__(
        self, settings: Settings, group: str, layout: Arm, margins: MarginTracker | None = None
    ) -> None:
        self._margins = margins or MarginTracker()
        self._limits, self._arm = settings.guard, settings.arms[group]
        self._group, self._layout = group, layout
        self._to_base = np.linalg.inv(pose.pose_to_transform(self._arm.base_offset))[:3]
        self._measured = ArmPosition([], None)
        self._start: list[float] = []  # the first measured values
        self._target: ArmPosition | None = None  # the last one that passed
        self._target_at_change: ArmPosition | None = None  # when the measured values last changed
        self._frozen_since: int | None = None
        self._behind_since: int | None = None
        self._gaps: deque[tuple[int, float, float]] = deque()  # ns, m, rad; over `following_time`
        self._slowdown = settings.schedule.slowdown if self._limits.slow_speed_limits else 1
        self._axes = _axes(self._arm.joints if layout.pose is None else ())
        self._gripper = GripperStall(self._arm.gripper)
        self._closure = self._closure_target = 0.0

    def _position(self, row: Values) -> ArmPosition:
        """Joints are as the driver counts them, like their limits."""
        if self._layout.joints is None:
            return position_of(self._layout, row)
        return ArmPosition((row[self._layout.joints] + self._arm.joint_zeros).tolist(), None)

    def forget_target(self) -> None:
        """Measure the next step from the arm itself."""
        self._target = None

    def measure(self, state: Values) -> None:
        measured = self._position(state)
        if measured.values != self._measured.values:
            self._target_at_change, self._frozen_since = self._target, None
        self._measured, self._start = measured, self._start or measured.values
        self._closure = float(state[self._layout.gripper])

    def check_arm(self, now: int) -> Stop | None:
        if self._target is None:
            return None
        checks = (self.frozen_state, self.not_following, self.unresponsive_arm)
        stops = [check(now, self._target) for check in checks]
        return first([*stops, self.unresponsive_gripper(now)])

    def check_target(self, row: Values, reading: Reading) -> Stop | None:
        target = self._position(row)
        self._closure_target = float(row[self._layout.gripper])
        stops = [
            self.workspace(target),
            self.joint_limits(target, reading),
            self.gripper_range(self._closure_target),
            self.speed(target),
        ]
        self._target = target
        return first(stops)

    def check_ahead(
        self, rows: Values, sent: Values, reading: Reading
    ) -> Iterator[tuple[int, Stop]]:
        """A plan's faults by row: the policy's leaps, which smoothing would hide, and the limits.

        `rows` are the policy's and `sent` what will be commanded. Both begin with the present.
        """
        for number, row in enumerate(sent):
            stop = None
            if number < len(rows):
                asked = self._position(rows[number])
                stop, self._target = self.speed(asked), asked
            if number and (stop := stop or self.check_limits(row, reading)):
                yield number, stop

    def check_limits(self, row: Values, reading: Reading) -> Stop | None:
        """Whether a target is outside the workspace or the joint limits."""
        target = self._position(row)
        return self.workspace(target) or self.joint_limits(target, reading)

    def check_position(self, reading: Reading, margin: float = 0.0) -> Iterator[Stop]:
        """Whether the arm itself is outside its targets' limits. `margin` is the workspace's, m."""
        if stop := self.joint_limits(self._measured, reading, ""):
            fix = "Move it inside, or raise guard.joint_margin"
            yield Stop(stop.cause, stop.message, setting="guard.joint_margin", fix=fix)
        group = self._group
        for axis, value, low, high in self._box(self._measured):
            if not low - margin <= value <= high + margin:
                yield Stop(
                    Cause.WORKSPACE,
                    f"the {group} is outside the workspace: its {axis} is {value:.3f} m, not "
                    f"within {low:g} to {high:g}",
                    setting=f"{group}.workspace_{'min' if value < low else 'max'}",
                    fix=f"Move it inside, or change {group}.workspace_min and workspace_max",
                )

    def _box(self, flange: ArmPosition) -> Iterator[tuple[str, float, float, float]]:
        """Each axis, the flange's coordinate in `base_frame`, and its limits. Pose rigs only."""
        if flange.rotation is not None:
            position = (self._to_base @ (*flange.values[:3], 1.0)).tolist()
            low, high = self._arm.workspace_low, self._arm.workspace_max
            yield from zip("xyz", position, low, high, strict=True)

    def workspace(self, target: ArmPosition) -> Stop | None:
        stop = None
        for axis, value, low, high in self._box(target):
            if self._margins.outside(self._limit_names("workspace", axis), value, low, high):
                stop = stop or Stop(
                    Cause.WORKSPACE,
                    f"the target's {axis} is {value:.3f} m, outside {low:g} to {high:g} "
                    f"({self._group}.workspace_min and workspace_max)",
                    setting=f"{self._group}.workspace_{'min' if value < low else 'max'}",
                )
        return stop

    def joint_limits(
        self, target: ArmPosition, reading: Reading, prefix: str = "the target for "
    ) -> Stop | None:
        if target.rotation is not None:
            return None
        ranges = [(self._arm.joint_min, self._arm.joint_max, 0.0)] if self._arm.joint_min else []
        if reading.joint_limits is not None:
            lows, highs = reading.joint_limits[:, self._layout.joints].tolist()
            ranges.append((lows, highs, self._limits.urdf_tolerance))
        stop = None
        for lows, highs, tolerance in ranges:
            for joint, (name, value, low, high) in enumerate(
                zip(self._arm.joints, target.values, lows, highs, strict=True)
            ):
                allowed = low - tolerance, high + tolerance
                is_outside = value < allowed[0] or value > allowed[1]
                if is_outside and self._leaves_rest(joint, value, low, high, tolerance):
                    allowed = min(low, value), max(high, value)  # no margin, and no fault
                if self._margins.outside(self._limit_names("joint", name), value, *allowed):
                    stop = stop or Stop(
                        Cause.JOINT_LIMIT,
                        f"{prefix}{name} is {value:.3f} rad, outside {low:g} to {high:g}",
                        setting=f"{self._group}.joint_{'min' if value < low else 'max'}",
                    )
        return stop

    def _leaves_rest(
        self, joint: int, target: float, low: float, high: float, slack: float
    ) -> bool:
        """A joint that began just past a limit, and is still there, may stay or move inwards."""
        if not self._start:
            return False
        start, now = self._start[joint], self._measured.values[joint]
        margin, slack = self._limits.joint_margin, max(slack, REST_SLACK)
        if target < low:
            return low - margin <= start < low and now < low and target >= start - slack
        return high < start <= high + margin and now > high and target <= start + slack

    def _limit_names(self, setting: str, part: str) -> tuple[str, str]:
        return f"{self._group}.{setting}_min.{part}", f"{self._group}.{setting}_max.{part}"

    def gripper_range(self, closure: float) -> Stop | None:
        beyond = max(-ROUNDING - closure, closure - 1 - ROUNDING, 0.0)
        if self._margins.above(f"{self._group}.gripper", beyond, 0.0):
            return Stop(Cause.JOINT_LIMIT, f"the gripper's target is {closure:.3f}, outside 0 to 1")
        return None

    def speed(self, target: ArmPosition) -> Stop | None:
        distance, angle = separation(self._target or self._measured, target)
        steps = [(distance, "max_speed", "m"), (angle, "max_turn_speed", "rad")]
        stop = None
        for step, name, unit in (
            [(angle, "max_joint_speed", "rad")] if target.rotation is None else steps
        ):
            limit, speed = getattr(self._limits, name), step * RATE_HZ * self._slowdown
            if self._margins.above(f"guard.{name}", speed, limit, self._group):
                pace = " without schedule.slowdown" * (self._slowdown > 1)
                stop = stop or Stop(
                    Cause.SPEED,
                    f"the {self._group} target would step {step:.3f} {unit} in a tick, which is "
                    f"{speed:.2f} {unit}/s{pace} (guard.{name} is {limit:g})",
                    setting=f"guard.{name}",
                )
        return stop

    def not_following(self, now: int, target: ArmPosition) -> Stop | None:
        distance, angle = separation(self._measured, target)
        limits = self._limits
        self._measure_lasting_gap(now, distance, angle, has_pose=target.rotation is not None)
        if distance <= limits.max_following_distance and angle <= limits.max_following_angle:
            self._behind_since, behind = None, 0.0
        else:
            self._behind_since = now if self._behind_since is None else self._behind_since
            # Rounded up, so that reaching the limit stops the arm.
            behind = math.nextafter((now - self._behind_since) / SECOND, math.inf)
        setting = "guard.following_time"
        if not self._margins.above(setting, behind, limits.following_time, self._group):
            return None
        gap = (
            f"{angle:.2f} rad" if target.rotation is None else f"{distance:.3f} m, {angle:.2f} rad"
        )
        text = f"the {self._group} stays {gap} from its target"
        fix = f"Is it blocked, or is its controller not listening on {self._arm.command.topic}?"
        return Stop(Cause.NOT_FOLLOWING, text, setting=setting, fix=fix)

    def unresponsive_arm(self, now: int, target: ArmPosition) -> Stop | None:
        if not self._limits.check_response:
            return None
        times = {
            name: axis.ignored_for(now, self._measured, target) for name, axis in self._axes.items()
        }
        name, setting = max(times, key=times.__getitem__), "guard.following_time"
        if not self._margins.above(setting, times[name], self._limits.following_time, self._group):
            return None
        text = f"the {self._group}'s {name} has not changed in {times[name]:.1f} s"
        cause = Cause.NOT_FOLLOWING if self._frozen_since is None else Cause.FROZEN_INPUT
        fix = (
            f"Is it blocked, is its driver dead, or is its controller on {self._arm.command.topic} "
            "inactive? If the task is to press on something, set guard.check_response to false"
        )
        return Stop(cause, f"{text} although its target moved away", setting=setting, fix=fix)

    def unresponsive_gripper(self, now: int) -> Stop | None:
        gripper, limits = self._arm.gripper, self._limits
        if gripper.type == "none" or not limits.check_gripper:
            return None
        time = self._gripper.ignored_for(now, self._closure, self._closure_target)
        if not self._margins.above("guard.following_time", time, limits.following_time, "gripper"):
            return None
        verb = "close" if self._closure_target > self._closure else "open"
        text = f"the {self._group}'s gripper has not begun to {verb} in {time:.1f} s"
        fix = (
            f"Check its driver, and {self._group}.gripper.open and closed. If it only reacts late, "
            "raise guard.following_time or set guard.check_gripper to false"
        )
        return Stop(Cause.NOT_FOLLOWING, text, setting="guard.check_gripper", fix=fix)

    def _measure_lasting_gap(self, now: int, distance: float, angle: float, has_pose: bool) -> None:
        """Only a gap that lasts for `following_time` counts against its limit."""
        limits, gaps = self._limits, self._gaps
        gaps.append((now, distance, angle))
        while len(gaps) > 1 and (now - gaps[1][0]) / SECOND >= limits.following_time:
            gaps.popleft()
        if (now - gaps[0][0]) / SECOND >= limits.following_time:
            _, distance, angle = map(min, zip(*gaps, strict=True))
            lasting = [("max_following_angle", angle), ("max_following_distance", distance)]
            for name, gap in lasting[: 1 + has_pose]:
                self._margins.above(f"guard.{name}", gap, getattr(limits, name), self._group)

    def frozen_state(self, now: int, target: ArmPosition) -> Stop | None:
        if self._target_at_change is None:
            self._target_at_change = target
        if not self._limits.check_frozen or target is self._target_at_change:
            return None
        distance, angle = separation(self._target_at_change, target)
        if self._frozen_since is None and (distance > FROZEN_DISTANCE or angle > FROZEN_ANGLE):
            self._frozen_since = now
        still = 0.0 if self._frozen_since is None else (now - self._frozen_since) / SECOND
        setting = "guard.frozen_time"
        if not self._margins.above(setting, still, self._limits.frozen_time, self._group):
            return None
        text = f"the {self._group} has reported identical values for {still:.1f} s"
        fix = "Check its driver, and that its controller is active"
        return Stop(Cause.FROZEN_INPUT, f"{text} while its target moved", setting=setting, fix=fix)


def _axes(joints: Sequence[str]) -> dict[str, AxisStall[ArmPosition]]:
    """Each joint by name or, without joints, the tool's position and rotation."""

    def along(joint: int) -> AxisStall[ArmPosition]:
        return AxisStall(lambda a, b: abs(a.values[joint] - b.values[joint]), *RESPONSE_ANGLES)

    return {name: along(joint) for joint, name in enumerate(joints)} or {
        "position": AxisStall(
            lambda a, b: math.dist(a.values[:3], b.values[:3]), *RESPONSE_DISTANCES
        ),
        "rotation": AxisStall(lambda a, b: separation(a, b)[1], *RESPONSE_ANGLES),
    }


def first(stops: list[Stop | None]) -> Stop | None:
    return next(filter(None, stops), None)


def outside_limits(settings: Settings, reading: Reading) -> Iterator[Stop]:
    """Each arm that rests too far outside its workspace or joint limits for an episode to begin."""
    if reading.state is not None and np.isfinite(reading.state).all():
        for group, _, layout in settings.arm_layouts:
            guard = MotionGuard(settings, group, layout)
            guard.measure(reading.state)
            yield from guard.check_position(reading, settings.guard.start_margin)


def position_of(layout: Arm, row: Values) -> ArmPosition:
    if layout.pose is None:
        return ArmPosition(row[layout.joints].tolist(), None)
    values = row[layout.pose]
    return ArmPosition(values.tolist(), pose.rpy_to_matrix(values[3:]))


def separation(one: ArmPosition, other: ArmPosition) -> tuple[float, float]:
    """Metres and radians between two poses; for joints, 0 and the largest difference."""
    if one.rotation is None or other.rotation is None:
        return 0.0, max(abs(a - b) for a, b in zip(one.values, other.values, strict=True))
    angle = float(pose.angle_between(one.rotation, other.rotation))
    return math.dist(one.values[:3], other.values[:3]), angle
