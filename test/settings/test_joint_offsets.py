"""The policy counts joints from its own zero, and everything on the wire from the driver's."""

import numpy as np
import pytest
from support import messages
from support.cell import START, cell_settings

from praxis_ros.control.motion_guard import MotionGuard
from praxis_ros.errors import PraxisError
from praxis_ros.inputs import Inputs
from praxis_ros.outputs import MessageBuilder
from praxis_ros.outputs.received import ReceivedCommands
from praxis_ros.recording.writer import make_message
from praxis_ros.rigs import get_rig
from praxis_ros.rigs.kinematics import read_urdf

OFFSETS = np.array([0.1, -0.2, 0.3, -0.4, 0.5])
ROW = np.array([0.2, 0.4, 0.6, -0.3, -0.1, 0.0])
DRIVER = [0.3, 0.2, 0.9, -0.7, 0.4]


def settings_with(values=None):
    return cell_settings("so101", {"arm.joint_offsets": OFFSETS.tolist(), **(values or {})})


def read(settings, joints):
    inputs, arm = Inputs(settings), settings.arms["arm"]
    positions = dict(zip(arm.joints, joints, strict=True)) | {arm.gripper.joint: arm.gripper.open}
    inputs.receive("/joint_states", messages.joints(START, positions), START)
    return inputs.read(START)


@pytest.fixture
def with_urdf(data_dir):
    return {
        "arm.joints": get_rig("so101").value_names[:5],
        "arm.base_frame": "base_link",
        "arm.tool_frame": "gripper_frame_link",
        "arm.pose.source": "urdf",
        "arm.pose.urdf": str(data_dir / "urdf/so101/so101_new_calib.urdf"),
        "arm.joint_min": [],
        "arm.joint_max": [],
    }


def test_the_policy_sees_joints_from_its_own_zero():
    assert read(settings_with(), DRIVER).state == pytest.approx(ROW)


@pytest.mark.parametrize(
    ("kind", "positions"),
    [
        ("joint_positions", lambda message: message.data),
        ("joint_state", lambda message: message.position),
        ("joint_trajectory", lambda message: message.points[0].positions),
    ],
)
def test_commands_holds_and_a_persons_commands_are_the_drivers(kind, positions):
    settings = settings_with({"arm.command.type": kind})
    (arm,) = MessageBuilder(settings, make_message).arms
    for sent in (arm.command(1, ROW, ROW), arm.spline(1, np.tile(DRIVER[:5], (4, 1)), ROW, 0)):
        assert positions(sent.message) == pytest.approx(DRIVER)
        heard = ReceivedCommands(settings, None).read(0, {sent.topic: [sent.message]}, np.zeros(6))
        assert heard == pytest.approx(ROW)


def test_plans_are_the_drivers(with_urdf):
    chain = read_urdf(with_urdf["arm.pose.urdf"]).chain("base_link", "gripper_frame_link")
    joints, path = MessageBuilder(settings_with(with_urdf), make_message).plan(
        1, ROW[None], [chain]
    )
    assert joints.message.points[0].positions == pytest.approx(DRIVER)
    point = path.message.poses[0].pose.position
    assert (point.x, point.y, point.z) == pytest.approx(chain.pose(DRIVER)[:3])


@pytest.mark.parametrize(("from_urdf", "limit"), [(False, 1.5), (True, 1.69)])
def test_limits_bound_what_the_driver_is_sent(request, from_urdf, limit):
    settings = settings_with(request.getfixturevalue("with_urdf") if from_urdf else {})
    reading = read(settings, DRIVER)
    for elbow in (-limit - 0.25, -limit + 0.01, limit - 0.01, limit + 0.25):
        guard, row = MotionGuard(settings, "arm", settings.rig.arms[0]), ROW.copy()
        guard.measure(reading.state)
        row[2] = elbow - OFFSETS[2]
        stop = guard.check_target(row, reading)  # every one of these steps is also too fast
        assert (f"is {elbow:.3f} rad, outside" in stop.message) == (abs(elbow) > limit)


@pytest.mark.parametrize(("rig", "words"), [("so101", "needs 5 values"), ("droid", "cannot apply")])
def test_offsets_that_cannot_apply_are_refused(rig, words):
    with pytest.raises(PraxisError, match=words):
        cell_settings(rig, {"arm.joint_offsets": [0.1] * 6})
