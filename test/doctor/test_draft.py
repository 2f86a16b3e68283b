"""The draft goes by the data."""

from dataclasses import replace

import numpy as np
import pytest
import yaml
from support import bags
from support.bags import FR3_JOINTS, START_NS, write_bag

from praxis_ros.bags import Bag
from praxis_ros.doctor.draft import Draft
from praxis_ros.doctor.examine import check_config
from praxis_ros.doctor.topic_source import BagTopicSource
from praxis_ros.replay.feed import SettingsOptions
from praxis_ros.rigs import get_rig
from praxis_ros.settings import flatten, load_settings
from praxis_ros.settings.shipped import shipped_config

ARM, FINGER = FR3_JOINTS[:7], FR3_JOINTS[7]
STILL = np.random.default_rng(0).integers(0, 256, (18, 32, 3), np.uint8)


def moving(names):
    return lambda k: {name: 0.01 * (k + index) for index, name in enumerate(names)}


@pytest.fixture
def draft(tmp_path):
    def run(joints, rig="droid", cameras=("/exterior", "/wrist"), urdf=None, also=()):
        """`joints` gives each topic a function from the step to positions by name."""

        def messages():
            yield from ((START_NS, topic, message) for topic, message in also)
            if urdf:
                yield START_NS, "/robot_description", bags.text(urdf)
            for k in range(4):
                time = START_NS + k * 10**9 // 2
                for topic, frame in zip(cameras, (STILL, np.roll(STILL, k, 1)), strict=True):
                    yield time, topic, bags.image(frame, time)
                for topic, positions in joints.items():
                    state = bags.joint_state(positions(k), list(positions(k).values()), time)
                    state.effort = np.ones(len(state.name))
                    yield time, topic, state

        scene = BagTopicSource(Bag(write_bag(tmp_path / "bag", messages())), None)
        made = Draft(scene, get_rig(rig), get_rig(rig).views, SettingsOptions())
        return (
            made,
            next(iter(made.settings.arms.values())),
            " ".join(d.text for d in made.warnings),
        )

    return run


@pytest.mark.parametrize("torques", ["/external_joint_torques", "/a/joint_states"])
def test_a_torque_topic_is_never_taken(draft, torques):
    zeros = dict.fromkeys(FR3_JOINTS, 0.0)
    _, arm, _ = draft({torques: lambda _: zeros, "/measured": moving(ARM)})
    assert arm.joint_topics == ("/measured",)


def test_a_merged_topic_with_a_stale_finger_loses_to_the_drivers_own_topic(draft):
    topics = {
        "/joint_states": lambda k: moving(ARM)(k) | {FINGER: 0.0},
        "/arm/joint_states": moving(ARM),
        "/hand/joint_states": moving([FINGER]),
    }
    _, arm, warnings = draft(topics)
    assert (arm.joint_topics, warnings) == (("/arm/joint_states", "/hand/joint_states"), "")


@pytest.mark.parametrize(
    "fingers",
    [
        ["fr3_finger_joint2", FINGER],
        ["robotiq_85_left_finger_tip_joint", "robotiq_85_left_knuckle_joint"],
        ["left_inner_finger_joint", "right_outer_knuckle_joint", "finger_joint"],
    ],
)
def test_a_mimic_joint_is_never_taken(draft, fingers):
    assert draft({"/joint_states": moving(fingers + ARM)})[1].gripper.joint == fingers[-1]


def test_a_urdf_tells_which_joint_is_the_mimic(draft):
    joint = '<joint name="{0}" type="prismatic"><parent link="p"/><child link="{0}"/>{1}</joint>'
    joints = joint.format("jaw_a", '<mimic joint="jaw_b"/>') + joint.format("jaw_b", "")
    topics = {"/joint_states": moving(["jaw_a", "jaw_b", *ARM])}
    assert draft(topics, urdf=f"<robot>{joints}</robot>")[1].gripper.joint == "jaw_b"


def test_unknown_joints_keep_their_published_order(draft):
    names = ("shoulder_pan", "shoulder_lift", "elbow", "wrist_pitch", "wrist_roll", "wrist_yaw")
    _, arm, warnings = draft({"/joint_states": moving(names)}, "so101")
    assert (*arm.joints, arm.gripper.joint) == names
    assert "order is a guess" in warnings and "joint is a guess: wrist_yaw" in warnings


@pytest.mark.parametrize("cameras", [("/cam0", "/cam1"), ("/cam1", "/cam0")])
def test_of_unnamed_cameras_the_one_that_moves_is_the_wrists_and_a_guess(draft, cameras):
    made, _, warnings = draft({"/joint_states": moving(ARM)}, cameras=cameras)
    assert tuple(camera.topic for camera in made.settings.cameras.values()) == cameras
    assert "wrist camera is a guess" in warnings and "exterior camera is a guess" in warnings


def test_a_gripper_that_closes_upwards_is_drafted_so_whatever_its_name(draft):
    _, arm, warnings = draft({"/joint_states": lambda k: moving(ARM)(k) | {FINGER: k / 3}})
    assert (arm.gripper.open, arm.gripper.closed) == (0, 1)
    assert "open and closed are a guess" in warnings


def test_the_keys_to_edit_are_written_out(draft):
    made, _, _ = draft({"/joint_states": moving([FINGER, *ARM])})
    arm = yaml.safe_load(made.text())["/**"]["ros__parameters"]["arm"]
    assert arm.keys() >= {"workspace_min", "workspace_max", "base_frame"}
    assert arm["command"].keys() == {"type", "topic", "offset"}
    assert arm["gripper"].keys() == {"joint", "open", "closed", "type", "topic"}


def test_a_frankas_own_topics_win_over_the_merged_one_and_its_hand_gets_the_action(draft):
    topics = {
        "/joint_states": moving([*ARM, FINGER]),
        "/franka/joint_states": moving(ARM),
        "/franka_gripper/joint_states": moving([FINGER]),
    }
    _, arm, _ = draft(topics)
    shipped = load_settings(shipped_config("droid.yaml")).arms["arm"]
    assert arm.joint_topics == tuple(f"/{topic}" for topic in shipped.joint_topics)
    assert arm.gripper == replace(shipped.gripper, topic=f"/{shipped.gripper.topic}")


def test_the_floor_is_drafted_for_a_robotiqs_length(draft):
    made, arm, _ = draft({"/joint_states": moving([*ARM, "robotiq_85_left_knuckle_joint"])})
    assert arm.workspace_min[2] == 0.18 and not check_config(made.settings)


@pytest.mark.parametrize("command", ["pose", "joint_positions"])
def test_a_yam_is_drafted_with_the_frames_of_its_training(draft, data_dir, command):
    def joints(k):
        return moving([f"joint{number}" for number in range(1, 7)])(k) | {"joint7": -0.01 * k}

    layout = bags.build("std_msgs/msg/MultiArrayLayout", dim=[], data_offset=0)
    sent = bags.build("std_msgs/msg/Float64MultiArray", layout=layout, data=np.zeros(6))
    controllers = [(f"/{side}/position_controller/commands", sent) for side in ("left", "right")]
    made, _, _ = draft(
        {"/left/joint_states": joints, "/right/joint_states": joints},
        "yam",
        urdf=(data_dir / "urdf/yam/yam.urdf").read_text(),
        also=() if command == "pose" else controllers,
    )
    assert [arm.command.type for arm in made.settings.arms.values()] == [command] * 2
    assert not check_config(made.settings)
    drafted, shipped = flatten(made.settings), flatten(load_settings(shipped_config("yam.yaml")))
    for name in shipped:
        if name.endswith("command.offset") and command != "pose":
            assert not any(drafted[name])
        elif name.endswith(("offset", "frame", "open", "closed")):
            assert drafted[name] == shipped[name], name
