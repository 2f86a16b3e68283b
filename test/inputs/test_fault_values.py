"""A fault names its topics and its setting in fields, and no code reads its wording."""

import ast
import re
from pathlib import Path

import msgspec
from support.false_inputs import FalseInputs
from support.faults import Run

from praxis_ros.control import Cause, Stop
from praxis_ros.control.input_guard import InputGuard
from praxis_ros.inputs import Reading
from praxis_ros.recording import journal
from praxis_ros.settings import flatten, make_settings

ROOT = Path(__file__).parents[2]
INPUT_CAUSES = {
    *(Cause.STOP_TOPIC, Cause.MISSING_INPUT, Cause.STALE_INPUT, Cause.BAD_INPUT),
    *(Cause.IMPLAUSIBLE_STATE, Cause.OTHER_CLOCK),
}
CAUSES_WITH_SETTING = {
    *(Cause.STOP_TOPIC, Cause.STALE_INPUT, Cause.FROZEN_INPUT, Cause.IMPLAUSIBLE_STATE),
    *(Cause.OTHER_CLOCK, Cause.CLOCK_JUMP, Cause.WORKSPACE, Cause.SPEED, Cause.NOT_FOLLOWING),
}
PARSING_METHODS = {
    *("startswith", "endswith", "split", "rsplit", "partition", "rpartition", "replace"),
    *("removeprefix", "removesuffix", "find", "index", "search", "match", "fullmatch", "findall"),
}


def test_every_fault_names_its_topics_and_its_setting():
    causes = set()
    for run in (*map(Run, range(500)), *map(FalseInputs, range(100))):
        run.play()
        names = flatten(run.controller.settings)
        for stop in filter(None, (run.controller.last_stop, run.controller.input_fault)):
            causes.add(stop.cause)
            assert set(stop.sources) <= set(run.inputs.topics), stop
            assert stop.sources or stop.cause not in INPUT_CAUSES, stop
            assert stop.setting in names or not stop.setting, stop
            assert stop.setting or stop.cause not in CAUSES_WITH_SETTING, stop
    assert causes >= INPUT_CAUSES | CAUSES_WITH_SETTING


def parses_a_message(node):
    """A string method, a regular expression or `in`, applied to a `.message` or a stop's text."""
    if isinstance(node, ast.Call) and getattr(node.func, "attr", "") in PARSING_METHODS:
        operands = [node.func.value, *node.args]
    elif isinstance(node, ast.Compare) and isinstance(node.ops[0], ast.In | ast.NotIn):
        operands = node.comparators
    else:
        return False
    wording = r"\b(message|fix|(stop|fault)\.text|str\((stop|fault|failure)\))$"
    return any(re.search(wording, ast.unparse(operand)) for operand in operands)


def test_no_code_parses_a_message():
    for code in ("stop.message.partition(':')", "'TF' in stop.text", "WORD.findall(str(stop))"):
        assert parses_a_message(ast.parse(code, mode="eval").body)
    found = [
        f"{path.relative_to(ROOT)}:{node.lineno}"
        for package in ("praxis_ros", "export_tools")
        for path in (ROOT / package).rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if parses_a_message(node)
    ]
    assert not found


def test_the_text_is_the_message_and_then_the_fix():
    stop = Stop(Cause.BAD_INPUT, "/image: it is empty", fix="Check the driver")
    assert str(stop) == "bad_input: /image: it is empty. Check the driver"
    assert Stop(Cause.BAD_INPUT, "/image: it is empty").text == "/image: it is empty"


def test_a_reading_from_before_these_fields_gives_the_same_stops():
    stored = {
        "frames": {},
        "state": None,
        "streams": [["/joint_states", False, None, 0, 0, "", True]],
        "problem": "/a: broken. Mend it",
        "stop_requested": True,
        "stop_reason": "/stop is true",
        "more_problems": ["/b: broken"],
        "doubts": [["rivals", "arm", "/c: two publishers"]],
    }
    reading = journal.decode(msgspec.json.encode(stored).decode(), Reading)
    assert list(map(str, InputGuard(make_settings().guard).faults(0, reading))) == [
        "stop_topic: /stop is true",
        "bad_input: /a: broken. Mend it",
        "bad_input: /b: broken",
        "missing_input: nothing has arrived for /joint_states",
        "implausible_state: /c: two publishers",
    ]
