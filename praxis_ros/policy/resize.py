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

from concurrent.futures import Executor
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from praxis_ros.policy.resize_estimate import Estimator

Image = NDArray[np.uint8]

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

    def __init__(self, plan: TilePlan, threads: Executor | None = None) -> None:
        self.plan = plan
        rows, columns = ((axis.indices, axis.weights) for axis in plan)
        self._estimator = Estimator(rows, columns, threads)
        # In either order, a pass of n taps errs by at most n + 1 half steps of a float32 below 256.
        taps = plan.rows.indices.shape[1] + plan.columns.indices.shape[1]
        self._tie_margin = 2 * (taps + 2) * 2.0**-17

    def __call__(self, frame: Image) -> Image:
        """(height, width, 3) uint8 -> the tile."""
        # Where both ends of the margin round to the same byte, so does PyTorch's value.
        tile, highest = self._estimator.bounds(frame, self._tie_margin)
        ties = np.flatnonzero(tile != highest)
        if len(ties):
            frame = np.ascontiguousarray(frame)
        step = _EXACT_TAPS_AT_ONCE // self.plan.rows.indices.shape[1]
        step = max(step // self.plan.columns.indices.shape[1], 1)
        for start in range(0, len(ties), step):
            y, x, channel = np.unravel_index(ties[start : start + step], tile.shape)
            tile[y, x, channel] = np.rint(self._exact(frame, y, x, channel))
        return tile

    def _exact(
        self, frame: Image, y: NDArray[np.intp], x: NDArray[np.intp], channel: NDArray[np.intp]
    ) -> NDArray[np.float32]:
        rows, columns = self.plan
        row_starts = rows.indices.T.take(y, axis=1) * np.intp(3 * frame.shape[1])
        within_row = 3 * columns.indices.T.take(x, axis=1) + channel
        patches = frame.take(row_starts + within_row[:, None])  # (column taps, row taps, values)
        return _sum_taps(_sum_taps(patches, columns, x), rows, y)


def _sum_taps(
    values: Image | NDArray[np.float32], plan: AxisPlan, outputs: NDArray[np.intp]
) -> NDArray[np.float32]:
    """(taps, ..., outputs) -> (..., outputs)."""
    shape = (len(values), *[1] * (values.ndim - 2), len(outputs))
    weights = plan.weights.T.take(outputs, axis=1).reshape(shape)
    fused = plan.fused.T.take(outputs, axis=1).reshape(shape)
    exact = values * weights.astype(np.float64)  # added unrounded, it stands in for an FMA
    rounded = exact.astype(np.float32)
    total: NDArray[np.float32] = rounded[0]
    for product in np.where(fused, exact, rounded)[1:]:
        total = (total + product).astype(np.float32)
    return total
