"""`praxis eval --sim` with the trained checkpoint: the whole stack must really pick up a cube."""

import csv
import json
import sys

import pytest

from praxis_ros.cli import main

SWAPPED = ["--set", "cameras.exterior.topic=wrist/image_raw"]
SWAPPED += ["--set", "cameras.wrist.topic=exterior/image_raw"]


@pytest.fixture
def play(tmp_path):
    def play(*words):
        assert main(["eval", "--sim", "--output", str(tmp_path), *words]) == 0
        with (tmp_path / "episodes.csv").open(newline="") as file:
            return json.loads((tmp_path / "summary.json").read_text()), list(csv.DictReader(file))

    return play


def test_the_policy_picks_up_each_colour_under_the_default_guard(play):
    summary, rows = play("--episodes", "3", "--seed", "1000")
    assert (summary["episodes"], summary["successes"], summary["stop_counts"]) == (3, 3, {})
    assert [(row["seed"], row["task"].split()[3]) for row in rows] == [
        ("1000", "green"),
        ("1001", "blue"),
        ("1002", "red"),
    ]
    assert summary["median_time_to_success_s"] < 6
    assert "Do not let it move a real arm" in summary["notices"][0]


def test_the_policy_succeeds_in_overlap_on_a_slow_computer(play):
    summary, _ = play("--episodes=1", "--seed=1003", "--latency=0.6", "--set=schedule.mode=overlap")
    assert summary["successes"] == 1 and summary["median_time_to_success_s"] > 4.5


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--mislead"], "wrong_cube"),
        ([*SWAPPED, "--seconds", "6"], "timeout"),
        (["--set", "guard.max_speed=0.05"], "speed"),
    ],
)
def test_each_kind_of_failure_is_counted(play, words, cause):
    summary, (row,) = play("--episodes", "1", "--seed", "1000", *words)
    assert (summary["successes"], row["cause"], row["success"]) == (0, cause, "0")
    assert summary["stop_counts"] == ({"speed": 1} if cause == "speed" else {})


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--episodes", "0"], "--episodes must be"),
        (["--seed", "-1"], "--seed must be"),
        (["--seed", str(2**31 - 1)], "--seed must be"),
        (["--set", "guard.max_sped=1"], "Did you mean guard.max_speed"),
        (["--set", "task=Open the drawer"], "must name just one"),
        ([], "has no task 'Pick up the red cube'"),
    ],
)
def test_mistakes_are_refused(tiny_bundle, tmp_path, monkeypatch, capsys, words, message):
    monkeypatch.setitem(sys.modules, "export_tools.demo.cache", None)  # --bundle must not need it
    assert main(["eval", "--sim", f"--bundle={tiny_bundle}", f"--output={tmp_path}", *words]) == 2
    assert message in capsys.readouterr().err and list(tmp_path.iterdir()) == []
