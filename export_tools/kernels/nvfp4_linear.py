"""Products of NVFP4 matrices: `silu(x gateᵀ) * (x valueᵀ)` or `x weightᵀ`, single or grouped.

This kernel is for chips without block-scaled tensor cores. The weights are decoded in registers,
and a tensor core takes only its left operand from there, so it computes the transposed product.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from export_tools.kernels import block_scaled
from export_tools.kernels.launch import Blocks, ceil_div, with_kernel
from export_tools.kernels.nvfp4 import (
    BLOCK,
    Decoded,
    Nvfp4,
    Nvfp4Weights,
    decode_block,
    in_register_order,
)
from export_tools.kernels.quantized import swiglu
from export_tools.kernels.routing import Routes
from export_tools.kernels.tiles import launch_persistent, tile_for
from export_tools.targets.chips import Tile


@triton.jit
def nvfp4_matmul_kernel(
    x: tl.tensor_descriptor,
    x_block_scales: tl.tensor,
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
    TILE_DEPTH: tl.constexpr,
    PROGRAMS: tl.constexpr,
    GATED: tl.constexpr,
    GROUPED: tl.constexpr,
    DECODED: tl.constexpr,
    FLATTEN: tl.constexpr,
) -> None:
    # A tile takes columns from both halves of a matrix, which if gated are the gates and values.
    ACROSS: tl.constexpr = OUTPUTS // (2 * HALF)
    BLOCKS: tl.constexpr = TILE_DEPTH // 16
    # Each operand that goes through `decode_block` is 2^-7 of its size.
    GAIN: tl.constexpr = 128.0 if DECODED else 16384.0
    down = tl.load(tile_experts) if GROUPED else (ROWS + TILE_ROWS - 1) // TILE_ROWS
    for tile in tl.range(tl.program_id(0), down * ACROSS, PROGRAMS, flatten=FLATTEN):
        expert = tl.load(tile_experts + 1 + tile // ACROSS) if GROUPED else 0
        row = tile // ACROSS * TILE_ROWS
        column = tile % ACROSS * HALF
        total = tl.zeros((2 * HALF, TILE_ROWS), tl.float32)
        for start in range(0, INPUTS, TILE_DEPTH):
            weights = codes.load([2 * expert, column, start // 2]).reshape(2 * HALF, 8 * BLOCKS)
            weight_scales = block_scales.load([2 * expert, start // 16, column])
            weight_scales = weight_scales.permute(0, 2, 1).reshape(2 * HALF, BLOCKS)
            block = x.load([row, start if DECODED else start // 2])
            if not DECODED:
                rows = row + tl.arange(0, TILE_ROWS)[:, None]
                blocks = start // 16 + tl.arange(0, BLOCKS)[None, :]
                inside = (rows < ROWS) & (blocks < INPUTS // 16)
                row_scales = tl.load(x_block_scales + rows * (INPUTS // 16) + blocks, inside, 0)
                block = in_register_order(decode_block(block, row_scales))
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
    x: Nvfp4 | Decoded,
    weight: Nvfp4Weights,
    tile: Tile,
    routes: Routes | None,
    dtype: torch.dtype,
    *,
    gated: bool,
) -> Tensor:
    """`x` has a scale for each row. With `routes`, its rows are theirs."""
    tile = tile._replace(rows=routes.tile_rows) if routes else tile
    rows, outputs, inputs = len(x.scale), weight.codes.shape[1], 2 * weight.codes.shape[2]
    half, depth = math.gcd(tile.columns, outputs) // 2, tile.depth
    out = x.scale.new_empty(rows, outputs // 2 if gated else outputs, dtype=dtype)
    launch_persistent(
        nvfp4_matmul_kernel,
        tile,
        ceil_div(rows, tile.rows) * (outputs // (2 * half)),
        x=Blocks(x[0], (tile.rows, depth if isinstance(x, Decoded) else depth // 2)),
        x_block_scales=x.scale if isinstance(x, Decoded) else x.block_scales,
        x_scales=x.scale,
        codes=Blocks(weight.codes.view(-1, outputs // 2, inputs // 2), (2, half, depth // 2)),
        block_scales=Blocks(weight.block_scales.flatten(0, 1), (2, depth // BLOCK, half)),
        scales=weight.scale,
        tile_experts=routes.tile_experts if routes else x.scale,
        out=Blocks(out, (tile.rows, half)),
        ROWS=rows,
        OUTPUTS=outputs,
        INPUTS=inputs,
        HALF=half,
        TILE_DEPTH=depth,
        GATED=gated,
        GROUPED=routes is not None,
        DECODED=isinstance(x, Decoded),
    )
    return out


def _dual_with_kernel(x: Nvfp4, weight: Nvfp4Weights, dtype: torch.dtype) -> Tensor:
    multiply = block_scaled.matmul if block_scaled.has_block_scaled_cores() else matmul
    return multiply(x, weight, tile_for("nvfp4.dual"), None, dtype, gated=True)


@with_kernel(_dual_with_kernel)
def dual_linear(x: Nvfp4, weight: Nvfp4Weights, dtype: torch.dtype) -> Tensor:
    """`silu(x gateᵀ) * (x valueᵀ)` for one matrix, summed in float32 and rounded once."""
    gates, values = (x.values() @ weight.values()[0].T).chunk(2, dim=-1)
    return (functional.silu(gates) * values).to(dtype)
