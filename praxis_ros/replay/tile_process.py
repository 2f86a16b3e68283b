"""A second process that turns image messages into tiles.

A resize is hundreds of short NumPy calls. On a thread, passing the interpreter's lock back and
forth between them would cost more than the work.
"""

import math
import mmap
import os
import pickle
import select
import subprocess
import sys
from contextlib import suppress
from typing import Any

import numpy as np

from praxis_ros.bundle.manifest import PolicySettings
from praxis_ros.inputs.images import MAX_PIXELS, Frame
from praxis_ros.replay import tile_worker

SLOTS = 4  # images in hand: enough to last while the main process does one itself, and a tick
SLOT_BYTES = 4 * MAX_PIXELS  # only the pages that are written take memory
FIELDS = ("format", "encoding", "height", "width", "step", "is_bigendian")


class TileProcess:
    """Answers come in the order of the images. If the process dies, they are all None."""

    def __init__(self, policy: PolicySettings) -> None:
        self._shape = (policy.tile_height, policy.tile_width, 3)
        self._sent = self._received = 0
        self._starting, self._working = True, False
        descriptor = os.memfd_create("praxis-tiles")
        try:
            os.ftruncate(descriptor, SLOTS * SLOT_BYTES)
            self._memory = np.frombuffer(mmap.mmap(descriptor, 0), np.uint8)
            self._process = subprocess.Popen(
                [sys.executable, "-m", tile_worker.__name__, str(descriptor)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                bufsize=0,
                pass_fds=[descriptor],
                env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},  # idle ones spin at start-up
                start_new_session=True,  # Ctrl-C is ours to handle; it ends with its input
            )
        finally:
            os.close(descriptor)
        self._send(policy)

    def accepts(self, message: Any) -> bool:
        """Whether it has started and has room for this image."""
        if self._starting and self.has_answer():
            self._starting, self._working = False, self._read() == tile_worker.READY
        has_room = self._sent - self._received < SLOTS and len(message.data) <= SLOT_BYTES
        return self._working and has_room

    def submit(self, message: Any) -> None:
        offset, size = self._sent % SLOTS * SLOT_BYTES, len(message.data)
        self._memory[offset : offset + size] = np.frombuffer(message.data, np.uint8)
        self._sent += 1
        fields = {name: getattr(message, name) for name in FIELDS if hasattr(message, name)}
        self._send((offset, size, fields))

    def has_answer(self) -> bool:
        assert self._process.stdout is not None
        answers = select.poll()
        answers.register(self._process.stdout)
        return bool(answers.poll(0))

    def receive(self) -> Frame | None:
        """Waits for the oldest image's tile. None if it gives no tile."""
        offset, answer = self._received % SLOTS * SLOT_BYTES, self._read()
        self._received += 1
        self._working &= bool(answer)
        if answer != tile_worker.DONE:
            return None
        return self._memory[offset : offset + math.prod(self._shape)].reshape(self._shape).copy()

    def close(self) -> None:
        with self._process:
            self._process.kill()

    def _read(self) -> bytes:
        assert self._process.stdout is not None
        return self._process.stdout.read(1)

    def _send(self, request: object) -> None:
        assert self._process.stdin is not None
        with suppress(BrokenPipeError):
            self._process.stdin.write(pickle.dumps(request))
