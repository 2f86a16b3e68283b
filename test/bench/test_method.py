"""The benchmark's arithmetic, on a clock that the tests move."""

import json
import math

import numpy as np
import pytest

from export_tools.bench import run
from export_tools.bench.report import invalid_passes
from export_tools.verify.comparison import compare
from export_tools.verify.episodes import ResizedTicks
from praxis_ros.bundle.folder import Bundle
from praxis_ros.errors import PraxisError
from praxis_ros.policy.playback import Observation, time_chunks, time_reactions
from praxis_ros.runtime.no_torch import block_torch

EPISODE = ResizedTicks([Observation({}, index) for index in range(200)], (1, 1), "")


class SlowPolicy:
    """Takes 1 ms to observe, 100 ms to plan and 10 ms to finish."""

    def __init__(self):
        self.now, self.seen, self.planned = 0.0, [], False

    def clock(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds

    def reset(self, seed):
        self.seen.clear()

    def observe(self, frames, state):
        self.seen.append(state)
        self.now += 0.001

    def work_ahead(self, ticks_left):
        if ticks_left == 1:
            self.planned = True
            self.now += 0.1

    def predict(self):
        self.now += 0.01 if self.planned else 0.11
        self.planned = False
        return np.zeros((21 if len(self.seen) == 1 else 24, 7))


def test_a_timed_chunk_counts_every_observation_and_no_warm_up():
    policy = SlowPolicy()
    times = time_chunks(policy, EPISODE, 3, 2, policy.clock)
    assert times == {"chunk_ms": pytest.approx([134, 134]), "predict_ms": pytest.approx([110, 110])}
    assert policy.seen == list(range(1 + 21 + 3 * 24))


def test_a_reaction_counts_work_that_overran_its_tick():
    policy = SlowPolicy()
    times, _ = time_reactions(policy, EPISODE, 3, 20, policy.clock, policy.sleep)
    overrun = 1 + 100 - 50
    assert times == pytest.approx([111, overrun + 11, overrun + 11])


@pytest.mark.parametrize(
    ("medians", "invalid"),
    [([100], []), ([100, 125, 100], []), ([100, 126, 100], [1]), ([100, 200], [1])],
)
def test_a_pass_far_slower_than_the_others_is_invalid(medians, invalid):
    assert invalid_passes(medians) == invalid


def test_errors_are_fractions_of_the_range_and_angles_wrap():
    errors = compare("droid", [[[0.0167, 0, 0, 3.1, 0, 0, 0]]], [[[0, 0, 0, -3.1, 0, 0, 0]]])
    assert errors == pytest.approx((0.1, (0.1 + 2 * math.pi - 6.2) / 7))


@pytest.fixture
def scripted(tiny_bundle, tmp_path, monkeypatch):
    """Runs the rounds on passes with given medians. Returns the JSON and the order of sides."""

    def start(medians):
        order = []

        def run_job(job):
            side = job.function.__name__.removeprefix("run_")
            order.append((side, job.initializer is not block_torch))
            if not medians[side]:
                raise PraxisError("crashed")
            ms = medians[side].pop(0)
            times = {"chunk_ms": [ms] * 2, "predict_ms": [ms - 10] * 2}
            yield "pass", {"median_ms": ms, "load_seconds": 1} | times

        monkeypatch.setattr(run.Job, "run", run_job)
        timed = {"bundle": 2, "lerobot": 2}
        plan = run.BenchmarkPlan(
            rounds=3, timed=timed, reactions=0, compared=0, json=tmp_path / "r.json"
        )
        run.Benchmark(Bundle.open(tiny_bundle), "", plan).run()
        return order

    return start


def test_sides_alternate_and_an_invalid_pass_is_repeated(scripted, tmp_path):
    order = scripted({"bundle": [100, 190, 104, 101], "lerobot": [414, 400, 420]})
    assert order == [("bundle", False), ("lerobot", True)] * 3 + [("bundle", False)]
    report = json.loads((tmp_path / "r.json").read_text())
    ours = report["timing"]["bundle"]
    assert (ours["median_ms"], ours["p90_ms"], ours["invalid_passes"]) == (101, 104, 1)
    assert (report["speed_up"], report["complete"]) == (4, True)


def test_a_crash_keeps_the_passes_before_it(scripted, tmp_path):
    with pytest.raises(PraxisError, match="crashed"):
        scripted({"bundle": [100], "lerobot": []})
    report = json.loads((tmp_path / "r.json").read_text())
    assert (report["timing"]["bundle"]["median_ms"], report["complete"]) == (100, False)
