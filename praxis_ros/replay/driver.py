"""Drives the node's `Controller` from recorded ticks."""

import math
from collections.abc import Iterable, Iterator

from praxis_ros.control import (
    Controller,
    Phase,
    Tick,
)
from praxis_ros.control.events import Findings
from praxis_ros.inputs.margins import MarginTracker
from praxis_ros.replay.sources import TickInput


def run_freely(
    controller: Controller, tick_inputs: Iterable[TickInput], latency: float
) -> Iterator[Tick]:
    """Start, and after every stop start again as soon as the inputs allow."""
    instant = latency == 0 and controller.settings.schedule.mode == "synchronous"
    for now, reading, calls in tick_inputs:
        for call in calls:
            call.apply(controller)
        if not (reading.stop_requested and controller.phase is Phase.STOPPED):
            controller.start(math.inf)
        tick = controller.tick(now, reading)
        if instant and tick.request is not None:
            # The answer is there at once, so row 0 belongs to this same tick, as in LeRobot.
            asked, tick = tick, controller.tick(now, reading)
            tick.request, tick.observed, tick.stop = asked.request, True, tick.stop or asked.stop
            tick.missed, tick.lateness, tick.begins = asked.missed, asked.lateness, asked.begins
            tick.findings = _both(asked.findings, tick.findings)
        yield tick


def _both(first: Findings | None, second: Findings | None) -> Findings | None:
    if first is None or second is None:
        return first or second
    margins = MarginTracker()
    for measure in first.measures + second.measures:
        margins.keep(measure)
    return Findings(margins.take(), second.step or first.step, first.waived or second.waived)
