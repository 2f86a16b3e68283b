"""Each shipped config against what its drivers' sources and its policy's training say."""

import importlib.util
import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from support import messages

from praxis_ros.control.setup import setup_blockers
from praxis_ros.inputs import Inputs
from praxis_ros.outputs import MessageBuilder
from praxis_ros.recording.writer import make_message
from praxis_ros.rigs import pose
from praxis_ros.settings import load_settings, make_settings
from praxis_ros.settings.rules import settings_warnings

CONFIG = Path(__file__).parents[2] / "config"
REAL = {
    path.stem: load_settings(path)
    for path in sorted(CONFIG.rglob("*.yaml"))
    if path.stem.partition("_")[0] not in ("sim", "synthetic")
}
# How far the fingertips reach beyond the frame that the workspace bounds, m.
FINGERTIPS = {"fr3_finger_joint1": 0.1122, "robotiq_85_left_knuckle_joint": 0.174, "joint7": 0.0122}
FINGERTIPS["drive_joint"] = 0.172


@pytest.mark.parametrize("name", REAL)
def test_a_config_for_a_real_arm_may_start_one(name):
    settings = REAL[name]
    assert not settings.simulated_robot and not settings_warnings(settings)
    assert not setup_blockers(settings, None, stand_in=False, has_config=True)


@pytest.mark.parametrize("name", [*REAL, "defaults"])
def test_the_floor_keeps_the_fingertips_above_the_bases_plane(name):
    for _, arm, layout in (REAL.get(name) or make_settings()).arm_layouts:
        floor = max(arm.workspace_min[2], arm.table_height + arm.finger_length)
        assert layout.pose is None or floor >= FINGERTIPS[arm.gripper.joint]


@pytest.mark.parametrize("name", ["899/899", "motion/0", "motion/4"])
def test_real_droid_episodes_above_the_base_stay_above_the_default_floor(data_dir, name):
    episode = json.loads((data_dir / f"droid/ctrl-world/{name}.json").read_text())
    lowest = min(row[2] for row in episode["action.cartesian_position"])
    assert lowest >= make_settings().arms["arm"].workspace_min[2]


@pytest.mark.parametrize("name", ["droid", "crisp", "servo_pose", "servo_twist"])
def test_a_franka_config_uses_the_drivers_own_topics_and_the_hands_action(name):
    arm = REAL[name].arms["arm"]
    assert arm.joint_topics == ("franka/joint_states", "franka_gripper/joint_states")
    assert (arm.gripper.type, arm.gripper.topic) == ("action", "franka_gripper/gripper_action")
    assert arm.gripper.open < 0.04 and arm.gripper.binary and arm.gripper.max_wait > 0


def test_ros2_controls_grippers_get_the_current_action_and_no_wait():
    grippers = [arm.gripper for settings in REAL.values() for arm in settings.arms.values()]
    found = {(g.type, g.max_wait) for g in grippers if g.topic.endswith("/gripper_cmd")}
    assert found == {("parallel_action", 0.0)}


def test_the_yam_policy_sees_and_commands_the_site_that_it_was_trained_on(data_dir):
    """Positronic's model and i2rt's URDF differ by about 1 cm."""
    mujoco = pytest.importorskip("mujoco")
    if (package := importlib.util.find_spec("positronic")) is None:
        pytest.skip("needs positronic")
    folder = package.submodule_search_locations[0]
    model = mujoco.MjModel.from_xml_path(f"{folder}/assets/mujoco/i2rt_yam/yam.xml")
    data, settings = mujoco.MjData(model), REAL["yam"]
    urdf = SimpleNamespace(data=(data_dir / "urdf/yam/yam.urdf").read_text())
    for angles in np.random.default_rng(0).uniform(0.2, 1.2, (5, 6)):
        data.qpos[:6], inputs = angles, Inputs(settings)
        mujoco.mj_kinematics(model, data)
        site = data.site("grasp_site")
        positions = {f"joint{n}": value for n, value in enumerate([*angles, 0.0], 1)}
        for side in ("left", "right"):
            inputs.receive(f"/{side}/robot_description", urdf, 1)
            inputs.receive(f"/{side}/joint_states", messages.joints(1, positions), 1)
        state, builder = inputs.read(1).state, MessageBuilder(settings, make_message)
        for arm, output, y in zip(inputs.arms, builder.arms, (0.305, -0.305), strict=True):
            seen = pose.pose_to_transform(state[arm.layout.pose])
            assert np.linalg.norm(seen[:3, 3] - site.xpos - (0.3, y, 0.311)) < 0.02
            assert pose.angle_between(seen[:3, :3], site.xmat.reshape(3, 3)) < np.radians(2)
            sent = output.command(1, state, state).message.pose.position
            assert (sent.x, sent.y, sent.z) == pytest.approx(arm.chain.pose(angles)[:3])
