"""The stop topics' rules. `test/control/test_orders.py` tries them in random orders."""

from support.cell import Cell, cell_settings

from praxis_ros.control import Cause
from praxis_ros.inputs.reading import Damaged
from praxis_ros.inputs.stops import StopMessage, WrongType

TOPIC = "/praxis/stop_request"


def tick(cell, *messages):
    cell.tick([*cell.sense().items(), *((TOPIC, message) for message in messages)])
    fault = cell.controller.input_fault
    return fault and fault.cause


def test_a_true_latches_until_its_publisher_sends_false_or_leaves():
    cell = Cell()
    assert tick(cell, StopMessage(True, "door"), StopMessage(True, "tool")) is Cause.STOP_TOPIC
    assert tick(cell, StopMessage(False, "pedal", lambda key: key == "tool")) is Cause.STOP_TOPIC
    assert tick(cell, StopMessage(False, "door")) is None


def test_a_damaged_message_latches_whatever_the_settings():
    cell = Cell(cell_settings(values={"guard.check_damage": False}))
    assert tick(cell, Damaged("std_msgs/msg/Bool")) is tick(cell) is Cause.STOP_TOPIC
    assert tick(cell, StopMessage(False)) is None


def test_no_false_releases_a_publisher_of_the_wrong_type():
    cell = Cell()
    assert tick(cell, WrongType("std_msgs/msg/Empty")) is Cause.STOP_TOPIC
    assert tick(cell, StopMessage(False, "pedal", lambda _: True)) is Cause.STOP_TOPIC
    assert tick(cell, WrongType()) is None
    assert tick(cell, WrongType("std_msgs/msg/Empty"), WrongType()) is Cause.STOP_TOPIC


def test_a_heartbeat_is_missing_at_first_and_later_stops_the_arm_on_timeout():
    cell = Cell(cell_settings(values={"guard.heartbeat_topics": ["~/stop_request"]}))
    beat = StopMessage(False, "pedal")
    assert tick(cell) is Cause.MISSING_INPUT
    assert tick(cell, beat, StopMessage(False, "sent once by hand")) is None
    assert [tick(cell, beat) for _ in range(20)] == [None] * 20
    assert [tick(cell) for _ in range(9)] == [None] * 7 + [Cause.STOP_TOPIC] * 2
    assert "heartbeat_timeout" in cell.controller.input_fault.message
    assert tick(cell, beat) is None


def test_a_heartbeat_that_comes_back_for_one_message_is_still_monitored():
    cell = Cell(cell_settings(values={"guard.heartbeat_topics": ["~/stop_request"]}))
    steady, faulty = StopMessage(False, "steady"), StopMessage(False, "faulty")
    tick(cell, steady, faulty)
    for _ in range(2):
        assert tick(cell, steady, faulty) is None
        assert [tick(cell, steady) for _ in range(9)][-1] is Cause.STOP_TOPIC
