"""Records what a live controller consumes and produces, without ever making a tick wait."""

import errno
import math
import queue
import shutil
import threading
import time
from collections.abc import Callable
from pathlib import Path

from praxis_ros.bags.files import further_file, further_files
from praxis_ros.control import Cause, Phase, Stop, Tick
from praxis_ros.control.events import Event
from praxis_ros.errors import PraxisError
from praxis_ros.inference.endpoint import Description
from praxis_ros.inputs import Frame, resolve_at_root
from praxis_ros.policy.canvas import Canvas
from praxis_ros.recording import journal
from praxis_ros.recording.journal import Entry
from praxis_ros.recording.writer import FullError, RunWriter, configured_chains
from praxis_ros.settings import Settings

# Limits of the queue to the disk. Beyond the first limit ticks lose their frames; beyond the second
# the recording ends, because a journal with missing ticks cannot be replayed.
MAX_WAITING_FRAME_BYTES = 256 << 20
MAX_WAITING_TICKS = 900
FLUSH_SECONDS, IDLE_FLUSH_SECONDS = 0.25, 5.0  # the most that is lost if the node is killed
CLOSE_SECONDS = 10.0
FILE_BYTES = 2 * 10**9  # then a further file begins
# A recording leaves this much of its disk free, or this share of it if that is less.
RESERVE_BYTES, RESERVE_SHARE = 2 * 10**9, 0.05


class Recorder:
    """Begins while its controller is stopped, and must be told of every tick and every event."""

    def __init__(
        self,
        path: Path,
        settings: Settings,
        description: Description,
        resolve: Callable[[str], str] = resolve_at_root,
        episodes_before: int = 0,
    ) -> None:
        self.path = path
        self._run = journal.Run.of(settings, description, has_frames=True)
        self._run.episodes_before = episodes_before
        self._limit_mb = settings.record_limit_mb
        self._canvas = Canvas(description.policy)
        self._chains = configured_chains(settings)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            if stale := further_files(path):
                raise FileExistsError(errno.EEXIST, f"{stale[0].name} exists")
            self._require_room()
            limit = self._limit_mb * 1e6 or math.inf
            self._writer = RunWriter(path, self._run, settings, resolve=resolve, limit_bytes=limit)
        except OSError as error:
            raise PraxisError(
                f"cannot record to {self.path}: {error.strerror}. "
                "Set `record` to a new file, or to a folder for a dated file in it, on a disk "
                "with room"
            ) from error

        self._events: list[Event] = []
        self._last_frames: list[Frame] = []
        self._queue: queue.SimpleQueue[tuple[Entry, list[Frame]] | None] = queue.SimpleQueue()
        # Written only by the caller's thread.
        self._close_reason: str | None = None
        self._ticks = self._bytes_queued = self._lost_ticks = 0
        # Written only by the recorder's thread.
        self._write_failure: str | None = None
        self._bytes_taken = self._size = 0
        self._thread = threading.Thread(target=self._drain, name="recorder", daemon=True)
        self._thread.start()

    @property
    def _ended(self) -> str | None:
        """Why the recording has ended, if it has."""
        return self._write_failure or self._close_reason

    @property
    def healthy(self) -> bool:
        return self._ended is None and not self._lost_ticks

    @property
    def problem(self) -> str:
        return self._ended or "it has lost frames" * bool(self._lost_ticks)

    @property
    def status(self) -> str:
        limit = f" of {self._limit_mb}" * bool(self._limit_mb)
        status = self._ended or f"recording, {self._size / 1e6:.0f}{limit} MB"
        if self._lost_ticks:
            status += f"; {self._lost_ticks} ticks lost their frames to a slow disk or processor"
        return f"{self.path}: {status}"

    def start_blockers(self) -> list[Stop]:
        """An episode that was meant to be recorded must not run unrecorded."""
        if self._ended is None:
            return []
        fix = (
            "Set `record` to another file or folder, on a disk with room, or to '' to go on "
            "without a recording"
        )
        message = f"the recording {self.path} has {self._ended}"
        return [Stop(Cause.BAD_SETUP, message, setting="record", fix=fix)]

    def holds(self, episode: int) -> bool:
        """Whether this recording contains that episode and can still store its mark."""
        return self._ended is None and episode > self._run.episodes_before

    def add_event(self, event: Event) -> None:
        self._events.append(event)

    def add_tick(self, tick: Tick, task: str) -> None:
        """`task` is the controller's current task."""
        calls, self._events = tuple(self._events), []
        if self._ended is None and self._queue.qsize() >= MAX_WAITING_TICKS:
            self._end("ended: the disk did not keep up")
        if self._ended is None:
            entry = self._run.entry(self._ticks, tick, task)
            entry.calls = calls
            self._ticks += 1
            entry.frames, frames = self._choose_frames(tick)
            self._queue.put((entry, frames))

    def close(self) -> None:
        self._end("closed")
        self._thread.join(CLOSE_SECONDS)

    def _end(self, why: str) -> None:
        self._close_reason = self._close_reason or why
        self._queue.put(None)

    def _choose_frames(self, tick: Tick) -> tuple[journal.Frames, list[Frame]]:
        views = self._run.policy.views
        is_driven = tick.taken_over or tick.phase in (Phase.WAITING, Phase.MOVING)
        if not is_driven or not all(view in tick.reading.frames for view in views):
            return "none", []
        frames = [tick.reading.frames[view] for view in views]
        if self._last_frames and all(
            a is b for a, b in zip(frames, self._last_frames, strict=True)
        ):
            return "same", []
        if self._bytes_queued - self._bytes_taken > MAX_WAITING_FRAME_BYTES:
            self._lost_ticks += 1
            return "lost", []
        self._bytes_queued += sum(frame.nbytes for frame in frames)
        self._last_frames = frames
        return "new", frames

    def _drain(self) -> None:
        try:
            try:
                self._write_entries()
            finally:
                self._writer.close()
        except FullError:
            self._write_failure = f"ended at its limit of {self._limit_mb} MB (record_limit_mb)"
        except Exception as error:  # no error of the recorder may stop the control loop
            self._write_failure = f"ended by an error: {error}"
        while not self._queue.empty():
            self._queue.get()

    def _write_entries(self) -> None:
        flushed, files = -IDLE_FLUSH_SECONDS, 1
        while (item := self._queue.get()) is not None:
            entry, frames = item
            entry.ends_file = self._writer.file_size >= FILE_BYTES
            self._writer.write(
                entry, self._chains, self._canvas.compose(frames) if frames else None
            )
            self._bytes_taken += sum(frame.nbytes for frame in frames)
            if entry.ends_file:
                files += 1
                self._writer.continue_in(further_file(self.path, files))
            self._size = self._writer.size
            interval = IDLE_FLUSH_SECONDS if entry.frames == "none" else FLUSH_SECONDS
            if entry.tick.stop or entry.calls or time.monotonic() - flushed >= interval:
                self._writer.flush()
                flushed = time.monotonic()
                self._require_room()

    def _require_room(self) -> None:
        disk = shutil.disk_usage(self.path.parent)
        if disk.free < min(RESERVE_BYTES, RESERVE_SHARE * disk.total):
            raise OSError(errno.ENOSPC, f"the disk has only {disk.free / 1e6:.0f} MB free")
