"""The controller's state as plain data: all that the state topic, diagnostics and log show."""

from dataclasses import dataclass, field

from praxis_ros.control.events import Cause, Permit, Phase, Progress, Stop
from praxis_ros.control.stop_history import LAUNCH, Receipt
from praxis_ros.errors import PraxisError
from praxis_ros.settings.declaration import MAX_EPISODE_SECONDS, MAX_SEED


@dataclass(frozen=True, slots=True, kw_only=True)
class Snapshot:
    """Two are equal unless the state has changed. The passing of time is no change."""

    phase: Phase
    permit: Permit
    starts: int  # granted since the launch
    taken_over: bool
    lease_holder: str
    stop: Stop | None  # why it is stopped
    task: str
    next_task: str  # while that is being encoded
    task_failure: str | None  # why it never will be
    episode: int
    success: bool | None  # that episode's mark
    dry_run: bool
    fallback: str | None  # why overlap has fallen back to synchronous play
    has_ticked: bool
    input_cause: Cause | None  # of the first input fault
    progress: Progress | None = field(compare=False)  # of the latest episode
    delay: Stop | None = field(compare=False)  # what a start waits for, besides its inputs
    input_faults: tuple[Stop, ...] = field(compare=False)
    start_blockers: tuple[Stop, ...] = field(compare=False)  # only while no episode runs


@dataclass(eq=False)
class Goal:
    """A request for one episode. The controller fills in how it went."""

    task: str  # empty for the present one; in the end, the one that was run
    seed: int | None
    time_limit: float  # s
    receipt: Receipt = LAUNCH
    episode: int | None = None  # its number, once the start is granted
    refusal: str | None = None  # why it was not started
    stop: Stop | None = None  # what ended it
    progress: Progress | None = None  # with `stop`, if the episode had begun

    def check(self) -> None:
        if not 0 < self.time_limit <= MAX_EPISODE_SECONDS:
            raise PraxisError(f"time_limit must be above 0 and up to {MAX_EPISODE_SECONDS:g} s")
        if not 0 <= (self.seed or 0) <= MAX_SEED:
            raise PraxisError(f"seed must be from 0 to {MAX_SEED}, or -1")
