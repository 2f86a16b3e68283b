"""`praxis tune`: keeps, for each operation, the fastest variant that is right on this machine."""

import argparse
import math
import statistics
from collections import defaultdict
from dataclasses import replace

import numpy as np
from tqdm import tqdm

from praxis_ros.bundle.folder import Bundle
from praxis_ros.bundle.inspect import add_bundle_argument
from praxis_ros.bundle.tuning import Tuning, tuning_file, tuning_name
from praxis_ros.checks import self_test
from praxis_ros.checks.kernel_cases import list_cases
from praxis_ros.checks.kernels import check_kernels, refuse_failures, with_portable_kernels
from praxis_ros.checks.record import CheckRecord
from praxis_ros.checks.stages import require_right_stages
from praxis_ros.checks.variants import Times, VariantSelector
from praxis_ros.checks.verify import say
from praxis_ros.control import RATE_HZ
from praxis_ros.control.scheduler import MAX_OVERLAP_TICKS
from praxis_ros.errors import PraxisError
from praxis_ros.local_state import write_state
from praxis_ros.policy.bundle_player import BundlePlayer
from praxis_ros.policy.playback import Observation, time_chunks, time_reactions
from praxis_ros.runtime.graphs import GraphRuntime
from praxis_ros.runtime.programs import Programs
from praxis_ros.runtime.stopwatch import Stopwatch

EXAMPLE = """
# Run it as the node's user: the tuning is kept in $PRAXIS_STATE (~/.local/state/praxis_ros).
praxis tune bundle
"""

ROUNDS = 3  # each plays every variant once, so that a GPU that heats up favours none
TIMED_CHUNKS, TIMED_REACTIONS = 5, 3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_bundle_argument(parser)
    add = parser.add_mutually_exclusive_group().add_argument
    add(
        "--reset", action="store_true", help="forget the tuning, and go back to the default kernels"
    )
    add("--portable", action="store_true", help="keep the portable kernel of every operation")


def run(arguments: argparse.Namespace) -> int:
    bundle = replace(Bundle.open(arguments.bundle), tuning={})
    file = tuning_file(bundle.manifest)
    if arguments.reset:
        file.unlink(missing_ok=True)
        print(f"{bundle.path} uses its default kernels.")
        return 0
    if bundle.manifest.self_test is None:
        raise PraxisError(f"{bundle.path} holds no episode to time it on. Export it again.")
    if arguments.portable:
        bundle = with_portable_kernels(bundle)
    if not bundle.manifest.kernel_checks_file:
        say("tuning", "this bundle has no variants to choose from")
        _report_speed(_tested(BundlePlayer(bundle)))
        return 0
    try:
        write_state(probe := file.with_name("probe.json"), None)
        probe.unlink(missing_ok=True)
    except OSError as error:
        raise PraxisError(
            f"the tuning cannot be kept in {file.parent}: {error.strerror}. Set PRAXIS_STATE to a "
            "folder that can be written, here and where the node runs."
        ) from error

    selector = _check_variants(bundle, bundle.tuning if arguments.portable else None)
    bundle = replace(bundle, tuning=selector.tuning(selector.at_rank(0)))
    CheckRecord(bundle).store_kernels()
    player = _tested(BundlePlayer(bundle))
    if selector.most_variants > 1:
        say("before", f"{chunk_ms(player):.1f} ms a chunk")
        runtime = player.runtime
        assert isinstance(runtime, GraphRuntime)
        times = _time_variants(player, runtime, selector)
        player.bundle = replace(bundle, tuning=selector.tuning(selector.fastest(times)))
        runtime.use(player.bundle.tuning)
        CheckRecord(player.bundle).store_kernels()
        _tested(player)
    tuning = player.bundle.tuning
    write_state(file, tuning)
    say("tuning", f"{tuning_name(tuning)}: {len(tuning)} operations use another variant\n{file}")
    _report_speed(player)
    return 0


def overlap_verdict(whole_ms: float) -> str:
    ticks = math.ceil(whole_ms / 1000 * RATE_HZ) + 1  # an answer is taken at the tick after it
    needs = f"a chunk takes up to {ticks} ticks, and overlap allows {MAX_OVERLAP_TICKS}"
    if ticks <= MAX_OVERLAP_TICKS:
        return f"will hold: {needs}"
    return f"will not hold: {needs}. The node will pause between chunks"


def _tested(player: BundlePlayer) -> BundlePlayer:
    require_right_stages(player)
    self_test.require_same_actions(player.bundle, self_test.run_self_test(player))
    return player


def _check_variants(bundle: Bundle, only: Tuning | None = None) -> VariantSelector:
    results = check_kernels(bundle, list_cases(Programs(bundle), only))
    selector = VariantSelector(bundle.manifest, results)
    refuse_failures(bundle, selector.unavoidable_failures(), can_tune=False)
    dropped = list(selector.failed.values())
    say("kernels", f"{len(results)} operations and variants checked, {len(dropped)} dropped")
    for case, result in reversed(dropped):
        say("dropped", f"{case} {result.failure}")
    return selector


def _time_variants(player: BundlePlayer, runtime: GraphRuntime, selector: VariantSelector) -> Times:
    """In the self-test's episode, which runs every program, on the real weights and routing."""
    (test, stored), times = self_test.stored_episode(player.bundle), defaultdict(list)
    ranks = [*range(selector.most_variants)] * ROUNDS
    for rank in tqdm(ranks, "timing", leave=False, disable=None):
        selection, stopwatch = selector.at_rank(rank), Stopwatch(runtime.programs.driver)
        runtime.use(selector.tuning(selection), stopwatch)
        self_test.play_stored(player, stored, test.chunks)
        milliseconds = stopwatch.milliseconds()
        for group, variant in selection.items():
            times[group, variant].append(selector.total(group, milliseconds))
    return times


class _RepeatedTicks:
    """The self-test's episode in a loop, with frames scaled to the size of the rig's cameras."""

    def __init__(self, player: BundlePlayer) -> None:
        settings = player.settings
        (_, stored), self._views = self_test.stored_episode(player.bundle), settings.views
        self._tiles, self._states = stored[self_test.TILES], stored[self_test.STATES]
        tile = (settings.tile_height, settings.tile_width)
        size = tile if player.rig.fit_box else player.rig.native_view
        self._rows, self._columns = (np.arange(n) * t // n for n, t in zip(size, tile, strict=True))

    def __getitem__(self, index: int) -> Observation:
        index %= len(self._tiles)
        frames = self._tiles[index].take(self._columns, 2).take(self._rows, 1)
        return Observation(dict(zip(self._views, frames, strict=True)), self._states[index])


def chunk_ms(player: BundlePlayer) -> float:
    ticks, warm_up = _RepeatedTicks(player), player.settings.max_context_chunks + 1
    return statistics.median(time_chunks(player, ticks, warm_up, TIMED_CHUNKS)["chunk_ms"])


def _report_speed(player: BundlePlayer) -> None:
    whole_ms, warm_up = chunk_ms(player), player.settings.max_context_chunks
    say("chunk", f"{whole_ms:.1f} ms from raw frames to actions")
    ticks = _RepeatedTicks(player)
    reactions, _ = time_reactions(player, ticks, warm_up + TIMED_REACTIONS, RATE_HZ)
    reaction_ms = statistics.median(reactions[warm_up:])
    say("reaction", f"{reaction_ms:.1f} ms from the last frame to actions, in synchronous play")
    say("overlap", overlap_verdict(whole_ms))
