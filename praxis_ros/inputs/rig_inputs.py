"""All of a rig's inputs behind one object, for the node and for replay alike."""

from collections.abc import Callable, Sequence
from enum import Enum
from functools import partial
from typing import Any

import numpy as np

from praxis_ros.errors import PraxisError
from praxis_ros.inputs.arm import ArmInput
from praxis_ros.inputs.camera import CameraInput
from praxis_ros.inputs.faults import InputError, InputFault, damaged
from praxis_ros.inputs.force import read_force
from praxis_ros.inputs.reading import SECOND, Damaged, Reading, Stream, Values
from praxis_ros.inputs.stops import StopTopics
from praxis_ros.inputs.transforms import TransformTree
from praxis_ros.settings import NODE_NAME, Settings

Receiver = Callable[[Any, int], object]

MAX_READ_GAP = 2 * SECOND // 15  # with reads this frequent, time in a queue is negligible


class Kind(Enum):
    IMAGE = "image"
    JOINTS = "joints"
    POSE = "pose"
    FORCE = "force"
    TF = "tf"
    STATIC_TF = "static_tf"
    DESCRIPTION = "description"
    STOP = "stop"

    @property
    def types(self) -> tuple[str, ...]:
        """The message types that a topic of this kind may have, the usual one first."""
        return _TYPES[self]

    @property
    def optional(self) -> bool:
        return self in (Kind.STOP, Kind.STATIC_TF)

    @property
    def latched(self) -> bool:
        return self in (Kind.STATIC_TF, Kind.DESCRIPTION)


_TYPES = {
    Kind.IMAGE: ("sensor_msgs/msg/Image", "sensor_msgs/msg/CompressedImage"),
    Kind.JOINTS: ("sensor_msgs/msg/JointState",),
    Kind.POSE: ("geometry_msgs/msg/PoseStamped",),
    Kind.FORCE: ("geometry_msgs/msg/WrenchStamped",),
    Kind.TF: ("tf2_msgs/msg/TFMessage",),
    Kind.STATIC_TF: ("tf2_msgs/msg/TFMessage",),
    Kind.DESCRIPTION: ("std_msgs/msg/String",),
    Kind.STOP: ("std_msgs/msg/Bool",),
}


def resolve_at_root(name: str) -> str:
    """A topic's full name for a node without a namespace or remapping."""
    return "/" + name.replace("~", NODE_NAME).lstrip("/")


class Inputs:
    """`receive` only keeps a message; `read` decodes what is newest.

    A message is any object with the fields of its ROS type, so rclpy's and rosbags' both serve.
    """

    def __init__(
        self,
        settings: Settings,
        views: Sequence[str] | None = None,
        resolve: Callable[[str], str] = resolve_at_root,
        stops: StopTopics | None = None,
    ) -> None:
        self.topics: dict[str, Kind] = {}
        self.cameras = {
            view: CameraInput(
                view, resolve(settings.cameras[view].topic), settings.cameras[view], settings.guard
            )
            for view in views or settings.rig.views
        }
        self.arms = [
            ArmInput(group, arm, layout, settings.guard, resolve)
            for group, arm, layout in settings.arm_layouts
        ]
        self._receivers: dict[str, list[Receiver]] = {}
        self._tree = TransformTree(resolve("/tf"), settings.guard.use_stamps)
        self._size = len(settings.rig.value_names)
        self.stops = stops or StopTopics(settings.guard, resolve)
        self._now = 0
        self._last_read: int | None = None
        self._check_damage = settings.guard.check_damage
        # By topic: a fault lasts until a valid message follows, and for at least one read.
        self._damaged: dict[str, InputFault] = {}
        self._unread_damage: dict[str, InputFault] = {}

        for camera in self.cameras.values():
            self._add_receiver(camera.topic, Kind.IMAGE, camera.receive)
        for arm in self.arms:
            self._add_arm_receivers(arm)
        if any(arm.settings.pose.source == "tf" for arm in self.arms):
            self._add_receiver(resolve("/tf"), Kind.TF, partial(self._tree.receive, static=False))
            self._add_receiver(
                resolve("/tf_static"), Kind.STATIC_TF, partial(self._tree.receive, static=True)
            )
        for topic in self.stops.topics:
            self._add_receiver(topic, Kind.STOP, partial(self.stops.receive, topic))

    def receive(self, topic: str, message: Any, now: int, waited: int = 0) -> None:
        """`waited` is how long the message was queued (ns), as happens while the bundle loads."""
        self._advance(now)
        if isinstance(message, Damaged) and self.topics[topic] is not Kind.STOP:
            if self._check_damage:
                text = f"{topic}: a message's bytes are not a whole {message.type}"
                error = damaged(text, "Check its publisher, and any bridge on the way", topic)
                self._damaged[topic] = self._unread_damage[topic] = error.fault
            return
        self._damaged.pop(topic, None)
        if self._last_read is not None:  # a queue's clock runs on while simulated time is paused
            unread = now - self._last_read
            waited = min(waited, unread) if unread > MAX_READ_GAP else 0
        for receiver in self._receivers[topic]:
            receiver(message, now - waited)

    def read(self, now: int) -> Reading:
        self._advance(now)
        self._last_read = now
        streams: list[Stream] = []
        faults: list[InputFault] = []
        frames, problems = {}, list((self._damaged | self._unread_damage).values())
        self._unread_damage.clear()
        for view, camera in self.cameras.items():
            faults += camera.faults(now)
            try:
                if (frame := camera.read(streams)) is not None:
                    frames[view] = frame
            except InputError as error:
                problems.append(error.fault)
        state, complete = np.full(self._size, np.nan), True
        for arm in self.arms:
            try:
                complete &= arm.read(now, state, self._tree, streams, faults)
            except InputError as error:
                problems.append(error.fault)
                complete = False
        forces = {}
        for arm in (arm for arm in self.arms if arm.force_topic):
            try:
                if (force := read_force(arm.force, arm.force_topic, streams)) is not None:
                    forces[arm.group] = force
            except InputError as error:
                problems.append(error.fault)
        stop = self.stops.read(now, streams)
        problem = problems[0] if problems else None
        modelled = self.arms if any(arm.urdf for arm in self.arms) else []
        return Reading(
            frames,
            state if complete else None,
            tuple(streams),
            problem,
            stop is not None,
            self._limits(),
            stop,
            tuple(problems[1:]),
            tuple(faults),
            sum((arm.margins.take() for arm in self.arms), self.stops.margins.take()),
            urdfs=tuple(arm.urdf for arm in modelled),
            joints=tuple(arm.measured_joints for arm in modelled),
            unchanged_for=tuple(arm.unchanged_for for arm in self.arms),
            forces=forces,
            partial_state=None if complete and np.isfinite(state).all() else state,
        )

    def follow(self, settings: Settings) -> None:
        """Apply new limits, and keep the messages received so far."""
        for arm, arm_settings in zip(self.arms, settings.arms.values(), strict=True):
            arm.follow(arm_settings, settings.guard)

    def _limits(self) -> Values | None:
        known = [arm for arm in self.arms if arm.limits is not None]
        if not known:
            return None
        limits = np.full((2, self._size), [[-np.inf], [np.inf]])
        for arm in known:
            limits[:, arm.layout.joints] = arm.limits
        return limits

    def _advance(self, now: int) -> None:
        if now < self._now:  # the clock went back, so earlier messages have no valid age
            for camera in self.cameras.values():
                camera.clear()
            for arm in self.arms:
                arm.clear()
            self._tree.clear()
            self._last_read = None
        self._now = now

    def _add_receiver(self, topic: str, kind: Kind, receiver: Receiver) -> None:
        if self.topics.setdefault(topic, kind) is not kind:
            raise PraxisError(
                f"{topic} is configured both as {self.topics[topic].value} and as {kind.value}"
            )
        self._receivers.setdefault(topic, []).append(receiver)

    def _add_arm_receivers(self, arm: ArmInput) -> None:
        for topic in arm.joint_topics:
            self._add_receiver(topic, Kind.JOINTS, partial(arm.joints.receive, topic))
        if arm.force_topic:
            self._add_receiver(
                arm.force_topic, Kind.FORCE, lambda force, now: arm.force.offer(force, now)
            )
        if arm.settings.pose.source == "topic":
            self._add_receiver(
                arm.pose_topic, Kind.POSE, lambda pose, now: arm.pose.receive(pose, now)
            )
        if arm.settings.pose.source == "description":
            self._add_receiver(
                arm.description_topic,
                Kind.DESCRIPTION,
                lambda message, _: arm.receive_description(message),
            )
