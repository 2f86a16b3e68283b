"""The policy's side of the protocol, for one client. It does no I/O and starts no thread."""

import sys
import time
from collections import deque
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from praxis_ros.control.inference import ChunkPolicy, LocalInference, Request
from praxis_ros.inference.endpoint import torch_loaded
from praxis_ros.inference.messages import Answer, Begin, EarlyPredict, Failed, Observe, Predict
from praxis_ros.inputs import Frame

type PolicyCall = Begin | Observe[dict[str, Frame]] | Predict | EarlyPredict


class ServablePolicy(ChunkPolicy, Protocol):
    """The part of `Policy` that the worker and the server use."""

    def warm_up(self) -> None: ...

    def work_ahead(self, ticks_left: int) -> None: ...

    def predict_early(self, state: list[float], /) -> NDArray[np.float32] | None: ...


class PolicySession:
    """Queues one client's calls. Its owner decides when each runs.

    The owner passes a call from `take` to `run`, and an error of that call to `fail`. Only `run`
    touches the policy, and it may be called on another thread than the rest.
    """

    def __init__(self, policy: ServablePolicy) -> None:
        self._policy, self._inference = policy, LocalInference(policy)
        self.calls: deque[PolicyCall] = deque()
        self.episode: int | None = None  # the number of the newest `Begin`; None after a failure
        self._answered_early: Request | None = None

    def put(self, call: PolicyCall) -> None:
        """A `Begin` drops all queued calls. After a failure, calls are dropped until the next."""
        if isinstance(call, Begin):
            self.episode = call.number
            self.calls.clear()
        if self.episode is not None:
            self.calls.append(call)

    def take(self) -> tuple[int, PolicyCall]:
        """The oldest queued call, with the number of its episode."""
        assert self.episode is not None
        return self.episode, self.calls.popleft()

    def run(self, call: PolicyCall) -> Answer | None:
        if isinstance(call, Begin):
            self._inference.begin(call.task, call.seed)
        elif isinstance(call, Observe):
            self._policy.observe(call.frames, np.array(call.state))
            if call.ticks_left is not None and not self.calls:  # idle until the next tick
                self._policy.work_ahead(call.ticks_left)
        elif isinstance(call, EarlyPredict):
            started = time.perf_counter()
            if (rows := self._policy.predict_early(call.state)) is not None:
                self._answered_early, seconds = call.request, time.perf_counter() - started
                return Answer(call.request, rows.tolist(), seconds, torch_loaded())
        elif call.request == self._answered_early:
            self._answered_early = None
        else:
            self._inference.request(call.request)
        if result := self._inference.poll(sys.maxsize):
            return Answer(result.request, result.rows.tolist(), result.seconds, torch_loaded())
        return None

    def fail(self, episode: int, reason: object) -> Failed:
        """End that episode, unless a newer one has begun. Returns the reply to send."""
        if episode == self.episode:
            self.episode = None
            self.calls.clear()
        return Failed(episode, str(reason))
