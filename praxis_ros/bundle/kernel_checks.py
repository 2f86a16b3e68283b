"""Seeded inputs for each operation of the `graph` programs, and what its plain definition gave.

Neither is stored whole. An input is a short pattern that repeats, and a result is a count sketch.
The export and the robot both use the functions here, whose results are the same on every machine.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from praxis_ros.bundle.manifest import DType, Record, TensorSpec

BUCKETS = 1021  # a prime, so that no row or tile of a tensor lines up with them
_LINES_AT_ONCE = 256


class Seed(Record, frozen=True, kw_only=True):
    """An input: `count` values that repeat after `period`. `uint8` holds E4M3 floats."""

    dtype: DType
    count: int
    period: int
    low: float
    high: float
    salt: int


class ExpectedResult(Record, frozen=True, kw_only=True):
    spec: TensorSpec
    strides: tuple[int, ...]  # values
    is_e4m3: bool  # `uint8` that is compared as the FP8 numbers that it holds
    sketch: bytes  # float32
    tolerance: float  # of the difference's root mean square, over the result's own
    gain_tolerance: float  # of the part of that difference which is a multiple of the result

    @property
    def read_as(self) -> np.dtype[Any]:
        return np.dtype(ml_dtypes.float8_e4m3fn) if self.is_e4m3 else self.spec.numpy_dtype


class KernelCheck(Record, frozen=True, kw_only=True):
    inputs: tuple[Seed, ...]
    results: tuple[ExpectedResult, ...]


type KernelChecks = dict[str, KernelCheck]  # by the operation's key


def reach(shape: Sequence[int], strides: Sequence[int]) -> int:
    """The span of a strided view, in values, from its first to its last."""
    return 0 if 0 in shape else 1 + sum((n - 1) * s for n, s in zip(shape, strides, strict=True))


def pattern(seed: Seed) -> NDArray[Any]:
    """One period. Values of both signs are mostly small, as activations and weights are."""
    size = min(seed.count, seed.period)
    values = seed.low + (seed.high - seed.low) * _uniform(size, 2 * seed.salt)
    if seed.low < 0:
        values = values * _uniform(size, 2 * seed.salt + 1)
    narrow = values.astype(np.float32)
    if seed.dtype == "uint8":
        return narrow.astype(ml_dtypes.float8_e4m3fn).view(np.uint8)
    return narrow.astype(TensorSpec(dtype=seed.dtype, shape=()).numpy_dtype)


def sketch(values: NDArray[Any]) -> NDArray[np.float32]:
    """The sum of the values in lines of `BUCKETS`, each value with a random sign.

    Every value counts, and the distance between two sketches estimates that between their tensors.
    """
    flat = values.reshape(-1)
    widen = _widener(flat.dtype)
    lines, rest = divmod(len(flat), BUCKETS)
    # A value's sign is its line's, times that of its place among the lines that are taken at once.
    signs, places = _signs(lines + 1, 0), _signs(_LINES_AT_ONCE * BUCKETS, 1)
    total = np.zeros(BUCKETS, np.float32)
    with np.errstate(invalid="ignore", over="ignore"):
        total[:rest] = signs[lines] * places[-BUCKETS:][:rest] * widen(flat[lines * BUCKETS :])
        for first in range(0, lines, _LINES_AT_ONCE):
            stop = min(lines, first + _LINES_AT_ONCE)
            block = widen(flat[first * BUCKETS : stop * BUCKETS])
            block *= places[: len(block)]
            total += np.einsum("l,lb->b", signs[first:stop], block.reshape(-1, BUCKETS))
    return total


def deviation(found: NDArray[np.float32], result: ExpectedResult) -> tuple[float, float]:
    """The relative error and the error of scale. Both are NaN if a value was not finite."""
    expected = np.frombuffer(result.sketch, np.float32).astype(np.float64)
    if not np.isfinite(found).all():
        return np.nan, np.nan
    difference, energy = found - expected, max(float(expected @ expected), 1e-60)
    return float(np.sqrt(difference @ difference / energy)), float(difference @ expected / energy)


@functools.cache
def _widener(dtype: np.dtype[Any]) -> Callable[[NDArray[Any]], NDArray[np.float32]]:
    """To float32. For these two types a table is several times as fast as NumPy's conversion."""
    if dtype not in (np.float16, ml_dtypes.float8_e4m3fn):
        return lambda values: values.astype(np.float32)
    bits = f"u{dtype.itemsize}"
    table = np.arange(256**dtype.itemsize).astype(bits).view(dtype).astype(np.float32)
    return lambda values: table.take(values.view(bits), mode="wrap")


@functools.lru_cache(maxsize=4)
def _signs(count: int, stream: int) -> NDArray[np.float32]:
    return np.where(_uniform(count, stream) < 0.5, np.float32(-1), np.float32(1))


@functools.lru_cache(maxsize=32)
def _uniform(count: int, stream: int) -> NDArray[np.float64]:
    """From 0 to 1, by SplitMix64. NumPy's generators may change from one release to the next."""
    bits = np.arange(1, count + 1, dtype=np.uint64) + np.uint64(stream << 32)
    bits *= np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits = (bits ^ bits >> np.uint64(shift)) * np.uint64(factor)
    return (bits >> np.uint64(41)).astype(np.float64) * 2.0**-23  # float32 holds these exactly
