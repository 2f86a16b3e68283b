"""How the controller talks to a policy. No call waits for the network."""

import time
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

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
    seconds: float  # that the policy computed for


class Inference(Protocol):
    """Calls take effect in the order they were made."""

    def begin(self, task: "Task | None", seed: int | None) -> None:
        """Forget all history. None stands for the bundle's first task, or its seed."""

    def observe(self, frames: Mapping[str, Frame], state: Values, ticks_left: int | None) -> None:
        """Add a tick. `ticks_left` more come before the next request, if that is known."""

    def request(self, request: Request) -> None:
        """Ask for a chunk from the newest tick."""

    def poll(self, now: int) -> Result | None:
        """An answer, if one is ready. Only this call raises `InferenceError`."""


class LocalInference:
    """A policy in this process, whose answers are held back for `latency` seconds."""

    def __init__(self, policy: Any, latency: float = 0.0) -> None:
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
        if not self._results:
            return None
        waited = now - self._results[0].request.time  # negative if the clock has gone back
        return None if 0 <= waited < round(self.latency * SECOND) else self._results.popleft()
