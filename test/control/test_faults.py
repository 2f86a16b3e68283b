"""Whatever goes wrong, no bad command gets out; and every guard is needed for that."""

from collections import Counter

import pytest
from support.false_inputs import DAMAGE, LIES, OLD, FalseInputs
from support.faults import Run

from praxis_ros.control import Cause
from praxis_ros.control.episode import Episode
from praxis_ros.control.input_guard import InputGuard
from praxis_ros.control.motion_guard import MotionGuard

RUNS, FALSE_RUNS, QUICK_SHARE = 10_000, 3000, 10
SHARES = pytest.mark.parametrize("share", [QUICK_SHARE, pytest.param(1, marks=pytest.mark.slow)])


@SHARES
def test_no_bad_command_in_faulty_runs(share):
    causes, commands, harmless, runs = Counter(), 0, 0, RUNS // share
    for seed in range(runs):
        run = Run(seed)
        assert run.play() is None, f"seed {seed}: {run.onsets}"
        causes.update(stop.cause for _, stop in run.stops)
        commands += run.commands
        harmless += run.harmless  # such a run fails if it stops, or never moves
    elsewhere = {Cause.OTHER_COMMANDER, Cause.CANCELLED, Cause.TIME_LIMIT}  # the node's own
    elsewhere |= {Cause.NO_LISTENER, Cause.BAD_SETUP, Cause.NOT_READY}
    elsewhere |= {Cause.HOMED, Cause.UNREACHABLE, Cause.SINGULARITY}  # test/motion has these
    assert set(causes) == set(Cause) - elsewhere
    assert commands > 5 * runs and harmless > runs / 10


@SHARES
def test_no_target_far_from_the_real_arm_whatever_its_drivers_say(share):
    stopped = set()
    for seed in range(FALSE_RUNS // share):
        run = FalseInputs(seed)
        assert run.play() is None, f"seed {seed}: {run.fault} by {run.source} at {run.onset}"
        stopped |= {run.fault} if run.stops else set()
    assert stopped == {*DAMAGE, *LIES, *OLD}


@pytest.mark.parametrize(
    ("check", "fault", "violation"),
    [
        ("out_of_range", "zeros", "really is"),
        ("out_of_range", "degrees", "really is"),
        ("state_jump", "jump", "really is"),
        ("duplicates", "rival", "really is"),
        ("duplicates", "rival_camera", "another camera"),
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
        (MotionGuard, "frozen_state", "frozen joints"),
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


def outcome(run):
    try:
        return run.play() or ""
    except AssertionError:  # the controller's own, on a state that the guard would have refused
        return "crashed"
