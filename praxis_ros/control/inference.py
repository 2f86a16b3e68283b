"""The controller's interface to a policy. No call waits for the neural network."""

import time
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

import numpy as np
from numpy.typing import ArrayLike

from praxis_ros.errors import PraxisError
from praxis_ros.inputs import SECOND, Frame, Values

if TYPE_CHECKING:
    from praxis_ros.policy.tasks import Task


class InferenceError(PraxisError):
    """The policy cannot answer."""


class LinkError(InferenceError):
    """The policy is on another machine, and the link to it is lost or too slow."""


@dataclass(frozen=True, slots=True)
class Request:
    episode: int
    chunk: int
    time: int  # of the newest observation, ns


@dataclass(frozen=True, slots=True)
class Result:
    request: Request
    rows: Values  # (rows, values), absolute targets
    seconds: float  # the policy's compute time

    def is_due(self, now: int, latency: float) -> bool:
        """Whether `latency` seconds have passed since the request, or the clock has gone back."""
        return not 0 <= now - self.request.time < round(latency * SECOND)


class Inference(Protocol):
    """Calls take effect in the order they were made."""

    def begin(self, task: "Task | None", seed: int | None) -> None:
        """Forget all history. None means the bundle's first task, or the bundle's seed."""

    def observe(self, frames: Mapping[str, Frame], state: Values, ticks_left: int | None) -> None:
        """Add a tick. `ticks_left` more come before the next request, if that is known."""

    def request(self, request: Request) -> None:
        """Ask for a chunk from the newest tick."""

    def poll(self, now: int) -> Result | None:
        """An answer, if one is ready. Only this call raises `InferenceError`."""


class ChunkPolicy(Protocol):
    """The part of `Policy` that `LocalInference` uses."""

    @property
    def tasks(self) -> Sequence[str]: ...

    def set_task(self, task: "Task", /) -> None: ...

    def reset(self, seed: int | None, /) -> None: ...

    def observe(self, frames: Mapping[str, Frame], state: Values, /) -> None: ...

    def predict(self) -> ArrayLike: ...


class LocalInference:
    """A policy in this process, whose answers are held back for `latency` seconds."""

    def __init__(self, policy: ChunkPolicy, latency: float = 0.0) -> None:
        self.policy = policy
        self.latency = latency
        self._results: deque[Result] = deque()
        self._error: str | None = None

    def begin(self, task: "Task | None", seed: int | None) -> None:
        self._error = None
        self.policy.set_task(task or self.policy.tasks[0])
        self.policy.reset(seed)

    def observe(self, frames: Mapping[str, Frame], state: Values, ticks_left: int | None) -> None:
        try:
            self.policy.observe(frames, state)
        except PraxisError as error:
            self._error = str(error)

    def request(self, request: Request) -> None:
        if self._error is None:
            started = time.perf_counter()
            rows = np.asarray(self.policy.predict(), np.float64)
            self._results.append(Result(request, rows, time.perf_counter() - started))

    def poll(self, now: int) -> Result | None:
        if self._error is not None:
            raise InferenceError(self._error)
        is_due = self._results and self._results[0].is_due(now, self.latency)
        return self._results.popleft() if is_due else None
