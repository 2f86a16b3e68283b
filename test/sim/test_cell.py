"""The simulated cell: its arm, its cameras and its judge."""

import itertools
import math
import subprocess
import sys

import numpy as np
import pytest

from praxis_ros.control import LocalInference
from praxis_ros.evaluation.simulated import Scenario
from praxis_ros.motion.response import DROID_SHARE
from praxis_ros.rigs import kinematics, pose
from praxis_ros.settings.changes import changed
from praxis_ros.sim.cell import Cell
from praxis_ros.sim.scene import CUBE_SPACING, make_scene
from training.demonstrations import Demonstrator

FR3 = kinematics.builtin("fr3")
CHAIN = FR3.chain("fr3_link0", "fr3_link8")
VIEWS = ("exterior", "wrist")


def test_scenes_keep_their_cubes_apart_and_name_each_colour_in_turn():
    scenes = [make_scene(seed) for seed in range(60)]
    pairs = (pair for scene in scenes for pair in itertools.combinations(scene.cubes[:, :2], 2))
    assert min(math.dist(*pair) for pair in pairs) >= CUBE_SPACING
    assert [scene.wanted for scene in scenes[:4]] == [0, 1, 2, 0]
    assert len({scene.cubes.tobytes() for scene in scenes}) == 60


def test_the_arm_reaches_a_target_where_the_nodes_kinematics_say_it_is():
    cell = Cell(4)
    cell.target = cell.flange() @ pose.pose_to_transform([0.05, -0.1, 0.08, 0.2, -0.1, 0.3])
    cell.finger_target = 0.01
    cell.advance(3.0)
    joints, _ = cell.joints()
    assert np.abs(cell.flange() - cell.target).max() < 1e-3
    assert np.abs(CHAIN.transform(joints[:7]) - cell.flange()).max() < 1e-6
    assert joints[7:] == pytest.approx([0.01, 0.01], abs=3e-4)


@pytest.mark.parametrize("axis", range(6))
def test_the_franka_closes_the_share_of_a_gap_that_droids_does(axis):
    cell, gaps = Cell(4), []
    cell.target = cell.flange() @ pose.pose_to_transform(0.04 * np.eye(6)[axis])
    for _ in range(12):
        cell.advance(1 / 15)
        gaps.append(pose.transform_to_pose(np.linalg.inv(cell.flange()) @ cell.target)[axis] / 0.04)
    assert gaps == pytest.approx((1 - DROID_SHARE) ** np.arange(1, 13), abs=0.07)


def test_unreachable_targets_leave_the_arm_within_the_fr3s_range_and_speed():
    cell, random, limits = Cell(), np.random.default_rng(0), FR3.limits(CHAIN.joint_names)
    for _ in range(12):
        cell.target = pose.pose_to_transform(random.uniform(-1, 1, 6) * (1, 1, 1, 3, 3, 3))
        for _ in range(8):
            before = cell.joints()[0][:7]
            cell.advance(1 / 15)
            joints = cell.joints()[0][:7]
            assert (limits.lower - 0.02 < joints).all() and (joints < limits.upper + 0.02).all()
            assert (np.abs(joints - before) * 15 < limits.velocity).all()


def test_a_still_scene_has_noise_and_a_seed_repeats_it():
    cell, again = Cell(5), Cell(9)
    again.advance(0.1)
    again.reset(5)
    first, second = cell.camera_frame("wrist"), cell.camera_frame("wrist")
    assert 0 < np.abs(first.astype(int) - second).max() <= 6
    assert np.array_equal(first, again.camera_frame("wrist"))


@pytest.mark.parametrize("view", VIEWS)
def test_each_camera_sees_each_cube(view):
    frame = Cell(3).camera_frame(view).astype(int)
    for colour in range(3):
        others = np.delete(frame, colour, axis=-1).max(axis=-1)
        assert (frame[..., colour] > 1.6 * others).sum() > 60


def test_a_cube_in_the_air_is_not_picked_up_unless_the_fingers_hold_it():
    cell = Cell()
    positions = cell.snapshot()
    positions[11] = 5.0  # the red cube's height
    cell.restore(positions)
    cell.advance(0.8)
    assert cell.cubes()[0][0, 2] > 1 and cell.picked is None


@pytest.mark.parametrize(
    ("arm", "mode", "latency"),
    [("franka", "synchronous", 0.0), ("franka", "overlap", 0.6), ("xarm7", "overlap", 0.3)],
)
def test_the_expert_picks_up_its_cube_under_the_default_guard(arm, mode, latency):
    cell = Cell(arm=arm)
    scenario = Scenario(changed(cell.settings, {"schedule.mode": mode}), VIEWS, 10.0)
    episode = scenario.play(cell, LocalInference(Demonstrator(cell, 0, 0.0), latency), 7)
    assert (episode.cause, episode.success, cell.picked) == ("picked", True, 1)
    assert cell.cubes()[0][1, 2] > 0.1


def test_the_cell_needs_no_opengl():
    script = "import sys; sys.modules['glfw'] = sys.modules['OpenGL'] = None\n"
    script += "from praxis_ros.sim.cell import Cell; print(Cell().camera_frame('wrist').shape)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "(180, 320, 3)\n"
