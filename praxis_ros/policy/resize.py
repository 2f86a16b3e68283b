"""Bilinear resizing that gives the same bytes as PyTorch's float32 resize on an x86-64 CPU.

A value that lands within about 1e-4 of a half is rounded up or down by the order of the float32
operations, and scaled camera images hold many such ties. So the order is part of the answer:

1. Along each row first (`TilePlan.columns`), then down the columns (`TilePlan.rows`). The values
   between the two passes are float32 and are not rounded to integers.
2. In each pass, output `i` starts as `total = source[indices[i, 0]] * weights[i, 0]`. Then, for
   each further tap `j` in order, with `value = source[indices[i, j]]`:
   `total = fma(value, weights[i, j], total)` (one rounding) where `fused[i, j]`, and
   `total = total + value * weights[i, j]` (two roundings) where not.
3. The result is rounded to the nearest integer, halves to even. It is always within 0 to 255.
"""

from threading import Lock
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

Image = NDArray[np.uint8]

# OpenBLAS starts threads for a matrix product with more multiplications than this, and they then
# spin on cores that the robot needs.
_SINGLE_THREAD_PRODUCT = 1 << 18
_EXACT_TAPS_AT_ONCE = 1 << 18  # bounds the memory for an image that is all ties


class AxisPlan(NamedTuple):
    """The taps of each output row or column, in the order they are summed: (outputs, taps).

    Outputs with fewer taps are padded with weight 0. Every index is inside the source.
    """

    indices: NDArray[np.int32]
    weights: NDArray[np.float32]
    fused: NDArray[np.bool_]

    def window(self, source_start: int, first_output: int, outputs: int) -> "AxisPlan":
        """Some of the outputs, read from a source that begins at `source_start` of a larger one."""
        kept = slice(first_output, first_output + outputs)
        return AxisPlan(
            self.indices[kept] + np.int32(source_start), self.weights[kept], self.fused[kept]
        )


class TilePlan(NamedTuple):
    """How a whole camera frame becomes a tile: crop, resize and trim in one."""

    rows: AxisPlan
    columns: AxisPlan


def plan_axis(source: int, target: int, antialias: bool) -> AxisPlan:
    """Every cast below is one that PyTorch makes: the weights are equal to the last bit."""
    if source == target:
        indices = np.arange(target, dtype=np.int32)[:, None]
        return AxisPlan(indices, np.ones((target, 1), np.float32), np.ones((target, 1), np.bool_))
    return (_triangle_filter if antialias else _two_neighbours)(source, target)


def _triangle_filter(source: int, target: int) -> AxisPlan:
    scale = np.float32(source) / np.float32(target)
    radius = max(scale, np.float32(1))
    centres = (float(scale) * (np.arange(target) + 0.5)).astype(np.float32)[:, None]
    first = ((centres - radius).astype(np.float64) + 0.5).astype(np.int32).clip(0, source)
    end = ((centres + radius).astype(np.float64) + 0.5).astype(np.int32).clip(0, source)
    taps = np.arange((end - first).max(), dtype=np.int32)
    indices = first + taps
    distances = (indices.astype(np.float32) - centres).astype(np.float64) + 0.5
    distances = np.abs(distances * float(np.float32(1 / float(radius)))).astype(np.float32)
    weights = np.where(indices < end, np.maximum(1 - distances, 0), 0).astype(np.float32)
    weights /= np.cumsum(weights, axis=1)[:, -1:]  # summed in order; `sum` would go in pairs
    # After the first tap, PyTorch's compiler multiplies four at a time and fuses only the rest.
    return AxisPlan(np.minimum(indices, end - 1), weights, taps > (end - first - 1) // 4 * 4)


def _two_neighbours(source: int, target: int) -> AxisPlan:
    scale = np.float32(source) / np.float32(target)
    positions = np.maximum(scale * (np.arange(target, dtype=np.float32) + 0.5) - 0.5, 0)
    before = np.floor(positions)
    share = positions - before
    indices = np.stack([before + 1, before], axis=1).clip(0, source - 1).astype(np.int32)
    return AxisPlan(indices, np.stack([share, 1 - share], axis=1), np.ones((target, 2), np.bool_))


class Resizer:
    """Applies one plan: matrix products for all values, the exact order for those near a tie."""

    def __init__(self, plan: TilePlan) -> None:
        self.plan = plan
        rows, columns = plan
        self._crop = slice(int(columns.indices.min()), int(columns.indices.max()) + 1)
        self._row_bands = _bands(rows, 3 * (self._crop.stop - self._crop.start))
        self._column_bands = _bands(
            columns._replace(indices=columns.indices - np.int32(self._crop.start)),
            3 * len(rows.indices),
        )
        # In either order, a pass of n taps errs by at most n + 1 half steps of a float32 below 256.
        taps = rows.indices.shape[1] + columns.indices.shape[1]
        self._tie_margin = 2 * (taps + 2) * 2.0**-17
        # Kept between calls: faulting in fresh pages would take twice as long as the arithmetic.
        height, width = len(rows.indices), len(columns.indices)
        self._short = np.empty((height, self._crop.stop - self._crop.start, 3), np.float32)
        self._turned = np.empty((self._short.shape[1], height, 3), np.float32)
        self._values, self._rounded = np.empty((2, width, height, 3), np.float32)
        self._buffers_in_use = Lock()

    def __call__(self, frame: Image) -> Image:
        """(height, width, 3) uint8 -> the tile."""
        with self._buffers_in_use:
            # In the other order than PyTorch: a pass over whole rows is quick and shrinks the data.
            _apply_bands(self._row_bands, frame[:, self._crop], self._short)
            cv2.transpose(self._short, self._turned)
            values, rounded = self._values, self._rounded
            _apply_bands(self._column_bands, self._turned, values)
            values -= np.rint(values, out=rounded)
            ties = np.flatnonzero(np.abs(values, out=values) >= 0.5 - self._tie_margin)
            tile = np.asarray(cv2.transpose(rounded.astype(np.uint8)), dtype=np.uint8)

        step = _EXACT_TAPS_AT_ONCE // self.plan.rows.indices.shape[1]
        step = max(step // self.plan.columns.indices.shape[1], 1)
        for start in range(0, len(ties), step):
            x, y, channel = np.unravel_index(ties[start : start + step], values.shape)
            tile[y, x, channel] = np.rint(self._exact(frame, y, x, channel))
        return tile

    def _exact(
        self, frame: Image, y: NDArray[np.intp], x: NDArray[np.intp], channel: NDArray[np.intp]
    ) -> NDArray[np.float32]:
        rows, columns = self.plan
        # (column taps, row taps, values)
        patches = frame[rows.indices[y].T[None], columns.indices[x].T[:, None], channel]
        return _sum_taps(_sum_taps(patches.astype(np.float32), columns, x), rows, y)


class _Band(NamedTuple):
    """A few neighbouring outputs, as a dense matrix over the inputs that they read."""

    outputs: slice
    inputs: slice
    matrix: NDArray[np.float32]


def _bands(plan: AxisPlan, line_length: int) -> list[_Band]:
    count, taps = plan.indices.shape
    stride = np.ptp(plan.indices) / count
    size = 8
    while size > 1 and size * (size * stride + taps) * line_length > _SINGLE_THREAD_PRODUCT:
        size -= 1
    bands = []
    for start in range(0, count, size):
        outputs = slice(start, min(start + size, count))
        indices = plan.indices[outputs]
        inputs = slice(int(indices.min()), int(indices.max()) + 1)
        matrix = np.zeros((len(indices), inputs.stop - inputs.start), np.float32)
        cells = np.arange(len(indices))[:, None], indices - inputs.start
        np.add.at(matrix, cells, plan.weights[outputs])
        bands.append(_Band(outputs, inputs, matrix))
    return bands


def _apply_bands(
    bands: list[_Band], image: Image | NDArray[np.float32], result: NDArray[np.float32]
) -> None:
    """Resize the first axis. Bytes become floats one band at a time, which stays in the cache."""
    result = result.reshape(len(result), -1)
    for outputs, inputs, matrix in bands:
        lines = np.ascontiguousarray(image[inputs], dtype=np.float32)
        np.matmul(matrix, lines.reshape(len(lines), -1), out=result[outputs])


def _sum_taps(
    values: NDArray[np.float32], plan: AxisPlan, outputs: NDArray[np.intp]
) -> NDArray[np.float32]:
    """(taps, ..., outputs) -> (..., outputs)."""
    weights, fused = plan.weights[outputs].T, plan.fused[outputs].T
    total: NDArray[np.float32] = values[0] * weights[0]
    for tap in range(1, len(values)):
        product = values[tap].astype(np.float64) * weights[tap]  # exact: it stands in for an FMA
        product = np.where(fused[tap], product, product.astype(np.float32))
        total = (total + product).astype(np.float32)
    return total
