"""Episodes that end by themselves: at a detector's verdict, or at rest."""

import json
from contextlib import nullcontext

import numpy as np
import pytest
from support.cell import Cell, cell_settings

from praxis_ros.control import Cause, Phase
from praxis_ros.control.environment import Environment
from praxis_ros.control.rest import RestTimer
from praxis_ros.control.stop_history import Receipt
from praxis_ros.errors import PraxisError
from praxis_ros.inputs import Inputs
from praxis_ros.inputs.stops import StopMessage
from praxis_ros.rigs import get_rig


def started(values=None, rig="droid", latency=0.1, step=0.004):
    cell = Cell(cell_settings(rig, values), latency)
    cell.policy.step = step
    cell.controller.start()
    return cell


@pytest.mark.parametrize("success", [True, False])
def test_the_first_verdict_ends_and_marks_the_episode(success):
    cell = started()
    with pytest.raises(PraxisError, match="next move"):
        cell.controller.request_finish(success)
    assert cell.run(10)[-1].action
    cell.controller.request_finish(success)
    ticks = cell.run(5)
    assert ticks[0].stop.cause is Cause.JUDGED and not any(tick.action for tick in ticks)
    with pytest.raises(PraxisError, match="has its mark"):
        cell.controller.request_finish(not success)
    assert cell.controller.progress.success is success


def test_an_arm_can_go_home_while_its_server_is_full(monkeypatch):
    def full(_):
        raise PraxisError("the server is full")

    monkeypatch.setattr(Environment, "revive_policy", full)
    cell = Cell(cell_settings("droid", {"arm.home": get_rig("droid").example_state()[:6].tolist()}))
    cell.run(3)
    with pytest.raises(PraxisError, match="is full"):
        cell.controller.request_start(Receipt(1), cell.now)
    cell.controller.request_home(Receipt(2), cell.now)
    cell.run(60)
    assert cell.controller.last_stop.cause is Cause.HOMED


def test_a_late_verdict_marks_an_ended_episode_but_never_stops_the_move_home():
    home = cell_settings().rig.example_state()[:6].tolist()
    cell = started({"max_episode_time": 1.0, "arm.home": home})
    controller = cell.controller
    cell.run(20)
    controller.request_finish(True)
    controller.request_home(Receipt(1), cell.now)
    cell.run(3)
    with pytest.raises(PraxisError, match="next move"):
        controller.request_finish(False)
    assert controller.phase is Phase.HOMING
    cell.run(60)
    assert controller.last_stop.cause is Cause.HOMED
    assert (controller.progress.stop.cause, controller.progress.success) == (Cause.TIME_LIMIT, True)


@pytest.mark.parametrize(
    ("rig", "latency", "slowdown"),
    [("droid", 0.1, 1), ("droid", 3.0, 1), ("droid", 0.1, 3), ("so101", 0.1, 1), ("yam", 0.1, 1)],
)
def test_only_rows_that_are_played_count_as_rest(rig, latency, slowdown):
    cell = started({"max_rest_time": 2.0, "schedule.slowdown": slowdown}, rig, latency, step=1e-6)
    cell.state[[arm.gripper for arm in cell.settings.rig.arms]] = 0.0  # as the policy wants them
    ticks = cell.run(150)
    assert [tick.stop.cause for tick in ticks if tick.stop] == [Cause.AT_REST]
    assert sum(bool(tick.action) for tick in ticks) == 30 * slowdown


@pytest.mark.parametrize(("values", "step"), [({"dry_run": True}, 1e-6), ({}, 0.004)])
def test_neither_a_dry_run_nor_a_moving_arm_is_at_rest(values, step):
    cell = started({"max_rest_time": 1.0} | values, step=step)
    cell.follows = not values
    assert not any(tick.stop for tick in cell.run(90))


@pytest.mark.parametrize(("column", "step"), [(2, 0.001), (5, 0.005), (6, 0.005), (13, 0.005)])
def test_a_slow_drift_of_any_part_is_no_rest(column, step):
    settings = cell_settings("yam", {"max_rest_time": 1.0})
    timer, state = RestTimer(settings), settings.rig.example_state()
    states = [state + number * step * np.eye(len(state))[column] for number in range(60)]
    assert not any(map(timer.count, states))
    assert any(map(timer.count, [states[-1]] * 16))


@pytest.mark.parametrize("is_unattended", [True, False])
@pytest.mark.parametrize("stop", ["service", "takeover", "pedal"])
def test_any_stop_between_episodes_ends_an_unattended_lease(is_unattended, stop):
    cell = Cell()
    controller, sent = cell.controller, Receipt(1)
    cell.inputs = Inputs(cell.settings, stops=controller.stop_topics)
    controller.lease.take("night", {"seed": 5}, cell.now, is_unattended)
    controller.lease.take("night", {"seed": 6}, cell.now)  # its own change is no such stop
    controller.lease.require_held("night")
    if stop == "service":
        controller.stop(receipt=sent)
    elif stop == "takeover":
        controller.take_over(sent)
        controller.hand_back()
    else:
        for pressed in (True, False):
            topic = next(iter(controller.stop_topics.topics))
            controller.receive_stop_message(topic, StopMessage(pressed, "pedal"), cell.now, sent)
    cell.run(3)
    with pytest.raises(PraxisError, match="a stop ended") if is_unattended else nullcontext():
        controller.request_leased_start("night", Receipt(2), cell.now)
    controller.lease.watch(cell.now)
    assert controller.settings.seed == (-1 if is_unattended else 6)


def test_no_real_episode_rests_for_three_seconds(data_dir):
    paths = sorted(data_dir.glob("droid/ctrl-world/*/*.json"))
    assert paths
    for path in paths:
        episode = json.loads(path.read_text())
        parts = (episode[f"observation.state.{key}_position"] for key in ("cartesian", "gripper"))
        timer = RestTimer(cell_settings("droid", {"max_rest_time": 3.0}))
        assert not any(map(timer.count, np.column_stack(list(parts)))), path
