"""A force beyond the limit, counted from the start's, stops the arm where it is."""

import numpy as np
import pytest
from support.cell import Cell, cell_settings
from support.stiff import StiffCell

from praxis_ros.control import Cause, Controller
from praxis_ros.control.setup import dead_drivers

SENSED = {"arm.force_topic": "wrench"}


def started(rig="droid", values=SENSED):
    cell = Cell(cell_settings(rig, values), latency=0.1)
    cell.controller.start()
    assert cell.run(6)[-1].action
    return cell


def stop_at(cell, change):
    """The cause of a stop in the first tick with the force changed, or None."""
    cell.force = cell.force + change
    tick = cell.tick()
    assert not (tick.stop and tick.action)
    return tick.stop and tick.stop.cause


@pytest.mark.parametrize("rig", ["droid", "so101"])
@pytest.mark.parametrize(
    ("change", "stops"), [((0, 0, 39), False), ((0, 0, -41), True), ((30, -30, 0), True)]
)
def test_the_change_in_any_direction_counts(rig, change, stops):
    assert (stop_at(started(rig), change) is Cause.CONTACT) == stops


def test_the_second_arm_is_named():
    cell = started("yam", {"right_arm.force_topic": "wrench"})
    assert stop_at(cell, 30) is Cause.CONTACT and "right_arm" in cell.controller.last_stop.message


@pytest.mark.parametrize("between", ["reset", "start"])
def test_only_a_start_tares(between):
    cell = started()
    assert not stop_at(cell, (30, 0, 0))
    if between == "start":
        cell.controller.stop()
        cell.tick()
    getattr(cell.controller, between)()
    cell.run(6)
    assert (stop_at(cell, (30, 0, 0)) is Cause.CONTACT) == (between == "reset")


@pytest.mark.parametrize(
    ("changes", "stops"), [([5], True), ([-10, 10], True), ([3, -63, 39], False), ([-60, 41], True)]
)
@pytest.mark.parametrize("settings", [{}, {"seed": 3}])
def test_an_arm_that_still_presses_may_leave_the_contact_and_not_press_harder(
    changes, stops, settings
):
    cell = started()
    assert stop_at(cell, (60, 0, 0)) is Cause.CONTACT
    cell.controller.request_change(settings, cell.now)
    cell.controller.start()
    assert not any(tick.stop for tick in cell.run(6))
    *before, last = [stop_at(cell, (change, 0, 0)) for change in changes]
    assert not any(before) and (last is Cause.CONTACT) == stops


def test_a_new_limit_counts():
    cell = started()
    cell.controller.stop()
    cell.controller.request_change({"guard.max_force": 10.0}, cell.now)
    cell.controller.start()
    cell.run(6)
    assert stop_at(cell, (15, 0, 0)) is Cause.CONTACT


def test_a_person_may_push_the_arm_during_a_takeover():
    cell = started()
    cell.controller.take_over()
    assert not stop_at(cell, 100)


@pytest.mark.parametrize(("fault", "cause"), [("silent", "stale_input"), ("nan", "bad_input")])
def test_a_failed_sensor_stops_and_holds_the_arm_and_refuses_a_start(fault, cause):
    cell = started()
    cell.follows, cell.noise = False, 1e-9
    cell.state[0] -= 0.05
    cell.force[1] = np.nan if fault == "nan" else 0.0

    def tick():
        sent = cell.sense()
        return cell.tick([item for item in sent.items() if fault == "nan" or item[0] != "/wrench"])

    (last,) = [each for each in (tick() for _ in range(4)) if each.stop]
    assert (last.stop.cause, last.stop.sources) == (cause, ("/wrench",)) and last.hold is not None
    assert [stop.cause for stop in cell.controller.start_blockers(cell.now)] == [cause]


def test_a_real_arm_does_not_start_on_a_sensor_that_reads_exactly_zero():
    cell = Cell(cell_settings("so101", SENSED))
    assert not dead_drivers(cell.settings, cell.tick().reading)
    cell.force *= 0
    assert dead_drivers(cell.settings, cell.tick().reading)[0].setting == "arm.force_topic"


def test_a_replay_without_limits_only_notes_a_contact():
    cell = Cell(cell_settings("droid", SENSED), latency=0.1)
    cell.controller = Controller(cell.settings, cell.inference, enforce_limits=False)
    cell.controller.start()
    cell.run(6)
    assert not stop_at(cell, 100)
    assert cell.controller.last_tick.findings.waived.cause is Cause.CONTACT


def test_a_stiff_arm_does_not_brake_on_into_what_it_touches():
    cell = StiffCell(SENSED)
    cell.play(np.outer(np.arange(1, 25), [0, 0, -0.01, 0, 0, 0, 0]))
    cell.controller.start()
    cell.run(14)
    touched = len(cell.path) - 1
    assert stop_at(cell, 100) is Cause.CONTACT
    cell.run(10)
    heights = cell.flanges()[:, 2, 3]
    assert heights[touched - 10] - heights[touched] > 0.005
    assert heights[touched:].min() > heights[touched] - 1e-6
