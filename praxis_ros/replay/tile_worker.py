"""The process behind `tile_process.TileProcess`: it replaces a slot's image with its tile."""

import mmap
import os
import pickle
import sys
from contextlib import suppress
from types import SimpleNamespace

import cv2

from praxis_ros.errors import PraxisError
from praxis_ros.inputs.images import decode_image
from praxis_ros.inputs.memory import reuse_frame_memory
from praxis_ros.policy.canvas import Canvas

# It writes one byte when it has started, and one for each request.
READY, DONE, REFUSED = b"r", b".", b"!"


def main() -> None:
    cv2.setNumThreads(1)
    reuse_frame_memory()
    memory = memoryview(mmap.mmap(int(sys.argv[1]), 0))
    with suppress(EOFError, BrokenPipeError):
        canvas = Canvas(pickle.load(sys.stdin.buffer))
        answer = READY
        while True:
            os.write(sys.stdout.fileno(), answer)
            offset, size, fields = pickle.load(sys.stdin.buffer)
            message = SimpleNamespace(data=memory[offset : offset + size], **fields)
            try:
                tile = canvas.tile(decode_image(message)).tobytes()
                memory[offset : offset + len(tile)], answer = tile, DONE
            except PraxisError:
                answer = REFUSED


if __name__ == "__main__":
    main()
