"""Which joint controller, gripper action and force sensor a draft takes for a pose rig's arm."""

import re
from collections.abc import Iterator

from praxis_ros.doctor.draft_joints import GRIPPER
from praxis_ros.doctor.findings import Finding, warning
from praxis_ros.doctor.topic_source import TopicSource
from praxis_ros.inputs import Kind
from praxis_ros.outputs.messages import COMMAND_TYPES, GRIPPER_ACTIONS

FORWARD_RATE = 250.0  # Hz
# In order of preference: each type of command, and the end of its controller's topic.
JOINT_CONTROLLERS = (
    ("joint_trajectory", "scaled_joint_trajectory_controller/joint_trajectory"),
    ("joint_trajectory", "/joint_trajectory"),
    ("joint_positions", "position[^/]*/commands"),
)
FEEDBACK = "/_action/feedback"


class ArmControllers:
    def __init__(self, source: TopicSource, namespace: str, group: str, side: str) -> None:
        self._source, self._group = source, group
        names = [name for name in sorted(source.topics) if side in name]
        prefix = f"/{namespace.strip('/')}/"
        self._names = [name for name in names if name.startswith(prefix)] or names
        self.warnings: list[Finding] = []

    def joint_command(self) -> Iterator[tuple[str, object]]:
        """Nothing if a Cartesian controller takes the default topic."""
        found = {
            name: kind
            for kind, end in JOINT_CONTROLLERS
            for name in self._heard(COMMAND_TYPES[kind], end)
            if not GRIPPER.search(name)
        }
        if not found or self._heard(COMMAND_TYPES["pose"], "/target_pose"):
            return
        (topic, kind), *others = found.items()
        yield from (("command.type", kind), ("command.topic", topic))
        text = f"{self._group}.command.topic is {topic}"
        if others:
            text += f", and others listen too: {', '.join(name for name, _ in others[:8])}"
        need = "interpolate_from_desired_state: true"
        if kind == "joint_positions":
            yield "command.rate", FORWARD_RATE
            need = f"its joints in the order of {self._group}.joints"
        fix = f"Check with `ros2 control list_controllers` that it is active. It needs {need}"
        self.warnings.append(warning("draft", text, fix))
        for name in self._ending(Kind.FORCE.types[0], "force_torque_sensor_broadcaster/wrench")[:1]:
            yield "force_topic", name

    def gripper_action(self) -> Iterator[tuple[str, object]]:
        for kind, action in GRIPPER_ACTIONS.items():
            for name in self._ending(f"{action}_FeedbackMessage", FEEDBACK):
                if self._source.topics[name].count:  # a client alone publishes no feedback
                    yield "gripper.type", kind
                    yield "gripper.topic", name.removesuffix(FEEDBACK)
                    if name.endswith(f"/gripper_cmd{FEEDBACK}"):
                        yield "gripper.max_wait", 0.0  # ros2_control's goals replace each other
                    return

    def _ending(self, type_name: str, end: str) -> list[str]:
        topics = self._source.topics
        return [n for n in self._names if topics[n].type == type_name and re.search(f"{end}$", n)]

    def _heard(self, type_name: str, end: str) -> list[str]:
        """In a bag, a recorded command shows that something listened."""
        source = self._source
        return [
            name
            for name in self._ending(type_name, end)
            if (source.subscribers(name) if source.is_live else source.topics[name].count)
        ]
