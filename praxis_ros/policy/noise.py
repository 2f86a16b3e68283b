"""The sampler's noise for a seed: the numbers that LeRobot draws with PyTorch, in NumPy.

PyTorch's CPU generator is a 32-bit Mersenne Twister. It keeps the low 24 bits of each output as a
uniform number and turns each block of 16 into normal ones by the Box-Muller transform: the first
eight give the radii and the last eight the angles.
"""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

VIDEO_SALT = 0
ACTION_SALT = 1

_BLOCK = 16
_BLOCKS_AT_ONCE = 2048  # keeps the temporaries in the cache
_SEED_STRIDE = 1_000_003


def normal(
    shape: Sequence[int], seed: int, salt: int, *, last: int | None = None, axis: int = 0
) -> NDArray[np.float32]:
    """Standard normal noise of at least 16 values.

    With `last`, only the last that many entries along `axis` of the same draw are returned.
    """
    shape = tuple(shape)
    count = math.prod(shape)
    if count < _BLOCK:
        raise ValueError(f"PyTorch draws fewer than {_BLOCK} values another way; got {shape}")
    # The legacy generator is seeded as the reference Mersenne Twister is, and is frozen for good.
    twister = np.random.RandomState((int(seed) * _SEED_STRIDE + salt) % 2**32)
    ragged = count % _BLOCK
    bits = twister.randint(0, 2**32, count + (_BLOCK if ragged else 0), dtype=np.uint32)
    values = _box_muller(bits[: count - ragged])
    if ragged:  # PyTorch then draws the last 16 values afresh
        values = np.concatenate([values[: count - _BLOCK], _box_muller(bits[count:])])
    values = values.reshape(shape)
    return values if last is None else values.take(range(-last, 0), axis)


def _box_muller(bits: NDArray[np.uint32]) -> NDArray[np.float32]:
    halves = bits.reshape(-1, 2, _BLOCK // 2)
    values = np.empty(halves.shape, dtype=np.float32)
    for start in range(0, len(halves), _BLOCKS_AT_ONCE):
        part = slice(start, start + _BLOCKS_AT_ONCE)
        uniform = (halves[part].view(np.int32) & 0xFFFFFF).swapaxes(0, 1).astype(np.float32, "C")
        uniform *= np.float32(2.0**-24)
        radius = np.sqrt(np.float32(-2) * np.log(np.float32(1) - uniform[0]))
        angle = np.float32(2 * np.pi) * uniform[1]
        values[part, 0], values[part, 1] = radius * np.cos(angle), radius * np.sin(angle)
    return values.ravel()
