"""Compares each stage of the network, on the bundle's own weights, with LeRobot's module.

Rounding changes which experts a token takes, and the blocks after that magnify it. So one stage
runs at a time: the bundle's program is called with zeros for a few weights of all other stages,
which then add nothing. The stage's effect is its result minus that with all of them zeroed.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from praxis_ros.bundle.manifest import CheckedStage, StageChecks, StageGroup
from praxis_ros.checks import self_test
from praxis_ros.checks.record import CheckRecord
from praxis_ros.checks.self_test import Stored
from praxis_ros.errors import PraxisError
from praxis_ros.policy.bundle_player import BundlePlayer
from praxis_ros.policy.decoding import decode_actions, normalize_state
from praxis_ros.policy.player import Player
from praxis_ros.runtime import network
from praxis_ros.runtime.protocol import Runtime

# The self-test's file holds tensors named OWNER/KIND. A stage owns LeRobot's `effect` (tokens,
# samples), `sets` of tokens (sets, tokens) and any weight that it replaces. A group's output owns
# the `places` of the samples in it, and the `noise` that a sampler step starts from there.
INPUTS = "inputs"  # owns the buffers that the programs read
DECODING = "decoding"  # owns a `state`, the sampler's `tokens`, and LeRobot's `actions` for them
WEAKEST_EFFECT = 0.03  # of a token's size; errors are relative to the effect plus this

type Values = NDArray[Any]  # (tokens, samples)
type Results = list[tuple[CheckedStage, float]]  # with each stage's error


def require_right_stages(player: BundlePlayer) -> None:
    """Checks them at a first load. In float32 the self-test's own limits are tight enough."""
    manifest = player.bundle.manifest
    rounds = manifest.precision != "float32"
    if manifest.stage_checks and rounds and not CheckRecord(player.bundle).actions_digest():
        verify_stages(player)


def verify_stages(player: BundlePlayer) -> Results:
    """Raises unless all pass. The player is left reset, and set to the self-test's task."""
    test, stored = self_test.stored_episode(player.bundle)
    checks = player.bundle.manifest.stage_checks
    assert checks
    player.set_task(test.task)
    results = list(measure_stages(player, player.runtime, checks, stored))
    if failed := [(stage, error) for stage, error in results if not error <= stage.limit]:
        named = [f"{s.name} by {error:.2g} (the limit is {s.limit:.2g})" for s, error in failed]
        more = f", and {len(failed) - 3} more stages" if failed[3:] else ""
        raise PraxisError(
            f"the bundle {player.bundle.path} differs from LeRobot by more than rounding, as a "
            f"share of a stage's effect: {', '.join(named[:3])}{more}",
            "Export it again. If it fails again, report this message",
        )
    return results


def measure_stages(
    player: Player, runtime: Runtime, checks: StageChecks, stored: Stored
) -> Iterator[tuple[CheckedStage, float]]:
    inputs, vae = _owned(stored, INPUTS), _owned(stored, checks.vae.name)
    self_test.play_stored(player, stored, player.settings.max_context_chunks + 1, checks.views)
    count = sum(name.startswith(network.LATENT_PREFIX) for name in inputs)
    latents = [runtime.download(f"{network.LATENT_PREFIX}{index}") for index in range(count)]
    yield checks.vae, stage_error(np.concatenate(latents), vae["effect"], vae["sets"])

    for name, array in inputs.items():
        runtime.upload(name, array)
    for group in checks.groups:
        yield from _measure_group(runtime, group, lambda owner: _owned(stored, owner))

    given, statistics = _owned(stored, DECODING), player.settings.normalization
    state = normalize_state(player.rig, statistics, given["state"])
    actions = decode_actions(player.rig, statistics, given["tokens"], given["state"], count == 1)
    errors = self_test.errors_by_value(player.rig, actions, given["actions"])
    yield checks.decoding, float(np.max([*errors, *np.abs(state - inputs[network.STATE])]))


def stage_error(found: Values, effect: Values, sets: Values, base: Values | None = None) -> float:
    """The tokens' median relative error in the worst set, such as the tokens of one expert."""
    size = np.linalg.norm(effect, axis=1) + 1e-30
    if base is not None:
        size += WEAKEST_EFFECT * np.linalg.norm(base, axis=1)
    errors = np.linalg.norm(found - effect, axis=1) / size
    return float(np.max([np.median(errors[members]) for members in sets]))


def _measure_group(
    runtime: Runtime, group: StageGroup, owned: Callable[[str], Mapping[str, Values]]
) -> Iterator[tuple[CheckedStage, float]]:
    call, output = runtime.schedules[group.schedule][group.call], owned(group.output)
    zeroable = {name for stage in group.stages for name in stage.weights}

    def run(stage: CheckedStage) -> Values:
        replaced = {name: x for name, x in owned(stage.name).items() if name in call.inputs}
        runtime.run_call(call, zeroable.difference(stage.weights), replaced)
        return runtime.download(group.output).reshape(-1)[output["places"]].astype(np.float32)

    first, *others = group.stages
    found, base = list(map(run, others)), run(first)  # last, since the next group reads its results
    expected = owned(first.name)
    yield first, stage_error(base - output["noise"], expected["effect"], expected["sets"])
    for stage, values in zip(others, found, strict=True):
        own = owned(stage.name)
        yield stage, stage_error(values - base, own["effect"], own["sets"], expected["effect"])


def _owned(stored: Stored, owner: str) -> dict[str, Values]:
    prefix = f"{owner}/"
    return {name.removeprefix(prefix): x for name, x in stored.items() if name.startswith(prefix)}
