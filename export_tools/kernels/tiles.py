"""Launching kernels in the tiles of the current target."""

from typing import Any, NamedTuple

from export_tools.kernels.launch import current_chip, current_target, launch
from export_tools.targets.chips import Tile


class Part(NamedTuple):
    """One of several equal runs of a product's output columns."""

    number: int
    among: int


WHOLE = Part(0, 1)
WIDEST_BLOCK = 256  # values that the tensor memory accelerator copies along one axis


def tile_for(work: str) -> Tile:
    return dict(current_target().tiles)[work]


def for_bytes(tile: Tile) -> Tile:
    """A 16-bit tile for FP8 factors, in as much shared memory."""
    return tile._replace(depth=min(2 * tile.depth, WIDEST_BLOCK))


def launch_persistent(kernel: Any, tile: Tile, tiles: int, **arguments: Any) -> None:
    """Launches a product whose blocks loop over `tiles` tiles, if `tile` has persistent blocks."""
    blocks = min(tiles, tile.persistent * current_chip().multiprocessors or tiles)
    arguments |= {"TILE_ROWS": tile.rows, "PROGRAMS": blocks, "FLATTEN": tile.persistent > 0}
    launch(kernel, (blocks,), tile.warps, tile.stages, **arguments)
