"""The GPUs that the kernels are laid out for, and the tiles that a `Target` starts with on each."""

from types import MappingProxyType
from typing import NamedTuple


class Tile(NamedTuple):
    rows: int  # tokens, queries or pixels
    columns: int  # output channels, or keys
    depth: int  # input channels in one step of the loop
    warps: int
    stages: int  # loads in flight
    persistent: int = 0  # persistent blocks on each SM, which loop over tiles; 0: a block a tile
    handwritten: bool = False  # use Hopper's CUDA C++ kernel, for the shapes that it supports
    block_scaled: bool = False  # NVFP4 goes to the tensor cores packed, with its block scales


HOPPER_TWINS = {  # Triton's kernels
    "linear": Tile(128, 256, 64, 8, 4, persistent=1),
    "linear.short": Tile(128, 128, 64, 4, 3),  # too few of the tiles above to fill the GPU twice
    "linear.few": Tile(16, 32, 256, 4, 4),  # the action expert's tokens
    "router": Tile(64, 0, 128, 8, 4),
    "experts.up": Tile(128, 256, 64, 8, 4, persistent=1),
    "experts.down": Tile(128, 256, 64, 8, 4, persistent=1),  # as many rows as the tile above
    "fp8.up": Tile(128, 256, 128, 8, 4, persistent=1),
    "fp8.down": Tile(128, 256, 128, 8, 4, persistent=1),
    # Test any change to these on a card: Triton 3.6 miscompiles some tiles (docs/development.md).
    "nvfp4.up": Tile(128, 256, 128, 8, 3, persistent=1),
    "nvfp4.down": Tile(128, 256, 128, 8, 3, persistent=1),
    "attention": Tile(128, 128, 0, 8, 3),
    "attention.few": Tile(16, 256, 0, 4, 3),
    "attention.wide": Tile(64, 64, 128, 4, 3),  # the VAE's
    "convolution": Tile(128, 160, 64, 8, 3),
    "convolution.short": Tile(128, 128, 64, 4, 3),
    "convolution.few": Tile(64, 128, 128, 4, 4),  # most SMs idle, so a loop's steps set the time
}
_HOPPER = HOPPER_TWINS | {
    work: HOPPER_TWINS[work]._replace(handwritten=True)
    for work in ("linear", "experts.up", "attention", "convolution")
}

# No kernel has run on the chips below. Their tiles are chosen to fit shared memory and registers
# and to reach the chip's tensor-core instructions; `benchmarks/tune_tiles.py` can improve them.

_AMPERE = {  # A100: 163 KiB of shared memory for a program, and no FP8
    "linear": Tile(128, 128, 64, 8, 3),  # with 256 columns, adding the residual spills
    "linear.short": Tile(128, 128, 64, 8, 3),
    "linear.few": Tile(16, 32, 256, 4, 4),
    "router": Tile(64, 0, 64, 8, 4),
    "experts.up": Tile(128, 256, 64, 8, 3),
    "experts.down": Tile(128, 256, 64, 8, 3),
    "nvfp4.up": Tile(128, 128, 128, 8, 3),
    "nvfp4.down": Tile(128, 128, 128, 8, 3),
    "attention": Tile(128, 64, 0, 8, 3),
    "attention.few": Tile(16, 64, 0, 4, 3),
    "attention.wide": Tile(64, 64, 128, 4, 3),
    "convolution": Tile(128, 160, 64, 8, 3),
    **dict.fromkeys(("convolution.short", "convolution.few"), Tile(128, 128, 64, 8, 3)),
}

_THOR = HOPPER_TWINS | {  # 227 KiB, and sums are kept in 512 columns of tensor memory
    "linear": Tile(128, 256, 64, 8, 3, persistent=1),
    "experts.up": Tile(128, 256, 64, 8, 3, persistent=1),
    "experts.down": Tile(128, 256, 64, 8, 3, persistent=1),
    "fp8.up": Tile(128, 256, 128, 8, 3, persistent=1),
    "fp8.down": Tile(128, 256, 128, 8, 3, persistent=1),
    # Half of the tensor memory, so that one block's epilogue runs beside another's loop.
    "nvfp4.up": Tile(128, 128, 256, 8, 3, block_scaled=True),
    "nvfp4.down": Tile(128, 128, 256, 8, 3, block_scaled=True),
    "attention": Tile(128, 64, 0, 8, 3),
}

_SPARK = {  # 99 KiB, and both operands go through registers
    "linear": Tile(128, 128, 64, 8, 3),
    "linear.short": Tile(128, 128, 64, 8, 3),
    "linear.few": Tile(16, 32, 256, 4, 4),
    "router": Tile(64, 0, 64, 8, 4),
    "experts.up": Tile(128, 128, 64, 8, 3),
    "experts.down": Tile(128, 128, 64, 8, 3),
    "fp8.up": Tile(128, 128, 128, 8, 3),
    "fp8.down": Tile(128, 128, 128, 8, 3),
    "nvfp4.up": Tile(128, 128, 128, 8, 4, block_scaled=True),
    "nvfp4.down": Tile(128, 128, 128, 8, 4, block_scaled=True),
    "attention": Tile(128, 64, 0, 8, 2),
    "attention.few": Tile(16, 128, 0, 4, 3),
    "attention.wide": Tile(64, 32, 128, 4, 2),
    "convolution": Tile(128, 160, 64, 8, 3),
    **dict.fromkeys(("convolution.short", "convolution.few"), Tile(128, 128, 64, 8, 3)),
}

_ADA = _SPARK | {  # 99 KiB too, but NVFP4 is decoded in registers
    "nvfp4.up": Tile(128, 128, 128, 8, 2),
    "nvfp4.down": Tile(128, 128, 128, 8, 2),
}

_TABLES = {80: _AMPERE, 89: _ADA, 90: _HOPPER, 100: _THOR, 110: _THOR, 120: _SPARK, 121: _SPARK}
DEFAULT_TILES = MappingProxyType({chip: tuple(tiles.items()) for chip, tiles in _TABLES.items()})

# Each set replaces some of a chip's default tiles. A bundle holds its operations in every set, and
# `praxis tune` chooses among them on the board, for each operation and shape on its own.
_THOR_VARIANTS = (
    {  # small tiles, so that two blocks share an SM and one's epilogue runs beside the other's loop
        **dict.fromkeys(("linear", "experts.up", "experts.down"), Tile(128, 128, 64, 8, 3)),
        **dict.fromkeys(("fp8.up", "fp8.down"), Tile(128, 128, 128, 8, 3)),
        **dict.fromkeys(("nvfp4.up", "nvfp4.down"), Tile(128, 128, 128, 8, 5, block_scaled=True)),
        "attention": Tile(128, 64, 0, 8, 2),
        "convolution": Tile(128, 160, 64, 8, 2),
    },
    {  # more loads in flight
        **dict.fromkeys(("linear", "experts.up", "experts.down"), Tile(128, 256, 64, 8, 4)),
        **dict.fromkeys(("fp8.up", "fp8.down"), Tile(128, 256, 128, 8, 4)),
        **dict.fromkeys(("nvfp4.up", "nvfp4.down"), Tile(128, 256, 256, 8, 4, block_scaled=True)),
        "attention": Tile(128, 128, 0, 8, 2),
        "convolution": Tile(128, 160, 64, 8, 5),
        # All 320 channels of a pixel, so that their norm is fused too. Its epilogue spills.
        "convolution.wide": Tile(128, 320, 64, 8, 3),
    },
)
_SPARK_VARIANTS = (
    {  # shorter steps, so that more of them are in flight
        **dict.fromkeys(("linear", "experts.up", "experts.down"), Tile(128, 128, 32, 4, 4)),
        **dict.fromkeys(("fp8.up", "fp8.down"), Tile(128, 128, 64, 4, 4)),
        "attention": Tile(64, 64, 0, 4, 2),
        "convolution": Tile(128, 160, 32, 8, 4),
    },
    {  # wider tiles, which load less for each product
        **dict.fromkeys(("linear", "experts.up", "experts.down"), Tile(128, 256, 32, 8, 3)),
        **dict.fromkeys(("fp8.up", "fp8.down"), Tile(128, 256, 64, 8, 3)),
        **dict.fromkeys(("nvfp4.up", "nvfp4.down"), Tile(128, 256, 128, 8, 3, block_scaled=True)),
        "attention": Tile(128, 32, 0, 8, 3),
    },
)
VARIANTS: dict[int, tuple[dict[str, Tile], ...]] = {110: _THOR_VARIANTS, 121: _SPARK_VARIANTS}
