"""A person's command, in any of the forms that the node sends, gives the row it was made from."""

import numpy as np
import pytest
from support.cell import cell_settings

from praxis_ros.inputs import SECOND
from praxis_ros.outputs import MessageBuilder
from praxis_ros.outputs.received import ReceivedCommands
from praxis_ros.recording.writer import make_message

OFFSETS = {
    "arm.base_offset": [0.1, -0.2, 0.05, 0.0, 0.1, 0.7],
    "arm.command.offset": [0.0, 0.0, 0.1, 0.0, 0.0, -0.785],
}


def sent(settings, row, state):
    arms = MessageBuilder(settings, make_message).arms
    return {
        item.topic: [item.message]
        for arm in arms
        for item in (arm.command(1, row, state), *arm.grip(row))
    }


@pytest.mark.parametrize(
    ("rig", "values"),
    [
        ("droid", OFFSETS),
        ("droid", OFFSETS | {"arm.command.type": "twist", "arm.gripper.type": "array"}),
        ("yam", {}),
        ("so101", {}),
        *(
            ("so101", {"arm.command.type": kind, "arm.gripper.type": "with_arm"})
            for kind in ("joint_positions", "joint_trajectory", "joint_state")
        ),
    ],
)
def test_every_kind_of_command_is_read_back(rig, values):
    settings, random = cell_settings(rig, values), np.random.default_rng(0)
    state = settings.rig.example_state().astype(float)
    received = ReceivedCommands(settings, None)
    assert received.read(0, {}, state) is None
    for _ in range(20):
        row = state + random.uniform(-0.03, 0.03, len(state))
        for arm in settings.rig.arms:
            row[arm.gripper] = random.uniform()
        found = received.read(0, sent(settings, row, state), state)
        np.testing.assert_allclose(settings.rig.difference(found, row), 0, atol=1e-9)


@pytest.mark.parametrize(("kind", "holds"), [("pose", True), ("twist", False)])
def test_a_pose_persists_a_twist_times_out_and_our_gripper_command_stays(kind, holds):
    settings = cell_settings("droid", {"arm.command.type": kind})
    state = settings.rig.example_state().astype(float)
    row, ours = state + 0.02, np.ones(7)
    received = ReceivedCommands(settings, ours)
    received.read(0, {"target_pose": sent(settings, row, state)["target_pose"]}, state)
    np.testing.assert_allclose(
        received.read(SECOND, {}, state), [*(row if holds else state)[:6], 1]
    )


def test_a_malformed_command_is_ignored():
    droid, so101 = cell_settings("droid"), cell_settings("so101")
    state = droid.rig.example_state().astype(float)
    poses = [sent(droid, state, state)["target_pose"][0] for _ in range(3)]
    poses[0].header.frame_id, poses[1].pose.position.x = "camera", np.nan
    poses[2].pose.orientation.w = 5.0
    assert ReceivedCommands(droid, None).read(0, {"target_pose": poses}, state) is None
    state = so101.rig.example_state().astype(float)
    (short,) = sent(so101, state, state)["target_pose"]
    short.data = short.data[:3]
    assert ReceivedCommands(so101, None).read(0, {"target_pose": [short]}, state) is None
