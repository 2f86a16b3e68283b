"""Stores the episode that a bundle replays each time it is loaded."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from export_tools.backends.eager import eager_player
from export_tools.checkpoint import Checkpoint
from export_tools.targets.target import Target, device_for
from export_tools.verify.episodes import open_episode
from export_tools.verify.expectation import Expectation
from praxis_ros.bundle.manifest import Manifest, SelfTest
from praxis_ros.bundle.writer import BundleWriter
from praxis_ros.checks.self_test import ACTIONS, LEROBOT_ACTIONS, STATES, STILL_ACTIONS, TILES
from praxis_ros.errors import PraxisError
from praxis_ros.policy.canvas import Canvas
from praxis_ros.policy.playback import Rows, play
from praxis_ros.runtime.network import clip_schedule, history_ticks

FILE = "self_test.safetensors"
# Limits on the mean error. In float32, processors differ by about 1e-6, and by more in the odd
# action where a router's near tie falls the other way.
FLOAT32_TOLERANCE = 1e-3
# In fewer bits, one sum taken in another order reverses many such ties. With no measurement of
# this bundle's rounding, it gets twice the mean error published for bfloat16 LeRobot, 0.069.
UNMEASURED_TOLERANCE = 0.14


def tolerance_for(manifest: Manifest) -> float:
    """How far the actions on another machine may be from the stored ones."""
    if manifest.check is not None:  # two runs this close to LeRobot are at most twice as far apart
        return max(FLOAT32_TOLERANCE, 2 * manifest.check.mean_error)
    return FLOAT32_TOLERANCE if manifest.precision == "float32" else UNMEASURED_TOLERANCE


def write_self_test(
    writer: BundleWriter,
    manifest: Manifest,
    checkpoint: Checkpoint,
    target: Target,
    own_actions: Sequence[Rows] | None,
    expectation: Expectation | None,
    stage_tensors: Mapping[str, NDArray[Any]],
) -> Manifest:
    """The manifest with the episode, and with all the actions on it that are known.

    `own_actions` are the bundle's in the export's check: its episode, seed and first task.
    An unchecked bundle with third-party kernels takes its expected actions from our own kernels
    in PyTorch, because nothing has tested the others. Ours need no more memory than the bundle.
    """
    settings = manifest.policy
    episode, canvas = open_episode(settings), Canvas(settings)
    # Just enough to call every program: each depth, then the other way of encoding, if any.
    count = settings.max_context_chunks + 1 + (clip_schedule(1) in manifest.schedules)
    tensors = dict(stage_tensors)
    source: Literal["export", "pytorch"] | None = None
    if target.backend.third_party_kernels and expectation is None:
        player = eager_player(
            checkpoint,
            manifest.tasks[0].text,
            dtype=target.dtype,
            device=device_for(target.gpu),
            chip=target.chip,
            text_tokens=manifest.max_task_tokens,
            quantize=target.experts,
            dense=target.dense,
        )
        source, tensors[ACTIONS] = "pytorch", np.concatenate(play(player, episode, count))
    elif own_actions is not None:
        source, tensors[ACTIONS] = "export", np.concatenate(own_actions[:count])
    if not np.isfinite(tensors.get(ACTIONS, 0)).all():
        raise PraxisError("the actions are not finite. Check that the checkpoint runs in LeRobot.")

    played = count
    if expectation is not None:
        if manifest.precision != "float32":  # a limit on a mean holds only for all of its chunks
            played = len(expectation.chunks)
        tensors[LEROBOT_ACTIONS] = np.concatenate(expectation.chunks[:played])
        if expectation.still is not None:
            tensors[STILL_ACTIONS] = expectation.still[: len(tensors[LEROBOT_ACTIONS])]
        manifest = replace(manifest, reference=replace(expectation.reference, chunks=played))
    ticks = (episode[index] for index in range(1 + history_ticks(played - 1)))
    tiles, states = zip(
        *((canvas.tiles([frames[v] for v in settings.views]), state) for frames, state in ticks),
        strict=True,
    )
    writer.path(FILE).unlink(missing_ok=True)  # from the work of an interrupted export
    writer.write_tensors(FILE, tensors | {TILES: np.array(tiles), STATES: np.array(states)})
    task, tolerance = manifest.tasks[0].text, tolerance_for(manifest)
    test = SelfTest(file=FILE, task=task, chunks=count, reference=source, tolerance=tolerance)
    return replace(manifest, self_test=test)
