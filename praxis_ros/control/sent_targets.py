"""Tells an arm that obeys very fast, as a simulator's may, from a state that jumps."""

import dataclasses
import itertools
from collections import deque

import numpy as np

from praxis_ros.control.motion_guard import place_of, separation
from praxis_ros.inputs import SECOND, Reading, Values
from praxis_ros.inputs.duplicate_publishers import WINDOW
from praxis_ros.inputs.joints import RIVAL_CLOSURE
from praxis_ros.inputs.reading import Check, Doubt
from praxis_ros.settings import Settings

OBEYED_WITHIN = SECOND // 2
METRES_A_RADIAN = 0.3
TOWARDS = 0.8  # of a step must bring the arm nearer to the target


class SentTargets:
    def __init__(self, settings: Settings) -> None:
        self._layouts = dict(zip(settings.arms, settings.rig.arms, strict=True))
        self._sent: deque[tuple[int, Values]] = deque(maxlen=64)
        self._states: deque[Values] = deque(maxlen=2)

    def add(self, now: int, row: Values) -> None:
        self._sent.append((now, row))

    def drop_explained_faults(self, now: int, reading: Reading) -> Reading:
        """The reading without the doubts that our own targets explain. Call it at every tick."""
        state = reading.state
        is_new = not self._states or state is not self._states[-1]
        if state is not None and is_new and np.isfinite(state).all():
            self._states.append(state)
        if not reading.doubts:
            return reading
        doubts = tuple(doubt for doubt in reading.doubts if not self._explains(now, doubt))
        return dataclasses.replace(reading, doubts=doubts)

    def _explains(self, now: int, doubt: Doubt) -> bool:
        if doubt.check is Check.GRIPPER_RIVALS:
            column = self._layouts[doubt.source].gripper
            closures = [row[column] for row in self._since(now, 2 * WINDOW + OBEYED_WITHIN)]
            return sum(abs(a - b) > RIVAL_CLOSURE for a, b in itertools.pairwise(closures)) > 2
        if doubt.check is not Check.JUMP or len(self._states) < 2:
            return False
        layout = self._layouts[doubt.source]

        def length(one: Values, other: Values) -> float:
            distance, angle = separation(place_of(layout, one), place_of(layout, other))
            return distance + METRES_A_RADIAN * angle

        before, after = self._states
        return any(
            length(before, row) - length(after, row) > TOWARDS * length(before, after)
            for row in self._since(now, OBEYED_WITHIN)
        )

    def _since(self, now: int, span: int) -> list[Values]:
        return [row for time, row in self._sent if 0 <= now - time <= span]
