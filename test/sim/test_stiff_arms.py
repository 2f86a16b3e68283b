"""The UR5 and the xArm7, moved by the node's controller through joint trajectories."""

import mujoco
import numpy as np
import pytest

from benchmarks import motion
from praxis_ros.rigs import kinematics
from praxis_ros.sim.cell import Cell
from praxis_ros.sim.model import urdf

STIFF = pytest.mark.parametrize("arm", ["ur5", "xarm7"])


@pytest.mark.parametrize(
    ("arm", "position"), [("ur5", (0.8172, 0.2329, 0.0628)), ("xarm7", (0.206, 0, 0.1205))]
)
def test_at_zero_the_tool_is_where_its_maker_has_it(arm, position):
    cell = Cell(arm=arm)
    cell.restore(0 * cell.snapshot())
    assert cell.flange()[:3, 3] == pytest.approx(position, abs=1e-6)


@STIFF
def test_the_description_is_that_of_the_simulated_arm_and_nothing_in_it_touches(arm):
    cell = Cell(6, arm)
    settings = cell.settings.arms["arm"]
    text, joints = urdf(cell.robot), cell.joints()[0]
    chain = kinematics.parse_urdf(text).chain(settings.base_frame, settings.tool_frame)
    assert chain.joint_names == settings.joints
    assert np.abs(chain.transform(joints[:-2]) - cell.flange()).max() < 1e-9

    model = mujoco.MjModel.from_xml_string(text)
    state = mujoco.MjData(model)
    state.qpos = joints
    mujoco.mj_forward(model, state)
    pairs = {tuple(sorted(bodies)) for bodies in model.geom_bodyid[state.contact.geom].tolist()}
    assert pairs <= {(0, 1)}  # MuJoCo takes the base for the world, which is nobody's parent
    assert state.geom_xpos[-2:, 2] == pytest.approx([cell.flange()[2, 3] - 0.088] * 2, abs=1e-4)


@STIFF
@pytest.mark.parametrize(("is_killed", "furthest"), [(False, 0.05), (True, 0.1)])
def test_the_arm_comes_to_rest_after_a_stop_or_a_killed_node(arm, is_killed, furthest):
    speed, distance = motion.coasting(motion.EmptyCell(arm), is_killed, tenths=1)
    assert speed == pytest.approx(0.3, abs=0.01) and 0.01 < distance < furthest


def test_only_with_the_response_does_the_arm_go_where_droids_went(data_dir):
    episode = motion.read_episode(data_dir / "droid/ctrl-world/899/899.json")
    commands, real = (part[:120] for part in episode)
    on, off = (motion.measure(motion.EmptyCell("ur5"), commands, real, r) for r in ("auto", "none"))
    assert on["rms_mm"] < 0.6 * on["rms_mm_unshaped"] and on["rms_mm"] < off["rms_mm"]
    assert on["peak_acceleration"] < 4 and (on["stops"], on["rows_played"]) == (0, 119)
