"""Stores the episode that a bundle replays each time it is loaded."""

from collections.abc import Sequence
from typing import Literal

import numpy as np

from export_tools.episodes import Rows, open_episode
from praxis_ros.bundle.manifest import Manifest, SelfTest
from praxis_ros.bundle.network import clip_schedule
from praxis_ros.bundle.writer import BundleWriter
from praxis_ros.errors import PraxisError
from praxis_ros.policy.canvas import Canvas
from praxis_ros.policy.self_test import ACTIONS, STATES, TILES

FILE = "self_test.safetensors"
# Limits on the mean error. In float32, processors differ by about 1e-6, and by more in the odd
# action where a router's near tie falls the other way.
FLOAT32_TOLERANCE = 1e-3
# In fewer bits, one sum taken in another order tips many such ties. With no measurement of this
# bundle's rounding, it gets twice the mean error published for bfloat16 LeRobot, 0.069.
UNMEASURED_TOLERANCE = 0.14


def own_tolerance(manifest: Manifest) -> float:
    """How far the bundle's actions on another machine may be from those on this one."""
    if manifest.check is not None:  # two runs this close to LeRobot are at most twice as far apart
        return max(FLOAT32_TOLERANCE, 2 * manifest.check.mean_error)
    return FLOAT32_TOLERANCE if manifest.precision == "float32" else UNMEASURED_TOLERANCE


def write_self_test(
    writer: BundleWriter,
    manifest: Manifest,
    actions: Sequence[Rows],
    reference: Literal["export", "lerobot"],
    tolerance: float,
) -> SelfTest:
    """`actions` are the chunks of the export's check: its episode, its seed and the first task."""
    settings = manifest.policy
    # Just enough to call every program: each depth, then the other way of encoding, if any.
    count = settings.max_context_chunks + 1 + (clip_schedule(1) in manifest.schedules)
    rows = np.concatenate(actions[:count], dtype=np.float32)
    if not np.isfinite(rows).all():
        raise PraxisError(
            "the actions are not finite, so no bundle was written. "
            "Check that the checkpoint runs in LeRobot."
        )
    episode, canvas = open_episode(settings), Canvas(settings)
    ticks = (episode[index] for index in range(1 + len(rows) - len(actions[count - 1])))
    tiles, states = zip(
        *((canvas.tiles([frames[v] for v in settings.views]), state) for frames, state in ticks),
        strict=True,
    )
    writer.write_tensors(FILE, {TILES: np.array(tiles), STATES: np.array(states), ACTIONS: rows})
    return SelfTest(
        file=FILE,
        task=manifest.tasks[0].text,
        chunks=count,
        reference=reference,
        tolerance=tolerance,
    )
