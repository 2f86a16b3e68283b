"""`episodes.csv`, the summary and the report."""

import csv
import json
import resource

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


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_every_edit_of_the_table_is_kept_and_loses_no_row(tmp_path, encoding):
    results, table, edits = Results(tmp_path, "Title"), tmp_path / "episodes.csv", []
    for number in (1, 2, 3):
        results.add(EpisodeResult(number, "Wave", 5, 4.0, 1.0, "speed", False))
        if number < 3:
            edits.append(f"episode;note\r\n{number};glissé\r\n".encode(encoding))
            table.write_bytes(edits[-1])
    results.write()
    assert [path.read_bytes() for path in sorted(tmp_path.glob("episodes-edited-*"))] == edits
    assert len(table.read_text().splitlines()) == 4


def test_a_full_disk_leaves_the_files_as_they_were(tmp_path):
    results, episode = Results(tmp_path, "Title"), EpisodeResult(1, "Wave", 5, 4, 1, "speed", False)
    results.add(episode)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2000, limits[1]))  # only the report is larger
    try:
        with pytest.raises(PraxisError, match=f"cannot write to {tmp_path}"):
            results.add(episode)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
    assert len(results.written) == 1
