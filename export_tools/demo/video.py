"""The demo's video. The cell's positions are sampled during the run, and rendered after it."""

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import cv2

from praxis_ros.errors import PraxisError
from praxis_ros.inputs import Frame, Values
from praxis_ros.sim.cell import Cell
from praxis_ros.sim.drivers import Drivers

FRAMES_PER_SECOND = 20
MAX_FRAMES = 60 * FRAMES_PER_SECOND
MAX_IDLE_FRAMES = 5  # kept of each wait for a chunk
HEIGHT, WIDTH, MARGIN = 480, 848, 14
INSET = (126, 224)  # height and width of a camera's view
STDERR = 2
GREY, GREEN, RED = (170, 180, 196), (96, 224, 160), (255, 120, 110)


class VideoSample(NamedTuple):
    time: float  # s
    positions: Values
    task: str
    caption: str
    colour: Sequence[int]
    unplugged: frozenset[str]


class Video:
    def __init__(self, drivers: Drivers[Cell]) -> None:
        self.start = 0.0  # s since the epoch; sampling begins once this is set
        self.task, self.caption, self.colour = "", "", GREY
        self._drivers, self._targets, self._idle = drivers, 0, 0
        self._samples: list[VideoSample] = []
        drivers.jobs.append((FRAMES_PER_SECOND, self._sample))

    def elapsed(self) -> float:
        return time.time() - self.start

    def write(self, path: Path) -> None:
        """As WebM."""
        with _no_stderr():  # OpenCV warns that WebM has no tag for the codec, and then writes it
            codec = cv2.VideoWriter.fourcc(*"VP80")
            writer = cv2.VideoWriter(str(path), codec, FRAMES_PER_SECOND, (WIDTH, HEIGHT))
        if not writer.isOpened():
            raise PraxisError(f"OpenCV cannot write {path}. Install opencv-python-headless")
        cell = Cell()
        for sample in self._samples:
            writer.write(cv2.cvtColor(_render(cell, sample), cv2.COLOR_RGB2BGR))
        writer.release()

    def _sample(self, now: int) -> None:
        drivers = self._drivers
        is_idle = drivers.targets == self._targets and self.colour == GREY
        self._targets, self._idle = drivers.targets, self._idle + 1 if is_idle else 0
        if self.start and self._idle <= MAX_IDLE_FRAMES and len(self._samples) < MAX_FRAMES:
            overlay = (self.task, self.caption, self.colour, frozenset(drivers.unplugged))
            self._samples.append(VideoSample(self.elapsed(), drivers.cell.snapshot(), *overlay))


@contextmanager
def _no_stderr() -> Iterator[None]:
    original = os.dup(STDERR)
    with Path(os.devnull).open("wb") as null:
        os.dup2(null.fileno(), STDERR)
    try:
        yield
    finally:
        os.dup2(original, STDERR)
        os.close(original)


def _render(cell: Cell, sample: VideoSample) -> Frame:
    def write(text: str, place: tuple[int, int], size: float, colour: Sequence[int]) -> None:
        cv2.putText(frame, text, place, cv2.FONT_HERSHEY_DUPLEX, size, colour, 1, cv2.LINE_AA)

    cell.restore(sample.positions)
    frame = cell.draw("spectator", (HEIGHT, WIDTH))
    for index, view in enumerate(("exterior", "wrist")):
        top, left = 28 + index * (INSET[0] + 28), WIDTH - MARGIN - INSET[1]
        inset = frame[top : top + INSET[0], left : left + INSET[1]]
        inset[...] = 0 if view in sample.unplugged else cell.draw(view, INSET)
        cv2.rectangle(frame, (left, top), (left + INSET[1], top + INSET[0]), GREY)
        write(f"{view} camera", (left, top - 7), 0.45, GREY)
        if view in sample.unplugged:
            write("no signal", (left + 66, top + 68), 0.6, RED)
    cv2.rectangle(frame, (0, HEIGHT - 44), (WIDTH, HEIGHT), (24, 29, 38), cv2.FILLED)
    write(sample.task[:30], (MARGIN, HEIGHT - 15), 0.7, (255, 255, 255))
    write(sample.caption[:44], (WIDTH // 2 - 30, HEIGHT - 16), 0.6, sample.colour)
    write(f"{sample.time:.1f} s", (MARGIN, 28), 0.55, GREY)
    return frame
