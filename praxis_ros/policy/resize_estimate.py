"""A separable resize in float32, summed in whatever order is quickest.

It works on one strip of output rows at a time, so that the floats, four times the size of the
frame, never leave the cache. Rows come first: a pass over whole rows is quick and shrinks the data.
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

STRIP_ROWS = 32
BLOCKS_IN_A_RUN = 8
# OpenBLAS starts threads for a product with more multiplications than these, and they then spin on
# cores that the robot needs. The limit for a vector is that of the versions in NumPy 1.26.
SINGLE_THREAD_MATRIX, SINGLE_THREAD_VECTOR = 1 << 18, 9215


class Run(NamedTuple):
    """Blocks of outputs whose inputs are evenly spaced windows, so one `matmul` call does them all.

    A window may overhang the source. Its weights are 0 there.
    """

    first_output: int
    start: int  # of the first window
    stride: int
    matrices: Floats  # (blocks, outputs of a block, window)

    @property
    def end(self) -> int:
        blocks, _, window = self.matrices.shape
        return int(self.start + (blocks - 1) * self.stride + window)

    def windows(self, lines: Floats) -> Floats:
        """(blocks, window, ...) of `lines`, which begin at `start`."""
        assert len(lines) >= self.end - self.start
        blocks, _, window = self.matrices.shape
        shape, strides = (blocks, window, *lines.shape[1:]), lines.strides
        return as_strided(lines, shape, (self.stride * strides[0], *strides), writeable=False)


class Product(NamedTuple):
    """The arguments of one `matmul` call, as views of the buffers."""

    matrices: Floats
    windows: Floats
    result: Floats


class RowStep(NamedTuple):
    rows: slice  # of the frame
    floats: Floats  # where they are put: (rows, columns, 3)
    product: Product


class Estimator:
    def __init__(self, rows: Taps, columns: Taps) -> None:
        self._height, self._width = len(rows[0]), len(columns[0])
        self._crop = slice(int(columns[0].min()), int(columns[0].max()) + 1)
        # The buffers are kept between calls: faulting in fresh pages would double the time. They
        # only ever hold finite values, so a weight of 0 hides whatever is left in them.
        self._buffers_in_use = Lock()
        self._plan_rows(rows)
        self._plan_columns(columns)

    def bounds(self, frame: Image, margin: float) -> tuple[Image, Image]:
        """The resized (height, width, 3) frame, rounded after subtracting and adding `margin`."""
        shape = (len(self._strips), STRIP_ROWS, len(self._values) // 3, 3)
        bounds = np.empty((2, *shape), np.uint8)
        with self._buffers_in_use:
            for number, steps in enumerate(self._strips):
                for rows, floats, product in steps:
                    floats[...] = frame[rows, self._crop]
                    np.matmul(*product)
                cv2.transpose(self._short, self._turned)
                for product in self._column_products:
                    np.matmul(*product)
                for bound, shift in zip(bounds[:, number], (-margin, margin), strict=True):
                    rounded = cv2.convertScaleAbs(self._values, beta=shift)
                    cv2.transpose(rounded, bound.reshape(STRIP_ROWS, -1))
        trimmed = bounds.reshape(2, -1, *shape[2:])[:, : self._height, : self._width]
        return trimmed[0].copy(), trimmed[1]

    def _plan_rows(self, taps: Taps) -> None:
        """Each output row is a vector times a matrix, which BLAS does without repacking either."""
        runs = _runs(taps, 1)
        length = 3 * (self._crop.stop - self._crop.start)
        longest_piece = SINGLE_THREAD_VECTOR // max(run.matrices.shape[2] for run in runs)
        pieces = -(-length // max(longest_piece // 16 * 16, 16))
        piece = -(-length // (16 * pieces)) * 16  # whole cache lines
        lines = np.zeros((max(run.end - run.start for run in runs), pieces, piece), np.float32)
        short = np.zeros((STRIP_ROWS, pieces, 1, piece), np.float32)
        self._short = short.reshape(STRIP_ROWS, -1)
        pixels = lines.reshape(len(lines), -1)[:, :length].reshape(len(lines), -1, 3)
        self._strips: list[list[RowStep]] = [[] for _ in range(0, self._height, STRIP_ROWS)]
        for run in runs:
            strip, row = divmod(run.first_output, STRIP_ROWS)
            indices = taps[0][run.first_output :][: len(run.matrices)]
            rows = slice(int(indices.min()), int(indices.max()) + 1)
            result = short[row : row + len(run.matrices)]
            product = Product(run.matrices[:, None], run.windows(lines).swapaxes(1, 2), result)
            floats = pixels[rows.start - run.start : rows.stop - run.start]
            self._strips[strip].append(RowStep(rows, floats, product))

    def _plan_columns(self, taps: Taps) -> None:
        """The strip is turned, so that a column is a line of 3 * STRIP_ROWS values."""
        line = 3 * STRIP_ROWS
        for block in (8, 4, 2):  # the numbers of outputs that BLAS works on at once
            runs = _runs(taps, block)
            if max(run.matrices[0].size for run in runs) * line <= SINGLE_THREAD_MATRIX:
                break
        first = min(run.start for run in runs)
        end = max(self._crop.start + -(-self._short.shape[1] // 3), *(run.end for run in runs))
        lines = np.zeros((end - first, line), np.float32)
        self._turned = lines[self._crop.start - first :].reshape(-1, STRIP_ROWS)
        self._turned = self._turned[: self._short.shape[1]]
        values = np.zeros((-(-self._width // block), block, line), np.float32)
        self._values = values.reshape(-1, STRIP_ROWS)
        self._column_products = [
            Product(
                run.matrices,
                run.windows(lines[run.start - first :]),
                values[run.first_output // block :][: len(run.matrices)],
            )
            for run in runs
        ]


def _runs(taps: Taps, block: int) -> list[Run]:
    """The last block is filled up with copies of the last output."""
    padding = ((0, -len(taps[0]) % block), (0, 0))
    indices, weights = (
        np.pad(part, padding, mode="edge").reshape(-1, block, part.shape[1]) for part in taps
    )
    runs = []
    for first in range(0, len(indices), BLOCKS_IN_A_RUN):
        blocks = slice(first, first + BLOCKS_IN_A_RUN)
        starts = indices[blocks].min(axis=(1, 2))
        stride = round(int(starts[-1] - starts[0]) / max(len(starts) - 1, 1))
        number, output = np.arange(len(starts))[:, None, None], np.arange(block)[:, None]
        places = indices[blocks] - stride * number
        start = int(places.min())
        matrices = np.zeros((len(starts), block, int(places.max()) + 1 - start), np.float32)
        np.add.at(matrices, (number, output, places - start), weights[blocks])
        runs.append(Run(first * block, start, stride, matrices))
    return runs
