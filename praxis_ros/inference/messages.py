"""The messages between a client and a policy in another process, each one map of msgpack.

Calls take effect in the order sent, so the policy gives exactly the actions of a local one.
On the WebSocket, any change but a new field with a default needs a new version in `link`'s paths.
"""

from typing import Annotated

from msgspec import Meta, Struct, field

from praxis_ros.control import RATE_HZ, Request
from praxis_ros.control.scheduler import CHUNK_ROWS
from praxis_ros.inference.endpoint import Description
from praxis_ros.policy.tasks import Encoding, Task

MAX_QUEUED_TICKS = 48  # while the policy computes: twice what overlap can need
MAX_FAILURE_CHARACTERS = 4000

State = Annotated[list[float], Meta(max_length=64)]

# Both transports


class Begin(Struct, tag=True):
    number: int  # counts the client's episodes, so that a failure can name its own
    task: Task | None
    seed: int | None
    stride: Annotated[int, Meta(ge=1, le=CHUNK_ROWS)] = CHUNK_ROWS  # ticks between its requests


class Observe[Frames](Struct, tag=True):
    """One tick. Each transport has its own form of `Frames`."""

    frames: Frames = field(name="tiles")
    state: State
    ticks_left: Annotated[int, Meta(ge=0, le=1000)] | None


class Predict(Struct, tag=True):
    request: Request


class EarlyPredict(Struct):
    """A request with the state of its tick, sent before that tick's frames are compressed.

    The tick's `Observe` and the `Predict` still follow, so a server may ignore it.
    """

    request: Request
    state: State


class Answer(Struct, tag=True):
    request: Request
    rows: list[list[float]]
    seconds: float
    torch_loaded: bool


class Failed(Struct, tag=True):
    number: int  # of the episode's `Begin`; 0 if the load failed
    message: str

    def __post_init__(self) -> None:
        self.message = self.message[:MAX_FAILURE_CHARACTERS]


# The child process only


class FrameSlot(Struct):
    """Where a tick's frames are in shared memory."""

    index: int
    sizes: dict[str, tuple[int, int]]  # height and width by view


class Ready(Struct, tag=True):
    torch_loaded: bool
    tuning: dict[str, int]  # with any portable kernels that the load fell back to
    notices: list[str]


class Freed(Struct, tag=True):
    """The client may write to this slot again."""

    index: int


ToWorker = Begin | Observe[FrameSlot] | Predict
FromWorker = Answer | Failed | Ready | Freed

# The WebSocket only

Tiles = Annotated[list[bytes], Meta(max_length=8)]  # compressed, in the order of the views


class ServerLoad(Struct):
    """What decides whether a server admits one more robot."""

    strides: list[int]  # of the moving robots
    max_moving: int
    max_load: float
    chunk_seconds: float

    def needed_by(self, stride: int) -> float:
        """The part of the server's time that a robot with this stride needs."""
        return self.chunk_seconds * RATE_HZ / stride

    @property
    def used(self) -> float:
        return sum(map(self.needed_by, self.strides))

    def refusal(self, stride: int) -> str | None:
        """The first robot is always admitted: its own guard judges whether chunks are too slow."""
        if self.strides and (total := self.used + self.needed_by(stride)) > self.max_load:
            why = (
                f"at {1000 * self.chunk_seconds:.0f} ms a chunk, one more would take its load to "
                f"{total:.0%}, and the limit is {self.max_load:.0%} (--max-load)"
            )
        elif len(self.strides) >= self.max_moving:
            why = "--max-clients or its memory allows no more"
        else:
            return None
        return f"the server is full (moving robots: {len(self.strides)}): {why}"


class Ping(Struct, tag=True):
    """The server echoes it without waiting for the policy."""

    sent: float  # s, on the client's clock
    ends_episode: bool = False  # the robot has come to rest, so another may have its place
    load: ServerLoad | None = None  # in the echo, if the client is at rest
    early: EarlyPredict | None = None


class Described(Struct, tag=True):
    """The server's first message, repeated when tasks have been added."""

    description: Description


class Prepare(Struct, tag=True):
    """Asks the server to check a task, and to encode it if it is free text."""

    number: int
    text: str


class Accepted(Struct, tag=True):
    """The task is valid, and is being encoded."""

    number: int


class Prepared(Struct, tag=True):
    number: int
    encoding: Encoding | None = None
    refusal: str | None = None


ToServer = Begin | Observe[Tiles] | Predict | Ping | Prepare
FromServer = Answer | Failed | Ping | Described | Accepted | Prepared
