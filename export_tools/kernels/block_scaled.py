"""NVFP4 products on Blackwell, whose tensor cores read the packed values and their block scales.

Both expert products are memory-bound there. So the up product gathers its tokens and packs its
result for the down product, which can pack its own result too.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from export_tools.kernels.fp8 import e4m3_codes
from export_tools.kernels.launch import Blocks, ceil_div, launch, power_of_two
from export_tools.kernels.mxfp8 import Mxfp8, store_mxfp8
from export_tools.kernels.nvfp4 import BLOCK, Nvfp4, Nvfp4Weights, pair_codes
from export_tools.kernels.quantized import (
    magnitude_bits,
    next_power_of_two,
    round_magnitude,
    row_scale,
    swiglu,
)
from export_tools.kernels.routing import Routes, token_at
from export_tools.kernels.tiles import launch_persistent, tile_for
from export_tools.targets.chips import Tile

ROWS_PER_PROGRAM = 16
E4M3_POINTER = tl.constexpr(tl.pointer_type(tl.float8e4nv))


def has_block_scaled_cores() -> bool:
    return tile_for("nvfp4.up").block_scaled


@triton.jit
def _by_rows(stored: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    # From the order of `Nvfp4Weights`. Triton recognises exactly these steps, and then lets the
    # tensor cores copy the scales from shared memory. Otherwise it waits after every product.
    BLOCKS: tl.constexpr = stored.shape[1] // ROWS
    parts = stored.reshape(1, BLOCKS // 4, 32, ROWS // 32, 4)
    return parts.permute(0, 3, 2, 1, 4).reshape(ROWS, BLOCKS)


@triton.jit
def _add_panel(
    total: tl.tensor,
    block: tl.tensor,
    row_scales: tl.tensor,
    codes: tl.tensor_descriptor,
    block_scales: tl.tensor,
    expert: int,
    column: int,
    start: int,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
) -> tl.tensor:
    PANEL: tl.constexpr = total.shape[1]
    BLOCKS: tl.constexpr = (INPUTS + 63) // 64 * 4
    weights = codes.load([2 * expert, column, start // 2]).reshape(PANEL, block.shape[1])
    places = start // 16 * PANEL + tl.arange(0, PANEL * row_scales.shape[1])[None, :]
    panel = block_scales.to(E4M3_POINTER) + (expert * OUTPUTS + 2 * column) * BLOCKS
    scales = _by_rows(tl.load(panel + places, places < PANEL * BLOCKS, 0.0), PANEL)
    return tl.dot_scaled(block, row_scales, "e2m1", weights.T, scales, "e2m1", total)


@triton.jit
def _store_nvfp4(
    values: tl.tensor,
    codes: tl.tensor,
    wide_scales: tl.tensor,
    rows: tl.tensor,
    column: int,
    WIDTH: tl.constexpr,
) -> None:
    # Block scales are stored in 16 bits. `narrow_scales_kernel` converts them to E4M3 once the
    # row's maximum is known.
    HEIGHT: tl.constexpr = values.shape[0]
    SPAN: tl.constexpr = values.shape[1]
    blocks = values.to(wide_scales.dtype.element_ty).to(tl.float32).reshape(HEIGHT * SPAN // 16, 16)
    scales = round_magnitude(row_scale(magnitude_bits(blocks), 1 / 6), 3, 1e-30)
    inverse = tl.div_rn(tl.full((1, 1), 1.0, tl.float32), scales)
    sizes = round_magnitude(tl.minimum(tl.abs(blocks) * inverse, 6.0), 1, 1.0)
    pairs = pair_codes(sizes.reshape(HEIGHT, SPAN), blocks.reshape(HEIGHT, SPAN))
    tl.store(codes + rows * (WIDTH // 2) + column // 2 + tl.arange(0, SPAN // 2)[None, :], pairs)
    elements = rows * (WIDTH // 16) + column // 16 + tl.arange(0, SPAN // 16)[None, :]
    tl.store(wide_scales + elements, scales.reshape(HEIGHT, SPAN // 16))


@triton.jit
def _store_panel(
    total: tl.tensor,
    scale: tl.tensor,
    out: tl.tensor,
    out_scales: tl.tensor,
    rows: tl.tensor,
    column: int,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    GATED: tl.constexpr,
    PACKED: tl.constexpr,
) -> None:
    HALF: tl.constexpr = total.shape[1] // 2
    first, second = total.reshape(total.shape[0], 2, HALF).permute(0, 2, 1).split()
    columns = column + tl.arange(0, HALF)[None, :]
    if GATED:
        hidden = swiglu(first, second, scale)
        if PACKED:
            _store_nvfp4(hidden, out, out_scales, rows, column, OUTPUTS // 2)
        else:
            tl.store(out + rows * (OUTPUTS // 2) + columns, hidden, rows < ROWS)
    elif PACKED:
        store_mxfp8(first * scale, out, out_scales, rows, column, ROWS, OUTPUTS)
        store_mxfp8(second * scale, out, out_scales, rows, column + OUTPUTS // 2, ROWS, OUTPUTS)
    else:
        elements = out + rows * OUTPUTS + columns
        tl.store(elements, first * scale, rows < ROWS)
        tl.store(elements + OUTPUTS // 2, second * scale, rows < ROWS)


@triton.jit
def block_scaled_kernel(
    x: tl.tensor,
    x_block_scales: tl.tensor,
    x_scales: tl.tensor,
    sources: tl.tensor,
    codes: tl.tensor_descriptor,
    block_scales: tl.tensor,
    scales: tl.tensor,
    tile_experts: tl.tensor,
    out: tl.tensor,
    out_scales: tl.tensor,
    ROWS: tl.constexpr,
    TOKENS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    PANEL: tl.constexpr,
    PANELS: tl.constexpr,
    TILE_DEPTH: tl.constexpr,
    PROGRAMS: tl.constexpr,
    GATED: tl.constexpr,
    PACKED: tl.constexpr,
    FLATTEN: tl.constexpr,
) -> None:
    # A tile is one panel or two.
    ACROSS: tl.constexpr = OUTPUTS // (PANELS * PANEL)
    BLOCKS: tl.constexpr = INPUTS // 16
    # The tokens' block scales are gathered in the order of a panel's, four bytes at a time.
    places = tl.arange(0, TILE_ROWS * TILE_DEPTH // 16)[None, :]
    scale_rows = places // (TILE_ROWS // 8) % 32 + places // 4 % (TILE_ROWS // 32) * 32
    scale_blocks = places // (4 * TILE_ROWS) * 4 + places % 4
    down = tl.load(tile_experts)
    for tile in tl.range(tl.program_id(0), down * ACROSS, PROGRAMS, flatten=FLATTEN):
        expert = tl.load(tile_experts + 1 + tile // ACROSS)
        row = tile // ACROSS * TILE_ROWS
        rows = row + tl.arange(0, TILE_ROWS)[:, None]
        tokens = token_at(sources, rows, TOKENS, GATED)
        scale_places = token_at(sources, row + scale_rows, TOKENS, GATED) * BLOCKS + scale_blocks
        column = tile % ACROSS * (PANELS * PANEL // 2)
        later = column + PANEL // 2
        total = tl.zeros((TILE_ROWS, PANEL), tl.float32)
        other = tl.zeros((TILE_ROWS, PANEL), tl.float32)
        for start in range(0, INPUTS, TILE_DEPTH):
            pairs = start // 2 + tl.arange(0, TILE_DEPTH // 2)[None, :]
            pairs = tl.max_contiguous(tl.multiple_of(pairs, [1, 16]), [1, 16])
            block = tl.load(x + tokens * (INPUTS // 2) + pairs, pairs < INPUTS // 2, 0)
            at, inside = start // 16 + scale_places, start // 16 + scale_blocks < BLOCKS
            row_scales = tl.load(x_block_scales.to(E4M3_POINTER) + at, inside, 0.0)
            factors = (block, _by_rows(row_scales, TILE_ROWS), codes, block_scales, expert)
            total = _add_panel(total, *factors, column, start, OUTPUTS, INPUTS)
            if PANELS == 2:
                other = _add_panel(other, *factors, later, start, OUTPUTS, INPUTS)

        scale = tl.load(x_scales + tokens) * tl.load(scales + expert)
        _store_panel(total, scale, out, out_scales, rows, column, ROWS, OUTPUTS, GATED, PACKED)
        if PANELS == 2:
            _store_panel(other, scale, out, out_scales, rows, later, ROWS, OUTPUTS, GATED, PACKED)


@triton.jit
def narrow_scales_kernel(
    wide_scales: tl.tensor,
    block_scales: tl.tensor,
    scales: tl.tensor,
    ROWS: tl.constexpr,
    BLOCKS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_WIDTH: tl.constexpr,
) -> None:
    # The row's scale is a power of two, so dividing by it changes only the blocks' exponents.
    rows = tl.program_id(0) * TILE_ROWS + tl.arange(0, TILE_ROWS)[:, None]
    blocks = tl.arange(0, TILE_WIDTH)[None, :]
    inside = (rows < ROWS) & (blocks < BLOCKS)
    wide = tl.load(wide_scales + rows * BLOCKS + blocks, inside, 0.0).to(tl.float32)
    scale = next_power_of_two(row_scale(magnitude_bits(wide), 1 / 448))
    tl.store(block_scales + rows * BLOCKS + blocks, e4m3_codes(wide * (1.0 / scale)), inside)
    tl.store(scales + rows, scale, rows < ROWS)


def _launch(
    x: Nvfp4,
    weight: Nvfp4Weights,
    tile: Tile,
    routes: Routes,
    gated: bool,
    out: Tensor,
    out_scales: Tensor | None = None,
) -> None:
    outputs, inputs = weight.codes.shape[1], 2 * weight.codes.shape[2]
    panels = 2 if math.gcd(tile.columns, outputs) > weight.panel else 1
    halves = weight.codes.view(-1, outputs // 2, inputs // 2)
    tile = tile._replace(rows=routes.tile_rows)
    launch_persistent(
        block_scaled_kernel,
        tile,
        ceil_div(len(out), tile.rows) * (outputs // (panels * weight.panel)),
        x=x.codes,
        x_block_scales=x.block_scales,
        x_scales=x.scale,
        sources=routes.sources if gated else x.scale,
        codes=Blocks(halves, (2, weight.panel // 2, tile.depth // 2)),
        block_scales=weight.block_scales,
        scales=weight.scale,
        tile_experts=routes.tile_experts,
        out=out,
        out_scales=x.scale if out_scales is None else out_scales,
        ROWS=len(out),
        TOKENS=len(x.codes),
        OUTPUTS=outputs,
        INPUTS=inputs,
        PANEL=weight.panel,
        PANELS=panels,
        TILE_DEPTH=tile.depth,
        GATED=gated,
        PACKED=out_scales is not None,
    )


def matmul(
    x: Nvfp4, weight: Nvfp4Weights, tile: Tile, routes: Routes, dtype: torch.dtype, *, gated: bool
) -> Tensor:
    """The result is sorted by expert, as `routes` gives. So is `x`, unless `gated` gathers it."""
    rows, outputs = routes.capacity, weight.codes.shape[1]
    out = x.scale.new_empty(rows, outputs // 2 if gated else outputs, dtype=dtype)
    _launch(x, weight, tile, routes, gated, out)
    return out


def packed_up(
    x: Nvfp4, weight: Nvfp4Weights, tile: Tile, routes: Routes, dtype: torch.dtype
) -> Nvfp4:
    """The gated product, rounded to `dtype` and then as by `nvfp4.round_rows(..., binary=True)`."""
    rows, width = routes.capacity, weight.codes.shape[1] // 2
    out = Nvfp4.empty(x.codes, rows, width)
    wide = x.scale.new_empty(out.block_scales.shape, dtype=dtype)
    _launch(x, weight, tile, routes, True, out.codes, wide)
    launch(
        narrow_scales_kernel,
        (ceil_div(rows, ROWS_PER_PROGRAM),),
        warps=4,
        stages=1,
        wide_scales=wide,
        block_scales=out.block_scales,
        scales=out.scale,
        ROWS=rows,
        BLOCKS=width // BLOCK,
        TILE_ROWS=ROWS_PER_PROGRAM,
        TILE_WIDTH=power_of_two(width // BLOCK),
    )
    return out


def packed_down(x: Nvfp4, weight: Nvfp4Weights, tile: Tile, routes: Routes) -> Mxfp8:
    out = Mxfp8.empty(x.codes, routes.capacity, weight.codes.shape[1])
    _launch(x, weight, tile, routes, False, *out)
    return out
