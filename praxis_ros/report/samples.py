"""Summaries of a stream that take the same memory however long it runs."""

import math
from collections.abc import Callable, Mapping

import numpy as np


class Envelope:
    """Named values over time, as the lowest and highest in each of at most `size` slots.

    Short runs are kept exactly. When the slots run out, neighbours are merged, so a spike of one
    tick still shows after hours.
    """

    def __init__(self, period: float, size: int = 2048) -> None:
        self.stride = 1  # samples in a slot
        self._period = period
        self._count = 0
        self._times = np.zeros(size)
        self._columns: dict[str, np.ndarray] = {}  # (2, size): lowest, highest; NaN where empty

    @property
    def gap(self) -> float:
        """Slots further apart than this, in seconds, have a pause between them."""
        return 3 * self.stride * self._period

    def add(self, time: float, values: Mapping[str, float]) -> None:
        size = len(self._times)
        if self._count == size * self.stride:
            self._halve()
        slot, position = divmod(self._count, self.stride)
        self._count += 1
        if not position:
            self._times[slot] = time
        for name, value in values.items():
            if not math.isfinite(value):
                continue
            if (column := self._columns.get(name)) is None:
                column = self._columns[name] = np.full((2, size), np.nan)
            if not value >= column[0, slot]:
                column[0, slot] = value
            if not value <= column[1, slot]:
                column[1, slot] = value

    def times(self) -> np.ndarray:
        return self._times[: -(-self._count // self.stride)]

    def column(self, name: str) -> np.ndarray:
        """The lowest and the highest value in each slot: (2, slots)."""
        used = len(self.times())
        return (
            self._columns[name][:, :used] if name in self._columns else np.full((2, used), np.nan)
        )

    def _halve(self) -> None:
        half = len(self._times) // 2
        self._times[:half] = self._times[::2]
        for column in self._columns.values():
            column[0, :half] = np.fmin(column[0, ::2], column[0, 1::2])
            column[1, :half] = np.fmax(column[1, ::2], column[1, 1::2])
            column[:, half:] = np.nan
        self.stride *= 2


class Subsample[Item]:
    """Evenly spaced items, at most `size`. `make` is called only for an item that is kept."""

    def __init__(self, size: int, stride: int = 1) -> None:
        self.items: list[Item] = []
        self._size, self._stride, self._count = size, stride, 0

    def offer(self, make: Callable[[], Item]) -> None:
        if self._count % self._stride == 0:
            self.items.append(make())
            if len(self.items) > self._size:
                del self.items[1::2]
                self._stride *= 2
        self._count += 1


class RunningStats:
    """The count, mean and maximum of a quantity."""

    def __init__(self) -> None:
        self.count = 0
        self.largest = 0.0
        self.largest_at = 0.0  # s
        self.total = 0.0

    @property
    def mean(self) -> float:
        return self.total / max(self.count, 1)

    def add(self, time: float, value: float) -> None:
        if math.isfinite(value):
            if not self.count or value > self.largest:
                self.largest, self.largest_at = value, time
            self.count += 1
            self.total += value
