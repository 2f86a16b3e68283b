"""`praxis tune`: keeps, for each operation, the fastest variant that is right on this machine."""

import argparse
import math
import statistics
from collections import defaultdict
from dataclasses import replace

import numpy as np
from tqdm import tqdm

from praxis_ros.bundle.folder import Bundle
from praxis_ros.bundle.reading import load_tensors
from praxis_ros.bundle.state import tuning_file, tuning_name, write_state
from praxis_ros.checks.choices import Choices, Times
from praxis_ros.checks.isolation import run_trials
from praxis_ros.checks.verify import say
from praxis_ros.control import RATE_HZ
from praxis_ros.control.scheduler import MAX_OVERLAP_TICKS
from praxis_ros.errors import PraxisError
from praxis_ros.policy.policy import Policy
from praxis_ros.policy.proof import Proof
from praxis_ros.policy.self_test import STATES, TILES, play_stored
from praxis_ros.policy.timing import time_chunks, time_reactions
from praxis_ros.runtime.graphs import GraphRuntime
from praxis_ros.runtime.programs import Programs
from praxis_ros.runtime.stopwatch import Stopwatch
from praxis_ros.runtime.trials import list_trials, refuse_failures

EXAMPLE = "praxis tune bundle"

ROUNDS = 3  # each plays every variant once, so that a warming board favours none
TIMED_CHUNKS, TIMED_REACTIONS = 5, 3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "bundle", metavar="BUNDLE", help="the bundle: a folder that `praxis export` wrote"
    )
    parser.add_argument(
        "--reset", action="store_true", help="forget the tuning, and go back to the default kernels"
    )


def run(arguments: argparse.Namespace) -> int:
    bundle = replace(Bundle.open(arguments.bundle), tuning={})
    file = tuning_file(bundle.manifest)
    if arguments.reset:
        file.unlink(missing_ok=True)
        print(f"{bundle.path} uses its default kernels.")
        return 0
    if bundle.manifest.self_test is None:
        raise PraxisError(f"{bundle.path} holds no episode to time it on. Export it again.")
    if not bundle.manifest.kernel_checks_file:
        say("tuning", "this bundle has no variants to choose from")
        _report_speed(Policy(bundle))
        return 0
    try:
        write_state(probe := file.with_name("probe.json"), None)
        probe.unlink(missing_ok=True)
    except OSError as error:
        raise PraxisError(
            f"the tuning cannot be kept in {file.parent}: {error.strerror}. Set PRAXIS_STATE to a "
            "folder that can be written, here and where the node runs."
        ) from error

    choices = _right_variants(bundle)
    bundle = replace(bundle, tuning=choices.tuning(choices.in_turn(0)))
    Proof(bundle).note_kernels(True)
    policy = Policy(bundle)
    if choices.turns > 1:
        say("before", f"{chunk_ms(policy):.1f} ms a chunk")
        runtime = policy.runtime
        assert isinstance(runtime, GraphRuntime)
        times = _time_variants(policy, runtime, choices)
        policy.bundle = replace(bundle, tuning=choices.tuning(choices.fastest(times)))
        runtime.use(policy.bundle.tuning)
        Proof(policy.bundle).note_kernels(True)
        policy.self_test()
    tuning = policy.bundle.tuning
    write_state(file, tuning)
    say("tuning", f"{tuning_name(tuning)}: {len(tuning)} operations use another variant\n{file}")
    _report_speed(policy)
    return 0


def overlap_verdict(whole_ms: float) -> str:
    ticks = math.ceil(whole_ms / 1000 * RATE_HZ) + 1  # an answer is taken at the tick after it
    needs = f"a chunk takes up to {ticks} ticks, and overlap allows {MAX_OVERLAP_TICKS}"
    if ticks <= MAX_OVERLAP_TICKS:
        return f"will hold: {needs}"
    return f"will not hold: {needs}. The node will pause between chunks"


def _right_variants(bundle: Bundle) -> Choices:
    programs = Programs(bundle)
    results = run_trials(bundle, programs, list_trials(programs, None))
    choices = Choices(bundle.manifest, results)
    refuse_failures(bundle, choices.hopeless(), can_tune=False)
    say("kernels", f"{len(results)} operations and variants checked, {len(choices.failed)} dropped")
    for trial, outcome in reversed(choices.failed.values()):
        say("dropped", f"{trial} {outcome.problem}")
    return choices


def _time_variants(policy: Policy, runtime: GraphRuntime, choices: Choices) -> Times:
    """In the self-test's episode, which runs every program, on the real weights and routing."""
    test = policy.bundle.manifest.self_test
    assert test is not None
    stored, times = load_tensors(policy.bundle, test.file), defaultdict(list)
    for turn in tqdm([*range(choices.turns)] * ROUNDS, "timing", leave=False, disable=None):
        choice, stopwatch = choices.in_turn(turn), Stopwatch(runtime.programs.driver)
        runtime.use(choices.tuning(choice), stopwatch)
        play_stored(policy, stored, test.chunks)
        milliseconds = stopwatch.milliseconds()
        for family, variant in choice.items():
            times[family, variant].append(choices.total(family, milliseconds))
    return times


class _Ticks:
    """The self-test's episode over and over, with frames as large as the rig's cameras give."""

    def __init__(self, policy: Policy) -> None:
        test, settings = policy.bundle.manifest.self_test, policy.settings
        assert test is not None
        self._stored, self._views = load_tensors(policy.bundle, test.file), settings.views
        tile = (settings.tile_height, settings.tile_width)
        size = tile if policy.rig.fit_box else policy.rig.native_view
        self._rows, self._columns = (np.arange(n) * t // n for n, t in zip(size, tile, strict=True))

    def __getitem__(self, index: int) -> tuple[dict[str, np.ndarray], np.ndarray]:
        index %= len(self._stored[TILES])
        frames = self._stored[TILES][index].take(self._columns, 2).take(self._rows, 1)
        return dict(zip(self._views, frames, strict=True)), self._stored[STATES][index]


def chunk_ms(policy: Policy) -> float:
    warm_up = policy.settings.max_context_chunks + 1
    return statistics.median(time_chunks(policy, _Ticks(policy), warm_up, TIMED_CHUNKS)["chunk_ms"])


def _report_speed(policy: Policy) -> None:
    whole_ms, warm_up = chunk_ms(policy), policy.settings.max_context_chunks
    say("chunk", f"{whole_ms:.1f} ms from raw frames to actions")
    reactions, _ = time_reactions(policy, _Ticks(policy), warm_up + TIMED_REACTIONS, RATE_HZ)
    reaction_ms = statistics.median(reactions[warm_up:])
    say("reaction", f"{reaction_ms:.1f} ms from the last frame to actions, in synchronous play")
    say("overlap", overlap_verdict(whole_ms))
