import math

import numpy as np
import pytest
from support import messages
from support.cell import Cell, cell_settings

from praxis_ros.control import PERIOD
from praxis_ros.inputs import SECOND
from praxis_ros.outputs import GoalGate, MessageBuilder
from praxis_ros.settings.declaration import Gripper

DOWN = np.array([0.5, 0.1, 0.3, math.pi, 0, 0, 0.25])


def commands(arm, now, row, state):
    return [arm.command(now, row, state), *arm.grip(row)]


def builder_for(rig="droid", values=None):
    return MessageBuilder(cell_settings(rig, values), messages.make)


def numbers(message):
    return list(vars(message).values())


def test_a_pose_is_the_controllers_frame_in_the_base_frame():
    values = {"arm.command.offset": [0, 0, 0.1034, 0, 0, -math.pi / 4]}
    values["arm.base_offset"] = [0.2, 0, 0, 0, 0, 0]
    target, grip = commands(builder_for(values=values).arms[0], 3 * SECOND + 5, DOWN, DOWN)
    assert (target.topic, target.message.header.frame_id) == ("target_pose", "fr3_link0")
    assert numbers(target.message.header.stamp) == [3, 5]
    assert numbers(target.message.pose.position) == pytest.approx([0.3, 0.1, 0.3 - 0.1034])
    half = math.pi / 8
    assert numbers(target.message.pose.orientation) == pytest.approx(
        [math.cos(half), math.sin(half), 0, 0]
    )
    assert grip.message.data == pytest.approx(0.03)


def test_a_joint_state_command_names_its_joints_and_gives_only_positions():
    values = {"arm.command.type": "joint_state", "arm.gripper.type": "with_arm"}
    row = np.array([0.1, 0.2, 0.3, 0.4, 0.5, 0.25])
    [(_, kind, message)] = commands(builder_for("so101", values).arms[0], 3 * SECOND, row, row)
    assert kind == "sensor_msgs/msg/JointState" and numbers(message.header.stamp) == [3, 0]
    assert message.name == [*"abcde", "fr3_finger_joint1"]
    assert list(message.position) == pytest.approx([*row[:5], 0.03])
    assert len(message.velocity) == len(message.effort) == 0


def test_a_twist_points_at_the_target_within_the_speed_limit():
    arm = builder_for(values={"arm.command.type": "twist", "guard.max_speed": 0.4}).arms[0]
    for step, speed, turn in ((0.01, 0.08, 0.8), (0.1, 0.4, 0.4)):
        twist = arm.command(0, DOWN + np.array([0, step, 0, 0, 0, 0.1, 0]), DOWN).message.twist
        assert numbers(twist.linear) == pytest.approx([0, speed, 0])
        assert numbers(twist.angular) == pytest.approx([0, 0, turn])


@pytest.mark.parametrize(("command", "zeros"), [("twist", 2), ("pose", 0)])
def test_a_stop_sends_one_zero_twist_and_nothing_to_a_position_controller(command, zeros):
    cell = Cell(cell_settings(values={"arm.command.type": command}))
    builder = MessageBuilder(cell.settings, messages.make)
    cell.controller.start()
    ticks = cell.run(30) + [cell.tick([]) for _ in range(10)]  # a wait for a chunk, then a stop
    sent = [(tick, builder.commands(tick)) for tick in ticks]
    idle = [found.message for tick, outgoing in sent if not tick.action for found in outgoing]
    assert len(idle) == zeros and not builder.halt(0)
    assert all(numbers(m.twist.linear) + numbers(m.twist.angular) == [0] * 6 for m in idle)


@pytest.mark.parametrize("releases", [True, False])
def test_a_blocked_arm_can_be_released_without_loosening_its_grip(releases):
    values = {"arm.command.release_when_blocked": releases, "guard.max_following_angle": 0.03}
    cell = Cell(cell_settings("so101", values | {"arm.gripper.type": "with_arm"}))
    builder = MessageBuilder(cell.settings, messages.make)
    cell.follows, cell.noise = False, 1e-9
    cell.controller.set_task("second")  # the fake policy closes the gripper
    cell.controller.start()
    sent = [(tick, builder.commands(tick)) for tick in cell.run(24)]
    assert cell.controller.last_stop.cause == "not_following"
    idle = [found.message.data.tolist() for tick, out in sent if not tick.action for found in out]
    assert idle == [pytest.approx([*cell.state[:5], 0.0], abs=1e-6)] * releases


def test_joint_commands_keep_the_configured_order():
    row, values = np.array([1, 2, 3, 4, 5, 1.0]), {"arm.gripper.type": "with_arm"}
    (command,) = commands(builder_for("so101", values).arms[0], SECOND, row, row)
    assert command.message.data.tolist() == [1, 2, 3, 4, 5, 0]

    values = {"arm.command.type": "joint_trajectory", "arm.gripper.type": "array"}
    command, grip = commands(builder_for("so101", values).arms[0], SECOND, row, row)
    (point,) = command.message.points
    assert command.message.joint_names == list("abcde") and point.positions.tolist() == [*row[:5]]
    assert numbers(command.message.header.stamp) == [0, 0]
    assert numbers(point.time_from_start) == [0, PERIOD] and grip.message.data.tolist() == [0]


def test_each_of_two_arms_gets_its_own_commands_and_path():
    builder, row = builder_for("yam"), np.concatenate([DOWN, DOWN * 0.5])
    paths = builder.plan(0, np.array([row] * 3), [None, None])
    assert [path.topic for path in paths] == ["~/left_arm/plan", "~/right_arm/plan"]
    assert [path.message.poses[2].pose.position.x for path in paths] == [0.5, 0.25]
    target, grip = commands(builder.arms[1], 0, row, row)
    assert (target.topic, target.message.pose.position.x) == ("right/target", 0.25)
    assert grip.message.data == pytest.approx(0.035)


def test_a_noisy_grasp_makes_few_goals_and_ends_fully_closed():
    gate, random = GoalGate(Gripper()), np.random.default_rng(0)
    closure = np.clip(np.r_[[0] * 30, np.linspace(0, 0.95, 9), [0.95] * 30, [1] * 30], 0, 1)
    positions = 0.04 * (1 - np.clip(closure + random.normal(0, 0.005, len(closure)), 0, 1))
    sent = [(tick, at) for tick, at in enumerate(positions) if gate.admits(tick * PERIOD, at)]
    assert len(sent) <= 5 and sent[-1][1] < 0.001
    assert np.diff([tick for tick, _ in sent]).min() * PERIOD >= 0.25 * SECOND
