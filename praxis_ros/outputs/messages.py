"""Actions and plans as ROS messages. The caller supplies the message types."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import cv2
import numpy as np

from praxis_ros import rigs
from praxis_ros.control import PERIOD, RATE_HZ, Tick
from praxis_ros.inputs import SECOND, Frame, Values
from praxis_ros.motion import spline
from praxis_ros.rigs import kinematics, pose
from praxis_ros.settings import Settings

# make("geometry_msgs/msg/Point", x=..., y=..., z=...). Every field is given; numeric arrays
# come as float64 NumPy arrays.
Make = Callable[..., Any]

COMMAND_TYPES = {
    "pose": "geometry_msgs/msg/PoseStamped",
    "twist": "geometry_msgs/msg/TwistStamped",
    "joint_positions": "std_msgs/msg/Float64MultiArray",
    "joint_trajectory": "trajectory_msgs/msg/JointTrajectory",
    "joint_state": "sensor_msgs/msg/JointState",
}
GRIPPER_TYPES = {"float": "std_msgs/msg/Float64", "array": "std_msgs/msg/Float64MultiArray"}
GRIPPER_ACTIONS = {
    "action": "control_msgs/action/GripperCommand",
    "parallel_action": "control_msgs/action/ParallelGripperCommand",
}
SHORTEST_SEGMENT = SECOND // 100
PATH_TYPE, IMAGE_TYPE = "nav_msgs/msg/Path", "sensor_msgs/msg/CompressedImage"


class Outgoing(NamedTuple):
    topic: str  # as configured, not yet resolved
    type: str
    message: Any


def canvas_message(canvas: Frame, time: int, make: Make) -> Any:
    seconds, nanoseconds = divmod(time, SECOND)
    stamp = make("builtin_interfaces/msg/Time", sec=seconds, nanosec=nanoseconds)
    return make(
        IMAGE_TYPE,
        header=make("std_msgs/msg/Header", stamp=stamp, frame_id=""),
        format="rgb8; png compressed bgr8",
        data=np.ravel(cv2.imencode(".png", cv2.cvtColor(canvas, cv2.COLOR_RGB2BGR))[1]),
    )


class ArmMessages:
    """One arm's messages. Rows hold the flange in the policy's frame; commands, the
    controller's end effector in `base_frame`."""

    def __init__(self, settings: Settings, group: str, layout: rigs.Arm, make: Make) -> None:
        self.settings, self.group, self.layout = settings.arms[group], group, layout
        self._limits, self._make = settings.guard, make
        self._to_base = np.linalg.inv(pose.pose_to_transform(self.settings.base_offset))
        self._offset = pose.pose_to_transform(self.settings.command.offset)
        prefix = "~/" if len(settings.arms) == 1 else f"~/{group}/"
        self._path_topic, self._joints_topic = f"{prefix}plan", f"{prefix}joint_plan"

    def command_topics(self) -> dict[str, str]:
        command, gripper = self.settings.command, self.settings.gripper
        topics = {command.topic: COMMAND_TYPES[command.type]}
        if gripper.type in GRIPPER_TYPES:
            topics[gripper.topic] = GRIPPER_TYPES[gripper.type]
        return topics

    def plan_topics(self) -> dict[str, str]:
        topics = {self._path_topic: PATH_TYPE}
        if self.layout.joints is not None:
            topics[self._joints_topic] = COMMAND_TYPES["joint_trajectory"]
        return topics

    def commands_gripper(self, tick: Tick) -> bool:
        """On the way home a gripper is left as it is, unless it is to open."""
        return tick.action is not None and (self.settings.home_opens_gripper or not tick.is_homing)

    def gripper_position(self, row: Values) -> float:
        gripper, closure = self.settings.gripper, float(row[self.layout.gripper])
        closure = float(closure >= 0.5) if gripper.binary else min(max(closure, 0.0), 1.0)
        return gripper.open + closure * (gripper.closed - gripper.open)

    def command(self, now: int, row: Values, state: Values) -> Outgoing:
        """The arm's message for one row."""
        kind = self.settings.command.type
        if kind == "pose":
            return self._outgoing(self._poses(now, self._end_effector(row[None]))[0])
        if kind == "twist":
            return self._outgoing(self._twist(now, *self._velocity(row, state)))
        if kind == "joint_trajectory":
            return self._outgoing(self._rows_trajectory(row[None]))
        return self.positions(now, self._joints(row), row)

    def positions(self, now: int, joints: Values, row: Values) -> Outgoing:
        """A forward controller's message. `row` gives the gripper, if that goes with the arm."""
        values, kind = self._with_gripper(joints, row), self.settings.command.type
        is_array = kind == "joint_positions"
        return self._outgoing(self._array(values) if is_array else self._joint_state(now, values))

    def spline(self, now: int, points: Values, row: Values, late: int) -> Outgoing:
        """The message for a setpoint's spline, which began `late` ns ago.

        Between positions with velocities, a trajectory controller's cubics are that very spline.
        """
        if self.settings.command.type != "joint_trajectory":
            return self.positions(now, points[3], row)
        knots: list[tuple[list[float], Values, int]] = []
        for tick in range(1, len(points) - 2):
            (position, step), time = spline.sample(points, tick), tick * PERIOD - late
            if tick == len(points) - 3:  # the controller demands an exact zero at the end
                earliest = (knots[-1][2] if knots else 0) + SHORTEST_SEGMENT
                position, step, time = points[-1], 0 * step, max(time, earliest)
            if time >= SHORTEST_SEGMENT:
                velocity = np.append(
                    step * RATE_HZ, [0.0] * (self.settings.gripper.type == "with_arm")
                )
                knots.append((self._with_gripper(position, row), velocity, time))
        return self._outgoing(self._trajectory(knots))

    def grip(self, row: Values) -> list[Outgoing]:
        """The gripper's message, if it has a topic."""
        gripper, position = self.settings.gripper, self.gripper_position(row)
        if (name := GRIPPER_TYPES.get(gripper.type)) is None:
            return []
        is_array = gripper.type == "array"
        message = self._array([position]) if is_array else self._make(name, data=position)
        return [Outgoing(gripper.topic, name, message)]

    def halt(self, now: int) -> list[Outgoing]:
        """A position controller holds its last target by itself; a velocity must be set to zero."""
        is_twist = self.settings.command.type == "twist"
        return [self._outgoing(self._twist(now, np.zeros(3), np.zeros(3)))] if is_twist else []

    def _outgoing(self, message: Any) -> Outgoing:
        command = self.settings.command
        return Outgoing(command.topic, COMMAND_TYPES[command.type], message)

    def plan(self, now: int, rows: Values, chain: kinematics.Chain | None) -> list[Outgoing]:
        found = []
        if self.layout.joints is None:
            transforms = self._end_effector(rows)
        else:
            name = COMMAND_TYPES["joint_trajectory"]
            found.append(Outgoing(self._joints_topic, name, self._rows_trajectory(rows)))
            if chain is None:
                return found
            transforms = np.array([chain.transform(joints) for joints in self._joints(rows)])
        path = self._make(PATH_TYPE, header=self._header(now), poses=self._poses(now, transforms))
        return [*found, Outgoing(self._path_topic, PATH_TYPE, path)]

    def _end_effector(self, rows: Values) -> Values:
        flange = pose.pose_to_transform(rows[..., self.layout.pose])
        result: Values = self._to_base @ flange @ self._offset
        return result

    def _velocity(self, row: Values, state: Values) -> tuple[Values, Values]:
        """Towards the target, in `base_frame`, and never faster than the guard's limits."""
        target, actual = self._end_effector(row), self._end_effector(state)
        gain = self.settings.command.twist_gain
        linear = gain * (target[:3, 3] - actual[:3, 3])
        angular = gain * pose.matrix_to_rotation_vector(target[:3, :3] @ actual[:3, :3].T)
        excess = max(
            1.0,
            float(np.linalg.norm(linear)) / self._limits.max_speed,
            float(np.linalg.norm(angular)) / self._limits.max_turn_speed,
        )
        return linear / excess, angular / excess

    def _joints(self, rows: Values) -> Values:
        """As the driver counts them."""
        return rows[..., self.layout.joints] + self.settings.joint_zeros

    def _with_gripper(self, joints: Values, row: Values) -> list[float]:
        with_gripper = self.settings.gripper.type == "with_arm"
        return [*joints, *([self.gripper_position(row)] * with_gripper)]

    def _joint_names(self) -> list[str]:
        gripper = self.settings.gripper
        return [*self.settings.joints, *([gripper.joint] * (gripper.type == "with_arm"))]

    def _joint_state(self, now: int, values: list[float]) -> Any:
        return self._make(
            COMMAND_TYPES["joint_state"],
            header=self._header(now),
            name=self._joint_names(),
            position=np.array(values),
            velocity=np.empty(0),
            effort=np.empty(0),
        )

    def _header(self, now: int) -> Any:
        stamp = self._time("Time", now)
        return self._make("std_msgs/msg/Header", stamp=stamp, frame_id=self.settings.base_frame)

    def _time(self, name: str, time: int) -> Any:
        sec, nanosec = divmod(time, SECOND)
        return self._make(f"builtin_interfaces/msg/{name}", sec=sec, nanosec=nanosec)

    def _vector(self, name: str, values: Values) -> Any:
        fields = dict(zip("xyzw", values.tolist(), strict=False))
        return self._make(f"geometry_msgs/msg/{name}", **fields)

    def _poses(self, now: int, transforms: Values) -> list[Any]:
        quaternions = pose.matrix_to_quaternion(transforms[:, :3, :3])
        return [
            self._make(
                COMMAND_TYPES["pose"],
                header=self._header(now + index * PERIOD),
                pose=self._make(
                    "geometry_msgs/msg/Pose",
                    position=self._vector("Point", transform[:3, 3]),
                    orientation=self._vector("Quaternion", quaternions[index]),
                ),
            )
            for index, transform in enumerate(transforms)
        ]

    def _twist(self, now: int, linear: Values, angular: Values) -> Any:
        twist = self._make(
            "geometry_msgs/msg/Twist",
            linear=self._vector("Vector3", linear),
            angular=self._vector("Vector3", angular),
        )
        return self._make(COMMAND_TYPES["twist"], header=self._header(now), twist=twist)

    def _array(self, values: list[float]) -> Any:
        layout = self._make("std_msgs/msg/MultiArrayLayout", dim=[], data_offset=0)
        return self._make(COMMAND_TYPES["joint_positions"], layout=layout, data=np.array(values))

    def _rows_trajectory(self, rows: Values) -> Any:
        """Row k is reached k + 1 ticks on."""
        return self._trajectory(
            (self._with_gripper(self._joints(row), row), np.empty(0), number * PERIOD)
            for number, row in enumerate(rows, 1)
        )

    def _trajectory(self, knots: Iterable[tuple[list[float], Values, int]]) -> Any:
        """Of positions, velocities and times in ns. The stamp is zero, which means "start now"."""
        points = [
            self._make(
                "trajectory_msgs/msg/JointTrajectoryPoint",
                positions=np.array(positions),
                velocities=velocities,
                accelerations=np.empty(0),
                effort=np.empty(0),
                time_from_start=self._time("Duration", time),
            )
            for positions, velocities, time in knots
        ]
        return self._make(
            COMMAND_TYPES["joint_trajectory"],
            header=self._header(0),
            joint_names=self._joint_names(),
            points=points,
        )
