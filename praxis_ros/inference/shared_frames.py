"""The memory that the node shares with its inference process."""

import mmap
import os

import numpy as np

from praxis_ros.inference.messages import MAX_QUEUED_TICKS, FrameSlot
from praxis_ros.inputs import Frame
from praxis_ros.inputs.images import MAX_PIXELS

FRAME_BYTES = MAX_PIXELS * 3
LENGTH_BYTES = 4


class SharedFrames:
    """A slot of frames for each queued tick, then a task's encoding, too large for a message.

    The file is anonymous and sparse: only pages that have been written to take memory.
    """

    def __init__(self, views: int, descriptor: int | None = None) -> None:
        self._encoding_start = MAX_QUEUED_TICKS * views * FRAME_BYTES
        size = self._encoding_start + FRAME_BYTES
        if descriptor is None:
            descriptor = os.memfd_create("praxis_frames")
            os.ftruncate(descriptor, size)
        self.descriptor, self._views = descriptor, views
        self._memory = mmap.mmap(descriptor, size)

    def frames(self, slot: FrameSlot) -> dict[str, Frame]:
        """Arrays over the slot's memory, not copies."""
        first = slot.index * self._views
        return {
            view: np.ndarray((*size, 3), np.uint8, self._memory, (first + index) * FRAME_BYTES)
            for index, (view, size) in enumerate(slot.sizes.items())
        }

    def write_encoding(self, rows: bytes) -> None:
        self._memory.seek(self._encoding_start)
        self._memory.write(len(rows).to_bytes(LENGTH_BYTES))
        self._memory.write(rows)

    def read_encoding(self) -> bytes:
        """A later `Begin` may have overwritten it, but that also ends the reader's episode."""
        self._memory.seek(self._encoding_start)
        return self._memory.read(int.from_bytes(self._memory.read(LENGTH_BYTES)))

    def close(self) -> None:
        self._memory.close()
        os.close(self.descriptor)
