"""Judged episodes, as `episodes.csv` and as the keys of `summary.json`."""

import csv
import io
import math
import statistics
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from praxis_ros.control import Cause

COLUMNS = (
    *("episode", "task", "seed", "start", "duration_s", "cause", "success", "detail"),
    *("person_s", "node_episode", "recording"),
)
Z_95 = statistics.NormalDist().inv_cdf(0.975)
FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n")


@dataclass(frozen=True)
class EpisodeResult:
    episode: int  # counts from 1
    task: str
    seed: int | None  # of the simulated scene; on a real cell, of the noise
    start: float  # s on the controller's clock
    duration_s: float
    cause: str  # why it ended: a `Cause` of the guard, or an outcome such as `picked`
    success: bool | None  # None: not judged, so it counts neither way
    detail: str = ""
    person_s: float = 0.0  # the part of the duration that was a takeover
    node_episode: int | None = None  # its number in the node's log and recording
    recording: str = ""
    dry_run: bool = False


def episodes_csv(episodes: Sequence[EpisodeResult]) -> bytes:
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(COLUMNS)
    for each in episodes:
        times = (f"{each.start:.3f}", f"{each.duration_s:.3f}")
        success = None if each.success is None else int(each.success)
        task, cause, detail = map(_as_text, (each.task, each.cause, each.detail))
        rest = (f"{each.person_s:.3f}", each.node_episode, _as_text(each.recording))
        writer.writerow((each.episode, task, each.seed, *times, cause, success, detail, *rest))
    return text.getvalue().encode(errors="replace")


def summarize(episodes: Sequence[EpisodeResult]) -> dict[str, Any]:
    tasks = dict.fromkeys(each.task for each in episodes)
    causes = Counter(str(each.cause) for each in episodes)
    return _score(episodes) | {
        "stop_counts": {cause: count for cause, count in causes.items() if cause in Cause},
        "cause_counts": dict(causes),
        "tasks": {task: _score([each for each in episodes if each.task == task]) for task in tasks},
    }


def guard_stops(summary: Mapping[str, Any]) -> str:
    """The counts of the guard's stops as text, without requested stops."""
    counts = summary["stop_counts"].items()
    return ", ".join(f"{count} {cause}" for cause, count in counts if Cause(cause).is_fault)


def wilson_interval(successes: int, trials: int) -> tuple[float, float]:
    """The 95% interval of a success rate. It stays sensible at 0 and at 100%."""
    spread = Z_95 * math.sqrt(successes * (trials - successes) / max(trials, 1) + Z_95**2 / 4)
    centre, total = successes + Z_95**2 / 2, trials + Z_95**2
    return round(max(centre - spread, 0.0) / total, 4), round((centre + spread) / total, 4)


def _score(episodes: Sequence[EpisodeResult]) -> dict[str, Any]:
    judged = sum(each.success is not None for each in episodes)
    times = [each.duration_s for each in episodes if each.success]
    return {
        "episodes": len(episodes),
        "judged": judged,
        "successes": len(times),
        "assisted_successes": sum(bool(each.success and each.person_s) for each in episodes),
        "success_rate": round(len(times) / judged, 4) if judged else None,
        "success_interval_95": wilson_interval(len(times), judged),
        "median_time_to_success_s": round(statistics.median(times), 3) if times else None,
    }


def _as_text(text: str) -> str:
    """A spreadsheet would run a cell that begins like a formula."""
    return f"'{text}" if text.startswith(FORMULA_STARTS) else text
