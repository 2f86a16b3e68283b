"""Detects, from a camera's pixels, that two scenes alternate, as two cameras on one topic do.

A single frame proves nothing: a torn one looks like another scene. So the alternation must last.
"""

from collections import deque

import cv2
import numpy as np
from numpy.typing import NDArray

from praxis_ros.inputs.duplicate_publishers import WINDOW

# A picture's signature has 8x12 blocks, each the mean of 6x6 bytes, and a length of at most 1.
BLOCK_ROWS, BLOCK_COLUMNS, BLOCK_SIDE = 8, 12, 6
MIN_CONTRAST = 0.5  # the signature of a flatter picture, which is mostly noise, stays shorter
# Different DROID views are at least 1.09 apart. Strong flicker or banding moves one by about 0.2.
OTHER_SCENE = 0.7
SAME_SCENE = 0.6  # as a fraction of the distance to the other
# So many of so many frames must differ from both neighbours. A tearing ZED camera reaches 3.
OUTLIERS, FRAMES = 7, 10


class SceneAlternation:
    def __init__(self) -> None:
        self._signatures: deque[NDArray[np.float32]] = deque(maxlen=3)
        self._outliers: deque[bool] = deque(maxlen=FRAMES)
        self._detected_until = -1

    def detected(self, now: int) -> bool:
        return now <= self._detected_until

    def add(self, rows: NDArray[np.uint8], now: int) -> None:
        """`rows` is (height, bytes in a row), in any encoding."""
        height, width = BLOCK_ROWS * BLOCK_SIDE, BLOCK_COLUMNS * BLOCK_SIDE
        if rows.shape[0] < height or rows.shape[1] < width:
            return
        samples = rows[:: rows.shape[0] // height, :: rows.shape[1] // width][:height, :width]
        self._signatures.append(_signature(samples))
        if len(self._signatures) == 3:
            before, middle, after = self._signatures
            away = min(cv2.norm(before, middle), cv2.norm(middle, after))
            returns = cv2.norm(before, after) < SAME_SCENE * away
            self._outliers.append(away > OTHER_SCENE and returns)
            if sum(self._outliers) >= OUTLIERS:
                self._detected_until = now + WINDOW


def _signature(samples: NDArray[np.uint8]) -> NDArray[np.float32]:
    """Flicker and banding scale whole rows or columns, which the means of logarithms take off."""
    logarithms = np.log1p(samples, dtype=np.float32)
    resized = cv2.resize(logarithms, (BLOCK_COLUMNS, BLOCK_ROWS), interpolation=cv2.INTER_AREA)
    blocks = np.asarray(resized, np.float32)
    blocks -= blocks.mean(axis=0)
    blocks -= blocks.mean(axis=1, keepdims=True)
    blocks /= max(cv2.norm(blocks), MIN_CONTRAST)
    return blocks
