"""One arm's part of the state: its pose or joints, and how far its gripper is closed."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from praxis_ros import rigs
from praxis_ros.errors import PraxisError
from praxis_ros.inputs.duplicate_publishers import duplicate_publisher
from praxis_ros.inputs.faults import InputCheck, InputError, InputFault, InputSource, on_topic
from praxis_ros.inputs.joints import JointInput
from praxis_ros.inputs.newest import NewestMessage
from praxis_ros.inputs.plausibility import ArmMeasurement, Plausibility, franka_chain
from praxis_ros.inputs.reading import Stream, Values
from praxis_ros.inputs.transforms import PoseStream, TransformTree, to_transform
from praxis_ros.rigs import kinematics, pose
from praxis_ros.settings.declaration import NO_OFFSET, ArmSettings, Guard

COARSE_STEP = math.tau / 4096  # rad; the encoder of an SO-101's servos


class ArmInput:
    def __init__(
        self,
        group: str,
        arm: ArmSettings,
        layout: rigs.Arm,
        guard: Guard,
        resolve: Callable[[str], str],
    ) -> None:
        self.settings, self.layout, self.group = arm, layout, group
        self.joint_topics = [resolve(topic) for topic in arm.joint_topics]
        self.pose_topic = resolve(arm.pose.topic)
        self.description_topic = resolve(arm.pose.description_topic)
        self.force_topic = arm.force_topic and resolve(arm.force_topic)
        self._reads_joints = layout.pose is None or arm.pose.source not in ("tf", "topic")
        needed = (*(arm.joints if self._reads_joints or arm.pose.urdf else ()), arm.gripper.joint)
        self.joints = JointInput(group, arm, self.joint_topics, needed, guard)
        self._use_stamps = guard.use_stamps
        joint_source = InputSource(" and ".join(self.joint_topics), tuple(self.joint_topics))
        pose_sources = {
            "tf": InputSource(f"TF ({arm.tool_frame})", (resolve("/tf"),)),
            "topic": InputSource(self.pose_topic, (self.pose_topic,)),
        }
        self._source = pose_sources.get(arm.pose.source, joint_source)
        self._checks = Plausibility(group, arm, guard, joint_source)
        self.margins = self._checks.margins
        self.chain: kinematics.Chain | None = None
        self.limits: Values | None = None  # (2, joints), on joint-space rigs with a URDF
        self.urdf = ""
        self.measured_joints: Values | None = None  # at the last read, on pose rigs with a URDF
        self._description_error: PraxisError | None = None
        self._in_world = pose.pose_to_transform(arm.base_offset)
        self._to_flange = np.linalg.inv(pose.pose_to_transform(arm.pose.offset))
        self._has_offsets = (arm.base_offset, arm.pose.offset) != (NO_OFFSET, NO_OFFSET)
        if arm.pose.source == "franka":
            self.chain = franka_chain()
        elif arm.pose.urdf:
            self._use(kinematics.read_urdf(arm.pose.urdf))
        self.clear()

    def follow(self, arm: ArmSettings, guard: Guard) -> None:
        self.settings = arm
        self.joints.follow(guard)
        self._checks.update_limits(arm, guard)

    def clear(self) -> None:
        self.joints.clear()
        self._checks.clear()
        self.pose, self.force = PoseStream(self._use_stamps), NewestMessage(self._use_stamps)
        self._values: list[float] = []  # the pose or joints, at the last read
        self._changed = self.unchanged_for = 0
        self._is_coarse = self.layout.pose is None  # until a change is no whole number of steps

    def receive_description(self, message: Any) -> None:
        try:
            self._use(kinematics.parse_urdf(message.data))
            self._description_error = None
        except PraxisError as error:
            self._description_error = error

    def _use(self, model: kinematics.RobotModel) -> None:
        arm = self.settings
        chain = model.chain(arm.base_frame, arm.tool_frame)
        if tuple(chain.joint_names) != arm.joints:
            raise InputError(
                f"the URDF's joints from {arm.base_frame} to {arm.tool_frame} are "
                f"{', '.join(chain.joint_names)}",
                f"Set {self.group}.joints to those, or change {self.group}.base_frame and "
                f"{self.group}.tool_frame",
                setting=f"{self.group}.joints",
            )
        if self._reads_joints:
            self.chain = chain
        elif self._checks.flange_from_joints is None:  # else the Franka chain is used
            self._checks.flange_from_joints = lambda joints: (
                chain.transform(joints) @ self._to_flange
            )
        self.urdf = model.urdf
        lower, upper, _ = model.limits(arm.joints)
        self._checks.set_range(lower, upper)
        if self.layout.joints is not None:
            self.limits = np.array([lower, upper])
        else:  # unwrap on pose rigs only: for a joint command, a full turn is real motion
            continuous = [name for name in arm.joints if model.joints[name].kind == "continuous"]
            self.joints.continuous = {
                name: self.joints.continuous.get(name, 0.0) for name in continuous
            }

    def read(
        self,
        now: int,
        state: Values,
        tree: TransformTree,
        streams: list[Stream],
        faults: list[InputFault],
    ) -> bool:
        """Fill this arm's values in `state`. False if something is missing."""
        arm, gripper = self.settings, self.settings.gripper
        measured, self.measured_joints = self.joints.read(streams), None
        reported = None if self._reads_joints else self._reported_pose(tree, streams)
        if self._description_error is not None:
            raise on_topic(self.description_topic, self._description_error)
        if arm.pose.source == "description" and self.chain is None:
            topic = self.description_topic
            streams.append(Stream(topic, False, None, topics=(topic,)))
            return False
        if measured is None or (reported is None and not self._reads_joints):
            return False
        positions, time = measured
        if not all(map(math.isfinite, positions.values())):
            return True  # `state` stays NaN

        closure = gripper.closure(positions[gripper.joint])
        state[self.layout.gripper] = min(max(0.0, closure), 1.0)
        joints = [positions[name] for name in arm.joints] if self._reads_joints else []
        found = list(self.joints.faults(now))
        if self.layout.joints is not None:
            state[self.layout.joints], flange = joints - arm.joint_zeros, None
        else:
            if reported is None:
                assert self.chain is not None
                tool = self.chain.transform(joints)
            else:
                tool, links = reported
                time = min(link.time for link in links.values())
                for source, link in links.items():
                    if link.duplicates.detected(now):
                        found.append(duplicate_publisher(self.group, source, "this pose"))
                found += self._checks.zero_position(tool, self._source)
            if self.urdf:
                self.measured_joints = np.array([positions[name] for name in arm.joints])
            flange = tool @ self._to_flange if self._has_offsets else tool
            placed = self._in_world @ tool @ self._to_flange if self._has_offsets else tool
            state[self.layout.pose] = pose.transform_to_pose(placed)
        self._time_changes(state[self.layout.pose or self.layout.joints].tolist(), time)
        found += self._check_plausibility(ArmMeasurement(time, joints, flange), now)
        found += self._checks.gripper_out_of_range(positions[gripper.joint], closure)
        if any(fault.check is InputCheck.JUMP for fault in found):
            self.joints.reset_comparisons()
        faults += found
        return True

    def _time_changes(self, values: list[float], time: int) -> None:
        if self._values and values != self._values:
            if self._is_coarse:
                steps = np.subtract(values, self._values) / COARSE_STEP
                self._is_coarse = np.allclose(steps, steps.round(), rtol=1e-3, atol=0)
            self._changed = time
        self._values = values
        self.unchanged_for = 0 if self._is_coarse and self._changed else time - self._changed

    def _check_plausibility(self, sample: ArmMeasurement, now: int) -> Iterator[InputFault]:
        checks = self._checks
        if sample.flange is not None and math.isnan(sample.flange[0, 0]):
            return
        yield from checks.jumps(sample, self._source, now)
        if sample.joints:
            yield from checks.joints_out_of_range(sample.joints)
        elif checks.flange_from_joints is not None and (found := self.joints.fresh_arm(now)):
            yield from checks.joints_out_of_range(found[0])
            yield from checks.compare(sample, self._source, *found, now)

    def _reported_pose(
        self, tree: TransformTree, streams: list[Stream]
    ) -> tuple[Values, dict[InputSource, PoseStream]] | None:
        arm, topic, message = self.settings, self.pose_topic, self.pose.message
        if arm.pose.source == "tf":
            return tree.read(arm.base_frame, arm.tool_frame, streams)
        streams.append(self.pose.stream(topic, topic)._replace(group=self.group))
        if message is None:
            return None
        if message.header.frame_id.lstrip("/") not in ("", arm.base_frame.lstrip("/")):
            setting, frame = f"{self.group}.base_frame", message.header.frame_id
            text = f"{topic} is in frame {frame}, and {setting} is {arm.base_frame}"
            raise InputError(text, "Make them agree", topic, setting=setting)
        tool = to_transform(message.pose.position, message.pose.orientation, topic, topic)
        return tool, {self._source: self.pose}
