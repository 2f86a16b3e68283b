"""The inference process. A policy that is slow, hangs or crashes here cannot delay a tick."""

import ctypes
import logging
import os
import signal
import socket
import sys
from collections import deque
from collections.abc import Callable
from contextlib import suppress

import msgspec

import praxis_ros
from praxis_ros.bundle.folder import Bundle
from praxis_ros.checks.kernels import require_right_kernels
from praxis_ros.errors import PraxisError
from praxis_ros.inference.endpoint import torch_loaded
from praxis_ros.inference.messages import Begin, Failed, Freed, FromWorker, Observe, Ready, ToWorker
from praxis_ros.inference.session import PolicySession, ServablePolicy
from praxis_ros.inference.shared_frames import SharedFrames
from praxis_ros.policy.tasks import Encoding
from praxis_ros.runtime.no_torch import block_torch

MAX_MESSAGE_BYTES = 1 << 16
PR_SET_PDEATHSIG = 1
NICENESS = 5  # with too few cores, the node's tick has priority over a chunk


def serve(channel: socket.socket, shared: SharedFrames, policy: ServablePolicy) -> None:
    """Runs a call whenever no message is waiting. Returns when the node closes the channel."""
    session, decoder = PolicySession(policy), msgspec.msgpack.Decoder(ToWorker)
    slots: deque[int] = deque()  # in use; the session runs or drops ticks oldest first
    while True:
        while len(slots) > sum(isinstance(call, Observe) for call in session.calls):
            _send(channel, Freed(slots.popleft()))
        try:
            data = channel.recv(MAX_MESSAGE_BYTES, socket.MSG_DONTWAIT if session.calls else 0)
        except BlockingIOError:
            _run_next_call(channel, session)
            continue
        if not data:
            return
        message = decoder.decode(data)
        if isinstance(message, Observe):
            slots.append(message.frames.index)
            session.put(Observe(shared.frames(message.frames), message.state, message.ticks_left))
        else:
            if isinstance(message, Begin) and isinstance(message.task, Encoding):
                message.task = Encoding(message.task.text, shared.read_encoding())
            session.put(message)


def _run_next_call(channel: socket.socket, session: PolicySession) -> None:
    episode, call = session.take()
    try:
        if answer := session.run(call):
            _send(channel, answer)
    except PraxisError as error:
        _send(channel, session.fail(episode, error))


def _send(channel: socket.socket, reply: FromWorker) -> None:
    channel.send(msgspec.msgpack.encode(reply))


def require_same_bundle(path: object, found: str, expected: str) -> None:
    """Refuse a bundle changed since configure: the log and the recording name the original."""
    if found != expected:
        raise PraxisError(
            f"{path} is no longer the bundle that the node was configured with, or was tuned "
            "since. Put that one back, or clean the node up and configure it again"
        )


def main(load: Callable[[Bundle], ServablePolicy] | None = None) -> None:
    path, identity, *numbers = sys.argv[1:]
    parent, descriptor, memory, views = map(int, numbers)
    # The kernel ends this process with the node, even in the middle of a hung GPU call.
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        return
    block_torch()
    logging.getLogger("praxis_ros").setLevel(logging.ERROR)  # the node logs the bundle's notices
    channel = socket.socket(fileno=descriptor)
    with suppress(ConnectionError):
        try:
            bundle = Bundle.open(path)
            require_same_bundle(path, bundle.identity, identity)
            bundle = require_right_kernels(bundle)
            policy = (load or praxis_ros.Policy.load)(bundle)
            policy.warm_up()
        except (PraxisError, OSError) as error:
            _send(channel, Failed(0, str(error)))
            return
        for thread in os.listdir("/proc/self/task"):  # noqa: PTH208  # niceness is per thread
            with suppress(OSError):
                niceness = os.getpriority(os.PRIO_PROCESS, int(thread)) + NICENESS
                os.setpriority(os.PRIO_PROCESS, int(thread), niceness)
        _send(channel, Ready(torch_loaded(), dict(bundle.tuning), bundle.notices()))
        serve(channel, SharedFrames(views, memory), policy)


if __name__ == "__main__":
    main()
