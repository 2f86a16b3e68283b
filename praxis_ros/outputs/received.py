"""Commands that a person sent on our topics, turned back into a row. The inverse of `messages`."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from praxis_ros import rigs
from praxis_ros.errors import PraxisError
from praxis_ros.inputs import SECOND, Values
from praxis_ros.inputs.transforms import to_transform
from praxis_ros.outputs.messages import GRIPPER_TYPES
from praxis_ros.rigs import pose
from praxis_ros.settings import Settings
from praxis_ros.settings.declaration import POSE_COMMANDS, ArmSettings

TWIST_TIMEOUT = (
    SECOND // 4
)  # a velocity controller times out; a position controller keeps its target


class ReceivedCommands:
    """For one takeover. A malformed message, or one in another frame, is ignored."""

    def __init__(self, settings: Settings, last_action: Values | None) -> None:
        self._arms = [
            _ArmCommands(arm, layout, last_action) for _, arm, layout in settings.arm_layouts
        ]
        self._has_command = False

    def read(
        self, now: int, messages: Mapping[str, Sequence[Any]], state: Values | None
    ) -> Values | None:
        """The newest command, or None before the first. `messages` are by configured topic.

        Where nothing has been commanded, the row holds the measured state.
        """
        for arm in self._arms:
            for topic, take in (
                (arm.settings.command.topic, arm.take_command),
                (arm.settings.gripper.topic, arm.take_gripper),
            ):
                for message in messages.get(topic, ()):
                    with suppress(PraxisError, ValueError, IndexError):
                        take(message, now)
                        self._has_command = True
        if state is None or not self._has_command or not np.isfinite(state).all():
            return None
        row = state.copy()
        for arm in self._arms:
            arm.fill(row, now)
        return row


class _ArmCommands:
    def __init__(self, settings: ArmSettings, layout: rigs.Arm, last_action: Values | None) -> None:
        self.settings, self._layout = settings, layout
        self._base = pose.pose_to_transform(settings.base_offset)
        self._offset = pose.pose_to_transform(settings.command.offset)
        self._values: dict[int, float] = {}  # by column
        self._twist: tuple[int, Values] | None = None
        # Our last gripper command applies until the person sends one. With an action we cannot
        # see their goals, so the measured position is used.
        if last_action is not None and settings.gripper.type in (*GRIPPER_TYPES, "with_arm"):
            self._values[layout.gripper] = float(last_action[layout.gripper])

    def take_command(self, message: Any, now: int) -> None:
        arm = self.settings
        kind = arm.command.type
        frame = message.header.frame_id if kind in POSE_COMMANDS else ""
        if frame.lstrip("/") not in ("", arm.base_frame.lstrip("/")):
            raise ValueError("another frame")
        if kind == "pose":
            target = to_transform(message.pose.position, message.pose.orientation, "")
            columns = np.r_[self._layout.pose].tolist()
            self._values.update(zip(columns, _finite(self._flange(target)), strict=True))
        elif kind == "twist":
            parts = message.twist.linear, message.twist.angular
            self._twist = now, _finite([(part.x, part.y, part.z) for part in parts])
        elif kind == "joint_positions":
            names = (*arm.joints, *[arm.gripper.joint] * (arm.gripper.type == "with_arm"))
            self._take_joints(names, message.data)
        elif kind == "joint_state":
            self._take_joints(message.name, message.position)
        else:
            self._take_joints(message.joint_names, message.points[-1].positions)

    def take_gripper(self, message: Any, now: int) -> None:
        self._take_joints([self.settings.gripper.joint], np.ravel(message.data))

    def fill(self, row: Values, now: int) -> None:
        """Overwrite the measured state in `row` with what was commanded."""
        for column, value in self._values.items():
            row[column] = value
        if self._twist is not None and 0 <= now - self._twist[0] <= TWIST_TIMEOUT:
            # The target for which this node would have sent the same twist.
            move, turn = self._twist[1] / self.settings.command.twist_gain
            flange = pose.pose_to_transform(row[self._layout.pose])
            target = np.linalg.inv(self._base) @ flange @ self._offset
            target[:3, 3] += move
            target[:3, :3] = pose.rotation_vector_to_matrix(turn) @ target[:3, :3]
            row[self._layout.pose] = self._flange(target)

    def _flange(self, end_effector: Values) -> Values:
        return pose.transform_to_pose(self._base @ end_effector @ np.linalg.inv(self._offset))

    def _take_joints(self, names: Iterable[str], positions: Any) -> None:
        arm, gripper, joints = self.settings, self.settings.gripper, self._layout.joints
        for name, position in list(zip(names, _finite(positions), strict=True)):
            if name == gripper.joint:
                self._values[self._layout.gripper] = min(max(gripper.closure(position), 0.0), 1.0)
            elif name in arm.joints and joints is not None:
                index = arm.joints.index(name)
                self._values[joints.start + index] = position - arm.joint_zeros[index]


def _finite(values: Any) -> Values:
    return np.asarray_chkfinite(values, np.float64)
