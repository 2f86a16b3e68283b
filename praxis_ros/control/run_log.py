"""Writes `actions.csv` and `summary.json` for the node, the demo and replay."""

import json
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from praxis_ros.control.clock import SteadyClock
from praxis_ros.control.events import Tick
from praxis_ros.errors import PraxisError
from praxis_ros.inputs import SECOND, Values
from praxis_ros.rigs import Rig

MAX_LISTED_STOPS = 1000
LATENESS_STEP = 100_000  # ns; a lateness is below one period, so the bins are few


class Statistics:
    """Totals of a run, in constant memory."""

    def __init__(self) -> None:
        self.ticks = self.missed_ticks = self.actions = self.chunks = self.episodes = 0
        self.chunk_seconds = 0.0  # the last chunk's, from its request to the tick that took it
        self.compute_seconds = 0.0  # the part of that which the policy computed for
        self.stop_counts: Counter[str] = Counter()
        self._stops: list[dict[str, Any]] = []
        self._fallback: str | None = None
        self._lateness: Counter[int] = Counter()
        self._total_chunk_seconds = 0.0
        self._moving_time = self._moving_steps = 0
        self._last_action_time: int | None = None  # if the tick before had an action
        self._clock, self._start = SteadyClock(), 0

    def add(self, tick: Tick) -> None:
        now = self._clock(tick.time)
        if not self.ticks:
            self._start = now
        self.ticks += 1
        self.missed_ticks += tick.missed
        self.episodes = tick.episode
        self._lateness[-(-tick.lateness // LATENESS_STEP)] += 1
        self._fallback = tick.note or self._fallback
        if tick.plan is not None and tick.result is not None:
            self.chunks += 1
            self.chunk_seconds = (tick.time - tick.result.request.time) / SECOND
            self.compute_seconds = tick.result.seconds
            self._total_chunk_seconds += self.chunk_seconds
        if tick.action is not None:
            self.actions += 1
            if self._last_action_time is not None:
                self._moving_time += tick.time - self._last_action_time
                self._moving_steps += 1
        self._last_action_time = tick.time if tick.action else None
        if tick.stop is not None:
            cause = str(tick.stop.cause)
            self.stop_counts[cause] += 1
            if len(self._stops) < MAX_LISTED_STOPS:
                entry = {"time": tick.time / SECOND, "cause": cause, "message": tick.stop.text}
                self._stops.append(entry | {"elapsed_s": round((now - self._start) / SECOND, 3)})

    def lateness_ms(self, quantile: float) -> float:
        count = 0
        for step in sorted(self._lateness):
            count += self._lateness[step]
            if count >= quantile * self.ticks:
                return step * LATENESS_STEP / 1e6
        return 0.0

    def summary(self) -> dict[str, Any]:
        moving_seconds = self._moving_time / SECOND
        return {
            "actions": self.actions,
            "chunks": self.chunks,
            "episodes": self.episodes,
            "rate_hz": round(self._moving_steps / moving_seconds, 4) if moving_seconds else 0.0,
            "mean_chunk_wait_s": round(self._total_chunk_seconds / max(self.chunks, 1), 4),
            "ticks": self.ticks,
            "missed_ticks": self.missed_ticks,
            "tick_lateness_p99_ms": self.lateness_ms(0.99),
            "tick_lateness_max_ms": self.lateness_ms(1.0),
            "overlap_fallback": self._fallback,
            "stop_counts": dict(self.stop_counts),
            "stops": self._stops,
        }


class RunLog:
    """Streams the actions to disk, and writes the summary when closed.

    A write that fails raises `PraxisError`, and leaves neither half a row nor half a summary.
    """

    FILES = ("summary.json", "actions.csv")

    def __init__(self, folder: str | Path, rig: Rig) -> None:
        self.statistics = Statistics()
        self._rig = rig
        self._summary, self._actions = self.check_folder(folder)
        with _writing(self._actions):
            self._actions.parent.mkdir(parents=True, exist_ok=True)
            self._file = self._actions.open("xb", buffering=0)
        try:
            self._append(",".join(("time", *rig.value_names)))
        except PraxisError:
            self.discard()
            raise

    @staticmethod
    def check_folder(folder: str | Path) -> tuple[Path, Path]:
        """The two files' paths, if neither exists."""
        summary, actions = (Path(folder).expanduser() / name for name in RunLog.FILES)
        for path in (summary, actions):
            if path.exists():
                raise PraxisError(f"{path} exists already. Choose another output folder")
        return summary, actions

    def add(self, tick: Tick) -> None:
        self.statistics.add(tick)
        if tick.action is not None:
            self.write_row(tick.time, tick.action.values)

    def write_row(self, time: int, values: Values) -> None:
        """The half of `add` that touches the disk."""
        seconds, nanoseconds = divmod(time, SECOND)
        self._append(f"{seconds}.{nanoseconds:09d}," + ",".join(f"{v:.9g}" for v in values))

    def close(self, **extra: Any) -> dict[str, Any]:
        """Write and return the summary. `extra` holds at least `torch_loaded`."""
        summary = {"rig": self._rig.name, **self.statistics.summary(), **extra}
        partial = self._summary.with_suffix(".partial")
        with _writing(self._summary):
            self._file.close()
            try:
                partial.write_text(json.dumps(summary, indent=2) + "\n", encoding="utf-8")
                partial.replace(self._summary)
            finally:
                partial.unlink(missing_ok=True)
        return summary

    def discard(self) -> None:
        """In place of `close`, for a run that never began."""
        self._file.close()
        self._actions.unlink(missing_ok=True)

    def _append(self, line: str) -> None:
        data, end = f"{line}\n".encode(), self._file.tell()
        with _writing(self._actions):
            try:
                while data:
                    data = data[self._file.write(data) :]
            except OSError:
                self._file.truncate(self._file.seek(end))
                raise


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise PraxisError(
            f"cannot write {path}: {error.strerror}. Make room, or choose another output folder"
        ) from error
