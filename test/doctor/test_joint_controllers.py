"""The draft and the tool's alignment, for arms that have only a joint controller."""

import json
import math
import re
from types import SimpleNamespace

import numpy as np
import pytest
from support import messages
from support.cell import START
from support.stiff import UR5E, urdf_of

from praxis_ros.bags import Message, Topic
from praxis_ros.doctor.draft import Draft
from praxis_ros.doctor.examine import examine
from praxis_ros.doctor.topic_source import TopicEndpoint
from praxis_ros.inputs import resolve_at_root
from praxis_ros.replay.feed import SettingsOptions
from praxis_ros.rigs import get_rig
from praxis_ros.settings import flatten, load_settings, make_settings
from praxis_ros.settings.shipped import shipped_config

EXAMPLE = load_settings(shipped_config("examples/ur.yaml"))
JOINTS, KNUCKLE = EXAMPLE.arms["arm"].joints, EXAMPLE.arms["arm"].gripper.joint
TRAJECTORY, ARRAY = "trajectory_msgs/msg/JointTrajectory", "std_msgs/msg/Float64MultiArray"
# Inactive controllers subscribe too.
LISTENING = {
    "/forward_position_controller/commands": ARRAY,
    "/forward_velocity_controller/commands": ARRAY,
    "/joint_trajectory_controller/joint_trajectory": TRAJECTORY,
    "/scaled_joint_trajectory_controller/joint_trajectory": TRAJECTORY,
}
PUBLISHED = {
    "/exterior/image_raw": "sensor_msgs/msg/Image",
    "/wrist/image_raw": "sensor_msgs/msg/Image",
    "/joint_states": "sensor_msgs/msg/JointState",
    "/robot_description": "std_msgs/msg/String",
    "/force_torque_sensor_broadcaster/wrench": "geometry_msgs/msg/WrenchStamped",
    "/robotiq_gripper_controller/gripper_cmd/_action/feedback": (
        "control_msgs/action/ParallelGripperCommand_FeedbackMessage"
    ),
}
DOWN = np.array([0.0, -1.6, 1.7, -1.67, -math.pi / 2, 0.0])  # tool0 has x along the base's -y


def ur_urdf(with_gripper):
    """With the fixed frames of ur_description, and the knuckle of robotiq_description."""
    text = urdf_of(UR5E).replace('"l0"', '"base_link_inertia"').replace('"l7"', '"tool0"')
    for number, name in enumerate(JOINTS):
        text = text.replace(f'"j{number}"', f'"{name}"')
    more = [("turn", "fixed", "base_link", "base_link_inertia", math.pi)]
    more += [("mount", "fixed", "tool0", "robotiq_85_base_link", 0)] * with_gripper
    more += [(KNUCKLE, "revolute", "robotiq_85_base_link", "knuckle", 0)] * with_gripper
    added = "".join(
        f'<link name="{parent if name == "turn" else child}"/><joint name="{name}" type="{kind}">'
        f'<parent link="{parent}"/><child link="{child}"/><origin rpy="0 0 {yaw}"/>'
        '<axis xyz="0 -1 0"/><limit lower="0" upper="0.8" velocity="1" effort="1"/></joint>'
        for name, kind, parent, child, yaw in more
    )
    return text.replace("</robot>", f"{added}</robot>")


class UrGraph:
    place, is_live = "the graph", True

    def __init__(self, listening=LISTENING, turns=(0, 0, 0), with_gripper=True):
        """`turns` are added to the first joint and the last two."""
        self.topics = {name: Topic(name, kind, "cdr", 0) for name, kind in listening.items()}
        self.topics |= {name: Topic(name, kind, "cdr", 1) for name, kind in PUBLISHED.items()}
        self._listening, self._urdf, self._joints = listening, ur_urdf(with_gripper), DOWN.copy()
        self._joints[[0, 4, 5]] += turns

    def subscribers(self, topic):
        kind = self._listening.get(topic)
        return [TopicEndpoint("/controller", kind, True, False)] if kind else []

    def publishers(self, topic):
        return []

    def controller_blockers(self, arm, resolve):
        return []

    def rate_hz(self, topic):
        return None

    def listen(self, topics, use_sim_time):
        yield Message(START, "/robot_description", SimpleNamespace(data=self._urdf))
        pixels = np.random.default_rng(0).integers(0, 256, (6, 18, 32, 3), np.uint8)
        for step in range(5):
            time = START + step * 10**9 // 30
            positions = sorted([*zip(JOINTS, self._joints, strict=True), (KNUCKLE, 0.0)])
            sent = {
                "/exterior/image_raw": messages.image(time, pixels[step]),
                "/wrist/image_raw": messages.image(time, pixels[step + 1]),
                "/joint_states": messages.joints(time, dict(positions)),
                "/force_torque_sensor_broadcaster/wrench": messages.wrench(time, (1, 2, step)),
            }
            yield from (Message(time, name, sent[name]) for name in sent if name in topics)


def drafted(graph):
    return Draft(graph, get_rig("droid"), ("exterior", "wrist"), SettingsOptions())


def frame_warnings(graph, settings):
    findings = examine(graph, settings, settings.rig.views, resolve_at_root).findings
    return [each for each in findings if each.subject == "frames" and each.level == "warning"]


def test_a_urs_draft_differs_from_the_example_only_in_what_its_user_measures():
    draft = drafted(UrGraph())
    found, wanted = (
        {name: str(value).replace("'/", "'").lstrip("/") for name, value in flatten(each).items()}
        for each in (draft.settings, EXAMPLE)
    )
    assert {name for name in wanted if found[name] != wanted[name]} == {
        *("arm.home", "arm.pose.offset", "arm.table_height", "arm.workspace_min")
    }
    (guess,) = draft.warnings
    assert "others listen too: /joint_trajectory_controller" in guess.text
    assert "table_height" in draft.guesses[-1] and "command.topic" not in draft.guesses[-1]
    # The drafted floor is above the fingers' reach to the table, where it would stop a slide.
    assert "lower the workspace's floor" in draft.guesses[-2]


@pytest.mark.parametrize(
    ("listening", "kind", "rate"),
    [
        (dict(list(LISTENING.items())[:3]), "joint_trajectory", 15),
        (dict(list(LISTENING.items())[:2]), "joint_positions", 250),
        ({"/gripper_controller/joint_trajectory": TRAJECTORY}, "pose", 15),
        (LISTENING | {"/target_pose": "geometry_msgs/msg/PoseStamped"}, "pose", 15),
    ],
)
def test_the_command_is_that_of_the_controller_which_listens(listening, kind, rate):
    arm = drafted(UrGraph(listening)).settings.arms["arm"]
    assert (arm.command.type, arm.command.rate) == (kind, rate)
    assert (arm.base_frame, arm.tool_frame) == ("base_link", "tool0")


@pytest.mark.parametrize("pan", [0.0, math.pi, -math.pi / 2])
@pytest.mark.parametrize(("wrist", "yaw"), [(0.1, math.pi / 2), (math.pi - 0.2, -math.pi / 2)])
@pytest.mark.parametrize("with_gripper", [True, False])
def test_following_the_advice_aligns_the_base_and_the_tool(pan, wrist, yaw, with_gripper):
    graph = UrGraph(turns=(pan, 0, wrist), with_gripper=with_gripper)
    values = flatten(drafted(graph).settings)
    for _ in range(1 + bool(pan)):
        (advice,) = frame_warnings(graph, make_settings(values))
        name, offset = re.search(r"set (\S+) to (\[.*\])", advice.fix).groups()
        values[name] = json.loads(offset)
    assert not frame_warnings(graph, make_settings(values))
    assert values["arm.pose.offset"] == pytest.approx([0, 0, 0, 0, 0, yaw], abs=1e-5)
    assert math.remainder(values["arm.base_offset"][5] + pan, math.tau) == pytest.approx(
        0, abs=1e-5
    )


def test_the_flange_is_reported_in_the_frame_of_the_workspace_and_home():
    def reported(yaw):
        settings = make_settings(flatten(EXAMPLE) | {"arm.base_offset": [0, 0, 0, 0, 0, yaw]})
        findings = examine(UrGraph(), settings, settings.rig.views, resolve_at_root).findings
        return next(each.text.split(" m,")[0] for each in findings if "flange is at" in each.text)

    assert reported(math.pi) == reported(0)


def test_the_example_is_aligned_and_a_tool_that_points_sideways_is_not_judged():
    assert not frame_warnings(UrGraph(), EXAMPLE)
    assert not frame_warnings(UrGraph(turns=(0, 0, 1.0)), EXAMPLE)
    assert "does not point down" in frame_warnings(UrGraph(turns=(0, 1.3, 0)), EXAMPLE)[0].text
