"""One arm's part of the state: its pose or joints, and how far its gripper is closed."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from praxis_ros import rigs
from praxis_ros.errors import PraxisError
from praxis_ros.inputs.joints import JointInput
from praxis_ros.inputs.newest import Newest
from praxis_ros.inputs.reading import Stream, Values
from praxis_ros.inputs.transforms import TransformTree, to_transform
from praxis_ros.rigs import kinematics, pose
from praxis_ros.settings.declaration import NO_OFFSET, Arm


class ArmInput:
    def __init__(
        self, group: str, arm: Arm, layout: rigs.Arm, resolve: Callable[[str], str]
    ) -> None:
        self.settings, self.layout, self._group = arm, layout, group
        self.joint_topics = [resolve(topic) for topic in arm.joint_topics]
        self.pose_topic = resolve(arm.pose.topic)
        self.description_topic = resolve(arm.pose.description_topic)
        self.joints = JointInput()
        self.pose = Newest()
        self.chain: kinematics.Chain | None = None
        self.limits: Values | None = None  # (2, joints), on joint-space rigs with a URDF
        self._description_error: str | None = None
        self._in_world = pose.pose_to_transform(arm.base_offset)
        self._to_flange = np.linalg.inv(pose.pose_to_transform(arm.pose.offset))
        self._has_offsets = (arm.base_offset, arm.pose.offset) != (NO_OFFSET, NO_OFFSET)
        self._reads_joints = layout.pose is None or arm.pose.source not in ("tf", "topic")
        if arm.pose.source == "franka":
            # The FR3 and the Panda have the same geometry, whatever their joints are called.
            self.chain = kinematics.builtin("fr3").chain("fr3_link0", "fr3_link8")
        elif arm.pose.source == "urdf":
            self._use(kinematics.read_urdf(arm.pose.urdf))

    def clear(self) -> None:
        self.joints.clear()
        self.pose = Newest()

    def receive_description(self, message: Any) -> None:
        try:
            self._use(kinematics.parse_urdf(message.data))
            self._description_error = None
        except PraxisError as error:
            self._description_error = f"{self.description_topic}: {error}"

    def _use(self, model: kinematics.RobotModel) -> None:
        arm = self.settings
        chain = model.chain(arm.base_frame, arm.tool_frame)
        if tuple(chain.joint_names) != arm.joints:
            raise PraxisError(
                f"the URDF's joints from {arm.base_frame} to {arm.tool_frame} are "
                f"{', '.join(chain.joint_names)}. Set {self._group}.joints to those, or change "
                f"{self._group}.base_frame and {self._group}.tool_frame"
            )
        self.chain = chain
        if self.layout.joints is not None:
            self.limits = np.array(model.limits(arm.joints)[:2])

    def read(self, state: Values, tree: TransformTree, streams: list[Stream]) -> bool:
        """Fill this arm's values in `state`. False if something is missing."""
        arm, gripper = self.settings, self.settings.gripper
        names = (*arm.joints, gripper.joint) if self._reads_joints else (gripper.joint,)
        positions = self.joints.read(names, self.joint_topics, streams)
        tool = None if self._reads_joints else self._reported_pose(tree, streams)
        if self._description_error is not None:
            raise PraxisError(self._description_error)
        if arm.pose.source == "description" and self.chain is None:
            streams.append(Stream(self.description_topic, False, None))
            return False
        if positions is None or (tool is None and not self._reads_joints):
            return False
        if not all(map(math.isfinite, positions.values())):
            return True  # `state` stays NaN

        closure = (positions[gripper.joint] - gripper.open) / (gripper.closed - gripper.open)
        state[self.layout.gripper] = min(max(0.0, closure), 1.0)
        if self._reads_joints:
            joints = [positions[name] for name in arm.joints]
            if self.layout.joints is not None:
                state[self.layout.joints] = joints
                return True
            assert self.chain is not None
            tool = self.chain.transform(joints)
        assert tool is not None
        flange = self._in_world @ tool @ self._to_flange if self._has_offsets else tool
        state[self.layout.pose] = pose.transform_to_pose(flange)
        return True

    def _reported_pose(self, tree: TransformTree, streams: list[Stream]) -> Values | None:
        arm, message = self.settings, self.pose.message
        if arm.pose.source == "tf":
            return tree.read(arm.base_frame, arm.tool_frame, streams)
        streams.append(self.pose.stream(self.pose_topic))
        if message is None:
            return None
        if message.header.frame_id.lstrip("/") not in ("", arm.base_frame.lstrip("/")):
            raise PraxisError(
                f"{self.pose_topic} is in frame {message.header.frame_id}, and "
                f"{self._group}.base_frame is {arm.base_frame}. Make them agree"
            )
        return to_transform(message.pose.position, message.pose.orientation, self.pose_topic)
