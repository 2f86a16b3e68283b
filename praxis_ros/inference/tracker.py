"""The client's side of the protocol. It does no I/O and starts no thread."""

import time

import numpy as np

from praxis_ros.control import InferenceError, Request, Result
from praxis_ros.control.scheduler import CHUNK_ROWS
from praxis_ros.inference.messages import Answer, Begin, Failed
from praxis_ros.policy.tasks import Task


class RequestTracker:
    """Matches replies to the current episode and its open request, and drops all others."""

    def __init__(self) -> None:
        self.open_request: Request | None = None
        self.result: Result | None = None
        self.failure: InferenceError | None = None  # the current episode's first
        self.torch_loaded = False  # in the policy's process
        self._episode = 0
        self._requested_at = 0.0

    def begin(self, task: Task | None, seed: int | None, stride: int = CHUNK_ROWS) -> Begin:
        """Forgets the open request too: the policy drops it if it is still queued."""
        self._episode += 1
        self.open_request = self.result = self.failure = None
        return Begin(self._episode, task, seed, stride)

    def open(self, request: Request) -> bool:
        """False: the episode has failed, so the request must not be sent."""
        if self.failure is None:
            self.open_request, self._requested_at = request, time.monotonic()
        return self.failure is None

    def is_overdue(self, seconds: float) -> bool:
        return self.open_request is not None and time.monotonic() - self._requested_at > seconds

    def receive(self, reply: Answer | Failed) -> None:
        if isinstance(reply, Answer):
            self.torch_loaded |= reply.torch_loaded
            if reply.request == self.open_request:
                self.result = Result(reply.request, np.array(reply.rows), reply.seconds)
                self.open_request = None
        elif reply.number == self._episode:
            self.fail(InferenceError(reply.message))
            self.open_request = None

    def fail(self, error: InferenceError) -> None:
        self.failure = self.failure or error

    def poll(self) -> Result | None:
        if self.failure is not None:
            raise self.failure.with_traceback(None)
        result, self.result = self.result, None
        return result
