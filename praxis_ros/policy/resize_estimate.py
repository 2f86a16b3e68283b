"""A separable resize in float32, summed in whatever order is quickest.

Each output line is a vector of weights times a few input lines, which BLAS does without repacking
either. Rows come first, since a pass over whole rows shrinks the data; the result is then turned so
that columns are lines too. One strip of output rows is finished at a time, so that the floats, four
times the size of the frame, stay in the cache.
"""

from threading import Lock
from typing import NamedTuple

import cv2
import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

Image = NDArray[np.uint8]
Floats = NDArray[np.float32]
Taps = tuple[NDArray[np.int32], Floats]  # indices and weights, both (outputs, taps)

MAX_STRIP_ROWS = 64
ROWS_IN_A_RUN, COLUMNS_IN_A_RUN = 8, 16
LINES_AT_ONCE = 4  # that BLAS adds up in one pass: 7 take longer than 8
CACHE_LINE = 16  # floats
# For a larger matrix, the OpenBLAS of NumPy 1.26 starts threads that spin on the robot's cores.
SINGLE_THREAD_MATRIX = 9215


class Run(NamedTuple):
    """Outputs whose inputs are evenly spaced windows, so that one `matmul` call does them all.

    A window may overhang the source. Its weights are 0 there.
    """

    outputs: slice
    inputs: slice  # that have a tap
    start: int  # of the first window
    stride: int
    weights: Floats  # (outputs, 1, window)

    @property
    def end(self) -> int:
        outputs, _, window = self.weights.shape
        return int(self.start + (outputs - 1) * self.stride + window)

    def windows(self, lines: Floats) -> Floats:
        """(outputs, window, ...) of `lines`, which begin at `start`."""
        assert len(lines) >= self.end - self.start
        outputs, _, window = self.weights.shape
        shape, strides = (outputs, window, *lines.shape[1:]), lines.strides
        return as_strided(lines, shape, (self.stride * strides[0], *strides), writeable=False)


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
    def __init__(self, rows: Taps, columns: Taps) -> None:
        self._height, self._width = len(rows[0]), len(columns[0])
        self._strip_rows = _even_share(self._height, MAX_STRIP_ROWS, ROWS_IN_A_RUN)
        self._crop = slice(int(columns[0].min()), int(columns[0].max()) + 1)
        # The buffers are kept between calls: faulting in fresh pages would double the time. They
        # only ever hold finite values, so a weight of 0 hides whatever is left in them.
        self._buffers_in_use = Lock()
        self._plan_rows(_runs(rows, ROWS_IN_A_RUN))
        self._plan_columns(_runs(columns, COLUMNS_IN_A_RUN))

    def bounds(self, frame: Image, margin: float) -> tuple[Image, Image]:
        """The resized (height, width, 3) frame, rounded after subtracting and adding `margin`."""
        shape = (len(self._strips), self._strip_rows, 3 * self._width)
        low, high = np.empty(shape, np.uint8), np.empty(shape, np.uint8)
        with self._buffers_in_use:
            for number, steps in enumerate(self._strips):
                for rows, floats, product in steps:
                    floats[...] = frame[rows, self._crop]
                    np.matmul(*product)
                cv2.transpose(self._short, self._turned)
                for product in self._column_products:
                    np.matmul(*product)
                cv2.transpose(cv2.convertScaleAbs(self._values, beta=-margin), low[number])
                cv2.transpose(cv2.convertScaleAbs(self._values, beta=margin), high[number])
        rows, pixels = slice(self._height), (-1, self._width, 3)
        return low.reshape(pixels)[rows], high.reshape(pixels)[rows]

    def _plan_rows(self, runs: list[Run]) -> None:
        length = 3 * (self._crop.stop - self._crop.start)
        window = max(run.weights.shape[2] for run in runs)
        piece = _even_share(length, SINGLE_THREAD_MATRIX // window, CACHE_LINE)
        pieces = -(-length // piece)  # of a row, each with a product of its own
        lines = np.zeros((max(run.end - run.start for run in runs), pieces, piece), np.float32)
        pixels = lines.reshape(len(lines), -1)[:, :length].reshape(len(lines), -1, 3)
        short = np.zeros((self._strip_rows, pieces, 1, piece), np.float32)
        self._short = short.reshape(self._strip_rows, -1)
        self._strips: list[list[RowStep]] = [[] for _ in range(0, self._height, self._strip_rows)]
        for run in runs:
            strip, row = divmod(run.outputs.start, self._strip_rows)
            result = short[row : row + len(run.weights)]
            product = Product(run.weights[:, None], run.windows(lines).swapaxes(1, 2), result)
            floats = pixels[run.inputs.start - run.start : run.inputs.stop - run.start]
            self._strips[strip].append(RowStep(run.inputs, floats, product))

    def _plan_columns(self, runs: list[Run]) -> None:
        """A column of the turned strip is one line: all of its red, then green, then blue."""
        length = self._short.shape[1]
        first = min(run.start for run in runs)
        end = max(self._crop.start + -(-length // 3), *(run.end for run in runs))
        lines = np.zeros((end - first, 3 * self._strip_rows), np.float32)
        self._turned = lines[self._crop.start - first :].reshape(-1, self._strip_rows)[:length]
        values = np.zeros((self._width, 1, 3 * self._strip_rows), np.float32)
        self._values = values.reshape(-1, self._strip_rows)
        self._column_products = [
            Product(run.weights, run.windows(lines[run.start - first :]), values[run.outputs])
            for run in runs
        ]


def _runs(taps: Taps, length: int) -> list[Run]:
    runs = []
    for first in range(0, len(taps[0]), length):
        outputs = slice(first, first + length)
        indices, weights = taps[0][outputs], taps[1][outputs]
        stride = round(int(indices[-1].min() - indices[0].min()) / max(len(indices) - 1, 1))
        number = np.arange(len(indices))[:, None]
        places = (indices - stride * number).astype(np.intp)
        start = int(places.min())
        window = _round_up(int(places.max()) + 1 - start, LINES_AT_ONCE)
        dense = np.zeros((len(indices), window), np.float32)
        np.add.at(dense, (number, places - start), weights)
        inputs = slice(int(indices.min()), int(indices.max()) + 1)
        runs.append(Run(outputs, inputs, start, stride, dense[:, None]))
    return runs


def _even_share(total: int, most: int, unit: int) -> int:
    """The size, in whole units, of the fewest equal parts of at most `most` that cover `total`."""
    parts = -(-total // max(most // unit * unit, unit))
    return _round_up(-(-total // parts), unit)


def _round_up(value: int, unit: int) -> int:
    return -(-value // unit) * unit
