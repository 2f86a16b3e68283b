"""Whatever goes wrong, no bad command gets out; and every guard is needed for that."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from numpy.linalg import norm
from support.false_inputs import DAMAGE, FALSE_VALUES, OLD, FalseInputs
from support.faults import Run
from support.stiff import StiffCell

from praxis_ros.control import Cause, Controller, controller, setup
from praxis_ros.control.episode import Episode
from praxis_ros.control.input_guard import InputGuard
from praxis_ros.control.motion_guard import MotionGuard

RUNS, FALSE_RUNS = 10_000, 3000


def quick_and_slow(count):
    """The first tenth of the seeds, and the rest."""
    slow = pytest.param(range(count // 10, count), marks=pytest.mark.slow, id="slow")
    return pytest.mark.parametrize("seeds", [pytest.param(range(count // 10), id="quick"), slow])


@quick_and_slow(RUNS)
def test_no_bad_command_in_faulty_runs(seeds):
    causes, commands, harmless, runs = Counter(), 0, 0, len(seeds)
    for seed in seeds:
        run = Run(seed)
        assert run.play() is None, f"seed {seed}: {run.onsets}"
        causes.update(stop.cause for _, stop in run.stops)
        commands += run.commands
        harmless += run.harmless  # such a run fails if it stops, or never moves
    elsewhere = {Cause.OTHER_COMMANDER, Cause.CANCELLED, Cause.TIME_LIMIT}  # the node's own
    elsewhere |= {Cause.NO_LISTENER, Cause.BAD_SETUP, Cause.NOT_READY}
    elsewhere |= {Cause.HOMED, Cause.UNREACHABLE, Cause.SINGULARITY, Cause.COLLISION}  # test/motion
    elsewhere |= {Cause.AT_REST, Cause.JUDGED, Cause.CONTACT}  # each has a test of its own
    assert set(causes) == set(Cause) - elsewhere
    assert commands > 5 * runs and harmless > runs / 10


@quick_and_slow(FALSE_RUNS)
def test_no_target_far_from_the_real_arm_whatever_its_drivers_say(seeds):
    stopped = set()
    for seed in seeds:
        run = FalseInputs(seed)
        assert run.play() is None, f"seed {seed}: {run.fault} by {run.source} at {run.onset}"
        stopped |= {run.fault} if run.stops else set()
    assert stopped == {*DAMAGE, *FALSE_VALUES, *OLD}


@pytest.mark.parametrize(
    ("check", "fault", "violation"),
    [
        ("out_of_range", "zeros", "really is"),
        ("out_of_range", "degrees", "really is"),
        ("state_jump", "jump", "really is"),
        ("duplicates", "second_publisher", "really is"),
        ("duplicates", "second_camera", "another camera"),
        ("sources_disagree", "tcp", "really is"),
        ("sources_disagree", "held_finger", "grip"),
        ("unusable", "bytes", "damaged"),
        ("stale", "silent_link", "old TF link"),
        ("stale", "queued", "really is"),
    ],
)
def test_false_inputs_get_through_with_their_check_off(monkeypatch, check, fault, violation):
    monkeypatch.setattr(InputGuard, check, lambda *_: None)
    runs = (run for run in map(FalseInputs, range(FALSE_RUNS)) if run.fault == fault)
    assert any(violation in outcome(run) for run in runs)


@pytest.mark.parametrize(
    ("owner", "check", "violation"),
    [
        (InputGuard, "stop_topic", "after the stop topic"),
        (InputGuard, "unusable", "depth image"),
        (InputGuard, "missing", "without an input"),
        (InputGuard, "other_clock", "another clock"),
        (InputGuard, "stale", "age limit"),
        (InputGuard, "frozen_camera", "frozen camera"),
        (InputGuard, "state_not_finite", "on NaN"),
        (InputGuard, "clock_jump", "clock jump"),
        (MotionGuard, "workspace", "outside the limits"),
        (MotionGuard, "joint_limits", "outside the limits"),
        (MotionGuard, "_leaves_rest", "outside the limits"),
        (MotionGuard, "gripper_range", "gripper"),
        (MotionGuard, "speed", "speed limit"),
        (MotionGuard, "not_following", "does not follow"),
        (Controller, "_hold", "travelled"),
        (Episode, "_inference_failed", "death of inference"),
        (Episode, "_inference_timeout", "inference timeout"),
        (Episode, "_chunk_not_finite", "not finite"),
        (Episode, "_is_expected", "earlier episode"),
    ],
)
def test_the_same_runs_fail_with_any_one_guard_off(monkeypatch, owner, check, violation):
    permits = check in ("_is_expected", "_leaves_rest")
    monkeypatch.setattr(owner, check, lambda *_: permits or None)
    assert any(violation in outcome(Run(seed)) for seed in range(RUNS))


@pytest.mark.parametrize(
    ("setting", "fault", "violation"),
    [
        ("guard.check_response", "inactive_controller", "stands still"),
        ("guard.check_gripper", "stuck_gripper", "stays open"),
        ("guard.repeated_frames_age", "frozen_camera", "frozen camera"),
        ("guard.slow_speed_limits", "leap", "speed limit"),
        ("arm.command.release_when_blocked", "blocked", "travelled"),
        ("arm.command.release_when_blocked", "inactive_controller", "travelled"),
    ],
)
def test_the_runs_fail_with_a_setting_off(setting, fault, violation):
    assert any(violation in outcome(Run(seed, [fault], setting)) for seed in range(100))


def test_without_the_response_check_frozen_joints_need_their_own(monkeypatch):
    monkeypatch.setattr(MotionGuard, "frozen_state", lambda *_: None)
    runs = (Run(seed, ["frozen_arm"], "guard.check_response") for seed in range(300))
    assert any("frozen joints" in outcome(run) for run in runs)


def test_a_lagging_arm_travels_on_without_the_hold(monkeypatch):
    monkeypatch.setattr(Controller, "_hold", lambda *_: None)
    runs = [Run(seed, ["stop_service"]) for seed in range(30)]
    assert {run.lags for run in runs if "travelled" in outcome(run)} == {True}


def test_the_runs_fail_if_a_frozen_state_is_held(monkeypatch):
    hold = controller.hold_target

    def unaware(settings, target, tick, blocked):
        reading = replace(tick.reading, unchanged_for=())
        return hold(settings, target, replace(tick, reading=reading), blocked)

    monkeypatch.setattr(controller, "hold_target", unaware)
    assert any("false state" in outcome(Run(seed, ["frozen_arm"])) for seed in range(100))


def test_a_dead_driver_gets_through_with_its_check_off(monkeypatch):
    monkeypatch.setattr(setup, "dead_drivers", lambda *_: [])
    runs = (run for run in map(FalseInputs, range(FALSE_RUNS)) if run.fault == "dead_driver")
    assert any("really is" in outcome(run) for run in runs)


def stiff_arms_travel(seed):
    """How far a UR5e goes after a stop at up to 0.3 m/s, and how far it may, m."""
    pick = np.random.default_rng(seed)
    fault = ("none", "lags", "blocked", "inactive_controller")[seed % 4]
    cell = StiffCell({"arm.command.type": ("joint_trajectory", "joint_positions")[seed // 4 % 2]})
    direction = np.append(pick.normal(size=3), [0.0] * 4)
    cell.play(np.outer(np.arange(1, 13), pick.uniform(0.01, 0.02) * direction / norm(direction)))
    onset = {"blocked": pick.integers(4, 8)}.get(fault, 0)
    is_still = fault in ("blocked", "inactive_controller")
    cell.run(2)
    cell.controller.start()
    for step in range(30 if is_still and seed // 8 % 2 else pick.integers(9, 14)):
        cell.share = 0.0 if is_still and step >= onset else 0.025 if fault == "lags" else 1.0
        if stop := cell.tick().stop:
            assert is_still and stop.cause in (Cause.NOT_FOLLOWING, Cause.SPEED)
            break
    else:
        assert step < 29
    cell.controller.stop()
    stopped = len(cell.path) - 1
    cell.run(10)
    cell.share = 1.0  # the obstacle is taken away, or the controller wakes
    cell.run(2)
    places = cell.flanges()[stopped:, :3, 3]
    return norm(places - places[0], axis=1).max(), 0.005 if is_still else 0.05


def test_a_stiff_arm_stays_near_where_it_was_stopped():
    for seed in range(16):
        travel, allowed = stiff_arms_travel(seed)
        assert travel <= allowed, f"seed {seed}"


@pytest.mark.parametrize("seed", [10, 11])
def test_a_stiff_arm_springs_forward_without_the_hold(monkeypatch, seed):
    monkeypatch.setattr(Controller, "_hold", lambda *_: None)
    travel, allowed = stiff_arms_travel(seed)
    assert travel > 4 * allowed


def outcome(run):
    try:
        return run.play() or ""
    except AssertionError:  # the controller's own, on a state that the guard would have refused
        return "crashed"
