"""Jobs for the benchmark's child processes. Each yields `(kind, value)` results as it goes.

Loading a model is slow, so one process takes all the measurements that need that model.
"""

import logging
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from export_tools.bench.machine import GIB, own_peak_bytes
from export_tools.common.cache import cache_folder
from export_tools.verify.comparison import compare
from export_tools.verify.episodes import ResizedTicks, open_episode
from praxis_ros.bundle.manifest import PolicySettings
from praxis_ros.policy.playback import Playable, iterate_chunks, play, time_chunks, time_reactions

if TYPE_CHECKING:  # the bundle's process cannot import torch
    from export_tools.verify.reference import Precision

Results = Iterator[tuple[str, Any]]
WARM_UP_CHUNKS = 3


def export_synthetic(
    folder: Path, size: str, rig: str, task: str, outliers: bool, **options: Any
) -> Results:
    """`options` are those of `export_bundle`."""
    started = time.monotonic()
    from export_tools.export import export_bundle
    from export_tools.synthetic.writer import synthesize

    imported = time.monotonic()
    yield "cold", not any(cache_folder().glob("programs/*"))
    checkpoint = synthesize(folder / "checkpoint", rig, size, outliers=outliers)
    synthesis = time.monotonic() - imported
    export_bundle(checkpoint, folder / "bundle", [task], checked=False, **options)
    yield "seconds", time.monotonic() - started - synthesis


def run_bundle(
    bundle: Path, task: str, data: Path | None, timed: int, reactions: int, compared: int
) -> Results:
    from praxis_ros import Policy

    logging.getLogger("praxis_ros").setLevel(logging.ERROR)  # the report says if they are synthetic
    started = time.monotonic()
    policy = Policy.load(bundle, task)
    loading = {"load_seconds": time.monotonic() - started, "load_host_gib": own_peak_bytes() / GIB}
    settings = policy.bundle.manifest.policy
    episode = open_episode(settings, data)
    if timed:
        yield "pass", _timed_pass(policy, episode, settings, timed) | loading
    for actions in iterate_chunks(policy, episode, compared):
        yield "actions", ("bundle", actions.tolist())
    if reactions:
        warm_up = _warm_up(settings)
        expected = play(policy, episode, warm_up + reactions)
        times, paced = time_reactions(policy, episode, warm_up + reactions, settings.rate_hz)
        yield (
            "reaction",
            {
                "median_ms": float(np.median(times[warm_up:])),
                "p90_ms": float(np.percentile(times[warm_up:], 90)),
                "same_actions": all(map(np.array_equal, paced, expected)),
                "max_difference": compare(settings.rig, paced, expected).max,
                "reaction_ms": times[warm_up:],
            },
        )


def run_lerobot(
    checkpoint: str,
    device: str,
    precision: "Precision",
    task: str,
    data: Path | None,
    timed: int,
    compared: int,
    options: Sequence[str] = (),
) -> Results:
    """LeRobot in the bundle's precision, then in float32 on the same weights."""
    import torch

    from export_tools.checkpoint import Checkpoint
    from export_tools.verify.reference import LeRobotPolicy, load_weights
    from export_tools.verify.routing import count_routing, spread

    started = time.monotonic()
    source = Checkpoint.as_exported(checkpoint, options)
    weights = load_weights(source, device)
    policy = LeRobotPolicy(
        source, task, precision, device, weights=weights, streamed=False, compiled=True
    )
    if device == "cuda":
        torch.cuda.synchronize()
    load_seconds = time.monotonic() - started
    episode = open_episode(source.settings, data)
    if timed:
        result = _timed_pass(policy, episode, source.settings, timed)
        attention = policy.policy.attention_backend if device == "cuda" else "dense"
        yield "pass", result | {"load_seconds": load_seconds, "attention": attention}

    with count_routing(policy.policy.model) as counts:
        play(policy, episode, 2)
    if counts:
        yield "routing", spread(counts)

    if compared and precision != "float32":
        for actions in iterate_chunks(policy, episode, compared):
            yield "actions", (precision, actions.tolist())
        torch.cuda.empty_cache()
        policy = LeRobotPolicy(source, task, "float32", device, weights=weights)
    for actions in iterate_chunks(policy, episode, compared):
        yield "actions", ("float32", actions.tolist())


def _warm_up(settings: PolicySettings) -> int:
    return max(WARM_UP_CHUNKS, settings.max_context_chunks + 2)  # until the history is full


def _timed_pass(
    player: Playable, episode: ResizedTicks, settings: PolicySettings, chunks: int
) -> dict[str, Any]:
    times = time_chunks(player, episode, _warm_up(settings), chunks)
    return {"median_ms": float(np.median(times["chunk_ms"])), **times}
