"""Replays the episode that a bundle stores, to show that this machine gives the same actions."""

import numpy as np

from praxis_ros.bundle.folder import Bundle
from praxis_ros.bundle.manifest import SelfTest
from praxis_ros.bundle.weights import read_tensors
from praxis_ros.errors import PraxisError
from praxis_ros.policy.player import Player

TILES = "tiles"  # uint8 (ticks, views, tile height, tile width, 3)
STATES = "states"  # float32 (ticks, values)
ACTIONS = "actions"  # float32 (rows, values): the chunks, one after the other
SEED = 0


def run_self_test(player: Player, bundle: Bundle, test: SelfTest) -> None:
    """Raises unless the actions match. `player` is set to the test's task, and ends up reset."""
    stored = read_tensors(bundle.path / test.file)
    ticks = zip(stored[TILES], stored[STATES], strict=True)
    chunks: list[np.ndarray] = []
    player.reset(SEED)
    for chunk in range(test.chunks):
        for ticks_left in reversed(range(len(chunks[-1]) if chunks else 1)):
            tiles, state = next(ticks)
            player.observe(list(tiles), state)
            if chunk > player.settings.max_context_chunks:  # other programs encode tick by tick
                player.work_ahead(ticks_left)
        chunks.append(player.predict())
    player.reset()

    error = float(player.rig.errors(np.concatenate(chunks), stored[ACTIONS]).mean())
    if error <= test.tolerance:
        return
    source = "PyTorch's" if test.reference == "pytorch" else "those it gave at export"
    found = (
        f"differ from {source} by {error:.3g} of the action range on average, and the limit is "
        f"{test.tolerance:.3g}"
        if np.isfinite(error)
        else "are not finite"
    )
    raise PraxisError(
        f"the bundle {bundle.path} failed its self-test on this machine: its actions {found}. "
        "Run `praxis inspect` to rule out a damaged copy; then check the driver and the installed "
        "runtime, or export it again on this machine."
    )
