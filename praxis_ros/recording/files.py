"""The files of a live run. A tick never waits for them, and a write error never stops the run."""

import contextlib
import itertools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

from praxis_ros.control import RATE_HZ, RunLog, Statistics, Tick
from praxis_ros.control.events import Event
from praxis_ros.errors import PraxisError
from praxis_ros.inference.endpoint import Description
from praxis_ros.settings import Settings

if TYPE_CHECKING:
    from praxis_ros.recording.recorder import Recorder

MAX_WAITING_ROWS = 3600 * RATE_HZ


class RunFiles:
    """`actions.csv`, `summary.json` and the recording, each if the settings ask for it."""

    def __init__(
        self,
        settings: Settings,
        description: Description,
        resolve: Callable[[str], str],
        earlier: set[Path],
    ) -> None:
        """`earlier` holds the paths that this process has used. A number is added to those."""
        self.recorder: Recorder | None = None
        self.folder: Path | None = None
        self.failure: str | None = None  # why `actions.csv` has ended
        self._log: RunLog | None = None
        self._created: list[Path] = []  # each before its parents
        self._writer = ThreadPoolExecutor(1, "actions")
        self._queued = self._written = 0  # each is written by one thread
        try:
            if settings.output:
                self._open_log(settings, earlier)
            if settings.record:
                self.recorder = self.open_recorder(settings, description, resolve, earlier)
        except BaseException:
            self.discard()
            raise
        self.statistics = self._log.statistics if self._log else Statistics()

    @property
    def paths(self) -> set[Path]:
        return {path for path in (self.folder, self.recorder and self.recorder.path) if path}

    def add_event(self, event: Event) -> None:
        if self.recorder is not None:
            self.recorder.add_event(event)

    def add_tick(self, tick: Tick, task: str) -> None:
        if self.recorder is not None:
            self.recorder.add_tick(tick, task)
        self.statistics.add(tick)
        if self._log is None or tick.action is None or self.failure is not None:
            return
        if self._queued - self._written >= MAX_WAITING_ROWS:
            self.failure = f"the disk of {self.folder} did not keep up"
            return
        self._queued += 1
        self._writer.submit(self._write, self._log, tick.time, tick.action.values)

    def record_with(self, recorder: "Recorder | None") -> None:
        """Finish the recording, if there is one, and continue with this recorder."""
        if self.recorder is not None:
            self.recorder.close()
        self.recorder = recorder

    def close(self, **extra: Any) -> None:
        """`extra` goes into the summary. Raises `PraxisError` if that cannot be written."""
        if self.recorder is not None:
            self.recorder.close()
        self._writer.shutdown()
        if self._log is not None:
            self._log.close(**extra, **({"output_failure": self.failure} if self.failure else {}))

    def discard(self) -> None:
        """Remove what was created, so that it blocks no later launch."""
        if self.recorder is not None:
            self.recorder.close()
            self.recorder.path.unlink(missing_ok=True)
        if self._log is not None:
            self._log.discard()
        for folder in self._created:
            with contextlib.suppress(OSError):
                folder.rmdir()

    def _write(self, log: RunLog, time: int, values: Any) -> None:
        if self.failure is None:  # no rows after a failed one, so the table has no gap
            try:
                log.write_row(time, values)
            except PraxisError as error:
                self.failure = str(error)
        self._written += 1

    def _open_log(self, settings: Settings, earlier: set[Path]) -> None:
        folder = _path("output", settings.output)
        if folder in earlier and any((folder / name).exists() for name in RunLog.FILES):
            folder = _first_free(lambda number: folder / str(number))
        self._note_new(folder)
        self.folder, self._log = folder, RunLog(folder, settings.rig)

    def open_recorder(
        self,
        settings: Settings,
        description: Description,
        resolve: Callable[[str], str],
        earlier: set[Path],
        episodes_before: int = 0,
    ) -> "Recorder":
        from praxis_ros.recording import recorder  # loads MCAP only when it is needed

        path = _path("record", settings.record)
        if is_folder := settings.record.endswith("/") or path.is_dir():
            path /= f"praxis-{datetime.now():%Y%m%d-%H%M%S}.mcap"
        if (is_folder or path in earlier) and path.exists():
            path = _first_free(lambda number: path.with_stem(f"{path.stem}-{number}"))
        self._note_new(path.parent)
        return recorder.Recorder(path, settings, description, resolve, episodes_before)

    def _note_new(self, folder: Path) -> None:
        self._created[:0] = [each for each in (folder, *folder.parents) if not each.exists()]


def _path(name: str, text: str) -> Path:
    try:
        return Path(text).expanduser().resolve()
    except (RuntimeError, ValueError, OSError) as error:  # `~nobody`, a loop of links, a NUL
        raise PraxisError(f"{name} cannot be {text!r} ({error}). Give another path") from None


def _first_free(numbered: Callable[[int], Path]) -> Path:
    return next(path for path in map(numbered, itertools.count(2)) if not path.exists())
