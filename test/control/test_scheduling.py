import itertools
import math

import numpy as np
import pytest
from support.cell import Cell, cell_settings

from praxis_ros.control import PERIOD, Cause, Phase
from praxis_ros.control.blend import blend
from praxis_ros.rigs import get_rig, pose

RIGS = ("droid", "yam", "so101")


def started(rig="droid", latency=0.2, **values):
    cell = Cell(cell_settings(rig, {k.replace("__", "."): v for k, v in values.items()}), latency)
    cell.policy.keep_calls = True
    cell.controller.start()
    return cell


@pytest.mark.parametrize("latency", [0.05, 1.3])
def test_synchronous_play_keeps_the_wait_out_of_the_history(latency):
    cell = started(latency=latency)
    ticks = cell.run(140)
    turns = [len(list(calls)) for _, calls in itertools.groupby(cell.policy.calls)]
    assert turns[:8] == [1, 1, 21, 1, 24, 1, 24, 1]  # observations and predictions in turn
    rows = [tick.action.row for tick in ticks if tick.action]
    assert rows[:50] == [*range(21), *range(24), *range(5)]
    first = next(tick for tick in ticks if tick.action)
    assert first.time - ticks[0].time == math.ceil(latency * 15) * PERIOD
    assert np.array_equal(first.action.values, first.result.rows[0])


@pytest.mark.parametrize("mode", ["synchronous", "overlap"])
def test_the_policy_is_told_when_the_next_request_comes(mode):
    cell, hints = started(schedule__mode=mode), []
    observe = cell.inference.observe
    cell.inference.observe = lambda *given: hints.append(given[2]) or observe(*given)
    observed = [tick for tick in cell.run(90) if tick.observed]
    requests = [index for index, tick in enumerate(observed) if tick.request]
    assert hints.count(1) >= 3
    for index, hint in enumerate(hints[: requests[-1]]):
        assert hint is None or index + hint == min(at for at in requests if at > index)


@pytest.mark.parametrize("rig", RIGS)
@pytest.mark.parametrize("latency", [0.6, 0.61, 0.1])
def test_overlap_never_waits_and_no_seam_breaks_the_speed_limit(rig, latency):
    # The fake policy moves up to 0.004 an axis a tick. The limits leave it half as much again.
    limits = dict.fromkeys(["guard__max_speed", "guard__max_turn_speed"], 0.004 * 3**0.5 * 15 * 1.5)
    cell = started(rig, latency, schedule__mode="overlap", guard__max_joint_speed=0.12, **limits)
    ticks = cell.run(300)
    waiting = math.ceil(latency * 15)
    assert all(tick.phase is Phase.MOVING for tick in ticks[waiting:]), cell.controller.last_stop
    assert all(tick.observed and not tick.note for tick in ticks)
    seams = [tick for tick in ticks[waiting + 1 :] if tick.plan is not None]
    assert len(seams) > 20 and {tick.action.row for tick in seams} == {waiting}
    assert seams[-1].time - seams[-2].time == 12 * PERIOD


def test_a_slow_chunk_falls_back_says_why_and_recovers():
    cell = started(latency=1.3, schedule__mode="overlap")
    ticks = cell.run(150)
    (note,) = [tick.note for tick in ticks if tick.note]
    assert "overlap needs 0.8 s or less" in note and "1.33 s" in cell.controller.fallback
    assert [tick.action.row for tick in ticks if tick.action][:46] == [*range(21), *range(24), 0]
    assert not any(tick.observed for tick in ticks[21:] if not tick.action and not tick.request)
    cell.inference.latency = 0.3
    assert all(tick.action for tick in cell.run(300)[-80:])
    assert cell.controller.fallback is None and cell.controller.episode == 1


def test_a_chunk_that_comes_after_the_arm_has_stopped_is_not_played():
    cell = started(schedule__mode="overlap")
    while not (tick := cell.tick()).request or tick.request.chunk < 3:
        pass
    cell.inference.latency = 1.5
    ticks = cell.run(60)
    late = next(tick for tick in ticks if tick.result)
    assert late.plan is None and late.action is None and late.request.chunk == 4
    assert ticks[-1].action.chunk == 4 and not any(tick.stop for tick in ticks)


@pytest.mark.parametrize(("mode", "repeats"), [("synchronous", 0), ("overlap", 2)])
def test_missed_ticks_delay_rows_and_overlap_repeats_the_sample(mode, repeats):
    cell = started(schedule__mode=mode)
    before = cell.run(8)[-1]
    observations = cell.policy.ticks
    cell.now += 2 * PERIOD + 5_000_000
    tick = cell.tick()
    assert (tick.missed, tick.lateness) == (2, 5_000_000)
    assert tick.action.row == before.action.row + 1
    assert cell.policy.ticks == observations + 1 + repeats


@pytest.mark.parametrize("every", [0.25, 1, 3])
def test_history_is_one_tick_a_period_whatever_the_cameras_rate(every):
    cell = started(schedule__mode="overlap")
    for number in range(60):
        rounds = [cell.sense().items() for _ in range(math.ceil(1 / every))]
        due = number % math.ceil(every) == 0
        cell.tick([item for sent in rounds for item in sent if due or "image" not in item[0]])
    assert cell.policy.ticks == 60


def test_a_dry_run_does_not_expect_the_arm_to_follow():
    limits = {"guard__max_following_distance": 0.01, "guard__max_speed": 0.12}
    for dry_run, cause in ((True, None), (False, Cause.NOT_FOLLOWING)):
        cell = started(dry_run=dry_run, **limits)
        cell.follows = False
        assert next((tick.stop.cause for tick in cell.run(120) if tick.stop), None) is cause


def test_a_start_waits_only_as_long_as_it_was_told_to():
    cell = Cell()
    cell.controller.start(wait_seconds=1.0)
    phases = [cell.tick([]).phase for _ in range(17)]
    assert phases == [Phase.STARTING] * 15 + [Phase.STOPPED] * 2
    assert cell.controller.last_stop.cause is Cause.MISSING_INPUT
    assert not any(tick.request for tick in cell.run(5))


@pytest.mark.parametrize(
    ("simulated", "stopped_by_user", "restarts"),
    [(True, False, True), (True, True, False), (False, False, False)],
)
def test_a_rewind_restarts_only_a_simulation_that_nobody_stopped(
    simulated, stopped_by_user, restarts
):
    cell = started(restart_on_rewind=True, use_sim_time=simulated)
    cell.run(10)
    if stopped_by_user:
        cell.controller.stop()
    cell.now -= 8 * PERIOD
    ticks = cell.run(10)
    assert ticks[0].stop and ticks[0].action is None
    assert bool(ticks[-1].action) is restarts
    assert ("restart_on_rewind" in ticks[0].stop.text) is not simulated


def weight(index, rows):
    return (1 + math.cos(math.pi * (index + 1) / (rows + 1))) / 2 if index < rows else 0.0


@pytest.mark.parametrize("prefix", [0, 1, 2, 5, 12, 20])
def test_the_blend_follows_the_published_rule_row_by_row(prefix):
    random = np.random.default_rng(prefix)
    plan, new = (
        random.uniform(-1, 1, (20 if prefix == 20 else 12, 7)),
        random.uniform(-1, 1, (24, 7)),
    )
    rows = blend(get_rig("droid"), plan, new, prefix)
    assert np.array_equal(rows[:prefix], plan[:prefix])
    if prefix == 0:
        assert np.array_equal(rows, new)
        return
    end = plan[prefix - 1]
    turn = pose.rpy_to_matrix(end[3:6]) @ pose.rpy_to_matrix(new[prefix - 1, 3:6]).T
    steps = min(prefix - 1, 2)
    previous, drift = end[:3], np.zeros(3)
    for i, (row, fresh) in enumerate(zip(rows[prefix:], new[prefix:], strict=True)):
        rebased = fresh[:3] + weight(i, 24) * (end[:3] - new[prefix - 1, :3])
        if steps and i < 6:
            velocity = (end[:3] - plan[prefix - 1 - steps, :3]) / steps
            drift = drift + weight(i, 6) * (velocity - (rebased - previous))
        previous = rebased
        assert row[:3] == pytest.approx(rebased + drift * (1 if i < 6 else weight(i - 6, 18)))
        part = pose.rotation_vector_to_matrix(weight(i, 24) * pose.matrix_to_rotation_vector(turn))
        assert pose.rpy_to_matrix(row[3:6]) == pytest.approx(part @ pose.rpy_to_matrix(fresh[3:6]))
        old = plan[min(prefix + i, len(plan) - 1), 6]
        assert row[6] == pytest.approx(weight(i, 16) * old + (1 - weight(i, 16)) * fresh[6])
