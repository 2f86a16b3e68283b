"""The guard's check on the force at each wrist. It stops the arm, and does not make it yield."""

import math

from praxis_ros.control.events import Cause, Stop
from praxis_ros.inputs import Reading, Values
from praxis_ros.inputs.margins import MarginTracker

# As shares of the limit: a contact has ended below the first, and may grow by the second.
RELEASED, GROWTH = 0.25, 0.1


class ContactGuard:
    """It outlives episodes and settings: an arm that a contact stopped presses at the next start.

    Taring there would allow twice the force, and take leaving the contact for a new one. So the
    old zero stays, and the force may only fall until it is within the limit.
    """

    def __init__(self, limit: float, margins: MarginTracker) -> None:
        self.limit, self._margins = limit, margins
        self._zeros: dict[str, Values] = {}  # by arm
        self._pressing: dict[str, float] = {}  # the least force since the start, N

    def tare(self, reading: Reading) -> None:
        for group, force in reading.forces.items():
            left = math.dist(force, self._zeros.get(group, force))
            if group in self._pressing and left > RELEASED * self.limit:
                self._pressing[group] = left
            else:
                self._zeros[group] = force
                self._pressing.pop(group, None)

    def check(self, reading: Reading) -> Stop | None:
        stop, setting = None, "guard.max_force"
        for group, measured in reading.forces.items():
            force, least = math.dist(measured, self._zeros[group]), self._pressing.get(group, 0.0)
            limit = max(self.limit, least + GROWTH * self.limit)
            is_over = self._margins.above(setting, force, limit, group)
            if is_over or group in self._pressing:
                self._pressing[group] = min(force, least)
            if is_over:
                text = f"the {group} feels a force of {force:.0f} N ({setting} is {self.limit:g})"
                fix = "Move it off what it touches. The weight of an object in its grip counts too"
                stop = stop or Stop(Cause.CONTACT, text, setting=setting, fix=fix)
        return stop
