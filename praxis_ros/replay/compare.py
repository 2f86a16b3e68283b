"""Two bundles on one bag, with the same observations and the same noise."""

import dataclasses
import gc
import json
import pickle
import tempfile
from collections.abc import Callable, Mapping
from contextlib import closing
from pathlib import Path
from typing import IO, Any

from praxis_ros.bundle.folder import Bundle
from praxis_ros.control import PERIOD, Controller, Request, Result
from praxis_ros.errors import PraxisError
from praxis_ros.inference.endpoint import Description, Endpoint, InProcess
from praxis_ros.inputs import SECOND, Values
from praxis_ros.replay.driver import run_freely
from praxis_ros.replay.feed import Feed
from praxis_ros.replay.output import staged
from praxis_ros.report.compare_page import BundleComparison, compare_page
from praxis_ros.report.differences import MEASURES

FILES = ("differences.csv", "report.html", "summary.json")


class _Intercepted:
    """Passes each chunk through a function on its way to the controller."""

    def __init__(self, endpoint: Endpoint, intercept: Callable[[Request, Values], Values]) -> None:
        self.begin, self.observe, self.request = endpoint.begin, endpoint.observe, endpoint.request
        self._endpoint, self._intercept = endpoint, intercept

    def poll(self, now: int) -> Result | None:
        if (result := self._endpoint.poll(now)) is None:
            return None
        return dataclasses.replace(result, rows=self._intercept(result.request, result.rows))


def compare(
    feed: Feed,
    first: Bundle | Endpoint,
    second: Bundle | Endpoint,
    output: Path,
    thresholds: Mapping[str, float],
) -> dict[str, Any]:
    """Write `FILES` to `output` and return the summary. `thresholds` is by measure.

    The bundles are loaded one after the other, since a GPU rarely holds two. The second pass plays
    the first bundle's rows, so both get requests at the same ticks.
    """
    endpoints = [InProcess(each) if isinstance(each, Bundle) else each for each in (first, second)]
    one, other = (endpoint.description for endpoint in endpoints)
    _check_comparable(one, other)
    task = one.task(feed.settings.task)
    other.task(task)
    seed = one.policy.seed if feed.settings.seed < 0 else feed.settings.seed
    schedule = dataclasses.replace(feed.settings.schedule, mode="synchronous")
    settings = dataclasses.replace(feed.settings, task=task, seed=seed, schedule=schedule)
    comparison = BundleComparison(settings.rig, thresholds)

    def run(endpoint: Endpoint, label: str, intercept: Callable[[Request, Values], Values]) -> int:
        tick_inputs = feed.tick_inputs(endpoint.description.policy)
        with closing(endpoint):
            endpoint.load(lambda: False)
            controller = Controller(
                settings,
                _Intercepted(endpoint, intercept),
                enforce_limits=False,
                instant_answers=True,
            )
            ticks = feed.watch(run_freely(controller, tick_inputs), controller, label)
            return sum(tick.stop is not None for tick in ticks)

    with (
        staged(output, FILES, feed.bag) as folder,
        tempfile.TemporaryFile() as kept,
        (folder / "differences.csv").open("w", encoding="utf-8", newline="") as table,
    ):

        def keep(_: Request, rows: Values) -> Values:
            pickle.dump(rows, kept)
            return rows

        def measure(request: Request, rows: Values) -> Values:
            expected: Values = pickle.load(kept)
            found = comparison.add(request.time, expected, rows, feed.chains)
            _write_rows(table, request, found)
            return expected

        stops = run(endpoints[0], "first bundle", keep)
        gc.collect()
        kept.seek(0)
        table.write("time,episode,chunk,row,millimetres,degrees,gripper\n")
        run(endpoints[1], "second bundle", measure)

        warnings = list(feed.bag.warnings)
        if stops:
            warnings.append(
                f"Stops that began a new episode: {stops}. `praxis replay` lists their causes."
            )
        summary = {
            **comparison.summary(),
            "bag": str(feed.bag.path),
            "bundles": [{"path": b.location, "digest": b.digest} for b in (one, other)],
            "task": task,
            "seed": seed,
            "notices": list(dict.fromkeys(one.notices + other.notices)),
            "warnings": warnings,
        }
        (folder / "summary.json").write_text(json.dumps(summary, indent=2) + "\n", "utf-8")
        html = compare_page(comparison, summary, (one, other))
        (folder / "report.html").write_text(html, encoding="utf-8", errors="replace")
    return summary


def _check_comparable(first: Description, second: Description) -> None:
    for name in ("rig", "views", "played_rows"):
        one, other = (getattr(bundle.policy, name) for bundle in (first, second))
        if one != other:
            raise PraxisError(
                f"{first.location} and {second.location} cannot be compared: their {name} are "
                f"{one} and {other}. Give two bundles for the same robot."
            )


def _write_rows(table: IO[str], request: Request, differences: list[dict[str, float]]) -> None:
    for row, found in enumerate(differences):
        seconds, nanoseconds = divmod(request.time + row * PERIOD, SECOND)
        cells = [f"{found[name]:.6g}" if name in found else "" for name in MEASURES]
        place = f"{seconds}.{nanoseconds:09d},{request.episode},{request.chunk},{row}"
        table.write(f"{place},{','.join(cells)}\n")
