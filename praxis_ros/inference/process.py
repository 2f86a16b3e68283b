"""The `Endpoint` of a policy in a child process. After loading, no call here ever waits for it."""

import heapq
import os
import select
import signal
import socket
import subprocess
import sys
import time
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing

import msgspec
import numpy as np

from praxis_ros.bundle.folder import Bundle
from praxis_ros.bundle.lineage import base_digest
from praxis_ros.bundle.manifest_file import read_manifest
from praxis_ros.control import InferenceError, Request, Result
from praxis_ros.errors import PraxisError
from praxis_ros.inference import messages
from praxis_ros.inference.endpoint import Bundled, Health
from praxis_ros.inference.worker import require_same_bundle
from praxis_ros.inputs import Frame, Values
from praxis_ros.policy.tasks import Encoding, Task

WORKER = "praxis_ros.inference.worker"


class InferenceProcess(Bundled):
    def __init__(self, bundle: Bundle, worker: str = WORKER) -> None:
        super().__init__(bundle)
        self._path = bundle.path
        self._command = [sys.executable, "-m", worker, str(bundle.path), bundle.identity]
        self._decoder = msgspec.msgpack.Decoder(messages.Report)
        self._torch_loaded = False
        self._replaced = ""  # why the last process was
        self._resources = ExitStack()

    def _spawn(self) -> None:
        views, resources = len(self.description.policy.views), self._resources
        self._ready = False
        self._death: str | None = None  # why the process is gone
        self._failure: str | None = None  # of the running episode
        self._number = 0
        self._free = list(range(messages.SLOTS))  # a heap: low slots are reused, high ones spared
        self._results: deque[Result] = deque(maxlen=4)
        self._unanswered: tuple[Request, float] | None = None
        self._shared = resources.enter_context(closing(messages.SharedFrames(views)))
        self._channel, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        resources.enter_context(self._channel).setblocking(False)
        with theirs:
            descriptors = (theirs.fileno(), self._shared.descriptor)
            # In a group of its own, Ctrl-C reaches only the node, which first stops the arm.
            self._process = subprocess.Popen(
                [*self._command, *map(str, (os.getpid(), *descriptors, views))],
                pass_fds=descriptors,
                stdin=subprocess.DEVNULL,
                process_group=0,
            )
        resources.callback(self._process.wait)
        resources.callback(self._process.kill)  # it holds nothing to save, and it may be hung

    def load(self, interrupted: Callable[[], bool]) -> None:
        self._spawn()
        self.tasks.warm_up()
        while not self._ready:
            select.select([self._channel], [], [], 0.1)
            self._listen()
            if self._death is not None or interrupted():
                raise InferenceError(self._death or "interrupted while loading the bundle")

    def health(self) -> Health:
        self._listen()
        self.tasks.refresh_soon()
        details = {"queued_ticks": messages.SLOTS - len(self._free), "pid": self._process.pid}
        return Health(self._ready, self._death, self._torch_loaded, details)

    def revive(self, hung_after: float) -> None:
        self._listen()
        hung = self._unanswered and time.monotonic() - self._unanswered[1] > hung_after
        if self._death is not None or hung or not self._free:
            self._require_same_bundle()  # the new process checks too, but only after its load
            self._replaced = self._death or "the inference process hung"
            self.close()
            self._spawn()
        if not self._ready:
            raise InferenceError(
                f"{self._replaced.rstrip('.')}. A new one is loading: start again when it is ready"
            )

    def _require_same_bundle(self) -> None:
        try:
            require_same_bundle(
                self._path, base_digest(read_manifest(self._path)[0]), self.description.base_digest
            )
        except (PraxisError, OSError) as error:
            raise InferenceError(f"the inference process cannot be replaced: {error}") from None

    def close(self) -> None:
        self._resources.close()

    def _listen(self) -> None:
        """Take in what the process has reported, and notice if it has died."""
        status = self._process.poll()
        try:
            while data := self._channel.recv(messages.MAX_MESSAGE_BYTES):
                self._handle(self._decoder.decode(data))
        except (BlockingIOError, ConnectionError):
            pass
        if status is not None and self._death is None:
            how = f"exit status {status}" if status >= 0 else signal.strsignal(-status)
            self._death = f"the inference process died ({how})"
        if self._death is not None:
            self._ready = False

    def _handle(self, report: messages.Report) -> None:
        if isinstance(report, messages.Freed):
            heapq.heappush(self._free, report.slot)
        elif isinstance(report, messages.Failed):
            if not self._ready:
                self._death = report.message
            elif report.number == self._number:
                self._failure, self._unanswered = report.message, None
        else:
            self._ready = True
            self._torch_loaded |= report.torch_loaded
        if isinstance(report, messages.Answer):
            self._results.append(Result(report.request, np.array(report.rows), report.seconds))
            if self._unanswered and self._unanswered[0] == report.request:
                self._unanswered = None

    def _send(self, order: messages.Order) -> None:
        try:
            self._channel.send(msgspec.msgpack.encode(order))
        except BlockingIOError:
            self._failure = "the inference process has stopped reading"
        except ConnectionError:
            pass  # it has died, and `_listen` will say how

    def begin(self, task: Task | None, seed: int | None) -> None:
        self._number += 1
        self._failure = None
        self._results.clear()
        order = messages.Begin(
            self._number, task.text if isinstance(task, Encoding) else task, seed
        )
        if isinstance(task, Encoding):
            self._shared.write_encoding(task.rows)
            order.encoding_bytes = len(task.rows)
        self._send(order)

    def observe(self, frames: Mapping[str, Frame], state: Values, ticks_left: int | None) -> None:
        if not self._free:
            self._failure = (
                f"the inference process is {messages.SLOTS} ticks behind: it hangs, or this "
                "machine is too slow for the bundle"
            )
            return
        slot = heapq.heappop(self._free)
        sizes = {view: (frame.shape[0], frame.shape[1]) for view, frame in frames.items()}
        for view, shared in self._shared.frames(slot, sizes).items():
            shared[...] = frames[view]
        self._send(messages.Observe(slot, sizes, state.tolist(), ticks_left))

    def request(self, request: Request) -> None:
        if self._failure is None:
            self._unanswered = (request, time.monotonic())
            self._send(messages.Predict(request))

    def poll(self, now: int) -> Result | None:
        self._listen()
        if problem := self._death or self._failure:
            raise InferenceError(problem)
        return self._results.popleft() if self._results else None
