"""The records of a run and of each of its ticks, in a recording and in replay's `outputs.mcap`.

Both are JSON inside `std_msgs/String`, so that every tool that reads bags can show them.
"""

import dataclasses
import math
from typing import Any, Literal

import msgspec
import numpy as np

from praxis_ros import __version__
from praxis_ros.bundle.manifest import PolicySettings
from praxis_ros.control import Tick
from praxis_ros.control.events import Event
from praxis_ros.inference.endpoint import Description
from praxis_ros.machine import processor_name
from praxis_ros.settings import Settings, flatten

# Format 2 is one file, has its commands on the real topics, and lacks holds and a shutdown's stop.
# Format 1 also lacks takeovers, marks, time limits and changes of settings.
FORMAT_VERSION = 3
RUN_TOPIC, TICK_TOPIC, CANVAS_TOPIC = "/praxis/run", "/praxis/tick", "/praxis/canvas/compressed"
MARKERS_TOPIC = "/praxis/markers"
# Before the name of each topic that the node publishes, so that playing the file moves no robot.
RECORDED_PREFIX = "/praxis/recorded"

# "new": a canvas comes just before this record. "same": the last canvas again. "none": the tick
# needed no frames. "lost": it needed them, but the recorder dropped them.
Frames = Literal["new", "same", "none", "lost"]


class Run(msgspec.Struct, kw_only=True):
    """The header: the first message of the first file."""

    format_version: int = FORMAT_VERSION
    # Of the node, and of the machine that ran the policy. Empty in recordings of 0.1.0.
    praxis_ros_version: str = ""
    processor: str = ""
    policy_version: str = ""
    policy_processor: str = ""
    has_frames: bool
    bundle_digest: str
    tuning: dict[str, int] = {}  # the variants of the bundle's operations, where not the default
    base_digest: str = ""  # unchanged by `praxis add-task`; early recordings lack it
    backend: str
    precision: str
    notices: list[str]
    task: str  # at the start
    first_task: str  # the bundle's first task, which an empty `task` selects
    seed: int  # of the first episode, whose chunk k draws its noise from seed + k
    episodes_before: int = 0  # how many the node ran before this recording began
    policy: PolicySettings
    settings: dict[str, Any]

    @classmethod
    def of(cls, settings: Settings, description: Description, *, has_frames: bool) -> "Run":
        return cls(
            praxis_ros_version=__version__,
            processor=processor_name(),
            policy_version=description.version,
            policy_processor=description.processor,
            has_frames=has_frames,
            bundle_digest=description.digest,
            tuning=description.tuning,
            base_digest=description.base_digest,
            backend=description.backend,
            precision=description.precision,
            notices=description.notices,
            task=description.task(settings.task),
            first_task=description.task(),
            seed=description.policy.seed if settings.seed < 0 else settings.seed,
            policy=description.policy,
            settings=flatten(settings),
        )

    def ran(self, description: Description) -> bool:
        """Whether this is the recorded bundle, with or without tasks that were added since."""
        digests = (description.digest, *description.lineage)
        return self.base_digest == description.base_digest or self.bundle_digest in digests

    def same_platform(self, description: Description) -> bool:
        """Whether the processors and the versions of praxis_ros are the recorded ones."""
        then = (self.praxis_ros_version, self.processor, self.policy_version, self.policy_processor)
        now = (__version__, processor_name(), description.version, description.processor)
        return all(then) and then == now

    def entry(self, number: int, tick: Tick, task: str) -> "Entry":
        """The record of a tick, without its frames. `task` is the controller's current task."""
        reading = dataclasses.replace(tick.reading, frames={})
        entry = Entry(number=number, tick=dataclasses.replace(tick, reading=reading, findings=None))
        if tick.begins or tick.request is not None:
            seed = self.seed if tick.seed is None else tick.seed
            entry.task = task or self.first_task
            entry.seed = seed + (tick.request.chunk if tick.request else 0)
        return entry


class Entry(msgspec.Struct, kw_only=True, omit_defaults=True):
    """One tick."""

    number: int  # from 0, to detect missing ticks in a damaged file
    tick: Tick
    calls: tuple[Event, ...] = ()  # since the tick before
    frames: Frames = "none"
    task: str | None = None  # at an episode's first tick, and with each request
    seed: int | None = None  # of that episode, or of that request's noise
    ends_file: bool = False  # the recording goes on in a further file


def encode(record: Run | Entry) -> str:
    return msgspec.json.encode(record, enc_hook=_from_array).decode()


def decode[Record](text: str, kind: type[Record]) -> Record:
    return msgspec.json.decode(text, type=kind, dec_hook=_to_array)


def _from_array(array: np.ndarray | np.generic) -> Any:
    """JSON has no NaN or infinity, so those are written as text."""
    if np.isfinite(array).all():
        return array.tolist()
    if array.ndim > 1:
        return [_from_array(row) for row in np.asarray(array)]
    return [value if math.isfinite(value) else str(value) for value in np.ravel(array).tolist()]


def _to_array(_: type, values: Any) -> np.ndarray:
    return np.array(values, np.float64)
