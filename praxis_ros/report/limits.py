"""How near a run came to each limit. Every value is one that the guard itself measured."""

from collections import Counter
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from praxis_ros.control import Tick
from praxis_ros.inputs.margins import Measure
from praxis_ros.settings import Settings
from praxis_ros.settings.declaration import JOINT_COMMANDS, NO_TABLE


class LimitKind(NamedTuple):
    label: str  # `{}` stands for the axis or joint
    unit: str
    group: str  # "target", "following" or "inputs"
    applies: str = "always"  # to what cell; see `Limits.not_checked`


# By the setting's name without its group, in the order of the report.
KINDS = {
    "max_speed": LimitKind("Target speed", "m/s", "target", "pose"),
    "max_turn_speed": LimitKind("Target turn speed", "rad/s", "target", "pose"),
    "max_joint_speed": LimitKind("Joint target speed", "rad/s", "target", "joints"),
    "workspace_min": LimitKind("Lowest {}", "m", "target", "pose"),
    "workspace_max": LimitKind("Highest {}", "m", "target", "pose"),
    "joint_min": LimitKind("Lowest {}", "rad", "target", "joints"),
    "joint_max": LimitKind("Highest {}", "rad", "target", "joints"),
    "max_table_depth": LimitKind("Aim below the table", "m", "target", "table"),
    "min_singular_value": LimitKind("Least singular value", "m/rad", "target", "solved"),
    "gripper": LimitKind("Gripper past its travel", "", "target"),
    "max_following_distance": LimitKind("Following distance", "m", "following", "pose"),
    "max_following_angle": LimitKind("Following angle", "rad", "following"),
    "following_time": LimitKind("Time too far behind", "s", "following"),
    "max_force": LimitKind("Force", "N", "following", "force"),
    "max_camera_age": LimitKind("Camera age", "s", "inputs"),
    "max_state_age": LimitKind("State age", "s", "inputs"),
    "frozen_time": LimitKind("Time unchanged", "s", "inputs"),
    "max_stamp_lead": LimitKind("Stamp ahead of the clock", "s", "inputs"),
    "jump_speed": LimitKind("Measured speed", "m/s", "inputs", "pose"),
    "jump_turn_speed": LimitKind("Measured turn speed", "rad/s", "inputs"),
    "joint_margin": LimitKind("Joint past its range", "rad", "inputs"),
    "heartbeat_timeout": LimitKind("Heartbeat silence", "s", "inputs", "heartbeat"),
    "max_tick_gap": LimitKind("Time between ticks", "s", "inputs"),
    "inference_timeout": LimitKind("Wait for a chunk", "s", "inputs"),
}


def key_of(measure: Measure) -> str:
    return measure.name.split(".")[1]


def share_used(measure: Measure) -> float:
    """The share of its margin that a value uses: 0 at rest or mid-range, 1 at the limit."""
    if measure.full_margin > 0:
        return max(1 - measure.margin / measure.full_margin, 0.0)
    return 1 - measure.margin if measure.exceeded else 0.0


def label_of(measure: Measure) -> str:
    group, key, *part = measure.name.split(".", 2)
    label = KINDS[key].label.format(*part)
    return label if group in ("guard", "arm") else f"{label} ({group})"


def amount(measure: Measure, value: float) -> str:
    """With the measure's unit. A small value keeps a digit, so that no excess reads as zero."""
    small = 0 < abs(value) < 5e-4 and value == measure.margin
    value = round(value, 9)
    digits = np.format_float_positional(value, 1 if small else 3, fractional=not small, trim="-")
    return f"{'0' if digits == '-0' else digits} {KINDS[key_of(measure)].unit}".strip()


@dataclass
class Worst:
    measure: Measure
    time: float  # s
    ticks_over: int = 0


class Limits:
    def __init__(self, settings: Settings) -> None:
        self.targets = 0  # how many the guard checked
        self.waived: Counter[str] = Counter()  # ticks at which it would have stopped, by cause
        self.first_waived = 0.0  # s
        self._settings = settings
        self._worst: dict[str, Worst] = {}

    def add(self, time: float, tick: Tick) -> None:
        if (findings := tick.findings) is None:
            return
        self.targets += findings.step is not None
        if findings.waived is not None:
            self.first_waived = self.first_waived if self.waived else time
            self.waived[str(findings.waived.cause)] += 1
        for measure in findings.measures:
            if (worst := self._worst.get(measure.name)) is None:
                worst = self._worst[measure.name] = Worst(measure, time)
            elif measure.margin < worst.measure.margin:
                worst.measure, worst.time = measure, time
            worst.ticks_over += measure.exceeded

    def limit(self, name: str) -> float | None:
        """The limit at the time of its worst value: a recording's may change between episodes."""
        return self._worst[name].measure.limit if name in self._worst else None

    def worst(self) -> list[Worst]:
        order = list(KINDS)
        return sorted(self._worst.values(), key=lambda worst: order.index(key_of(worst.measure)))

    def ranked(self) -> list[Worst]:
        """The worst first. Targets over a limit lead, since they may cause following errors."""

        def rank(worst: Worst) -> tuple[bool, float]:
            measure = worst.measure
            return measure.exceeded and KINDS[key_of(measure)].group == "target", share_used(
                measure
            )

        return sorted(self._worst.values(), key=rank, reverse=True)

    def not_checked(self) -> list[str]:
        """The limits of this rig that no tick was measured against."""
        arms, has_pose = self._settings.arms.values(), self._settings.rig.arms[0].pose is not None
        applies = {
            "always": True,
            "pose": has_pose,
            "joints": not has_pose,
            "solved": has_pose and any(arm.command.type in JOINT_COMMANDS for arm in arms),
            "table": any(arm.table_height > NO_TABLE for arm in arms),
            "force": any(arm.force_topic for arm in arms),
            "heartbeat": bool(self._settings.guard.heartbeat_topics),
        }
        done = {key_of(worst.measure) for worst in self._worst.values()}
        return [key for key, kind in KINDS.items() if applies[kind.applies] and key not in done]

    def summary(self) -> dict[str, Any]:
        limits = [
            {
                "name": worst.measure.name,
                "limit": worst.measure.limit,
                "worst": worst.measure.value,
                "exceeded": worst.measure.exceeded,
                "margin": worst.measure.margin,
                "unit": KINDS[key_of(worst.measure)].unit,
                "subject": worst.measure.subject,
                "elapsed_s": round(worst.time, 3),
                "ticks_over": worst.ticks_over,
            }
            for worst in self.worst()
        ]
        return {
            "limits": limits,
            "limits_not_checked": self.not_checked(),
            "would_stop_counts": dict(self.waived),
        }
