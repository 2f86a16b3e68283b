"""The SO-101 and the YAM, read and commanded through their shipped configs."""

from types import SimpleNamespace

import numpy as np
import pytest
from support import messages

from praxis_ros.errors import PraxisError
from praxis_ros.inputs import SECOND, Inputs
from praxis_ros.outputs.builder import MessageBuilder
from praxis_ros.rigs import kinematics
from praxis_ros.sim.kinematic import KinematicCell
from praxis_ros.sim.model import urdf


def read(cell):
    inputs = Inputs(cell.settings)
    for arm, settings in zip(cell.arms, cell.settings.arms.values(), strict=True):
        description = SimpleNamespace(data=urdf(arm.robot))
        inputs.receive(f"/{settings.pose.description_topic}", description, SECOND)
        positions = dict(zip(arm.joint_names, arm.joints()[0], strict=True))
        inputs.receive(f"/{settings.joint_topics[0]}", messages.joints(SECOND, positions), SECOND)
    return inputs.read(SECOND).state


@pytest.mark.parametrize("rig", ["so101", "yam"])
def test_the_arms_go_to_a_row_that_the_node_sends(rig):
    cell = KinematicCell(rig)
    builder = MessageBuilder(cell.settings, lambda _, /, **fields: SimpleNamespace(**fields))
    state, row = read(cell), np.array(cell.settings.rig.example_values) + 0.03
    for arm, outputs in zip(cell.arms, builder.arms, strict=True):
        arm.command(outputs.command(SECOND, row, state).message, 0.0)
        arm.finger_target = outputs.gripper_position(row)
    cell.advance(0.001)
    assert 0 < np.abs(np.sin(read(cell) - state)).max() < 0.03  # the sine, as angles wrap
    cell.advance(3.0)
    assert np.sin(read(cell) - row) == pytest.approx(0, abs=1e-3)
    for view in cell.settings.cameras:
        assert cell.camera_frame(view).std() > 10


def test_joints_stop_at_their_limits_and_a_short_command_is_refused():
    (arm,) = KinematicCell("so101").arms
    arm.command(SimpleNamespace(data=[9.0] * 6), 0.0)
    with pytest.raises(PraxisError, match="position for each"):
        arm.command(SimpleNamespace(data=[0.0] * 5), 0.0)
    arm.advance(1.0)
    assert arm.joints()[0] == pytest.approx([1.92, 1.745, 1.69, 1.658, 2.841, 1.745])


@pytest.mark.parametrize(("rig", "file"), [("so101", "so101_new_calib"), ("yam", "yam")])
def test_the_kinematics_and_limits_are_the_makers(data_dir, rig, file):
    arm = KinematicCell(rig).arms[0]
    theirs = kinematics.read_urdf(data_dir / f"urdf/{rig}/{file}.urdf")
    models = kinematics.parse_urdf(urdf(arm.robot)), theirs
    ends = arm.robot.joints[0].parent, arm.robot.joints[-1].child
    joints = np.random.default_rng(0).uniform(-1, 1, (20, len(arm.robot.names)))
    np.testing.assert_allclose(*(m.chain(*ends).transform(joints) for m in models), atol=3e-4)
    np.testing.assert_allclose(*(m.limits(arm.joint_names) for m in models), atol=1e-3)
