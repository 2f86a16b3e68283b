"""What the inputs hold at one tick, as plain data. Judging it is the guard's job."""

from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from praxis_ros.inputs.images import Frame
from praxis_ros.inputs.margins import Measure

SECOND = 1_000_000_000  # every time is a whole number of nanoseconds
OTHER_CLOCK = 30 * SECOND  # no transport is this slow: such a stamp is from another clock

Values = NDArray[np.float64]


class Stream(NamedTuple):
    """The message of one input that a reading was made from."""

    name: str  # the topic, and for a part of one the joint or frame
    is_camera: bool
    stamp: int | None  # None: nothing has arrived
    arrival: int = 0
    still_for: int = 0  # cameras: how long the pixels have been identical
    view: str = ""  # cameras
    use_stamps: bool = True  # as far as this input's own setting goes


class Check(StrEnum):
    RANGE = "range"
    JUMP = "jump"
    RIVALS = "rivals"  # two publishers take turns
    GRIPPER_RIVALS = "gripper_rivals"
    SOURCES = "sources"  # two sources of the same thing disagree


class Doubt(NamedTuple):
    """A reason why a whole and fresh input cannot be true."""

    check: Check
    source: str  # the arm's group of settings, or the camera's view
    message: str


class Damaged(NamedTuple):
    """Takes the place of a message whose bytes are not of its topic's type."""

    type: str


class OtherPublisher:
    """Comes before an image that the middleware numbers as not from the last one's publisher."""


@dataclass(frozen=True, slots=True)
class Reading:
    frames: dict[str, Frame]  # by view; complete unless a stream is missing or there is a problem
    state: Values | None  # the rig's values; likewise
    streams: tuple[Stream, ...]
    problem: str | None = None  # why a message that did arrive cannot be used
    stop_requested: bool = False
    joint_limits: Values | None = None  # (2, values) from a URDF; infinite where there is none
    stop_reason: str | None = None  # with `stop_requested`
    more_problems: tuple[str, ...] = ()  # of other inputs
    doubts: tuple[Doubt, ...] = ()
    measures: tuple[Measure, ...] = ()  # that the doubts and a silent heartbeat were judged by
