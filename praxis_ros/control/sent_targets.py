"""Drops jump faults that our own commands caused. A simulated arm can follow them instantly."""

import dataclasses
import itertools
from collections import deque

import numpy as np

from praxis_ros.control.motion_guard import position_of, separation
from praxis_ros.inputs import SECOND, Reading, Values
from praxis_ros.inputs.duplicate_publishers import WINDOW
from praxis_ros.inputs.faults import InputCheck, InputFault
from praxis_ros.inputs.joints import DUPLICATE_CLOSURE
from praxis_ros.settings import Settings

MAX_RESPONSE_TIME = SECOND // 2
METRES_PER_RADIAN = 0.3  # to add an angle to a distance
TOWARDS_TARGET = 0.8  # the fraction of a step that must bring the arm nearer to a target


class SentTargets:
    def __init__(self, settings: Settings) -> None:
        self._layouts = dict(zip(settings.arms, settings.rig.arms, strict=True))
        self._sent: deque[tuple[int, Values]] = deque(maxlen=64)
        self._states: deque[Values] = deque(maxlen=2)

    def add(self, now: int, row: Values) -> None:
        self._sent.append((now, row))

    def drop_explained_faults(self, now: int, reading: Reading) -> Reading:
        """The reading without the faults that our own targets explain. Call it at every tick."""
        state = reading.state
        is_new = not self._states or state is not self._states[-1]
        if state is not None and is_new and np.isfinite(state).all():
            self._states.append(state)
        # A partial state is not in `_states`, so an earlier step would be taken for its jump.
        if not reading.doubts or reading.partial_state is not None:
            return reading
        faults = tuple(fault for fault in reading.doubts if not self._explains(now, fault))
        return dataclasses.replace(reading, doubts=faults)

    def _explains(self, now: int, fault: InputFault) -> bool:
        if fault.check is InputCheck.DUPLICATE_GRIPPER_PUBLISHER:
            column = self._layouts[fault.group].gripper
            closures = [row[column] for row in self._since(now, 2 * WINDOW + MAX_RESPONSE_TIME)]
            return sum(abs(a - b) > DUPLICATE_CLOSURE for a, b in itertools.pairwise(closures)) > 2
        if fault.check is not InputCheck.JUMP or len(self._states) < 2:
            return False
        layout = self._layouts[fault.group]

        def length(one: Values, other: Values) -> float:
            distance, angle = separation(position_of(layout, one), position_of(layout, other))
            return distance + METRES_PER_RADIAN * angle

        before, after = self._states
        return any(
            length(before, row) - length(after, row) > TOWARDS_TARGET * length(before, after)
            for row in self._since(now, MAX_RESPONSE_TIME)
        )

    def _since(self, now: int, span: int) -> list[Values]:
        return [row for time, row in self._sent if 0 <= now - time <= span]
