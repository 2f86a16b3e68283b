"""The process behind `tiles.TileProcess`: it replaces the frames in a slot with their tiles."""

import math
import mmap
import os
import pickle
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress

import cv2
import numpy as np

from praxis_ros.policy.canvas import Canvas
from praxis_ros.policy.resize import Image


def arrays(memory: mmap.mmap, offset: int, shapes: Sequence[Sequence[int]]) -> Iterator[Image]:
    """Images of these shapes, one after the other from `offset`."""
    for shape in shapes:
        yield np.ndarray(shape, np.uint8, memory, offset)
        offset += math.prod(shape)


def main() -> None:
    cv2.setNumThreads(1)
    memory = mmap.mmap(int(sys.argv[1]), 0)
    with suppress(EOFError, BrokenPipeError):
        canvas = Canvas(pickle.load(sys.stdin.buffer))
        while True:
            offset, shapes = pickle.load(sys.stdin.buffer)
            tiles = [tile.copy() for tile in canvas.tiles(list(arrays(memory, offset, shapes)))]
            places = arrays(memory, offset, [tile.shape for tile in tiles])
            for place, tile in zip(places, tiles, strict=True):
                place[...] = tile
            os.write(sys.stdout.fileno(), b".")


if __name__ == "__main__":
    main()
