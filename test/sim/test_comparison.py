"""`praxis compare` on two evaluations."""

import json

import numpy as np
import pytest
from support.replay import praxis

from praxis_ros.evaluation.comparison import difference_interval
from praxis_ros.evaluation.episodes import EpisodeResult
from praxis_ros.evaluation.results import Results


def marks(successes, episodes):
    return [True] * successes + [False] * (episodes - successes)


def paired(pairs):
    return difference_interval(*zip(*pairs, strict=True), pairs)


@pytest.fixture
def evaluation(tmp_path):
    def write(name, successes, first_seed=0, task="Wave", details=None, **fields):
        results = Results(tmp_path / name, "Title")
        results.details = details or {}
        results.episodes = [
            EpisodeResult(n + 1, task, first_seed + n, 0.0, 4.5, "judged", success, **fields)
            for n, success in enumerate(successes)
        ]
        results.write()
        return results.folder

    return write


def compared(first, second):
    output = first.parent / f"{first.name}-{second.name}"
    status = praxis("compare", first, "--against", second, "--output", output)
    return status, json.loads((output / "summary.json").read_text()) if status < 2 else None


def test_the_intervals_are_those_of_newcombes_papers():
    independent = difference_interval(marks(48, 80), marks(56, 70))
    assert independent == pytest.approx((0.2, 0.0524, 0.3339), abs=2e-4)
    pairs = [(True, True)] * 20 + [(False, True)] * 12 + [(True, False)] * 2 + [(False, False)] * 16
    assert paired(pairs) == pytest.approx((0.2, 0.0562, 0.3292), abs=2e-4)


@pytest.mark.parametrize(("shared", "spread"), [(0, 0.0), (20, 0.0), (20, 0.45), (10, 0.45)])
def test_one_policy_is_rarely_called_worse_than_itself(shared, spread):
    """Scenes are easy or hard by `spread`, and the two runs share some of their twenty."""
    random, worse, runs = np.random.default_rng(0), 0, 2000
    for _ in range(runs):
        chances = 0.5 + spread * random.choice((-1, 1), 40 - shared)
        first, second = ((random.random(20) < p).tolist() for p in (chances[:20], chances[-20:]))
        pairs = list(zip(first[20 - shared :], second[:shared], strict=True))
        worse += difference_interval(first, second, pairs)[2] < 0
    assert worse / runs < 0.04  # nominally 0.025


def test_pairs_show_what_two_rates_alone_cannot(evaluation):
    good, bad = evaluation("good", marks(25, 40)), evaluation("bad", marks(18, 40))
    status, summary = compared(good, bad)
    assert (status, summary["verdict"], summary["difference"]) == (1, "worse", -0.175)
    assert (summary["pairs"], summary["only_first_succeeded"]) == (40, 7)
    status, summary = compared(bad, good)
    assert (status, summary["verdict"]) == (0, "better")
    for other in (
        evaluation("other scenes", marks(18, 40), first_seed=100),
        evaluation("on a cell", marks(18, 40), details={"plan": {}}),
    ):
        status, summary = compared(good, other)
        assert (status, summary["verdict"], summary["pairs"]) == (0, "alike", 0)


def test_help_is_no_success_and_an_unjudged_episode_no_failure(evaluation):
    alone = evaluation("alone", [True] * 10 + [None] * 5, task="<b>", details={"latency_s": 1})
    status, summary = compared(alone, evaluation("helped", [True] * 10, task="<b>", person_s=1.5))
    assert (status, summary["successes"], summary["judged"]) == (1, [10, 0], [10, 10])
    assert summary["differing_conditions"] == {"latency_s": [1, None]}
    assert "<td>&lt;b&gt;" in (alone.parent / "alone-helped/report.html").read_text()


def test_a_mark_that_was_corrected_in_a_spreadsheet_counts(evaluation):
    first, second = evaluation("a", marks(3, 4)), evaluation("b", marks(3, 4))
    text = (second / "episodes.csv").read_text().replace("judged,0", "judged,TRUE")
    text = text.replace("judged,1", "judged,1.0").replace("Wave,2", "Wave,2.0")
    saved = text.replace(",", ";").replace(".", ",") + ";;;;;;;;;;\n"
    (second / "episodes.csv").write_text(saved, encoding="utf-8-sig")
    summary = compared(first, second)[1]
    assert (summary["successes"], summary["pairs"]) == ([3, 4], 4)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("judged,1", "judged,maybe", "line 2 has 'maybe'"),
        ("judged,1", "judged,", "no judged episode"),
        ("judged,1", "1", "line 2 has not one cell"),
        ("success", "result", "no column 'success'"),
        ("Wave", "Bow", "no task in common"),
    ],
)
def test_a_bad_table_is_refused(evaluation, capsys, old, new, message):
    first, second = evaluation("a", [True]), evaluation("b", [True])
    (second / "episodes.csv").write_text((second / "episodes.csv").read_text().replace(old, new))
    assert compared(first, second)[0] == 2 and message in capsys.readouterr().err
    assert not (first.parent / "a-b").exists()


def test_mistakes_are_refused(evaluation, tmp_path, capsys):
    first = evaluation("a", [True])
    for words, message in (
        ([tmp_path, "--output", tmp_path / "out"], "For a bag, add --bundle"),
        ([first, "--output", first], "already holds summary.json"),
        ([first, "--output", tmp_path / "out", "--max-mm", 5], "--max-mm is for a bag"),
    ):
        assert praxis("compare", *words, "--against", first) == 2
        assert message in capsys.readouterr().err


@pytest.mark.slow
def test_a_policy_that_was_made_worse_is_found_in_simulation(tmp_path):
    runs = {"first": [], "again": ["--set", "seed=77"], "worse": ["--mislead"]}
    for name, words in runs.items():
        played = ("--sim", "--episodes", 3, "--seed", 1000, *words)
        assert praxis("eval", *played, "--output", tmp_path / name) == 0
    for name, expected in (("again", (0, "alike")), ("worse", (1, "worse"))):
        status, summary = compared(tmp_path / "first", tmp_path / name)
        assert (status, summary["verdict"]) == expected and summary["pairs"] == 3
