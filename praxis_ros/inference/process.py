"""The `Endpoint` of a policy in a child process. After loading, no call here waits for it."""

import heapq
import os
import select
import signal
import socket
import subprocess
import sys
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing

import msgspec

from praxis_ros.bundle.folder import Bundle
from praxis_ros.bundle.lineage import base_digest
from praxis_ros.bundle.manifest_file import read_manifest
from praxis_ros.control import InferenceError, Request, Result
from praxis_ros.errors import PraxisError
from praxis_ros.inference import messages
from praxis_ros.inference.endpoint import Health, LocalBundle
from praxis_ros.inference.messages import MAX_QUEUED_TICKS
from praxis_ros.inference.shared_frames import SharedFrames
from praxis_ros.inference.tracker import RequestTracker
from praxis_ros.inference.worker import MAX_MESSAGE_BYTES, require_same_bundle
from praxis_ros.inputs import Frame, Values
from praxis_ros.policy.tasks import Encoding, Task

WORKER = "praxis_ros.inference.worker"


class InferenceProcess(LocalBundle):
    def __init__(self, bundle: Bundle, worker: str = WORKER) -> None:
        super().__init__(bundle)
        self._path = bundle.path
        self._command = [sys.executable, "-m", worker, str(bundle.path), bundle.identity]
        self._decoder = msgspec.msgpack.Decoder(messages.FromWorker)
        self._tracker = RequestTracker()
        self._restart_reason = ""
        self._resources = ExitStack()

    def _spawn(self) -> None:
        views, resources = len(self.description.policy.views), self._resources
        self._ready = False
        self._exit_reason: str | None = None
        self._tracker.open_request = self._tracker.failure = None
        # A heap: reusing the lowest slots keeps the pages of the others unallocated.
        self._free_slots = list(range(MAX_QUEUED_TICKS))
        self._shared = resources.enter_context(closing(SharedFrames(views)))
        self._channel, worker_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
        resources.enter_context(self._channel).setblocking(False)
        with worker_end:
            descriptors = (worker_end.fileno(), self._shared.descriptor)
            # Its own process group: Ctrl-C must reach only the node, which first stops the arm.
            self._process = subprocess.Popen(
                [*self._command, *map(str, (os.getpid(), *descriptors, views))],
                pass_fds=descriptors,
                stdin=subprocess.DEVNULL,
                process_group=0,
            )
        resources.callback(self._process.wait)
        resources.callback(self._process.kill)  # it has nothing to save, and may be hung

    def load(self, interrupted: Callable[[], bool]) -> None:
        self._spawn()
        self.tasks.warm_up()
        while not self._ready:
            select.select([self._channel], [], [], 0.1)
            self._receive()
            if self._exit_reason is not None or interrupted():
                raise InferenceError(self._exit_reason or "interrupted while loading the bundle")

    def health(self) -> Health:
        self._receive()
        self.tasks.refresh_soon()
        queued = MAX_QUEUED_TICKS - len(self._free_slots)
        details = {"queued_ticks": queued, "pid": self._process.pid}
        return Health(self._ready, self._exit_reason, self._tracker.torch_loaded, details)

    def revive(self, hung_after: float) -> None:
        self._receive()
        if (
            self._exit_reason is not None
            or self._tracker.is_overdue(hung_after)
            or not self._free_slots
        ):
            self._require_same_bundle()  # the new process checks too, but cannot refuse this start
            self._restart_reason = self._exit_reason or "the inference process hung"
            self.close()
            self._spawn()
        if not self._ready:
            raise InferenceError(
                f"{self._restart_reason.rstrip('.')}. A new one is loading: "
                "start again when it is ready"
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

    def _receive(self) -> None:
        """Handle the replies that have arrived, and check whether the process has exited."""
        status = self._process.poll()
        try:
            while data := self._channel.recv(MAX_MESSAGE_BYTES):
                self._handle(self._decoder.decode(data))
        except (BlockingIOError, ConnectionError):
            pass
        if status is not None and self._exit_reason is None:
            how = f"exit status {status}" if status >= 0 else signal.strsignal(-status)
            self._exit_reason = f"the inference process died ({how})"
        if self._exit_reason is not None:
            self._ready = False

    def _handle(self, reply: messages.FromWorker) -> None:
        if isinstance(reply, messages.Freed):
            heapq.heappush(self._free_slots, reply.index)
        elif isinstance(reply, messages.Ready):
            self._ready = True
            self._describe_kernels(reply.tuning, reply.notices)
            self._tracker.torch_loaded |= reply.torch_loaded
        elif isinstance(reply, messages.Failed) and not self._ready:
            self._exit_reason = reply.message
        else:
            self._tracker.receive(reply)

    def _send(self, message: messages.ToWorker) -> None:
        try:
            self._channel.send(msgspec.msgpack.encode(message))
        except BlockingIOError:
            self._tracker.fail(InferenceError("the inference process has stopped reading"))
        except ConnectionError:
            pass  # it has exited, and `_receive` will report the status

    def begin(self, task: Task | None, seed: int | None) -> None:
        if isinstance(task, Encoding):
            self._shared.write_encoding(task.rows)
            task = Encoding(task.text, b"")
        self._send(self._tracker.begin(task, seed))

    def observe(self, frames: Mapping[str, Frame], state: Values, ticks_left: int | None) -> None:
        if not self._free_slots:
            reason = (
                f"the inference process is {MAX_QUEUED_TICKS} ticks behind: it hangs, or this "
                "machine is too slow for the bundle"
            )
            self._tracker.fail(InferenceError(reason))
            return
        sizes = {view: (frame.shape[0], frame.shape[1]) for view, frame in frames.items()}
        slot = messages.FrameSlot(heapq.heappop(self._free_slots), sizes)
        for view, buffer in self._shared.frames(slot).items():
            buffer[...] = frames[view]
        self._send(messages.Observe(slot, state.tolist(), ticks_left))

    def request(self, request: Request) -> None:
        if self._tracker.open(request):
            self._send(messages.Predict(request))

    def poll(self, now: int) -> Result | None:
        self._receive()
        if self._exit_reason is not None:
            raise InferenceError(self._exit_reason)
        return self._tracker.poll()
