"""Tile sizes for each kind of work on each GPU, so that nothing is tuned at export or on a robot."""

from typing import NamedTuple

from export_tools.kernels.launch import current_chip


class Tile(NamedTuple):
    rows: int  # tokens, queries or pixels
    columns: int  # output channels, or keys
    depth: int  # input channels in one step of the loop
    warps: int
    stages: int  # loads in flight
    resident: int = 0  # programs on a multiprocessor that loop over tiles; 0: a program a tile
    option: int = 0


HOPPER = {
    "linear": Tile(128, 256, 64, 8, 4, resident=1),
    "linear.short": Tile(128, 128, 64, 4, 3),
    "linear.few": Tile(16, 32, 256, 4, 4),
    "router": Tile(64, 0, 128, 4, 4),
    "experts.up": Tile(128, 256, 64, 8, 4, resident=1),
    "experts.down": Tile(128, 256, 64, 8, 4, resident=1),
    "experts.up.short": Tile(128, 256, 64, 8, 4, resident=1),
    "experts.down.short": Tile(128, 256, 64, 8, 4, resident=1),
    "attention": Tile(128, 128, 0, 8, 3),
    "attention.short": Tile(128, 128, 0, 8, 3),
    "attention.few": Tile(16, 128, 0, 4, 3),
    "attention.wide": Tile(64, 64, 128, 4, 3),
    "convolution": Tile(256, 160, 64, 8, 4, 0, 1),
    "convolution.short": Tile(128, 160, 64, 8, 4, 0, 1),
}

TILES = {90: HOPPER}


def tile_for(work: str) -> Tile:
    return TILES[current_chip().capability][work]
