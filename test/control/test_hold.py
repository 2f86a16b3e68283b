"""When play ends, the arm's last target is where the arm is, unless that is not known."""

from concurrent.futures import Future

import numpy as np
import pytest
from support import messages
from support.cell import Cell, cell_settings

from praxis_ros.control import Cause, Phase
from praxis_ros.control.environment import Environment
from praxis_ros.control.stop_history import Receipt
from praxis_ros.errors import PraxisError
from praxis_ros.inputs.stops import StopMessage
from praxis_ros.outputs import MessageBuilder
from praxis_ros.recording import journal

RIGS = ("droid", "yam", "so101")


def lagging(rig="droid", values=None, lag=0.06):
    """A cell whose arm is `lag` short of its target, in the first value of each arm."""
    cell = Cell(cell_settings(rig, values), latency=0.1)
    cell.controller.set_task("second")  # the fake policy closes the gripper
    cell.controller.start()
    cell.target = cell.run(8)[-1].action.values
    for arm in cell.settings.rig.arms:
        cell.state[(arm.pose or arm.joints).start] -= lag
        cell.state[arm.gripper] = 0.6  # on an object
    return cell


def holds(ticks):
    return [tick.hold for tick in ticks if tick.hold is not None]


def without(cell, *words):
    return [item for item in cell.sense().items() if not any(word in item[0] for word in words)]


ENDINGS = {
    "stop": lambda cell: cell.controller.stop(),
    "cancel": lambda cell: cell.controller.stop("", Cause.CANCELLED),
    "takeover": lambda cell: cell.controller.take_over(),
    "pedal": lambda cell: cell.inputs.receive("/praxis/stop_request", StopMessage(True), cell.now),
    "stall": lambda cell: setattr(cell, "now", cell.now + 10**9),
    "inference": lambda cell: setattr(cell.inference, "_error", "died"),
}


@pytest.mark.parametrize("rig", RIGS)
@pytest.mark.parametrize("ending", ENDINGS)
def test_every_end_of_play_holds_the_arm_once_and_keeps_the_grip(rig, ending):
    cell = lagging(rig)
    ENDINGS[ending](cell)
    first, *later = cell.run(10)
    wanted = cell.state.copy()
    for arm in cell.settings.rig.arms:
        wanted[arm.gripper] = 1.0
    np.testing.assert_allclose(cell.settings.rig.difference(first.hold, wanted), 0, atol=1e-9)
    assert first.action is None and not holds(later)


@pytest.mark.parametrize(
    ("rig", "lost", "count"),
    [
        ("droid", "image", 1),
        ("droid", "joint", 1),  # only the gripper is read from it
        ("droid", "current_pose", 0),
        ("so101", "joint", 0),
    ],
)
def test_a_lost_camera_or_gripper_holds_the_arm_and_a_lost_state_sends_nothing(rig, lost, count):
    cell = lagging(rig)
    cell.follows, cell.noise = False, 1e-9
    ticks = [cell.tick(without(cell, lost)) for _ in range(10)] + cell.run(5)
    assert cell.controller.last_stop.cause is Cause.STALE_INPUT
    assert len(holds(ticks)) == count


def test_a_gripper_that_falls_silent_on_the_arms_topic_leaves_the_hold():
    cell = lagging("so101")
    cell.follows, cell.noise = False, 1e-9

    def arm_alone():
        positions = dict(zip("abcde", cell.state, strict=False))
        return (cell.sense() | {"/joint_states": messages.joints(cell.now, positions)}).items()

    ticks = [cell.tick(arm_alone()) for _ in range(10)]
    assert cell.controller.last_stop.cause is Cause.STALE_INPUT and len(holds(ticks)) == 1


@pytest.mark.parametrize("fault", [Cause.STALE_INPUT, Cause.IMPLAUSIBLE_STATE])
def test_one_arms_fault_leaves_the_hold_of_the_other(fault):
    cell = lagging("yam")
    cell.follows, cell.noise, builder = False, 1e-9, MessageBuilder(cell.settings, messages.make)
    cell.state[1] += 0.7 * (fault is Cause.IMPLAUSIBLE_STATE)
    while not (tick := cell.tick(without(cell, *["/left/"] * (fault is Cause.STALE_INPUT)))).stop:
        assert tick.hold is None
    assert tick.stop.cause is fault
    assert [each.topic for each in builder.commands(tick)] == ["right/target"]
    np.testing.assert_allclose(tick.hold[7:10], cell.state[7:10], atol=1e-6)


@pytest.mark.parametrize("fault", [Cause.NOT_FINITE, Cause.BAD_INPUT, Cause.MISSING_INPUT])
@pytest.mark.parametrize(("lost", "kept"), [("left", "right"), ("right", "left")])
def test_an_arm_without_a_state_leaves_the_hold_of_the_other(fault, lost, kept):
    cell = lagging("yam")
    sent, number = cell.sense(), ["left", "right"].index(lost)
    if fault is Cause.NOT_FINITE:
        sent[f"/{lost}/pose"].pose.position.x = np.nan
    elif fault is Cause.BAD_INPUT:
        sent[f"/{lost}/pose"].header.frame_id = "elsewhere"
    else:
        cell.inputs.arms[number].clear()
        sent = {topic: message for topic, message in sent.items() if lost not in topic}
    tick = cell.tick(sent.items())
    assert tick.stop.cause is fault and np.isfinite(tick.hold).all()
    (command,) = MessageBuilder(cell.settings, messages.make).commands(tick)
    assert command.topic == f"{kept}/target"
    columns = cell.settings.rig.arms[1 - number].pose
    np.testing.assert_allclose(tick.hold[columns][:3], cell.state[columns][:3], atol=1e-6)
    recorded = journal.decode(journal.encode(journal.Entry(number=0, tick=tick)), journal.Entry)
    np.testing.assert_array_equal(recorded.tick.reading.known_state, tick.reading.known_state)


def test_an_arm_that_jumps_as_the_other_loses_its_state_is_not_held():
    cell = lagging("yam", lag=0.0)
    cell.state[0], cell.state[8] = np.nan, cell.state[8] + 0.7
    assert not holds(cell.run(5))


@pytest.mark.parametrize("ending", ["guard", "stop"])
@pytest.mark.parametrize(
    ("step", "is_held"), [(2 * np.pi / 4096, True), (2 * np.pi / 4095, True), (1e-6, False)]
)
def test_a_blocked_arm_with_coarse_encoders_is_held(step, is_held, ending):
    """An SO-101 reports identical values whenever it stands still. A finer encoder never does."""
    cell = Cell(cell_settings("so101"), latency=0.1)
    cell.policy.step = 0.02
    cell.controller.start()
    for _ in range(8):
        cell.state[:5] = (cell.state[:5] / step).round() * step
        cell.tick()
    cell.state[:5] = (cell.state[:5] / step).round() * step
    cell.follows = False
    ticks = cell.run(6 if ending == "stop" else 30)
    cell.controller.stop()
    (tick,) = [tick for tick in ticks + cell.run(2) if tick.stop]
    assert (tick.hold is not None) == is_held
    if is_held:
        np.testing.assert_array_equal(tick.hold[:5], cell.state[:5])


@pytest.mark.parametrize("value", [np.nan, 0.7])
def test_a_false_state_is_not_sent_even_if_the_stop_has_another_cause(value):
    cell = lagging()
    cell.state[1] += value
    cell.controller.stop()
    assert not holds(cell.run(5))


@pytest.mark.parametrize("ending", ["stop", "takeover"])
def test_a_state_that_may_be_frozen_is_not_sent(ending):
    cell = lagging(values={"guard.frozen_time": 60.0, "guard.following_time": 60.0}, lag=0.0)
    cell.follows, cell.policy.step = False, 0.02
    assert not any(tick.stop for tick in cell.run(25))
    ENDINGS[ending](cell)
    assert not holds(cell.run(5))


@pytest.mark.parametrize(("rig", "lag"), [("droid", 0.004), ("so101", 0.025)])
def test_an_arm_within_the_dead_band_keeps_its_target(rig, lag):
    cell = lagging(rig, lag=lag)
    cell.controller.stop()
    assert not holds(cell.run(5))


def test_a_dry_run_holds_nothing():
    cell = lagging(values={"dry_run": True})
    cell.controller.stop()
    assert not holds(cell.run(5))


@pytest.mark.parametrize("command", ["pose", "twist"])
def test_the_last_message_is_the_measured_pose_or_a_zero(command):
    cell = lagging(values={"arm.command.type": command})
    cell.follows, builder = False, MessageBuilder(cell.settings, messages.make)
    builder.commands(cell.tick())
    cell.state[0] += 1e-5
    cell.controller.stop()
    (last,) = builder.commands(cell.tick())
    if command == "pose":
        assert last.message.pose.position.x == pytest.approx(cell.state[0])
    else:
        assert last.message.twist.linear.x == 0


class SlowEncoder(Environment):
    def encode_task(self, text):
        if text == "juggle":
            raise PraxisError("no such task")
        self.future = Future()
        return self.future


def encoding_cell():
    cell = Cell(latency=0.1)
    cell.controller.configure(cell.settings, cell.inference, encoder := SlowEncoder())
    cell.controller.start()
    cell.run(8)
    cell.state[0] -= 0.05
    return cell, encoder


def test_the_arm_holds_while_a_new_task_is_encoded():
    cell, encoder = encoding_cell()
    cell.controller.request_change({"task": "second"}, cell.now)
    ticks = cell.run(40)
    assert ticks[0].hold is not None and not any(tick.action or tick.stop for tick in ticks)
    encoder.future.set_result(None)
    cell.controller.poll(cell.now)
    assert cell.run(5)[-1].action.values[6] == 1.0  # as the fake policy plays the second task


@pytest.mark.parametrize("values", [{"task": "juggle"}, {"task": "second", "seed": 3}, None])
def test_a_refused_task_stops_the_old_one(values):
    cell, encoder = encoding_cell()
    if values is None:
        cell.controller.request_change({"task": "second"}, cell.now)
        encoder.future.set_exception(PraxisError("too long"))
        cell.controller.poll(cell.now)
        with pytest.raises(PraxisError, match="too long"):
            cell.controller.request_start(Receipt(1), cell.now)
    else:
        with pytest.raises(PraxisError):
            cell.controller.request_change(values, cell.now)
    assert {tick.phase for tick in cell.run(10)} == {Phase.STOPPED}


def test_an_episode_ends_after_a_minute_by_default():
    cell = Cell()
    cell.controller.start()
    (stop,) = [tick.stop for tick in cell.run(15 * 60 + 2) if tick.stop]
    assert (stop.cause, stop.setting) == (Cause.TIME_LIMIT, "max_episode_time")
