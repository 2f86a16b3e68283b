"""What `praxis compare` keeps of two bundles' chunks, and its report."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from praxis_ros.control import PERIOD
from praxis_ros.control.clock import SteadyClock
from praxis_ros.inference.endpoint import Description
from praxis_ros.inputs import SECOND, Values
from praxis_ros.recording.writer import Chains
from praxis_ros.report.differences import MEASURES, display_units, separation
from praxis_ros.report.page import Line, Page
from praxis_ros.report.samples import Envelope, RunningStats
from praxis_ros.rigs import Rig

LABELS = {
    "millimetres": ("Position", " mm"),
    "degrees": ("Rotation", "°"),
    "gripper": ("Gripper", ""),
}


class BundleComparison:
    def __init__(self, rig: Rig, thresholds: Mapping[str, float]) -> None:
        self.rig, self.thresholds = rig, thresholds
        self.rows = Envelope(PERIOD / SECOND)
        self.stats = {measure: RunningStats() for measure in MEASURES}
        self.chunks = self.rows_not_finite = 0
        self.seconds = 0.0
        self._clock = SteadyClock()
        self._start: int | None = None
        self._unwrapped: Values | None = None
        self._scale = np.array([factor for _, factor in display_units(rig)])

    def add(self, time: int, one: Values, other: Values, chains: Chains) -> list[dict[str, float]]:
        """Add both bundles' chunks for the request at `time`. Returns each row's differences."""
        self.chunks += 1
        found = []
        time = self._clock(time)
        self._start = time if self._start is None else self._start
        # A bundle without history makes only cold chunks, which are shorter.
        for index, rows in enumerate(zip(one, other, strict=False)):
            # After a stop the next chunk is requested before the last one's rows have ended.
            self.seconds = max(self.seconds, (time + index * PERIOD - self._start) / SECOND)
            if not np.isfinite(rows).all():
                self.rows_not_finite += 1
                found.append(dict.fromkeys(MEASURES, math.nan))
                continue
            values = separation(self.rig, *rows, chains)
            found.append(dict(values))
            for measure, value in values.items():
                self.stats[measure].add(self.seconds, value)
            for name, row in zip(("first", "second"), rows, strict=True):
                before = row if self._unwrapped is None else self._unwrapped
                self._unwrapped = before + self.rig.difference(row, before)
                shown = (self._unwrapped * self._scale).tolist()
                values |= {f"{name} {column}": value for column, value in enumerate(shown)}
            self.rows.add(self.seconds, values)
        return found

    def summary(self) -> dict[str, Any]:
        differences = {
            measure: {
                "max": stats.largest,
                "mean": stats.mean,
                "max_at_s": round(stats.largest_at, 3),
                "threshold": self.thresholds[measure],
                "passed": stats.largest <= self.thresholds[measure],
            }
            for measure, stats in self.stats.items()
            if stats.count
        }
        within = all(figures["passed"] for figures in differences.values())
        return {
            "passed": bool(differences) and within and not self.rows_not_finite,
            "chunks": self.chunks,
            "rows_not_finite": self.rows_not_finite,
            "differences": differences,
        }


def compare_page(
    comparison: BundleComparison, summary: dict[str, Any], bundles: Sequence[Description]
) -> str:
    names = " against ".join(bundle.location.rpartition("/")[2] for bundle in bundles)
    subtitle = f"{summary['task']} · {Path(summary['bag']).resolve().name} · seed {summary['seed']}"
    page = Page(names, subtitle, comparison.seconds, ())
    verdict = ("Passed", "good") if summary["passed"] else ("Failed", "bad")
    figures = [(verdict[0], f"on {comparison.chunks:,} chunks", verdict[1])]
    charts = []
    for measure, found in summary["differences"].items():
        title, unit = LABELS[measure]
        about = f"{title.lower()}, largest; mean {found['mean']:.3g}, limit {found['threshold']:g}"
        figures.append((f"{found['max']:.3g}{unit}", about, "" if found["passed"] else "bad"))
        charts.append(
            page.chart(
                f"{title} ({unit.strip() or 'fraction of its travel'})",
                comparison.rows,
                [Line("difference", measure, 1)],
                from_zero=True,
                limit=found["threshold"],
            )
        )
    if comparison.rows_not_finite:
        figures.append((f"{comparison.rows_not_finite:,}", "rows with NaN or infinity", "bad"))
    page.figures(figures)
    page.notes([*summary["notices"], *summary["warnings"]])
    lead = "Row by row, from the same observations and noise. The dashed line is the threshold."
    page.section("Differences", lead, charts=charts)

    rig = comparison.rig
    charts = [
        page.chart(
            f"{name} ({unit})",
            comparison.rows,
            [Line("first", f"first {index}", 1), Line("second", f"second {index}", 2)],
        )
        for index, (name, (unit, _)) in enumerate(
            zip(rig.value_names, display_units(rig), strict=True)
        )
    ]
    lead = "Drag across a chart to zoom, and double-click to see all."
    page.section("Both bundles' targets", lead, charts=charts)
    rows = [
        (place, bundle.location, bundle.backend, bundle.precision, bundle.digest)
        for place, bundle in zip(("first", "second"), bundles, strict=True)
    ]
    table = page.table(("", "Bundle", "Backend", "Precision", "Digest"), rows)
    page.section("Set-up", "Synchronous play, with no limits on targets.", body=table)
    return page.html()
