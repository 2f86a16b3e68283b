"""The table of docs/simulation.md, on all cores. Each row is what `praxis eval --sim` plays.

    python benchmarks/simulation_table.py --bundle BUNDLE... [--lerobot CHECKPOINT]

The first bundle also plays the stiff arms, the controls and the latencies. `--only` picks rows.
"""

import argparse
import functools
import multiprocessing
import os
from typing import NamedTuple

import cv2

from praxis_ros import Policy
from praxis_ros.control import LocalInference
from praxis_ros.evaluation.episodes import EpisodeResult, summarize
from praxis_ros.evaluation.simulated import Scenario
from praxis_ros.settings.changes import changed
from praxis_ros.sim.cell import Cell
from praxis_ros.sim.loop import CAMERA_TOPICS
from praxis_ros.sim.scene import TASKS

SECONDS = 20.0
OVERLAP, NO_RESPONSE = {"schedule.mode": "overlap"}, {"arm.command.response": "none"}


class Row(NamedTuple):
    name: str
    source: str
    lerobot: bool = False
    values: dict[str, str] | None = None
    latency: float = 0.0
    mislead: bool = False
    arm: str = "franka"


@functools.lru_cache(maxsize=1)
def load(source: str, lerobot: bool) -> object:
    cv2.setNumThreads(1)
    if not lerobot:
        return Policy.load(source)
    import torch

    from export_tools.checkpoint import Checkpoint
    from export_tools.verify.reference import LeRobotPolicy

    torch.set_num_threads(1)
    # Its 16-bit VAE takes minutes for a chunk on a CPU.
    how = ("bfloat16", "cuda") if torch.cuda.is_available() else ("float32", "cpu")
    return LeRobotPolicy(Checkpoint.open(source), TASKS[0], *how)


def play(job: tuple[Row, int]) -> EpisodeResult:
    row, seed = job
    cell, policy = Cell(arm=row.arm), load(row.source, row.lerobot)
    settings = changed(cell.settings, row.values or {})
    scenario = Scenario(settings, tuple(CAMERA_TOPICS), SECONDS, row.mislead)
    return scenario.play(cell, LocalInference(policy, row.latency), seed)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bundle", nargs="+", default=[])
    parser.add_argument("--lerobot", metavar="CHECKPOINT")
    parser.add_argument("--no-controls", action="store_true")
    parser.add_argument("--only", nargs="+", metavar="ROW", help="the names that it prints")
    parser.add_argument("--episodes", type=int, default=100)
    parser.add_argument("--seed", type=int, default=5000)
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)))
    options = parser.parse_args()
    rows = [Row(bundle, bundle) for bundle in options.bundle]
    for first in [] if options.no_controls else options.bundle[:1]:
        rows[1:1] = [
            *(Row(arm, first, arm=arm) for arm in ("ur5", "xarm7")),
            *(Row(f"{a}, no response", first, values=NO_RESPONSE, arm=a) for a in ("ur5", "xarm7")),
            Row("told another cube", first, mislead=True),
            Row("overlap, 0.14 s", first, values=OVERLAP, latency=0.14),
            Row("overlap, 0.6 s", first, values=OVERLAP, latency=0.6),
            Row("synchronous, 1.3 s", first, latency=1.3),
        ]
    rows += [Row("LeRobot", options.lerobot, lerobot=True)] if options.lerobot else []
    rows = [row for row in rows if row.name in (options.only or [row.name])]
    seeds = range(options.seed, options.seed + options.episodes)
    with multiprocessing.get_context("spawn").Pool(options.jobs) as pool:
        played = pool.imap(play, [(row, seed) for row in rows for seed in seeds])
        for row in rows:
            episodes = [next(played) for _ in seeds]
            summary = summarize(episodes)
            keys = ("successes", "success_interval_95", "median_time_to_success_s", "cause_counts")
            failed = [episode.seed for episode in episodes if not episode.success]
            print(row.name, *(summary[key] for key in keys), failed[:10], sep=" | ", flush=True)


if __name__ == "__main__":
    main()
