"""What the inputs hold at one tick, as plain data. The guard decides what stops the arm."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from praxis_ros.inputs.faults import InputFault
from praxis_ros.inputs.images import Frame
from praxis_ros.inputs.margins import Measure

SECOND = 1_000_000_000  # every time is a whole number of nanoseconds
OTHER_CLOCK = 30 * SECOND  # a stamp that is older than this comes from a different clock

Values = NDArray[np.float64]


class Stream(NamedTuple):
    """The timing of one input's newest message. Recordings store the fields by position."""

    name: str  # for people: the topic, with the joint or frame if this is only part of it
    is_camera: bool
    stamp: int | None  # None: nothing has arrived
    arrival: int = 0
    still_for: int = 0  # cameras: how long the pixels have been identical
    view: str = ""  # cameras
    use_stamps: bool = True  # cameras: `cameras.<view>.use_stamps`
    topics: tuple[str, ...] = ()  # resolved; several if a missing joint could come on any of them
    is_force: bool = False
    is_gripper: bool = False  # nothing else is read from it
    group: str = ""  # the arm that it is read for. Empty for TF, whose links arms may share


class Damaged(NamedTuple):
    """Replaces a message that could not be deserialised as its topic's type."""

    type: str


class OtherPublisher:
    """Precedes an image whose sequence number shows that its publisher has changed."""


@dataclass(frozen=True, slots=True)
class Reading:
    """Recordings store the fields by name. Those before 0.2 hold some faults as plain text."""

    frames: dict[str, Frame]  # by view; complete unless a stream is missing or there is a problem
    state: Values | None  # the rig's values; likewise
    streams: tuple[Stream, ...]
    problem: InputFault | str | None = None  # why a message that did arrive cannot be used
    stop_requested: bool = False
    joint_limits: Values | None = None  # (2, values) from a URDF; infinite where there is none
    stop_reason: InputFault | str | None = None  # with `stop_requested`
    more_problems: tuple[InputFault | str, ...] = ()  # of other inputs
    doubts: tuple[InputFault, ...] = ()  # implausible values; the guard's switches filter them
    # For each arm, if any has a URDF: its text or "", and a pose rig's joints.
    urdfs: tuple[str, ...] = field(default=(), kw_only=True)
    joints: tuple[Values | None, ...] = field(default=(), kw_only=True)
    measures: tuple[Measure, ...] = ()  # of the plausibility checks and the heartbeat timeout
    # For each arm, how long its pose or joints have been identical under new stamps. Until their
    # first change this counts from time zero. Always zero for coarse encoders, which have no noise.
    unchanged_for: tuple[int, ...] = ()
    forces: dict[str, Values] = field(default_factory=dict)  # N, by arm with a `force_topic`
    # If `state` is None or not finite: the values of the arms that were read, and NaN for the rest.
    partial_state: Values | None = None

    @property
    def known_state(self) -> Values | None:
        """For a hold, which one arm can be sent although the other's state is missing."""
        is_whole = self.state is not None and np.isfinite(self.state).all()
        return self.state if is_whole else self.partial_state
