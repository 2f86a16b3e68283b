"""The routed experts' NVFP4 products: `silu(x gateᵀ) * (x valueᵀ)` or `x weightᵀ`.

This kernel is for chips without block-scaled tensor cores. It decodes the weights in registers. A
tensor core can read only its left operand from registers, so the kernel computes the transposed
product.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from export_tools.kernels.launch import Blocks, ceil_div
from export_tools.kernels.nvfp4 import (
    BLOCK,
    Decoded,
    Nvfp4Weights,
    decode_block,
    in_register_order,
)
from export_tools.kernels.quantized import swiglu
from export_tools.kernels.routing import Routes
from export_tools.kernels.tiles import launch_persistent
from export_tools.targets.chips import Tile


@triton.jit
def nvfp4_matmul_kernel(
    x: tl.tensor_descriptor,
    x_scales: tl.tensor,
    codes: tl.tensor_descriptor,
    block_scales: tl.tensor_descriptor,
    scales: tl.tensor,
    tile_experts: tl.tensor,
    out: tl.tensor_descriptor,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    HALF: tl.constexpr,
    PANEL: tl.constexpr,
    TILE_DEPTH: tl.constexpr,
    PROGRAMS: tl.constexpr,
    GATED: tl.constexpr,
    FLATTEN: tl.constexpr,
) -> None:
    # A tile takes columns from both halves of a matrix. If gated, those are the gates and values.
    ACROSS: tl.constexpr = OUTPUTS // (2 * HALF)
    BLOCKS: tl.constexpr = TILE_DEPTH // 16
    GAIN: tl.constexpr = 128.0  # `decode_block` returns 2^-7 times the weights
    down = tl.load(tile_experts)
    for tile in tl.range(tl.program_id(0), down * ACROSS, PROGRAMS, flatten=FLATTEN):
        expert = tl.load(tile_experts + 1 + tile // ACROSS)
        row = tile // ACROSS * TILE_ROWS
        column = tile % ACROSS * HALF
        total = tl.zeros((2 * HALF, TILE_ROWS), tl.float32)
        for start in range(0, INPUTS, TILE_DEPTH):
            weights = codes.load([2 * expert, column, start // 2]).reshape(2 * HALF, 8 * BLOCKS)
            panel = (expert * OUTPUTS + 2 * column) // PANEL
            stored = block_scales.load([panel, start // 64 * (PANEL // 32), 0])
            stored = stored.reshape(2 * HALF // PANEL, BLOCKS // 4, 32, 2, PANEL // 64, 4)
            weight_scales = stored.permute(3, 0, 4, 2, 1, 5).reshape(2 * HALF, BLOCKS)
            block = x.load([row, start])
            weights = in_register_order(decode_block(weights, weight_scales))
            total = tl.dot(weights, block.T, total)

        tokens = row + tl.arange(0, TILE_ROWS)[None, :]
        scale = tl.load(x_scales + tokens, tokens < ROWS, 0.0) * (tl.load(scales + expert) * GAIN)
        first, second = total.reshape(2, HALF, TILE_ROWS).permute(1, 2, 0).split()
        if GATED:
            out.store([row, column], swiglu(first, second, scale).to(out.dtype).T)
        else:
            out.store([row, column], (first * scale).to(out.dtype).T)
            out.store([row, column + OUTPUTS // 2], (second * scale).to(out.dtype).T)


def matmul(
    x: Decoded, weight: Nvfp4Weights, tile: Tile, routes: Routes, dtype: torch.dtype, *, gated: bool
) -> Tensor:
    """`x` and the result are sorted by expert, as `routes` gives."""
    tile = tile._replace(rows=routes.tile_rows)
    rows, outputs, inputs = len(x.scale), weight.codes.shape[1], 2 * weight.codes.shape[2]
    panel, depth = weight.panel, tile.depth
    half = max(panel, math.gcd(tile.columns, outputs)) // 2
    scale_lines = weight.block_scales.view(len(weight.codes) * outputs // panel, -1, 128)
    out = x.scale.new_empty(rows, outputs // 2 if gated else outputs, dtype=dtype)
    launch_persistent(
        nvfp4_matmul_kernel,
        tile,
        ceil_div(rows, tile.rows) * (outputs // (2 * half)),
        x=Blocks(x.values, (tile.rows, depth)),
        x_scales=x.scale,
        codes=Blocks(weight.codes.view(-1, outputs // 2, inputs // 2), (2, half, depth // 2)),
        block_scales=Blocks(scale_lines, (2 * half // panel, panel * depth // BLOCK // 128, 128)),
        scales=weight.scale,
        tile_experts=routes.tile_experts,
        out=Blocks(out, (tile.rows, half)),
        ROWS=rows,
        OUTPUTS=outputs,
        INPUTS=inputs,
        HALF=half,
        PANEL=panel,
        TILE_DEPTH=depth,
        GATED=gated,
    )
    return out
