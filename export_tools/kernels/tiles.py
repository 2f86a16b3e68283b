"""Tile sizes for each kind of work on each GPU, so that no export or robot tunes them."""

from typing import NamedTuple

from export_tools.kernels.launch import current_chip


class Tile(NamedTuple):
    rows: int  # tokens, queries or pixels
    columns: int  # output channels, or keys
    depth: int  # input channels in one step of the loop
    warps: int
    stages: int  # loads in flight
    resident: int = 0  # programs on a multiprocessor that loop over tiles; 0: a program a tile


HOPPER = {
    "linear": Tile(128, 256, 64, 8, 4, resident=1),
    "linear.short": Tile(128, 128, 64, 4, 3),  # too few of the tiles above to fill the GPU twice
    "linear.few": Tile(16, 32, 256, 4, 4),  # the action expert's tokens
    "router": Tile(64, 0, 128, 8, 4),
    "experts.up": Tile(128, 256, 64, 8, 4, resident=1),
    "experts.down": Tile(128, 256, 64, 8, 4, resident=1),  # as many rows as the tile above
    "attention": Tile(128, 128, 0, 8, 3),
    "attention.few": Tile(16, 256, 0, 4, 3),
    "attention.wide": Tile(64, 64, 128, 4, 3),  # the VAE's
    "convolution": Tile(128, 160, 64, 4, 3),
    "convolution.short": Tile(128, 128, 64, 4, 3),
}

TILES = {90: HOPPER}


def tile_for(work: str) -> Tile:
    return TILES[current_chip().capability][work]
