"""Every comparison with a limit is recorded here, so a report shows what the guard measured."""

import math
from typing import NamedTuple


class Measure(NamedTuple):
    name: str  # the limit's setting; for one in a list, with its axis or joint: `arm.joint_min.a`
    value: float  # in the setting's unit
    limit: float
    subject: str = ""  # the arm, joint or input that was measured
    is_lower: bool = False
    full_margin: float = (
        0.0  # the largest possible margin: from zero, or from the middle of a range
    )

    @property
    def margin(self) -> float:
        return self.value - self.limit if self.is_lower else self.limit - self.value

    @property
    def exceeded(self) -> bool:
        return self.margin < 0


class MarginTracker:
    """Keeps the measure with the least margin for each limit."""

    def __init__(self) -> None:
        self._tightest: dict[str, Measure] = {}

    def above(self, name: str, value: float, limit: float, subject: str = "") -> bool:
        self.keep(Measure(name, value, limit, subject, False, limit))
        return value > limit

    def outside(self, names: tuple[str, str], value: float, low: float, high: float) -> bool:
        full_margin = (high - low) / 2 if math.isfinite(high - low) else 0.0
        self.keep(Measure(names[0], value, low, "", True, full_margin))
        self.keep(Measure(names[1], value, high, "", False, full_margin))
        return value < low or value > high

    def keep(self, measure: Measure) -> None:
        margin, before = measure.margin, self._tightest.get(measure.name)
        if math.isfinite(margin) and (before is None or margin < before.margin):
            self._tightest[measure.name] = measure

    def take(self) -> tuple[Measure, ...]:
        """What was measured since the last call."""
        measures, self._tightest = self._tightest, {}
        return tuple(measures.values())
