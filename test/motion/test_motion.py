"""A stiff arm moves as DROID's did: smoothly, within its limits, and only after a check."""

import itertools
import json

import numpy as np
import pytest
from support import messages
from support.cell import Cell, cell_settings
from support.stiff import SEVEN, UR5E, StiffCell

from praxis_ros.control import PERIOD, Cause, Phase
from praxis_ros.control.stop_history import Receipt
from praxis_ros.errors import PraxisError
from praxis_ros.motion import spline
from praxis_ros.outputs import MessageBuilder
from praxis_ros.rigs import pose

ARMS = pytest.mark.parametrize("arm", [UR5E, SEVEN], ids=["six", "seven"])
RAMP = np.arange(1, 25)[:, None]
HZ = 150  # of `StiffCell.path`


def step(**moves):
    names = ("x", "y", "z", "roll", "pitch", "yaw", "grip")
    return np.array([moves.get(name, 0.0) for name in names])


def started(offsets=None, values=None, **options):
    cell = StiffCell(values, **options)
    if offsets is not None:
        cell.play(offsets)
    cell.controller.start()
    return cell


def peak(path, order):
    return np.abs(np.diff(path, order, axis=0) * HZ**order).max()


def flange_acceleration(cell):
    return np.linalg.norm(np.diff(cell.flanges()[::10, :3, 3], 2, axis=0), axis=1).max() * 15**2


@pytest.mark.parametrize("seed", range(20))
def test_any_path_gives_a_spline_within_its_limits_that_ends_on_the_path(seed):
    random = np.random.default_rng(seed)
    limits = spline.StepLimits(random.uniform(0.05, 0.3, 3), random.uniform(0.01, 0.1), 1.0)
    path = np.cumsum(random.normal(0, 0.2, (20, 3)) * (random.random((20, 1)) < 0.5), axis=0)
    path, points = np.vstack([0 * path[0], path, *[path[-1]] * 150]), np.zeros((3, 3))
    for before, wanted in itertools.pairwise(path):
        points = np.vstack([points, spline.follow(points, before, wanted, limits, None)])
        braked = spline.with_braking(points, limits, None)
        assert (np.abs(np.diff(braked, axis=0)) <= limits.velocity + 1e-12).all()
        assert np.abs(np.diff(braked, 2, axis=0)).max() <= limits.acceleration + 1e-12
        assert spline.is_at_rest(braked[-3:])
    np.testing.assert_allclose(points[-1], path[-1], atol=1e-9)


@ARMS
@pytest.mark.parametrize("mode", ["synchronous", "overlap"])
@pytest.mark.parametrize("slowdown", [1, 3])
def test_chunks_that_lead_the_arm_make_no_jump_at_a_start_a_seam_or_a_stop(arm, mode, slowdown):
    values = {"schedule.mode": mode, "schedule.slowdown": slowdown}
    cell = started(step(y=0.03, yaw=0.05) + RAMP * step(y=0.002, yaw=0.004), values, arm=arm)
    ticks = cell.run(70 * slowdown)
    cell.controller.stop()
    assert not any(tick.stop for tick in ticks) and not any(t.setpoint for t in cell.run(10))
    assert cell.flanges()[-1, 1, 3] - cell.flanges()[0, 1, 3] > 0.12
    assert flange_acceleration(cell) < 2.5
    assert peak(cell.path, 2) <= 10.01 and peak(cell.path, 3) <= 300.1


@ARMS
def test_the_arm_goes_where_droids_arm_would_in_position_and_rotation(arm):
    cell = started(np.tile(step(x=0.04, roll=0.15), (24, 1)), arm=arm)
    first = next(n for n, tick in enumerate(cell.run(24)) if tick.action)
    flanges = cell.flanges()[10 * first :: 10]
    droid = 1 - 0.79 ** np.arange(len(flanges))
    moved = (flanges[:, 0, 3] - flanges[0, 0, 3]) / 0.04
    turned = pose.angle_between(flanges[0, :3, :3], flanges[:, :3, :3]) / 0.15
    for share in moved, turned:
        assert np.abs(share - droid).max() < 0.21 and abs((share - droid).mean()) < 0.01


def test_with_the_response_off_the_arm_gets_there_at_once_and_still_within_its_limits():
    cell = started(np.tile(step(x=0.04), (24, 1)), {"arm.command.response": "none"})
    cell.run(9)
    assert cell.flanges()[-1, 0, 3] - cell.flanges()[0, 0, 3] == pytest.approx(0.04, abs=1e-3)
    assert flange_acceleration(cell) < 3.6


def test_a_soft_cartesian_controller_gets_the_policys_rows_and_a_stiff_one_their_lag():
    sent = {}
    for response in ("auto", "droid"):
        cell = Cell(cell_settings(values={"arm.command.response": response}), latency=0.0)
        cell.policy.predict = lambda cell=cell: cell.policy.state + np.tile(step(x=0.05), (24, 1))
        start = cell.state[0]
        cell.controller.start()
        sent[response] = [tick.sent[0] - start for tick in cell.run(4) if tick.action]
    np.testing.assert_allclose(sent["auto"], 0.05)
    np.testing.assert_allclose(sent["droid"], 0.05 * (1 - 0.79 ** np.arange(1, 4)))


def test_the_urdfs_velocity_limits_hold():
    cell = started(RAMP * step(y=0.012), velocity=0.25)
    cell.run(20)
    assert 0.24 < peak(cell.path, 1) <= 0.25


def test_a_seventh_joint_drifts_to_its_posture_while_the_flange_stays():
    posture = SEVEN[2] + [0.3, 0, -0.3, 0, 0, 0, 0]
    cell = started(np.zeros((24, 7)), {"arm.posture": posture.tolist()}, arm=SEVEN)
    cell.run(100)
    assert np.linalg.norm(cell.joints - posture) < 0.5 * np.linalg.norm(SEVEN[2] - posture)
    assert np.ptp(cell.flanges()[:, :3, 3], axis=0).max() < 1e-3


@ARMS
@pytest.mark.parametrize("end", ["stop", "kill", "takeover"])
def test_at_30_cm_a_second_the_arm_rests_within_5_cm(arm, end):
    cell = started(RAMP * step(y=0.02), {"arm.command.response": "none"}, arm=arm)
    cell.run(12)
    last_tick = cell.flanges()[-11:, 1, 3]  # the end may come just after that tick's message
    assert np.ptp(last_tick) * 15 == pytest.approx(0.3, abs=0.005)
    if end == "kill":
        for _ in range(10):
            cell.coast()
    else:
        cell.controller.stop() if end == "stop" else cell.controller.take_over()
        assert not any(tick.setpoint for tick in cell.run(10))
    assert cell.flanges()[-1, 1, 3] - last_tick[0] < 0.05 and flange_acceleration(cell) < 4


@ARMS
@pytest.mark.parametrize("tenths", [1, 5, 8])
def test_a_stop_between_two_ticks_brakes_at_once_and_without_a_jump(arm, tenths):
    cell = started(RAMP * step(y=0.02), {"arm.command.response": "none"}, arm=arm)
    cell.run(12)
    del cell.path[tenths - 10 :]
    cell.joints, cell.now = cell.path[-1], cell.now - PERIOD + tenths * PERIOD // 10
    start = cell.flanges()[-1, 1, 3]
    cell.controller.stop()
    assert [bool(tick.setpoint) for tick in cell.run(8)] == [True] + [False] * 7
    ys = cell.flanges()[:, 1, 3]
    assert 0.013 < ys[-1] - start < 0.03 and peak(ys[-90:], 2) < 4


def test_a_chunk_that_comes_in_the_tick_that_asked_for_it_keeps_the_pace():
    cell = StiffCell({"arm.command.response": "none"}, latency=0.0)
    cell.controller._instant_answers = True
    cell.policy.predict = lambda: (
        (cell.controller.last_tick.sent if cell.path[1:] else cell.policy.state)
        + RAMP * step(y=0.005)
    )
    cell.controller.start()
    cell.run(60)
    speeds = np.diff(cell.flanges()[50::10, 1, 3]) * 15
    assert speeds.max() < 0.076


@pytest.mark.parametrize("blocked_for", [1, 4])
def test_a_blocked_arm_is_held_at_its_measured_joints(blocked_for):
    cell = started(RAMP * step(y=0.015))
    cell.run(12)
    cell.follows = False
    cell.run(blocked_for)
    cell.controller.stop()
    (hold,) = [tick.setpoint for tick in cell.run(10) if tick.setpoint]
    np.testing.assert_allclose(hold.joints[0], [cell.joints] * 4, atol=1e-8)


@pytest.mark.parametrize(("values", "count"), [({"seed": 3}, 1), ({"dry_run": True}, 0)])
def test_an_arm_that_is_blocked_as_it_brakes_is_held_after_a_change_of_settings(values, count):
    cell = started(RAMP * step(y=0.015), {"arm.command.max_acceleration": 1.0})
    cell.run(12)
    cell.controller.stop()
    assert cell.tick().hold is None
    cell.controller.change_settings(values)
    cell.follows = False
    holds = [tick.setpoint for tick in cell.run(10) if tick.setpoint]
    assert len(holds) == count
    for hold in holds:
        np.testing.assert_allclose(hold.joints[0], [cell.joints] * 4, atol=1e-8)


def test_the_episode_after_a_change_of_settings_is_planned_with_the_new_limits():
    cell = started(RAMP * step(y=0.012))
    cell.run(12)
    cell.controller.stop()
    cell.controller.change_settings({"guard.max_joint_speed": 0.2})
    cell.run(10)
    del cell.path[:-1]
    cell.controller.start()
    cell.run(12)
    assert 0.19 < peak(cell.path, 1) <= 0.2


def test_a_stop_before_the_first_chunk_after_a_reset_holds_with_joints():
    cell = started(RAMP * step(y=0.012), {"arm.command.type": "joint_positions"}, latency=0.3)
    cell.run(14)
    cell.follows, cell.joints = False, cell.joints + 0.04 * np.eye(6)[0]
    cell.controller.reset()
    cell.run(1)
    cell.controller.stop()
    (command,) = MessageBuilder(cell.settings, messages.make).commands(cell.tick())
    np.testing.assert_allclose(command.message.data, cell.joints, atol=1e-8)


def test_a_missed_tick_and_a_reset_go_on_from_the_braking_without_a_jump():
    cell = started(RAMP * step(y=0.008), {"schedule.mode": "overlap"}, latency=0.0)
    cell.run(12)
    cell.now += PERIOD
    cell.coast()
    cell.run(6)
    cell.controller.reset()
    assert not any(tick.stop for tick in cell.run(12))
    assert peak(cell.path, 2) <= 10.01


@pytest.mark.parametrize(
    ("offsets", "values", "cause", "words"),
    [
        (step(x=0.025), {}, Cause.UNREACHABLE, "out of reach"),
        (step(y=0.02), {"arm.workspace_max": [1.5, 0.2, 1.5]}, Cause.WORKSPACE, "target's y"),
        (
            step(yaw=0.05),
            {"arm.joint_min": [-6.0] * 5 + [-0.5], "arm.joint_max": [6.0] * 5 + [0.5]},
            Cause.JOINT_LIMIT,
            "j5 would reach its limit",
        ),
        (step(z=-0.025), {"arm.table_height": 0.1}, Cause.WORKSPACE, "below the table"),
    ],
)
def test_a_bad_chunk_is_refused_before_it_moves_the_arm(offsets, values, cause, words):
    cell = started(RAMP * offsets, values)
    assert not any(tick.setpoint for tick in cell.run(10))
    stop = cell.controller.last_stop
    assert stop.cause is cause and words in stop.message and stop.message.startswith("in ")


@pytest.mark.parametrize("acceleration", [0.5, 1.0, 2.0, 10.0])
def test_no_spline_passes_a_limit_at_which_a_seventh_joint_takes_over(acceleration):
    high = SEVEN[2] + [0.1, 3, 3, 3, 3, 3, 3]
    values = {"arm.joint_min": [-6.0] * 7, "arm.joint_max": high.tolist()}
    values |= {"arm.command.max_joint_acceleration": acceleration, "arm.command.response": "none"}
    cell = started(np.minimum(RAMP, 10) * step(y=0.025), values, arm=SEVEN)
    cell.run(24)
    assert (np.array(cell.path) <= high).all()
    assert cell.controller.last_stop is None or acceleration < 10


def test_a_path_through_a_wrist_singularity_is_refused():
    joints = UR5E[2] + [0, 0, 0, 0, 1.2, 0]
    cell = started(arm=(*UR5E[:2], joints))
    poses = cell.chain.pose(joints + RAMP * [0, 0, 0, 0, 0.03, 0])
    cell.policy.predict = lambda: np.column_stack([poses, np.zeros(24)])
    assert not any(tick.setpoint for tick in cell.run(10))
    assert cell.controller.last_stop.cause is Cause.SINGULARITY


def test_a_leap_of_the_policy_stops_the_arm_although_it_would_be_smoothed():
    cell = started((RAMP > 5) * step(y=0.15))
    assert not any(tick.setpoint for tick in cell.run(15))
    assert cell.controller.last_stop.cause is Cause.SPEED


@pytest.mark.parametrize("tilt", [0.0, 0.4])
def test_the_fingers_slide_along_a_declared_table(tilt):
    height = StiffCell().flanges()[0, 2, 3] - 0.112 - 0.03
    cell = started(values={"arm.table_height": height})
    rows = (
        cell.policy.home
        + np.minimum(RAMP / 8, 1) * step(z=-0.06, pitch=tilt)
        + RAMP * step(y=0.004)
    )
    cell.policy.predict = lambda: rows
    assert not any(tick.stop for tick in cell.run(25))
    flanges = cell.flanges()
    tips = (
        flanges[:, 2, 3]
        + 0.112 * flanges[:, 2, 2]
        - 0.052 * np.sin(np.arccos(-flanges[:, 2, 2].clip(-1)))
    )
    assert -0.002 < (tips - height).min() < 0.002 and np.ptp(flanges[:, 1, 3]) > 0.06


def test_a_joint_rig_is_smoothed_only_where_its_targets_need_it():
    cell = Cell(cell_settings("so101", {"arm.command.smooth": True}), latency=0.0)
    cell.controller.start()
    gentle = [tick for tick in cell.run(22) if tick.action]
    assert all(np.array_equal(tick.sent, tick.action.values) for tick in gentle)
    cell.policy.predict = lambda: cell.policy.state + (RAMP > 3) * [0.3, 0, 0, 0, 0, 0]
    sent = np.array([tick.sent[0] for tick in cell.run(22) if tick.action])
    assert np.abs(np.diff(sent, 2)).max() * 15**2 <= 10.001
    assert np.ptp(sent) == pytest.approx(0.3, abs=0.005)


def test_a_trajectory_has_velocities_and_comes_to_rest_soon():
    cell = started(RAMP * step(y=0.02), {"arm.gripper.type": "with_arm"})
    tick = cell.run(14)[-1]
    (sent,) = MessageBuilder(cell.settings, messages.make).commands(tick, tick.time + 5_000_000)
    points = sent.message.points
    times = [point.time_from_start.nanosec for point in points]
    assert times == [n * PERIOD - 5_000_000 for n in range(1, len(points) + 1)]
    assert 3 <= len(points) <= 5 and sent.message.joint_names[-1] == "fr3_finger_joint1"
    assert np.abs(points[0].velocities).max() > 0.3 and not points[-1].velocities.any()
    np.testing.assert_allclose(points[0].positions, [*cell.joints, 0.04])


def go_home(cell):
    cell.tick()
    cell.controller.request_home(Receipt(10**12), cell.now)
    ticks = [cell.tick()]
    while ticks[-1].stop is None:
        ticks.append(cell.tick())
    return ticks


@pytest.mark.parametrize("opens", [False, True])
def test_home_is_slow_and_is_no_episode(opens):
    home = StiffCell().policy.home[:6] + step(y=0.2, z=0.1, yaw=0.3)[:6]
    cell = StiffCell({"arm.home": home.tolist(), "arm.home_opens_gripper": opens})
    cell.closure = 0.7
    ticks = go_home(cell)
    assert ticks[-1].stop.cause is Cause.HOMED and {t.phase for t in ticks[:-1]} == {Phase.HOMING}
    np.testing.assert_allclose(cell.flanges()[-1], pose.pose_to_transform(home), atol=1e-4)
    speeds = np.linalg.norm(np.diff(cell.flanges()[:, :3, 3], axis=0), axis=1) * HZ
    assert 0.08 < speeds.max() <= 0.1 and cell.closure == pytest.approx(0 if opens else 0.7)
    assert cell.controller.episode == cell.policy.ticks == 0


@pytest.mark.parametrize("rig", ["droid", "so101"])
def test_home_works_without_inverse_kinematics(rig):
    home = cell_settings(rig).rig.example_state()[:-1] + 0.05
    cell = Cell(cell_settings(rig, {"arm.home": home.tolist()}))
    assert go_home(cell)[-1].stop.cause is Cause.HOMED
    np.testing.assert_allclose(
        cell.settings.rig.difference(cell.state, [*home, 0])[:-1], 0, atol=1e-6
    )


def after_a_grasp(values):
    """The fingers have stopped on an object, at 0.6 of their travel."""
    home = cell_settings("so101").rig.example_state()[:-1]
    cell = Cell(cell_settings("so101", {"arm.home": home.tolist()} | values))
    cell.controller.set_task("second")  # the fake policy closes the gripper
    cell.controller.start()
    for _ in range(8):
        cell.tick()
        cell.state[5] = min(cell.state[5], 0.6)
    cell.controller.stop()
    return cell


@pytest.mark.parametrize("opens", [False, True])
@pytest.mark.parametrize("closure", [0.0, 0.4])  # opened by the operator, or on a wide object
def test_home_commands_a_gripper_only_to_open_it(closure, opens):
    cell = after_a_grasp({"arm.gripper.binary": True, "arm.home_opens_gripper": opens})
    cell.state[5], builder = closure, MessageBuilder(cell.settings, messages.make)
    ticks = go_home(cell)
    sent = [each for tick in ticks for each in builder.commands(tick)]
    grips = {each.message.data for each in sent if each.topic == "target_gripper"}
    assert ticks[-1].stop.cause is Cause.HOMED and grips == ({0.04} if opens else set())


@pytest.mark.parametrize(
    ("closure", "persons", "sent"),
    [(0.6, None, 1.0), (0.0, None, 0.0), (0.4, None, 0.4), (0.3, 0.5, 0.5), (0.7, 0.0, 0.7)],
)
def test_home_keeps_the_present_grip_of_a_gripper_that_goes_with_the_arm(closure, persons, sent):
    cell = after_a_grasp({"arm.gripper.type": "with_arm"})
    cell.state[5] = closure
    if persons is not None:
        cell.controller.take_over()
        cell.tick()
        cell.controller.tick(cell.now, cell.inputs.read(cell.now), None, np.full(6, persons))
        cell.controller.hand_back()
    assert {tick.action.values[5] for tick in go_home(cell) if tick.action} == {sent}


@pytest.mark.parametrize(("closure", "sent"), [(0.6, 1.0), (0.0, 0.0)])
def test_home_goes_on_with_the_grip_that_a_takeover_left(closure, sent):
    cell = after_a_grasp({"arm.gripper.type": "with_arm"})
    cell.follows = False
    cell.tick()
    cell.controller.request_home(Receipt(10**12), cell.now)
    assert cell.run(4)[-1].action.values[5] == 1.0
    cell.controller.take_over()
    cell.state[5] = closure
    cell.controller.hand_back()
    assert {tick.action.values[5] for tick in cell.run(10) if tick.action} == {sent}


def test_home_is_checked_and_needs_the_permit():
    with pytest.raises(PraxisError, match=r"arm\.home is not set"):
        go_home(StiffCell())
    cell = StiffCell({"arm.home": [1.2, 0.0, 0.4, np.pi, 0.0, 0.0]})
    assert (
        go_home(cell)[-1].stop.cause is Cause.UNREACHABLE and np.ptp(cell.path, axis=0).max() == 0
    )
    with pytest.raises(PraxisError, match="older than a stop"):
        cell.controller.request_home(Receipt(0), cell.now)


def test_real_droid_commands_keep_a_stiff_arm_near_the_real_arms_path(data_dir):
    """As `benchmarks/motion.py`, with ideal servos, on one episode."""
    episode = json.loads((data_dir / "droid/ctrl-world/899/899.json").read_text())
    real, commands, joints = (
        np.array(episode[key])
        for key in (
            "observation.state.cartesian_position",
            "action.cartesian_position",
            "observation.state.joint_position",
        )
    )
    shaped, unshaped = [], []
    for start in range(0, len(real) - 25, 24):
        cell = started(arm=(*SEVEN[:2], joints[start]), latency=0.0)
        rows = commands[start : start + 24]
        cell.policy.predict = lambda rows=rows: np.column_stack([rows, np.zeros(24)])
        assert not any(tick.stop for tick in cell.run(25)) and flange_acceleration(cell) < 4
        then = real[start + 1 : start + 25, :3]
        shaped.append(cell.flanges()[20::10, :3, 3] - then)
        unshaped.append(rows[:, :3] - then)
    assert np.linalg.norm(shaped) < 0.6 * np.linalg.norm(unshaped)
