"""Launches kernels with the current target's tile sizes."""

from typing import Any, NamedTuple

from export_tools.kernels.launch import current_chip, current_target, launch
from export_tools.targets.chips import Tile


class Part(NamedTuple):
    """One of `total` equal ranges of a product's output columns."""

    number: int
    total: int


WHOLE = Part(0, 1)
WIDEST_BLOCK = 256  # values that the tensor memory accelerator copies along one axis


def tile_for(work: str) -> Tile:
    return dict(current_target().tiles)[work]


def for_bytes(tile: Tile) -> Tile:
    """Adapts a tile for 16-bit operands to FP8: twice the depth, in the same shared memory."""
    return tile._replace(depth=min(2 * tile.depth, WIDEST_BLOCK))


def launch_persistent(kernel: Any, tile: Tile, tiles: int, **arguments: Any) -> None:
    """Launches a product of `tiles` tiles, with persistent blocks if `tile` asks for them."""
    blocks = min(tiles, tile.persistent * current_chip().multiprocessors or tiles)
    arguments |= {"TILE_ROWS": tile.rows, "PROGRAMS": blocks, "FLATTEN": tile.persistent > 0}
    launch(kernel, (blocks,), tile.warps, tile.stages, **arguments)
