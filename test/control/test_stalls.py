"""An arm or a gripper that does not obey is noticed in time, and one that does is not stopped."""

import numpy as np
import pytest
from support import messages
from support.cell import START, Cell, cell_settings
from support.episode import DROID_EPISODES, droid_record

from praxis_ros.control import PERIOD, RATE_HZ, Cause
from praxis_ros.control.motion_guard import MotionGuard
from praxis_ros.control.setup import dead_drivers
from praxis_ros.inputs import Inputs, Reading
from praxis_ros.settings import make_settings

IN_TIME = 8  # ticks: the first at which `following_time` has passed
JOINTS = [f"fr3_joint{number}" for number in range(1, 8)]


def first_stop(settings, states, targets):
    """The tick and the stop, or None. Each target is sent after its tick's state was measured."""
    guard = MotionGuard(settings, *settings.arm_layouts[-1][::2])
    for tick, (state, target) in enumerate(zip(states, targets, strict=True)):
        guard.measure(state)
        if stop := guard.check_arm(START + tick * PERIOD):
            return tick, stop
        guard.check_target(target, Reading({}, state, ()))
    return None


def at_rest(settings, ticks):
    return np.tile(settings.rig.example_state().astype(float), (ticks, 1))


@pytest.mark.parametrize("obeys_for", [0, 40])
@pytest.mark.parametrize("noise", [1e-6, 3e-4])
@pytest.mark.parametrize(
    ("rig", "column", "step", "demand"),
    [
        ("droid", 0, 0.0001, 0.02),
        ("droid", 2, -0.003, 0.02),
        ("droid", 5, 0.002, 0.1),
        ("yam", 8, 0.001, 0.02),
        ("so101", 3, -0.002, 0.1),
    ],
)
def test_a_motionless_arm_is_noticed(rig, column, step, demand, noise, obeys_for):
    settings = cell_settings(rig)
    targets = at_rest(settings, 400)
    targets[:, column] += step * np.arange(400)
    states = targets[np.minimum(np.arange(400), obeys_for)]
    states += np.random.default_rng(0).normal(0, noise, states.shape)
    tick, stop = first_stop(settings, states, targets)
    assert stop.cause is Cause.NOT_FOLLOWING
    assert obeys_for < tick <= obeys_for + (demand + 3 * noise) / abs(step) + 1 + IN_TIME


def test_one_dead_servo_is_noticed_while_the_others_move():
    settings = cell_settings("so101")
    targets = at_rest(settings, 60)
    targets[:, :5] += 0.005 * np.arange(60)[:, None]
    states = targets.copy()
    states[:, 1] = states[0, 1]
    assert "arm's b has not changed" in first_stop(settings, states, targets)[1].message


def test_a_soft_arm_may_rest_on_the_table_while_its_target_stays_or_comes_back():
    settings = cell_settings()
    targets = at_rest(settings, 150)
    targets[:, 2] -= np.interp(np.arange(150), [0, 10, 60, 100], [0, 0.1, 0.1, 0.05])
    states = targets.copy()
    for tick in range(1, 150):
        height = states[tick - 1, 2] + 0.21 * (targets[tick - 1, 2] - states[tick - 1, 2])
        states[tick, 2] = max(height, targets[0, 2] - 0.05) + tick * 1e-8
    assert first_stop(settings, states, targets) is None


@pytest.mark.parametrize("gripper", ["float", "action"])
@pytest.mark.parametrize("space", ["cartesian", "joint"])
@pytest.mark.parametrize("episode", DROID_EPISODES)
def test_droids_arm_obeys_its_operators_until_its_driver_hangs(data_dir, episode, space, gripper):
    record = droid_record(data_dir, episode)
    rig = "droid" if space == "cartesian" else "so101"
    states, targets = (
        np.column_stack(
            [
                np.array(record[f"{side}.{space}_position"])[:, : 6 if rig == "droid" else 5],
                record[f"{side}.gripper_position"],
            ]
        )
        for side in ("observation.state", "action")
    )
    found = first_stop(cell_settings(rig, {"arm.gripper.type": gripper}), states, targets)
    if episode != "motion/2":
        assert found is None
    else:  # for 1.4 s its state is bit-identical, while the operator moves the target by 85 mm
        assert (states[384:406, :5] == states[384, :5]).all()
        assert found[1].cause is Cause.FROZEN_INPUT and 384 + IN_TIME < found[0] < 406


def gripper_stop(measured, commanded, **values):
    """Each is a list of (tick, closure) to interpolate between."""
    settings = cell_settings("droid", {f"arm.gripper.{name}": v for name, v in values.items()})
    states, targets = at_rest(settings, 200), at_rest(settings, 200)
    for rows, points in ((states, measured), (targets, commanded)):
        rows[:, 6] = np.interp(np.arange(200), *zip(*points, strict=True))
    states[:, 6] += np.random.default_rng(0).uniform(0, 0.005, 200)
    return first_stop(settings, states, targets)


SHUT_AT_10, OPEN_AT_100 = [(9, 0), (10, 1)], [(99, 1), (100, 0)]


@pytest.mark.parametrize("kind", ["float", "action"])
@pytest.mark.parametrize(
    ("measured", "commanded", "asked", "verb"),
    [
        ([(0, 0)], SHUT_AT_10, 10, "close"),
        ([(0, 1)], [(0, 0)], 0, "open"),
        ([(10, 0), (20, 0.4)], SHUT_AT_10 + OPEN_AT_100, 100, "open"),
    ],
)
def test_a_gripper_that_does_not_move_is_noticed(kind, measured, commanded, asked, verb):
    tick, stop = gripper_stop(measured, commanded, type=kind)
    assert tick == asked + IN_TIME and f"begun to {verb}" in stop.message
    assert gripper_stop(measured, commanded, type="none") is None


@pytest.mark.parametrize(
    ("measured", "commanded", "values"),
    [
        ([(13, 0), (15, 0.08)], SHUT_AT_10, {}),  # on a wide object
        ([(0, 0.5)], [(0, 1)], {}),  # which it held before the start
        ([(12, 0), (99, 0.8), (102, 0.8), (199, 0)], SHUT_AT_10 + OPEN_AT_100, {}),  # slowly
        ([(0, 0)], [(0, 0.45)], {"binary": True}),
        # Its goal waits 2 s for the grasp before it to end.
        ([(0, 0.5), (45, 0.5), (55, 0)], [(5, 0.5), (14, 1), (15, 0)], {"type": "action"}),
    ],
)
def test_a_healthy_gripper_passes(measured, commanded, values):
    assert gripper_stop(measured, commanded, **values) is None


@pytest.mark.parametrize(
    ("rig", "noise", "is_held"),
    [("droid", 1e-6, True), ("so101", 1e-6, True), ("droid", 0, False), ("so101", 0, False)],
)
def test_an_unresponsive_arm_is_held_unless_its_state_may_be_frozen(rig, noise, is_held):
    cell = Cell(cell_settings(rig))
    cell.follows, cell.noise, cell.policy.step = False, noise, 0.015
    cell.controller.start()
    tick = next(tick for tick in cell.run(40) if tick.stop)
    assert tick.stop.setting == "guard.following_time" and (tick.hold is not None) == is_held


def test_of_two_arms_only_the_one_with_a_live_state_is_held():
    cell = Cell(cell_settings("yam"), latency=0.1)
    cell.controller.start()
    cell.run(5)
    cell.follows = False
    for _ in range(6):
        cell.state[0] += 1e-6
        target = cell.tick().action.values
    cell.state[0] += 1e-6
    cell.controller.stop()
    hold = cell.tick().hold
    np.testing.assert_allclose(hold[:3], cell.state[:3])
    assert np.array_equal(hold[7:], target[7:]) and not np.allclose(hold[7:], cell.state[7:])


@pytest.mark.parametrize("slowdown", [1, 4])
@pytest.mark.parametrize(("speed", "passes"), [(1.4, True), (1.6, False)])
def test_slow_mode_passes_the_same_paths(slowdown, speed, passes):
    cell = Cell(cell_settings("droid", {"schedule.slowdown": slowdown}))
    step = np.eye(7)[1] * speed / RATE_HZ
    cell.policy.predict = lambda: np.tile(cell.policy.state + step, (21, 1))
    cell.controller.start()
    causes = [tick.stop.cause for tick in cell.run(12) if tick.stop]
    assert causes == ([] if passes else [Cause.SPEED])


def refusals(live_ticks, values=None):
    """At each of 12 ticks, whether a start is refused. Only the first few have an arm's noise."""
    settings = make_settings(values)
    inputs, found = Inputs(settings), []
    for tick in range(12):
        now = START + tick * PERIOD
        angles = np.array([0, -0.3, 0, -2.2, 0, 1.9, 0]) + min(tick, live_ticks) * 1e-6
        positions = dict(zip(JOINTS, angles, strict=True)) | {"fr3_finger_joint1": tick / 1000}
        inputs.receive("/joint_states", messages.joints(now, positions), now)
        found.append(bool(dead_drivers(settings, inputs.read(now))))
    return found


def test_a_franka_starts_only_while_its_state_is_seen_to_change():
    assert refusals(12) == [True] + [False] * 11
    assert all(refusals(0)) and all(refusals(3)[7:])


@pytest.mark.parametrize(
    "values", [{"simulated_robot": True}, {"dry_run": True}, {"guard.check_frozen": False}]
)
def test_a_noise_free_simulator_starts_at_rest(values):
    assert not any(refusals(0, values))


def test_an_arm_with_coarse_encoders_starts_at_rest():
    cell = Cell(cell_settings("so101"))
    assert not any(dead_drivers(cell.settings, tick.reading) for tick in cell.run(30))
