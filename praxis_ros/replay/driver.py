"""Drives the controller from a bag's ticks, in place of an operator."""

import math
from collections.abc import Iterable, Iterator

from praxis_ros.control import Controller, Phase, Tick
from praxis_ros.replay.sources import TickInput


def run_freely(controller: Controller, tick_inputs: Iterable[TickInput]) -> Iterator[Tick]:
    """Start, and after every stop start again as soon as the inputs and the start rules allow."""
    for now, reading, events in tick_inputs:
        for event in events:
            controller.apply(event)
        is_blocked = controller.phase is Phase.STOPPED and (
            reading.stop_requested
            or (controller.last_stop is not None and controller.position_blockers(reading))
        )
        if not is_blocked:
            controller.start(math.inf)
        yield controller.tick(now, reading)
