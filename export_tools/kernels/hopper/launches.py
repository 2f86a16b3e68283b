"""The shapes that Hopper's kernels support, and their tiles. Arguments are as for Triton's."""

from typing import Any

import torch
from torch import Tensor

from export_tools.kernels.hopper import LINE_BYTES, SHARED_BYTES, is_target, kernel
from export_tools.kernels.launch import Blocks, ceil_div, current_chip, launch
from export_tools.targets.chips import Tile

ATTENTION = kernel("attention", "queries", "keys_values", "padding", "gates", "out_scale", "out")
EXPERTS = kernel(
    "experts", "factor_x", "x_scales", "sources", "factor_weight", "weight_scales", "loads", "out"
)
MATMUL = kernel(
    "matmul",
    *("factor_x", "x_scales", "factor_weight", "weight_scales", "bias", "residual", "angles"),
    *("query_scale", "key_scale", "out", "keys_values", "gates", "ROWS", "BAND", "POSITIONS"),
)
CONVOLUTION = kernel(
    "convolution",
    *("x", "past", "x_scale", "factor_weight", "weight_scales", "bias", "residual"),
    *("norm_scale", "normed_scale", "out", "normed", "FRAMES"),
)

FACTOR_TYPES = (torch.bfloat16, torch.float16, torch.uint8)
WARPS = 12  # the producer's warpgroup and two consumers
RING_BYTES = SHARED_BYTES - 1024  # the rest holds barriers

ATTENTION_KEYS, ATTENTION_CONSUMERS = 176, 2
EXPERT_ROWS, EXPERT_STAGES = 176, 4  # the most tokens in a tile
EXPERT_ALIGNMENT = 16  # rows: each expert's tokens start on a multiple of it
EXPERT_COLUMNS = 256
MATMUL_TILE = Tile(128, 256, 64, WARPS, 4)
CHANNELS = 160  # the VAE's widths are multiples of it
MIN_PIXELS = 512  # in a frame


def supports_attention(queries: Tensor, length: int, width: int) -> bool:
    fits = queries.dtype == torch.bfloat16 and width == 128 and length > 64
    return is_target("attention") and fits


def attention(queries: Tensor, keys_values: Tensor, **arguments: Any) -> None:
    consumers = ATTENTION_CONSUMERS
    launch(
        ATTENTION,
        (current_chip().multiprocessors,),
        4 * (1 + consumers),
        (RING_BYTES // (2 * LINE_BYTES) - 64 * consumers) // ATTENTION_KEYS,
        queries=Blocks(queries, (64, 64)),
        keys_values=Blocks(keys_values, (ATTENTION_KEYS, 64)),
        BRANCHES=len(queries) // arguments["QUERIES"],
        TILE_KEYS=ATTENTION_KEYS,
        FACTOR_TYPE=0,
        **arguments,
    )


def supports_matmul(x: Tensor, weight: Tensor, dtype: torch.dtype) -> bool:
    outputs, inputs = weight.shape
    large = min(len(x), outputs, inputs) >= MATMUL_TILE.columns and outputs % 64 == 0
    return is_target("linear") and dtype == torch.bfloat16 and large


def matmul_tile(x: Tensor, weight: Tensor, head_width: int = 64) -> Tile:
    def duration(columns: int) -> int:  # a narrow tile loads 1.5 times as much per FLOP
        tiles = ceil_div(len(x), MATMUL_TILE.rows) * ceil_div(len(weight), columns)
        return ceil_div(tiles, current_chip().multiprocessors) * max(columns, 160)

    columns = min((each for each in (256, 192, 128) if each % head_width == 0), key=duration)
    stages = RING_BYTES // LINE_BYTES // (MATMUL_TILE.rows + columns)
    return MATMUL_TILE._replace(
        columns=columns, depth=LINE_BYTES // x.element_size(), stages=stages
    )


def matmul(tile: Tile, **arguments: Any) -> None:
    """For `linear.matmul_kernel` and `heads.heads_kernel`."""
    x = arguments["factor_x"].tensor
    unused = dict.fromkeys(filter(str.islower, MATMUL.parameters), x)
    unused |= dict.fromkeys(("BIASED", "GATE", "ADD", "WIDTH", "POSITIONS"), 0)
    sizes = {
        "TILE_ROWS": tile.rows,
        "COLUMNS": tile.columns,
        "FACTOR_TYPE": FACTOR_TYPES.index(x.dtype),
    }
    grid = (current_chip().multiprocessors,)
    launch(MATMUL, grid, tile.warps, tile.stages, **unused | sizes | arguments)


def supports_experts(weight: Tensor, dtype: torch.dtype, parts: int = 1) -> bool:
    _, outputs, inputs = weight.shape
    steps, rest = divmod(inputs * weight.element_size(), LINE_BYTES)
    fits = not (rest or outputs % (parts * EXPERT_COLUMNS)) and steps > EXPERT_STAGES
    return is_target("experts.up") and dtype == torch.bfloat16 and fits


def experts(x: Tensor, weight: Tensor, gated: bool, alignment: int, **arguments: Any) -> None:
    matrix = weight.view(-1, weight.shape[-1] * (1 + gated))
    launch(
        EXPERTS,
        (current_chip().multiprocessors,),
        WARPS,
        EXPERT_STAGES,
        factor_x=x,
        factor_weight=Blocks(matrix, (128, LINE_BYTES // weight.element_size())),
        EXPERTS=len(arguments["loads"]) - 2,
        GATED=gated,
        ALIGNMENT=alignment,
        TILE_ROWS=EXPERT_ROWS,
        FACTOR_TYPE=FACTOR_TYPES.index(weight.dtype),
        **arguments,
    )


def supports_convolution(x: Tensor, weight: Tensor, dtype: torch.dtype) -> bool:
    """Ignores the frame count, so a clip gives the same bits whole as in groups of frames."""
    fits = len(weight) % CHANNELS == 0 and x.shape[-1] * x.element_size() % 32 == 0
    large = x.shape[1] * x.shape[2] >= MIN_PIXELS and weight.shape[1:4] == (3, 3, 3)
    return is_target("convolution") and dtype == torch.float16 and fits and large


def can_fuse_norm(outputs: int) -> bool:
    return outputs <= 2 * CHANNELS


def convolution(x: Tensor, past: Tensor, weight: Tensor, **arguments: Any) -> None:
    (frames, height, width, inputs), outputs = x.shape, len(weight)
    multiprocessors, tall = current_chip().multiprocessors, 2 if outputs == CHANNELS else 1

    def patches(across: int) -> int:
        return frames * ceil_div(height, 128 * tall // across) * ceil_div(width, across)

    def duration(span: int) -> int:  # below 80 channels a tile is bound by its loads
        return ceil_div(patches(across) * (outputs // span), multiprocessors) * max(span, 80)

    across = min((16, 8), key=patches)
    split_sum = x.dtype == torch.uint8 and not can_fuse_norm(outputs)  # the longest FP8 sums
    widest = CHANNELS if split_sum else 2 * CHANNELS  # a split sum needs twice the registers
    spans = (span for span in (320, 160, 128, 64) if span <= widest and outputs % span == 0)
    span = outputs if can_fuse_norm(outputs) else min(spans, key=duration)
    wide, down = ceil_div(span, CHANNELS), 128 * tall // across + 2
    lines, depth = RING_BYTES // LINE_BYTES, LINE_BYTES // x.element_size()
    slots = max(3, lines // (down * across + 3 * span))
    launch(
        CONVOLUTION,
        (min(multiprocessors, patches(across) * (outputs // span)),),
        WARPS,
        (lines - slots * down * across) // span,
        x=Blocks(x, (1, down, across, depth)),
        past=Blocks(past, (1, down, across, depth)),
        factor_weight=Blocks(weight.view(outputs, 27, inputs), (span // wide, 1, depth)),
        TALL=tall,
        WIDE=wide,
        COLUMNS=span // wide,
        PATCH_WIDTH=across,
        PATCHES=slots,
        SPLIT_SUM=split_sum,
        FACTOR_TYPE=FACTOR_TYPES.index(x.dtype),
        **arguments,
    )
