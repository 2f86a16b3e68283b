"""Reads and resizes a few ticks ahead of the controller. The policy takes tiles as they are.

Large frames are resized in a second process. A resize is hundreds of short NumPy calls, and on a
thread, passing the interpreter's lock back and forth between them costs more than the work.
"""

import dataclasses
import mmap
import os
import pickle
import subprocess
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import cache, partial

from praxis_ros.bundle.manifest import PolicySettings
from praxis_ros.errors import PraxisError
from praxis_ros.inputs import Frame
from praxis_ros.inputs.memory import reuse_frame_memory
from praxis_ros.policy.canvas import Canvas
from praxis_ros.replay import tile_worker
from praxis_ros.replay.sources import Moment

TICKS_AHEAD = 4
SLOTS = TICKS_AHEAD + 2
WORTH_A_PROCESS = 1 << 20  # bytes of one tick's frames

Job = Callable[[], list[Frame]]


class TileProcess:
    """Jobs share a ring of slots, so they must be finished in order and before it comes round."""

    def __init__(self, policy: PolicySettings, frame_bytes: int) -> None:
        self._tile_shapes = [(policy.tile_height, policy.tile_width, 3)] * len(policy.views)
        self.slot_bytes = max(
            frame_bytes, 3 * policy.tile_height * policy.tile_width * len(policy.views)
        )
        self._jobs = 0
        descriptor = os.memfd_create("praxis-tiles")
        try:
            os.ftruncate(descriptor, SLOTS * self.slot_bytes)
            self._memory = mmap.mmap(descriptor, 0)
            self._process = subprocess.Popen(
                [sys.executable, "-m", tile_worker.__name__, str(descriptor)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                bufsize=0,
                pass_fds=[descriptor],
                start_new_session=True,  # Ctrl-C is ours to handle; it ends with its input
            )
        finally:
            os.close(descriptor)
        self._send(policy)

    def submit(self, frames: list[Frame], fallback: Job) -> Job:
        offset, self._jobs = self._jobs % SLOTS * self.slot_bytes, self._jobs + 1
        shapes = [frame.shape for frame in frames]
        for place, frame in zip(
            tile_worker.arrays(self._memory, offset, shapes), frames, strict=True
        ):
            place[...] = frame
        self._send((offset, shapes))

        def finish() -> list[Frame]:
            assert self._process.stdout is not None
            if not self._process.stdout.read(1):  # it has died
                return fallback()
            return [
                tile.copy() for tile in tile_worker.arrays(self._memory, offset, self._tile_shapes)
            ]

        return finish

    def close(self) -> None:
        with self._process:
            self._process.kill()

    def _send(self, request: object) -> None:
        assert self._process.stdin is not None
        with suppress(BrokenPipeError):
            self._process.stdin.write(pickle.dumps(request))


def with_tiles(moments: Iterable[Moment], policy: PolicySettings) -> Iterator[Moment]:
    reuse_frame_memory()
    views, canvas = policy.views, Canvas(policy)

    def with_jobs() -> Iterator[tuple[Moment, Job | None]]:
        process: TileProcess | None = None
        last: list[Frame] = []
        job: Job | None = None
        for moment in moments:
            frames = [moment.reading.frames[v] for v in views if v in moment.reading.frames]
            if list(map(id, frames)) != list(map(id, last)):
                last, job = frames, None
                with suppress(PraxisError):  # the policy will refuse such frames itself
                    canvas.check_frames(frames)
                    job, size = partial(canvas.tiles, frames), sum(f.nbytes for f in frames)
                    if process is None and size > WORTH_A_PROCESS:
                        process = TileProcess(policy, size)
                        resources.callback(process.close)
                    if process is not None and size <= process.slot_bytes:
                        job = process.submit(frames, fallback=job)
                    job = cache(job)
            yield moment, job

    with ExitStack() as resources, ThreadPoolExecutor(1) as reader:
        jobs = with_jobs()
        ahead = deque(reader.submit(lambda: next(jobs, None)) for _ in range(TICKS_AHEAD))
        while (found := ahead.popleft().result()) is not None:
            ahead.append(reader.submit(lambda: next(jobs, None)))
            moment, job = found
            if job is not None:
                frames = dict(zip(views, job(), strict=True))
                moment = moment._replace(reading=dataclasses.replace(moment.reading, frames=frames))
            yield moment
