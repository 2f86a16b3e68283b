"""`episodes.csv`, the summary and the report."""

import csv
import json

import pytest
from scipy.stats import binomtest

from praxis_ros.errors import PraxisError
from praxis_ros.evaluation.episodes import EpisodeResult, wilson_interval
from praxis_ros.evaluation.results import Results

HOSTILE = '=HYPERLINK("x"),\n<script>é'


@pytest.mark.parametrize(("successes", "trials"), [(0, 5), (5, 5), (85, 100), (1, 3)])
def test_the_interval_is_wilsons(successes, trials):
    expected = binomtest(successes, trials).proportion_ci(method="wilson")
    assert wilson_interval(successes, trials) == pytest.approx(tuple(expected), abs=1e-4)


def test_the_files_are_complete_after_every_episode_and_text_is_escaped(tmp_path):
    results = Results(tmp_path / "out", "Title")
    for count, episode in enumerate(
        [
            EpisodeResult(1, HOSTILE, 4, 0.0, 4.0, "picked", True),
            EpisodeResult(2, "Wave", 5, 4.0, 1.0, "speed", False, "too fast"),
            EpisodeResult(3, "Wave", None, 5.0, 9.0, "requested", None),
        ],
        1,
    ):
        results.add(episode)
        summary = json.loads((tmp_path / "out/summary.json").read_text())
        with (tmp_path / "out/episodes.csv").open(newline="", encoding="utf-8") as file:
            rows = list(csv.DictReader(file))
        assert summary["episodes"] == len(rows) == count
    assert [(row["task"], row["success"]) for row in rows] == [
        ("'" + HOSTILE, "1"),
        ("Wave", "0"),
        ("Wave", ""),
    ]
    assert (summary["successes"], summary["success_rate"]) == (1, 0.5)
    assert summary["median_time_to_success_s"] == 4.0
    assert summary["stop_counts"] == {"speed": 1, "requested": 1}
    page = (tmp_path / "out/report.html").read_text()
    assert "&lt;script&gt;é" in page and "<script>é" not in page
    with pytest.raises(PraxisError, match="already holds"):
        Results(tmp_path / "out", "Title")
