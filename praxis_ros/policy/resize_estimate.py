"""A separable resize in float32, summed in whatever order is quickest.

Each output line is a vector of weights times a few input lines, which BLAS does without repacking
either. Rows come first, since a pass over whole rows shrinks the data. The result is transposed so
that columns are lines too. A few rows are taken at a time, so that the floats, four times the size
of the frame, stay in the cache. The calls are few and long, so threads seldom wait for the GIL.
"""

from collections.abc import Iterable
from concurrent.futures import Executor
from threading import Lock
from typing import NamedTuple

import cv2
import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

Image = NDArray[np.uint8]
Floats = NDArray[np.float32]
Taps = tuple[NDArray[np.int32], Floats]  # indices and weights, both (outputs, taps)

STRIP_ROWS, ROWS_AT_ONCE = 56, 14  # of the result
LONGEST_RUN = 32
LINES_AT_ONCE = 4  # that BLAS adds up in one pass: 7 take longer than 8
CACHE_LINE = 16  # floats
# For a larger matrix, the OpenBLAS of NumPy 1.26 starts threads that spin on the robot's cores.
SINGLE_THREAD_MATRIX = 9215


class Windows(NamedTuple):
    """Outputs in evenly spaced runs of evenly spaced windows, so that one `matmul` does them all.

    A window may overhang the source, and the last run the outputs. Their weights are 0 there.
    """

    inputs: slice  # that have a tap
    start: int  # of the first window
    steps: tuple[int, int]  # from run to run, and within one
    weights: Floats  # (runs, outputs in each, 1, window)

    @property
    def length(self) -> int:
        """The lines from `start` that the windows cover."""
        runs, outputs, _, window = self.weights.shape
        return int((runs - 1) * self.steps[0] + (outputs - 1) * self.steps[1] + window)

    @property
    def filled(self) -> slice:
        """Where the inputs lie among those lines."""
        return slice(self.inputs.start - self.start, self.inputs.stop - self.start)

    def of(self, lines: Floats) -> Floats:
        """(runs, outputs in each, window, ...) of `lines`, which begin at `start`."""
        assert len(lines) >= self.length
        runs, outputs, _, window = self.weights.shape
        strides = (*(step * lines.strides[0] for step in self.steps), *lines.strides)
        shape = (runs, outputs, window, *lines.shape[1:])
        return as_strided(lines, shape, strides, writeable=False)


class Product(NamedTuple):
    """The arguments of one `matmul` call, as views of the buffers."""

    weights: Floats
    windows: Floats
    result: Floats


class RowStep(NamedTuple):
    rows: slice  # of the frame
    floats: Floats  # where they are put: (rows, columns, 3)
    product: Product


class Estimator:
    """With `threads`, the strips are made side by side."""

    def __init__(self, rows: Taps, columns: Taps, threads: Executor | None = None) -> None:
        self._shape = (len(rows[0]), len(columns[0]), 3)
        self._map = threads.map if threads else map
        across = _windows(columns, range(1, LONGEST_RUN + 1))
        self._strips = [
            (part, _Strip(taps, across, len(columns[0]))) for part, taps in _cut(rows, STRIP_ROWS)
        ]
        self._buffers_in_use = Lock()

    def bounds(self, frame: Image, margin: float) -> tuple[Image, Image]:
        """The resized (height, width, 3) frame, rounded after subtracting and adding `margin`."""
        low, high = np.empty(self._shape, np.uint8), np.empty(self._shape, np.uint8)

        def fill(item: tuple[slice, _Strip]) -> None:
            rows, strip = item
            values = strip.resize(frame)
            for bound, shift in ((low[rows], -margin), (high[rows], margin)):
                cv2.transpose(
                    cv2.convertScaleAbs(values, beta=shift), bound.reshape(len(bound), -1)
                )

        with self._buffers_in_use:
            list(self._map(fill, self._strips))
        return low, high


class _Strip:
    """Its buffers are kept between calls: faulting in fresh pages would double the time.

    They only ever hold finite values, so a weight of 0 hides whatever is left in them.
    """

    def __init__(self, rows: Taps, across: Windows, width: int) -> None:
        self._height, self._width, self._crop = len(rows[0]), width, across.inputs
        self._plan_rows(rows)
        self._plan_columns(across)

    def resize(self, frame: Image) -> Floats:
        """(3 * width, height), until the next call."""
        for rows, floats, product in self._row_steps:
            floats[...] = frame[rows, self._crop]
            np.matmul(*product)
        cv2.transpose(self._short, self._transposed)
        np.matmul(*self._column_product)
        return self._values

    def _plan_rows(self, rows: Taps) -> None:
        steps = [
            (part, _windows(taps, _divisors(len(taps[0]))))
            for part, taps in _cut(rows, ROWS_AT_ONCE)
        ]
        length = 3 * (self._crop.stop - self._crop.start)
        window = max(down.weights.shape[-1] for _, down in steps)
        piece = _even_share(length, SINGLE_THREAD_MATRIX // window, CACHE_LINE)
        pieces = -(-length // piece)  # of a row, each with a product of its own
        lines = np.zeros((max(down.length for _, down in steps), pieces, piece), np.float32)
        pixels = lines.reshape(len(lines), -1)[:, :length].reshape(len(lines), -1, 3)
        short = np.zeros((self._height, pieces * piece), np.float32)
        self._short = short[:, :length]
        self._row_steps = []
        for part, down in steps:
            result = short[part].reshape(*down.weights.shape[:2], pieces, 1, piece)
            product = Product(down.weights[:, :, None], down.of(lines).swapaxes(2, 3), result)
            self._row_steps.append(RowStep(down.inputs, pixels[down.filled], product))

    def _plan_columns(self, across: Windows) -> None:
        """A column of the transposed strip is one line: all of its red, then green, then blue."""
        lines = np.zeros((across.length, 3 * self._height), np.float32)
        self._transposed = lines[across.filled].reshape(-1, self._height)
        values = np.zeros((*across.weights.shape[:-1], 3 * self._height), np.float32)
        self._values = values.reshape(-1, self._height)[: 3 * self._width]
        self._column_product = Product(across.weights, across.of(lines), values)


def _windows(taps: Taps, run_lengths: Iterable[int]) -> Windows:
    """In the runs that take the least work. 1280 pixels to 416 repeat after 13, for example."""
    indices, weights = taps
    outputs, starts = np.arange(len(indices))[:, None], indices.min(axis=1)
    scale = (starts[-1] - starts[0]) / max(len(starts) - 1, 1)
    inputs = slice(int(indices.min()), int(indices.max()) + 1)

    def in_runs_of(length: int) -> Windows:
        steps, (run, place) = (round(length * scale), round(scale)), np.divmod(outputs, length)
        offsets = indices - run * steps[0] - place * steps[1]
        window = _round_up(int(np.ptp(offsets)) + 1, LINES_AT_ONCE)
        dense = np.zeros((run.max() + 1, length, 1, window), np.float32)
        np.add.at(dense[:, :, 0], (run, place, offsets - offsets.min()), weights)
        return Windows(inputs, int(offsets.min()), steps, dense)

    return min(map(in_runs_of, run_lengths), key=lambda windows: windows.weights.size)


def _cut(taps: Taps, size: int) -> list[tuple[slice, Taps]]:
    parts = (slice(first, first + size) for first in range(0, len(taps[0]), size))
    return [(part, (taps[0][part], taps[1][part])) for part in parts]


def _divisors(number: int) -> list[int]:
    return [each for each in range(1, number + 1) if number % each == 0]


def _even_share(total: int, most: int, unit: int) -> int:
    """The size, in whole units, of the fewest equal parts of at most `most` that cover `total`."""
    parts = -(-total // max(most // unit * unit, unit))
    return _round_up(-(-total // parts), unit)


def _round_up(value: int, unit: int) -> int:
    return -(-value // unit) * unit
