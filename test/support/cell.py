"""A robot cell without ROS: cameras and an obedient arm around the real inputs and controller."""

import numpy as np
from support import messages
from support.fake_policy import FakePolicy

from praxis_ros.control import PERIOD, Controller, LocalInference
from praxis_ros.inputs import Inputs, resolve_at_root
from praxis_ros.settings import make_settings

START = 1_700_000_000 * 10**9
RIG_VALUES = {
    "droid": {"arm.pose.source": "topic"},
    "so101": {
        "arm.joints": ["a", "b", "c", "d", "e"],
        "arm.pose.source": "none",
        "arm.command.type": "joint_positions",
        "arm.command.smooth": False,
        "arm.joint_min": [-1.5] * 5,
        "arm.joint_max": [1.5] * 5,
    },
    "yam": {
        f"{side}_arm.{name}": value
        for side in ("left", "right")
        for name, value in {
            "pose.source": "topic",
            "pose.topic": f"{side}/pose",
            "joint_topics": [f"{side}/joint_states"],
            "command.topic": f"{side}/target",
            "gripper.topic": f"{side}/gripper",
        }.items()
    },
}


def cell_settings(rig="droid", values=None):
    return make_settings({"rig": rig, **RIG_VALUES[rig], **(values or {})})


class Cell:
    def __init__(self, settings=None, latency=0.2, inference=None):
        self.settings = settings or cell_settings()
        self.policy = FakePolicy(self.settings.rig)
        self.inference = inference or LocalInference(self.policy, latency)
        self.inputs = Inputs(self.settings)
        self.controller = Controller(self.settings, self.inference)
        self.state = self.settings.rig.example_state().astype(float)
        self.now = START
        self.follows = True
        self.noise = 0.0  # the arms drift by this in a tick, which shows that their state is live
        self.force = np.array([3.0, -20.0, 90.0])  # N; a sensor's bias, and the tool's weight
        self._frames = 0

    def sense(self):
        """The messages that the drivers send now, by topic."""
        self._frames += 1
        pixels = np.full((2, 2, 3), self._frames % 251, np.uint8)
        frame = messages.image(self.now, pixels)
        sent = {camera.topic: frame for camera in self.inputs.cameras.values()}
        for arm, layout in zip(self.settings.arms.values(), self.settings.rig.arms, strict=True):
            gripper = arm.gripper
            closure = self.state[layout.gripper]
            positions = {gripper.joint: gripper.open + closure * (gripper.closed - gripper.open)}
            if layout.pose is None:
                positions |= zip(arm.joints, self.state[layout.joints], strict=True)
            else:
                pose = messages.pose(self.now, self.state[layout.pose])
                sent[resolve_at_root(arm.pose.topic)] = pose
            sent[resolve_at_root(arm.joint_topics[0])] = messages.joints(self.now, positions)
            if arm.force_topic:
                sent[resolve_at_root(arm.force_topic)] = messages.wrench(self.now, self.force)
        return sent

    def tick(self, deliveries=None):
        """Deliver (topic, message) pairs, by default what `sense` gives, and run one tick."""
        for topic, message in self.sense().items() if deliveries is None else deliveries:
            self.inputs.receive(topic, message, self.now)
        tick = self.controller.tick(self.now, self.inputs.read(self.now))
        if tick.action is not None and self.follows:
            self.state = tick.action.values.copy()
        for arm in self.settings.rig.arms:
            self.state[(arm.pose or arm.joints).start] += self.noise
        self.now += PERIOD
        return tick

    def run(self, ticks):
        return [self.tick() for _ in range(ticks)]
