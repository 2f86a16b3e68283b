"""Time limits, seeds, slow motion, changes of settings and takeovers, without ROS."""

import numpy as np
import pytest
from support.cell import Cell, cell_settings

from praxis_ros.control import PERIOD, Cause, Controller, Phase, Stop
from praxis_ros.control.episode import MAX_HAND_BACK_TICKS
from praxis_ros.control.events import Permit
from praxis_ros.control.motion_guard import position_of, separation
from praxis_ros.control.slow_motion import part_way
from praxis_ros.rigs import get_rig
from praxis_ros.settings import flatten
from praxis_ros.settings.changes import can_change

RIVAL = Stop(Cause.OTHER_COMMANDER, "")


def started(values=None, rig="droid", latency=0.1, **start):
    cell = Cell(cell_settings(rig, values), latency)
    cell.controller = Controller(cell.settings, cell.inference, bundle_seed=40)
    cell.controller.start(**start)
    return cell


def tick_with(cell, veto=None, command=None):
    for topic, message in cell.sense().items():
        cell.inputs.receive(topic, message, cell.now)
    cell.now += PERIOD
    return cell.controller.tick(cell.now, cell.inputs.read(cell.now), veto, command)


@pytest.mark.parametrize(("setting", "own"), [(1.0, None), (0.0, 1.0), (1.0, 9.0), (9.0, 1.0)])
def test_the_shorter_time_limit_ends_an_episode(setting, own):
    cell = started({"max_episode_time": setting}, time_limit=own)
    ticks = cell.run(30)
    assert [number for number, tick in enumerate(ticks) if tick.stop] == [15]
    assert ticks[15].stop.cause is Cause.TIME_LIMIT and ticks[14].action
    assert not any(tick.action for tick in ticks[15:])
    assert cell.controller.progress.duration == pytest.approx(1.0)


def test_no_rewind_renews_a_start_with_a_time_limit():
    cell = started({"use_sim_time": True, "restart_on_rewind": True}, time_limit=5.0)
    cell.run(5)
    cell.now -= 20 * PERIOD
    assert not any(tick.action for tick in cell.run(10))
    assert cell.controller.permit is Permit.NONE


def test_seeds_step_from_the_last_one_that_was_set():
    cell, seeds = started({"seed_step": 1000}), []

    def episode(**start):
        cell.controller.start(**start)
        seeds.append(cell.tick().seed)
        assert cell.policy.seed == seeds[-1]
        cell.controller.stop()

    episode(), episode(), episode(seed=7), episode()
    cell.controller.change_settings({"seed": 5})
    episode(), episode()
    cell.controller.change_settings({"seed": -1, "seed_step": 0})
    episode(), episode()
    assert seeds == [40, 1040, 7, 2040, 5, 1005, 40, 40]


def test_new_limits_hold_from_the_next_start_and_the_tick_says_so():
    cell = started()
    assert not any(tick.stop for tick in cell.run(10))
    cell.controller.stop()
    cell.controller.change_settings({"guard.max_speed": 0.001})
    cell.controller.start()
    ticks = cell.run(10)
    assert [tick.changes for tick in ticks if tick.changes] == [{"guard.max_speed": 0.001}]
    assert cell.controller.last_stop.cause is Cause.SPEED
    assert not any(tick.action for tick in ticks)


def test_only_limits_schedule_seed_and_recording_can_change():
    names = {name for name in flatten(cell_settings("yam")) if can_change(name)}
    assert {name for name in names if not name.startswith("guard.")} == {
        *(
            f"{side}_arm.{kind}_{end}"
            for side in ("left", "right")
            for kind in ("workspace", "joint")
            for end in ("min", "max")
        ),
        *("schedule.mode", "schedule.stride", "schedule.slowdown", "seed", "seed_step"),
        *("max_episode_time", "max_rest_time", "dry_run", "record", "record_limit_mb"),
    }


@pytest.mark.parametrize("rig", ["droid", "yam", "so101"])
@pytest.mark.parametrize("mode", ["synchronous", "overlap"])
def test_slow_motion_plays_the_same_path_and_gives_the_policy_the_same_history(rig, mode):
    def play(slowdown):
        values = {"schedule.mode": mode, "schedule.slowdown": slowdown}
        cell = started(values, rig, latency=0.12 * slowdown)
        ticks = cell.run(100 * slowdown)
        assert not any(tick.stop or tick.note for tick in ticks)
        rows = np.array([tick.action.values for tick in ticks if tick.action])
        return rows, np.array([tick.reading.state for tick in ticks if tick.observed])

    (rows, history), (slow_rows, slow_history) = play(1), play(4)
    np.testing.assert_array_equal(slow_rows[3::4][:80], rows[:80])
    np.testing.assert_array_equal(slow_history[:80], history[:80])
    for layout in get_rig(rig).arms:
        fast, slow = (
            np.array(
                [separation(*(position_of(layout, row) for row in path[n : n + 2])) for n in steps]
            )
            for path, steps in ((rows, range(79)), (slow_rows, range(3, 3 + 4 * 79)))
        )
        np.testing.assert_allclose(slow, np.repeat(fast / 4, 4, axis=0), atol=1e-6)


def test_slow_motion_turns_the_short_way():
    start, end = np.zeros((2, 7))
    start[3], end[3] = 3.0, -3.0
    assert abs(part_way(get_rig("droid"), start, end, 0.5)[3]) == pytest.approx(np.pi)


@pytest.mark.parametrize("mode", ["synchronous", "overlap"])
@pytest.mark.parametrize("after", range(1, 28, 2))
def test_a_hand_back_goes_on_from_where_the_arm_is(mode, after):
    cell = started({"schedule.mode": mode}, latency=0.3)
    before = cell.run(after)
    cell.controller.take_over()
    for _ in range(3):
        cell.state[1] += 0.1
        tick = cell.tick()
        assert (tick.phase, tick.taken_over, tick.action) == (Phase.TAKEN_OVER, True, None)
    cell.controller.hand_back()
    left, ticks = cell.state.copy(), cell.run(20)
    first = next(tick for tick in ticks if tick.action)
    assert np.abs(first.action.values - left)[:6].max() < 0.005
    assert not any(tick.stop for tick in ticks) and {tick.episode for tick in ticks} == {1}
    chunks = [tick.request.chunk for tick in before + ticks if tick.request]
    assert chunks == list(range(len(chunks)))
    assert cell.policy.seed + cell.policy.chunks == 40 + len(chunks)
    theirs = 3 + sum(tick.taken_over for tick in ticks) + 1
    assert cell.controller.progress.person_duration == pytest.approx(theirs / 15)


@pytest.mark.parametrize("end", ["stop", "time", "camera"])
def test_a_hand_back_does_not_undo_an_end(end):
    cell = started(time_limit=1.0 if end == "time" else None)
    cell.run(5)
    cell.controller.take_over()
    if end == "stop":
        cell.controller.stop()
    for _ in range(15):
        cell.tick([] if end == "camera" else None)
    cell.controller.hand_back()
    assert {tick.phase for tick in cell.run(30)} == {Phase.STOPPED}


@pytest.mark.parametrize("sends_for", [20, MAX_HAND_BACK_TICKS + 1])
def test_a_hand_back_waits_a_while_for_the_persons_commands_to_cease(sends_for):
    cell = started()
    cell.run(5)
    cell.controller.take_over()
    cell.controller.hand_back()
    assert not any(tick_with(cell, RIVAL).action for _ in range(sends_for))
    assert any(tick.action for tick in cell.run(5)) == (sends_for == 20)
    assert cell.controller.last_stop == (None if sends_for == 20 else RIVAL)


@pytest.mark.parametrize("commanded", [True, False])
def test_a_leap_is_believed_only_towards_the_persons_command(commanded):
    cell = started()
    cell.run(5)
    cell.controller.take_over()
    cell.state[1] += 0.3
    tick = tick_with(cell, command=cell.state.copy() if commanded else None)
    assert (tick.stop and tick.stop.cause) == (None if commanded else Cause.IMPLAUSIBLE_STATE)
