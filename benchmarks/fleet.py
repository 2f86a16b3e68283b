"""Several robots on one `praxis serve`: their reactions, and whether each gets its solo actions.

    python benchmarks/fleet.py BUNDLE --clients N [N ...] [--schedule overlap] --json FILE

The server and each robot are processes of their own, over loopback. A robot is the node's client
and scheduler at 15 Hz, without ROS, with its own seed, task and place in the episode. A reaction
runs from when a request's tick is due until its chunk has arrived, and first chunks count too.
Each N is a run on the same server. Afterwards a local `Policy` repeats each robot's calls alone.
The exit status is 1 if any bit differs or any robot was refused or failed.
"""

import argparse
import json
import multiprocessing
import os
import random
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace

import cv2
import numpy as np
from serving import episode_for

from praxis_ros import Policy, PraxisError
from praxis_ros.bundle.folder import Bundle
from praxis_ros.control import RATE_HZ, Request
from praxis_ros.control.scheduler import CHUNK_ROWS, Scheduler, request_stride
from praxis_ros.inference.remote import Remote
from praxis_ros.inputs.memory import reuse_frame_memory
from praxis_ros.policy.canvas import Canvas
from praxis_ros.rigs import get_rig
from praxis_ros.settings.declaration import ScheduleSettings

TICKS = 50  # of the episode, which each robot keeps ready and loops over
PATIENCE = 120.0  # s


@dataclass
class Run:
    number: int
    task: str = ""
    observed: list[int] = field(default_factory=list)  # the tick of each observation
    chunks: dict[int, np.ndarray] = field(default_factory=dict)  # by the observations before it
    reactions: list[float] = field(default_factory=list)  # ms
    waits: int = 0
    failure: str | None = None


def ticks_of(episode, number):
    return [episode[37 * number + tick] for tick in range(TICKS)]


def robot(number, url, arguments, everyone_ready):
    cv2.setNumThreads(1)  # as in the node
    reuse_frame_memory()
    with closing(Remote(url, PATIENCE)) as remote:
        remote.load(lambda: False)
        served = remote.description
        run = Run(number, served.tasks[number % len(served.tasks)])
        ticks = ticks_of(episode_for(served.policy, arguments.data, arguments.tiles), number)
        rig, schedule = get_rig(served.policy.rig), ScheduleSettings(mode=arguments.schedule)
        settings = SimpleNamespace(rig=rig, schedule=schedule)  # all that the scheduler reads
        everyone_ready.wait(PATIENCE)
        time.sleep(random.Random(arguments.seed + number).uniform(0, CHUNK_ROWS / RATE_HZ))
        try:
            remote.require_room(request_stride(settings))
            remote.begin(run.task, 1000 * number)
            play(run, remote, Scheduler(settings), ticks, arguments)
        except PraxisError as error:
            run.failure = str(error)
        return run


def play(run, remote, scheduler, ticks, arguments):
    start, asked = time.monotonic(), None
    for tick in range(round(arguments.seconds * RATE_HZ)):
        due = start + tick / RATE_HZ
        while asked and not (result := remote.poll(0)) and time.monotonic() < due:
            time.sleep(0.0005)
        if asked and result:
            run.reactions.append(1000 * (time.monotonic() - asked))
            run.chunks[result.request.time], asked = result.rows, None
            scheduler.accept(result.request.chunk, result.rows)
        time.sleep(max(0.0, due - time.monotonic()))
        step = scheduler.step()
        run.waits += arguments.schedule == "overlap" and bool(run.chunks) and step.action is None
        if step.observe:
            frames, state = ticks[tick % TICKS]
            remote.observe(frames, np.asarray(state, np.float64), step.ticks_left)
            run.observed.append(tick % TICKS)
        if step.request:
            remote.request(Request(1, len(run.chunks), len(run.observed)))
            asked = due
    if asked:  # at least this long, or a starved robot would go unnoticed
        while not remote.poll(0) and time.monotonic() < asked + PATIENCE:
            time.sleep(0.0005)
        run.reactions.append(1000 * (time.monotonic() - asked))


def is_same_alone(policy, run, episode):
    canvas, views = Canvas(policy.settings), policy.settings.views
    ticks = [
        (canvas.tiles([frames[view] for view in views]), state)
        for frames, state in ticks_of(episode, run.number)
    ]
    policy.set_task(run.task)
    policy.reset(1000 * run.number)
    for count, tick in enumerate(run.observed, 1):
        policy.observe(*ticks[tick])
        if count in run.chunks and not np.array_equal(policy.predict(), run.chunks[count]):
            return False
    return bool(run.chunks)


def gpu_gib(bundle):
    """In use on the first card, by every process."""
    if bundle.manifest.backend == "cpu":
        return None
    query = ["nvidia-smi", "--id=0", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    used = subprocess.check_output(query, text=True).strip()
    return int(used) / 1024 if used.isdigit() else None  # a Jetson does not say


@contextmanager
def serving(bundle, places):
    """Yields the server's URL once it has loaded."""
    os.environ.pop("PRAXIS_TOKEN", None)
    words = ["-m", "praxis_ros", "serve", bundle.path, "--port", 0, "--max-clients", places]
    words += ["--max-load", "inf"]  # so that it also measures more robots than it would admit
    with subprocess.Popen([sys.executable, *map(str, words)], stdout=subprocess.PIPE) as server:
        try:
            listening, ready = server.stdout.readline().decode(), server.stdout.readline()
            if not ready:
                sys.exit(server.wait())
            yield listening.split()[2].removesuffix(".")
        finally:
            server.kill()


def run_robots(url, count, arguments):
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(count, context) as robots:
        barrier = manager.Barrier(count)
        started = [robots.submit(robot, n, url, arguments, barrier) for n in range(count)]
        return [each.result() for each in started]


def figures_of(runs):
    reactions = [each for run in runs for each in run.reactions] or [float("nan")]
    return {
        "clients": len(runs),
        "chunks": sum(len(run.chunks) for run in runs),
        "reaction_ms_median": float(np.median(reactions)),
        "reaction_ms_p99": float(np.percentile(reactions, 99)),
        "waits": sum(run.waits for run in runs),
        "failures": [run.failure for run in runs if run.failure],
    }


def main(arguments):
    bundle, places = Bundle.open(arguments.bundle), max(arguments.clients)
    with serving(bundle, places) as url:
        fleets = [run_robots(url, count, arguments) for count in arguments.clients]
        served_gib = gpu_gib(bundle)
    policy, runs = Policy(bundle), [run for fleet in fleets for run in fleet]
    episode = episode_for(policy.settings, arguments.data, arguments.tiles)
    same_bits = all(is_same_alone(policy, run, episode) for run in runs)
    extra = served_gib and places > 1 and (served_gib - gpu_gib(bundle)) / (places - 1)
    figures = {
        "schedule": arguments.schedule,
        "synthetic_weights": bundle.manifest.origin.synthetic,
        "fleets": list(map(figures_of, fleets)),
        "same_bits": same_bits,
        "gpu_gib_per_further_robot": extra or None,
    }
    print(text := json.dumps(figures, indent=2))
    if arguments.json:
        arguments.json.write_text(text + "\n")
    return int(not same_bits or any(run.failure for run in runs))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("bundle")
    parser.add_argument("--clients", type=int, nargs="+", required=True)
    parser.add_argument("--schedule", choices=("synchronous", "overlap"), default="synchronous")
    parser.add_argument("--seconds", type=float, default=60.0)
    parser.add_argument("--seed", type=int, default=0, help="Of the moments at which robots start.")
    parser.add_argument("--data", type=Path, help="DROID episodes (default: synthetic frames).")
    tiles = "Start from frames at the tiles' size, so that robots spend no core on scaling."
    parser.add_argument("--tiles", action="store_true", help=tiles)
    parser.add_argument("--json", type=Path, metavar="FILE")
    sys.exit(main(parser.parse_args()))
