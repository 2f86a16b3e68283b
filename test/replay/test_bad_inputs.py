"""Replay and the doctor stop for the same inputs as the node."""

import dataclasses
import sqlite3
from contextlib import closing

import numpy as np
import pytest
from support import bags, messages
from support.cell import Cell, cell_settings
from support.replay import actions_of, praxis, summary_of

from praxis_ros.recording import journal


def with_rival(topic, make):
    """From the 20th tick on, a second publisher's message comes just before each of the first's."""
    for time, name, message in bags.episode_messages(bags.made_up_rows(60)):
        if name == topic and time > bags.START_NS + 20 * 10**9 // 15:
            yield time, name, make(message, time)
        yield time, name, message


def other_joints(message, time):
    return bags.joint_state(message.name, [0.0] * 8, time)


def other_camera(message, time):
    return bags.image(message.data.reshape(18, 32, 3)[:9], time)


@pytest.mark.parametrize(
    ("topic", "make"), [("/joint_states", other_joints), ("/wrist/image_raw", other_camera)]
)
def test_a_second_publisher_is_detected_although_its_message_is_never_a_ticks_last(
    tmp_path, replay, capsys, topic, make
):
    bag = bags.write_bag(tmp_path / "bag", with_rival(topic, make))
    output = replay(bag)
    (stop,) = summary_of(output)["stops"]
    assert stop["cause"] == "implausible_state" and len(actions_of(output)) < 25
    capsys.readouterr()
    assert praxis("doctor", "--bag", bag, "--json", "--canvas", tmp_path / "canvas.png") == 1
    assert f"{topic}: two publishers take turns" in capsys.readouterr().out


@pytest.mark.parametrize("row", [90, 91])  # a joint message, and an image
def test_undecodable_bytes_are_bad_input(tmp_path, replay, capsys, row):
    bag = bags.write_bag(tmp_path / "bag", bags.episode_messages(bags.made_up_rows(60)), "sqlite3")
    with closing(sqlite3.connect(next(bag.glob("*.db3")))) as file, file:
        file.execute("UPDATE messages SET data = substr(data, 1, 40) WHERE id = ?", (row,))
    assert [stop["cause"] for stop in summary_of(replay(bag))["stops"]] == ["bad_input"]
    capsys.readouterr()
    assert praxis("doctor", "--bag", bag, "--json", "--canvas", tmp_path / "canvas.png") == 1
    assert "bytes are not a whole sensor_msgs" in capsys.readouterr().out


def test_a_recorded_tick_holds_all_that_the_guard_checked():
    cell = Cell(cell_settings("so101", {"cameras.wrist.use_stamps": False}))
    cell.state[1] = 95.0
    late = messages.image(1, np.zeros((2, 2, 3), np.uint8))
    tick = cell.tick((cell.sense() | {"/wrist/image_raw": late}).items())
    tick.reading = dataclasses.replace(tick.reading, frames={})
    text = journal.encode(journal.Entry(number=0, tick=tick))
    reading = journal.decode(text, journal.Entry).tick.reading
    (stop,) = cell.controller.input_guard.faults(tick.time, reading)
    assert stop == cell.controller.input_fault and "as if in degrees" in stop.text
