"""What the controller reports, as plain data."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, Literal

import msgspec

from praxis_ros.control.inference import Request, Result
from praxis_ros.errors import with_fix
from praxis_ros.inputs import Reading, Values
from praxis_ros.inputs.faults import InputFault
from praxis_ros.inputs.margins import Measure
from praxis_ros.motion.planner import Setpoint
from praxis_ros.policy.tasks import Encoding


class Phase(StrEnum):
    UNCONFIGURED = "unconfigured"
    STOPPED = "stopped"
    STARTING = "starting"  # asked to start, and waiting for good inputs
    WAITING = "waiting"  # for a chunk
    MOVING = "moving"
    TAKEN_OVER = "taken_over"  # the episode goes on, and a person has the arm
    HOMING = "homing"

    @property
    def plays(self) -> bool:
        """Whether the arm is ours to command."""
        return self in (Phase.WAITING, Phase.MOVING, Phase.HOMING)


class Permit(StrEnum):
    """Whether the arm may move. Nothing but a start leads out of `NONE`."""

    NONE = "none"
    GRANTED = "granted"
    AFTER_REWIND = "after_rewind"  # `restart_on_rewind`: the guard ended this pass of a loop


class Cause(StrEnum):
    REQUESTED = "requested"
    CANCELLED = "cancelled"
    TIME_LIMIT = "time_limit"
    JUDGED = "judged"
    AT_REST = "at_rest"
    HOMED = "homed"
    STOP_TOPIC = "stop_topic"
    MISSING_INPUT = "missing_input"
    STALE_INPUT = "stale_input"
    FROZEN_INPUT = "frozen_input"
    BAD_INPUT = "bad_input"
    IMPLAUSIBLE_STATE = "implausible_state"
    CLOCK_JUMP = "clock_jump"
    OTHER_CLOCK = "other_clock"
    NOT_FINITE = "not_finite"
    WORKSPACE = "workspace"
    JOINT_LIMIT = "joint_limit"
    UNREACHABLE = "unreachable"
    SINGULARITY = "singularity"
    COLLISION = "collision"
    SPEED = "speed"
    NOT_FOLLOWING = "not_following"
    CONTACT = "contact"
    OTHER_COMMANDER = "other_commander"
    NO_LISTENER = "no_listener"
    BAD_SETUP = "bad_setup"
    NOT_READY = "not_ready"  # only delays a start or a hand-back, and ends nothing
    INFERENCE_FAILED = "inference_failed"
    INFERENCE_TIMEOUT = "inference_timeout"
    LINK_LOST = "link_lost"

    @property
    def is_fault(self) -> bool:
        """False for the ends that somebody asked for."""
        asked = Cause.REQUESTED, Cause.CANCELLED, Cause.JUDGED
        return self not in (*asked, Cause.TIME_LIMIT, Cause.AT_REST, Cause.HOMED)


@dataclass(frozen=True, slots=True)
class Stop:
    cause: Cause
    message: str  # what is wrong. For people only: code reads the other fields
    sources: tuple[str, ...] = ()  # the input topics at fault, resolved
    setting: str = ""  # the parameter that holds the limit or turns the check off
    fix: str = ""  # what the user can do about it

    @classmethod
    def of(cls, cause: Cause, fault: InputFault | str) -> "Stop":
        if isinstance(fault, str):
            return cls(cause, fault)
        return cls(cause, fault.message, fault.sources, fault.setting, fault.fix)

    @property
    def text(self) -> str:
        """What to show a person, where the cause is shown separately."""
        return with_fix(self.message, self.fix)

    def __str__(self) -> str:
        return f"{self.cause}: {self.text}"


class Event(msgspec.Struct, frozen=True, omit_defaults=True):
    """A change of the controller's state between two ticks. Recordings store these fields."""

    name: Literal[
        "start",
        "home",
        "stop",
        "cancel",
        "finish",
        "reset",
        "set_task",
        "set",
        "take_over",
        "hand_back",
        "mark",
    ]
    argument: str = ""  # the wait in seconds, the reason, the task, or "success" or "failure"
    encoding: Encoding | None = None  # of a task in free text
    seed: int | None = None  # of a start
    time_limit: float | None = None  # of a start, s
    settings: dict[str, Any] = {}  # to set, by dotted name
    episode: int = 0  # to mark
    grips: tuple[float, ...] = ()  # of a home: the closure that each arm's gripper keeps


@dataclass(frozen=True, slots=True)
class Action:
    values: Values  # one row of the rig's values
    chunk: int  # within the episode
    row: int


@dataclass(slots=True)
class Progress:
    """How an episode is going, or how it went."""

    episode: int
    task: str  # empty for the bundle's first
    seed: int | None  # None: the bundle's, which this controller was not told
    start: int  # ns
    time_limit: float  # s
    duration: float = 0.0  # s, up to its last tick
    person_duration: float = 0.0  # the part of that in which a person had the arm
    stop: Stop | None = None  # what ended it
    success: bool | None = None  # its mark


@dataclass(slots=True)
class Findings:
    """What the guard measured at one tick of an episode. A recording does not keep them."""

    measures: tuple[Measure, ...] = ()  # the tightest for each limit
    step: tuple[Values, Values] | None = None  # from the last target or the arm, to the one judged
    waived: Stop | None = None  # what would have stopped the arm, had limits been enforced


@dataclass(slots=True)
class Tick:
    time: int  # ns
    reading: Reading
    missed: int = 0  # ticks that should have come since the last one
    lateness: int = 0  # ns
    episode: int = 0  # counts from 1
    phase: Phase = Phase.STOPPED  # after this tick
    observed: bool = False  # the reading went into the policy's history
    request: Request | None = None  # sent at this tick
    result: Result | None = None  # what inference answered at this tick, used or not
    failure: str | None = None  # or how it failed
    plan: Values | None = None  # when a chunk was taken: the rows to play from this tick on
    action: Action | None = None  # has passed the guard
    is_homing: bool = False  # the action leads home, and is not the policy's
    setpoint: Setpoint | None = None  # what is sent, where that is not the action or the hold
    hold: Values | None = None  # a last target, sent as play ends, that keeps the arm where it is
    untrusted_arms: set[str] = field(default_factory=set)  # by group; they are sent no hold
    stop: Stop | None = None  # happened at this tick or since the last one
    note: str | None = None  # why overlap has just fallen back to synchronous play
    veto: Stop | None = None  # what stood against moving, besides a fault of the inputs
    findings: Findings | None = None
    begins: bool = False  # the first tick of its episode
    seed: int | None = None  # the episode's; its chunk k draws noise from seed + k
    taken_over: bool = False  # a person has the arm, within an episode or not
    command: Values | None = None  # that person's newest command, as a row
    changes: dict[str, Any] = field(default_factory=dict)  # settings that hold from this tick on

    @property
    def sent(self) -> Values | None:
        """The row that is commanded at this tick, unless this is a dry run."""
        if self.setpoint is not None:
            return self.setpoint.row
        return self.action.values if self.action else self.hold
