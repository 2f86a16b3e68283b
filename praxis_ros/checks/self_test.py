"""Plays the episode that a bundle stores, and compares the actions with the stored ones."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from praxis_ros.bundle.folder import Bundle
from praxis_ros.bundle.manifest import Reference, SelfTest
from praxis_ros.bundle.reading import load_tensors
from praxis_ros.checks.record import CheckRecord
from praxis_ros.errors import PraxisError
from praxis_ros.policy.bundle_player import BundlePlayer
from praxis_ros.policy.playback import Observation, Rows, iterate_chunks
from praxis_ros.policy.player import Player
from praxis_ros.rigs import Rig
from praxis_ros.runtime.opening import loader_for

TILES = "tiles"  # uint8 (ticks, views, tile height, tile width, 3)
STATES = "states"  # float32 (ticks, values)
ACTIONS = "actions"  # float32 (rows, values): the first chunks, one after the other
LEROBOT_ACTIONS = "lerobot_actions"  # likewise
STILL_ACTIONS = "still_actions"  # likewise: each chunk repeats the state that it starts from
CHECK_HARDWARE = "Check the machine's power, cooling and memory"

type Stored = Mapping[str, NDArray[Any]]


def stored_episode(bundle: Bundle) -> tuple[SelfTest, Stored]:
    test = bundle.manifest.self_test
    assert test is not None
    return test, load_tensors(bundle, test.file)


def run_self_test(player: BundlePlayer) -> Rows:
    """The actions, if they pass. The player is left reset, and set to the test's task."""
    bundle, reference = player.bundle, player.bundle.manifest.reference
    test, stored = stored_episode(bundle)
    player.set_task(test.task)
    count = max(test.chunks, reference.chunks if reference else 0)
    stages = bundle.manifest.stage_checks
    actions = play_stored(player, stored, count, stages.views if stages else ())
    problem = None if np.isfinite(actions).all() else "are not finite"
    if test.reference and not problem:
        problem = _against_export(player.rig, actions, stored[ACTIONS], test)
    if reference and not problem:
        expected, still = stored[LEROBOT_ACTIONS], stored.get(STILL_ACTIONS)
        problem = against_lerobot(player.rig, actions, expected, reference, still)
    if problem:
        fix = "Check the driver and the installed runtime, or export it again"
        fix += ". `praxis verify` checks it stage by stage" if stages else ""
        raise self_test_failure(bundle, problem, fix)
    return actions


def require_same_actions(bundle: Bundle, actions: Rows) -> None:
    """Compares the self-test's actions bit for bit with those of its first run here."""
    if not loader_for(bundle).repeatable:
        return
    record, digest = CheckRecord(bundle), digest_of(actions)
    if (known := record.actions_digest()) is None:
        record.store_actions(digest)
    elif known != digest:
        problem = "are not, bit for bit, those that it gave here before"
        raise self_test_failure(
            bundle, problem, f"{CHECK_HARDWARE}; then run `praxis verify` on it"
        )


def digest_of(actions: Rows) -> str:
    return hashlib.sha256(actions.tobytes()).hexdigest()


def self_test_failure(bundle: Bundle, problem: str, fix: str) -> PraxisError:
    subject = f"the bundle {bundle.path} failed its self-test on this machine"
    return PraxisError(f"{subject}: its actions {problem}. {fix}.")


def play_stored(player: Player, stored: Stored, count: int, views: Sequence[str] = ()) -> Rows:
    """The first chunks encode their history as a clip, and the later ones tick by tick.

    The two ways call different programs, and the test must call them all. `views` names the
    stored tiles; by default they are in the player's order.
    """

    def feed(chunk: int, observations: Sequence[Observation]) -> None:
        if chunk == 0:
            player.work_ahead(0)  # computes nothing, but stops `observe` from encoding by itself
        for done, observation in enumerate(observations, 1):
            player.observe(*observation)
            if chunk > player.settings.max_context_chunks:
                player.work_ahead(len(observations) - done)

    frames = (dict(zip(views or player.settings.views, x, strict=True)) for x in stored[TILES])
    ticks = list(map(Observation, frames, stored[STATES]))
    actions = np.concatenate(list(iterate_chunks(player, ticks, count, feed=feed)))
    player.reset()
    return actions


def errors_by_value(rig: Rig, actions: Rows, expected: Rows) -> NDArray[np.float64]:
    """The mean error of each of the rig's values, over the rows that `expected` has."""
    return np.asarray(rig.errors(actions[: len(expected)], expected).mean(axis=0), np.float64)


def against_lerobot(
    rig: Rig, actions: Rows, expected: Rows, reference: Reference, still: Rows | None = None
) -> str | None:
    """The failure reason, worded to follow "its actions". None if they are within the limits."""
    errors = errors_by_value(rig, actions, expected)
    limited = [
        *zip((f"in {name}" for name in rig.value_names), errors, reference.tolerances, strict=True),
        ("over all values", errors.mean(), reference.mean_tolerance),
    ]
    beyond = [
        f"by {error:.3g} {where} (the limit is {limit:.3g})"
        for where, error, limit in limited
        if not error <= limit
    ]
    if beyond:
        return f"differ from float32 LeRobot's, as a mean share of the range, {', '.join(beyond)}"
    if still is not None and errors.mean() >= errors_by_value(rig, actions, still).mean():
        return "are nearer to holding still than to float32 LeRobot's"
    return None


def _against_export(rig: Rig, actions: Rows, expected: Rows, test: SelfTest) -> str | None:
    error = errors_by_value(rig, actions, expected).mean()
    if error <= test.tolerance:
        return None
    source = "PyTorch's" if test.reference == "pytorch" else "those it gave at export"
    return (
        f"differ from {source} by {error:.3g} of the action range on average, and the limit is "
        f"{test.tolerance:.3g}"
    )
