"""One arm's motion: planned for a chunk at a time, and played a tick at a time."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from praxis_ros import rigs
from praxis_ros.inputs.margins import MarginTracker, Measure
from praxis_ros.motion import response, spline, table
from praxis_ros.motion.faults import PathFault
from praxis_ros.motion.inverse_kinematics import (
    LIMIT_MARGIN,
    METRES_A_RADIAN,
    MISSED,
    ArmModel,
    JointPath,
)
from praxis_ros.rigs import pose
from praxis_ros.rigs.pose import Floats
from praxis_ros.settings import Settings
from praxis_ros.settings.declaration import JOINT_COMMANDS, NO_TABLE

MAX_SETTLING_TICKS = 90


class Path(NamedTuple):
    """Entry 0 is where the arm is to be before the plan's first row, and entry 1 after it."""

    flanges: Floats | None  # (entries, 4, 4) in `base_frame`; pose rigs
    joints: Floats | None  # (entries, joints) as the driver counts them, if they are known
    jacobians: Floats | None  # (entries, 3, joints)


class ArmMotion:
    def __init__(
        self,
        settings: Settings,
        group: str,
        layout: rigs.Arm,
        rate_hz: float,
        margins: MarginTracker,
    ) -> None:
        self._margins = margins
        self.settings = arm = settings.arms[group]
        self.group, self._layout, self._guard, self._rate = group, layout, settings.guard, rate_hz
        self.columns = layout.pose or layout.joints
        self._base = pose.pose_to_transform(arm.base_offset)
        self._to_base = np.linalg.inv(self._base)
        self._offsets = arm.joint_zeros
        command, takes_joints = arm.command, arm.command.type in JOINT_COMMANDS
        self._solves = takes_joints and layout.pose is not None  # inverse kinematics
        self.is_splined = self._solves or (takes_joints and command.smooth)
        responds = command.response == "droid" or (command.response == "auto" and self._solves)
        self._share = response.SPLINE_SHARE if self._solves else response.DROID_SHARE
        self._share = self._share if responds and layout.pose is not None else 1.0
        self._has_table = arm.table_height > NO_TABLE
        self.is_shaped = self.is_splined or self._share < 1 or self._has_table
        # Whether the braking at the end of each tick's points is played without a further tick.
        self.brakes = self.is_splined and (
            command.type == "joint_trajectory" or command.rate > rate_hz
        )
        self._model: ArmModel | None = None
        self._urdf = ""
        self._posture: Floats | None = None
        self._path: Path | None = None
        self.points: Floats | None = None  # control points from the present tick on, with braking
        self._is_continued = False  # whether the first plan begins at `points`, and not at the arm

    def begin(self) -> None:
        """Forget the plan. An arm that is still braking goes on from its present motion."""
        self._path = self._posture = None
        # The points stay in any case: a stop before the first plan needs them for its hold.
        points = self.points
        self._is_continued = self.brakes and points is not None and not spline.is_at_rest(points)

    def advance(self, missed: int) -> None:
        """Call once a tick. A controller that brakes by itself has gone on during missed ticks."""
        if self.points is not None:
            entries = np.arange(len(self.points)) + 1 + missed * self.brakes
            self.points = self.points[np.minimum(entries, len(self.points) - 1)]

    def measured_joints(self, state: Floats, reported: Floats | None) -> Floats | None:
        """As the driver counts them. `reported` is the reading's, which a pose rig needs."""
        return state[self.columns] + self._offsets if self._layout.pose is None else reported

    # Planning

    def plan(
        self, rows: Floats, state: Floats, joints: Floats | None, urdf: str, at: float, lags: bool
    ) -> list[PathFault]:
        """`rows` end with the last one repeated. `at` is the present time in the old plan, rows."""
        if urdf != self._urdf:
            self._urdf, self._model = urdf, ArmModel(self.settings, urdf) if urdf else None
        old, flange = self._path, None
        if old is None and self.is_splined:
            assert joints is not None
            if self.points is None or not self._is_continued:
                self.points = np.tile(joints, (4, 1))
            joints = self.points[2]
        elif old is not None and self.is_shaped:
            flange = None if old.flanges is None else old.flanges[_entry(old.flanges, at)]
            if self.is_splined and old.joints is not None:
                joints = old.joints[_entry(old.joints, at)]
        closures = rows[:, self._layout.gripper]
        if self._layout.pose is None:
            assert joints is not None
            return self._plan_joints(rows[:, self.columns] + self._offsets, closures, joints)
        if flange is None and self._solves and self._model and joints is not None:
            flange = self._model.flange(joints)
        elif flange is None:
            flange = self._to_base @ pose.pose_to_transform(state[self.columns])
        targets = self._to_base @ pose.pose_to_transform(rows[:, self.columns])
        faults = list(self._far_below_table(targets, closures))
        targets = table.lifted(self.settings, targets, closures)
        if lags and self._share < 1:
            targets = response.lagged(flange, targets, self._share)
        return faults + self._plan_poses(np.concatenate([flange[None], targets]), joints)

    def _plan_joints(self, targets: Floats, closures: Floats, start: Floats) -> list[PathFault]:
        faults: list[PathFault] = []
        if self._has_table and self._model is not None:
            faults += self._far_below_table(self._model.flange(targets), closures)
            for _ in range(3):  # Newton's method, by the smallest joint motion that lifts them
                flanges, jacobians = self._model.linearize(targets)
                depths = np.maximum(table.depth_below_table(self.settings, flanges, closures), 0)
                lever = self.settings.finger_length * flanges[:, :3, 2]
                turning = np.cross(jacobians[:, 3:], lever[:, :, None], axis=1) / METRES_A_RADIAN
                lift = jacobians[:, 2] + turning[:, 2]  # of the fingertips, for each joint
                targets = targets + lift * (depths / (np.square(lift).sum(1) + 1e-6))[:, None]
        self._set_path(None, np.concatenate([start[None], targets]), None)
        return faults

    def _plan_poses(self, flanges: Floats, start: Floats | None) -> list[PathFault]:
        if (model := self._model) is None or start is None:
            self._set_path(flanges, None, None)
            return []
        if self._posture is None:
            self._posture = np.array(self.settings.posture) if self.settings.posture else start
        bounds = self._bounds(start, LIMIT_MARGIN)
        path = model.solve(flanges[1:], start, self._posture, bounds)
        joints = np.concatenate([start[None], path.joints])
        jacobians = np.concatenate([path.jacobians[:1], path.jacobians])[:, :3]
        self._set_path(flanges, joints, jacobians)
        # A Cartesian controller solves these in its own way. Its joints serve only for collisions.
        return list(self._kinematic_faults(path, bounds)) if self._solves else []

    def _bounds(self, start: Floats, margin: float) -> Floats:
        """(2, joints). A joint that begins beyond its limit may not move further out."""
        assert self._model is not None
        low = np.maximum(self._model.lower, self.settings.joint_min or -np.inf) + margin
        high = np.minimum(self._model.upper, self.settings.joint_max or np.inf) - margin
        return np.array([np.minimum(low, start), np.maximum(high, start)])

    def overshoots(self, joints: Floats | None) -> Iterator[PathFault]:
        """A spline whose acceleration is limited can pass a limit at which its path halts."""
        if self._solves and joints is not None:
            low, high = self._bounds(joints[0], 0.0)
            for entry, joint in np.argwhere((joints < low) | (joints > high))[:1]:
                yield self._limit_fault(int(entry) - 1, joint)

    def _limit_fault(self, row: int, joint: int) -> PathFault:
        text = f"{self.settings.joints[joint]} would reach its limit"
        return PathFault("joint_limit", row, text, fix="Start further from that limit")

    def _set_path(
        self, flanges: Floats | None, joints: Floats | None, jacobians: Floats | None
    ) -> None:
        if self.is_splined and joints is not None:
            joints = spline.round_corners(joints, self._limits(), jacobians)
        self._path = Path(flanges, joints, jacobians)

    def _far_below_table(self, flanges: Floats, closures: Floats) -> Iterator[PathFault]:
        depths = table.depth_below_table(self.settings, flanges, closures)
        setting, limit = "guard.max_table_depth", self._guard.max_table_depth
        if self._has_table:
            self._margins.above(setting, max(float(depths.max()), 0.0), limit, self.group)
        for row in np.flatnonzero(depths > limit)[:1]:
            text = f"the policy would send the {self.group}'s fingers {depths[row]:.3f} m"
            fix = f"Check {self.group}.table_height, and the cameras' views"
            yield PathFault("workspace", int(row), f"{text} below the table", setting, fix)

    def _kinematic_faults(self, path: JointPath, bounds: Floats) -> Iterator[PathFault]:
        group, values = self.group, path.singular_values()
        # An arm that begins near a singularity may leave it.
        limit, least = (
            min(self._guard.min_singular_value, 0.9 * float(values[0])),
            float(values.min()),
        )
        self._margins.keep(Measure("guard.min_singular_value", least, limit, group, True, least))
        for name, joint, ends in zip(self.settings.joints, path.joints.T, bounds.T, strict=True):
            for value in (joint.min(), joint.max()):
                names = f"{group}.joint_min.{name}", f"{group}.joint_max.{name}"
                self._margins.outside(names, float(value), *ends.tolist())
        for row in np.flatnonzero((path.misses > MISSED) | (values < limit))[:1].tolist():
            limited = np.flatnonzero((np.abs(path.joints[row] - bounds) < 1e-9).any(axis=0))
            if path.misses[row] > MISSED and len(limited):
                yield self._limit_fault(row, limited[0])
            elif path.misses.max() > MISSED:
                text = f"the {group}'s target would be out of reach"
                yield PathFault("unreachable", row, text, fix="Move the task nearer to the arm")
            else:
                text, setting = f"the {group} would near a singularity", "guard.min_singular_value"
                fix = "Start with the elbow and the wrist well bent"
                yield PathFault("singularity", row, text, setting, fix)

    def foresee(self, slowdown: int) -> tuple[Floats | None, Floats | None]:
        """The values of a row, and the joints, that the plan will command: one entry a row.

        Limits can make a spline longer than its path. In slow mode they hardly ever act.
        """
        path = self._path
        assert path is not None
        joints = path.joints
        if self.is_splined and self.points is not None and joints is not None and slowdown == 1:
            points = [*self.points[:3]]
            for tick in range(len(joints) + MAX_SETTLING_TICKS):
                if tick >= len(joints) and spline.is_at_rest(np.array(points[-3:])):
                    break
                points.append(self._follow(np.array(points[-2:]), tick, tick + 1))
            joints = np.array(points[2:])
        return self._values(path.flanges, joints) if self.is_shaped else None, joints

    # Playing

    def propose(self, start: float, end: float) -> tuple[Floats, Floats | None] | None:
        """This tick's values and control points, for the plan's time from `start` to `end`."""
        path = self._path
        if self.is_splined and self.points is not None:
            points = self.points  # with no plan, the braking goes on
            if path is not None:
                point = self._follow(points[:3], start, end)
                jacobian = None if path.jacobians is None else _between(path.jacobians, end)
                points = np.concatenate([points[:3], point[None]])
                points = spline.with_braking(points, self._limits(), jacobian)
            return self._values(None, points[3]), points
        if path is None or not self.is_shaped:
            return None
        flange = None if path.flanges is None else _between(path.flanges, end)
        return self._values(
            flange, None if path.joints is None else _between(path.joints, end)
        ), None

    def is_near(self, joints: Floats) -> bool:
        """Whether the measured joints follow the spline, at most a tick behind it."""
        assert self.points is not None
        position, velocity = spline.sample(self.points, 0.0)
        return bool((np.abs(joints - position) <= self._guard.hold_angle + np.abs(velocity)).all())

    def brake_at(self, ticks: float) -> None:
        assert self.points is not None
        points = spline.restarted(self.points, ticks)
        jacobian = self._model.linearize(points[2])[1][:3] if self._solves and self._model else None
        self.points = spline.with_braking(points, self._limits(), jacobian)

    def resting_values(self) -> Floats:
        assert self.points is not None
        return self._values(None, self.points[-1])

    def _follow(self, points: Floats, start: float, end: float) -> Floats:
        path = self._path
        assert path is not None and path.joints is not None
        jacobian = None if path.jacobians is None else _between(path.jacobians, end)
        before, wanted = _between(path.joints, start), _between(path.joints, end)
        return spline.follow(points, before, wanted, self._limits(), jacobian)

    def _limits(self) -> spline.StepLimits:
        command, rate = self.settings.command, self._rate
        speeds = np.minimum(
            self._model.velocity if self._model else np.inf, self._guard.max_joint_speed
        )
        accelerations = command.max_joint_acceleration / rate**2, command.max_acceleration / rate**2
        return spline.StepLimits(speeds / rate * (1 - 1e-9), *accelerations)

    def _values(self, flanges: Floats | None, joints: Floats | None) -> Floats:
        """This arm's columns of a row."""
        if self._layout.pose is None:
            assert joints is not None
            return joints - self._offsets
        if self._solves:
            assert self._model is not None and joints is not None
            flanges = self._model.flange(joints)
        assert flanges is not None
        return pose.transform_to_pose(self._base @ flanges)


def _entry(path: Floats, time: float) -> int:
    return min(round(time), len(path) - 1)


def _between(path: Floats, time: float) -> Floats:
    entry, part = divmod(min(time, len(path) - 1), 1)
    here: Floats = path[int(entry)]
    return here + part * (path[int(entry) + 1] - here) if part else here
