"""The messages between a client and a policy in another process, each one map of msgpack.

Calls take effect in the order sent, so the policy gets exactly the calls that a local one would.
A change to a message that crosses the WebSocket needs a new version in the paths of `link`.
"""

from typing import Annotated

from msgspec import Meta, Struct, field

from praxis_ros.control import Request
from praxis_ros.inference.endpoint import Description
from praxis_ros.policy.tasks import Encoding, Task

MAX_QUEUED_TICKS = 48  # while the policy computes: twice what overlap can need
MAX_FAILURE_CHARACTERS = 4000

# Both transports


class Begin(Struct, tag=True):
    number: int  # counts the client's episodes, so that a failure can name its own
    task: Task | None
    seed: int | None


class Observe[Frames](Struct, tag=True):
    """One tick. Each transport has its own form of `Frames`."""

    frames: Frames = field(name="tiles")
    state: Annotated[list[float], Meta(max_length=64)]
    ticks_left: Annotated[int, Meta(ge=0, le=1000)] | None


class Predict(Struct, tag=True):
    request: Request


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


class Freed(Struct, tag=True):
    """The client may write to this slot again."""

    index: int


ToWorker = Begin | Observe[FrameSlot] | Predict
FromWorker = Answer | Failed | Ready | Freed

# The WebSocket only

Tiles = Annotated[list[bytes], Meta(max_length=8)]  # compressed, in the order of the views


class Ping(Struct, tag=True):
    """The server echoes it without waiting for the policy."""

    sent: float  # s, on the client's clock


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
