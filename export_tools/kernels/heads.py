"""Attention's input projection, with the rotary embedding and each head's norm in its epilogue."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from export_tools.kernels.fp8 import Factor, as_factor, like_weight, stored
from export_tools.kernels.hopper import launches as hopper
from export_tools.kernels.launch import ceil_div, current_target, with_kernel
from export_tools.kernels.linear import factor_arguments, halves, linear, linear_tile, tile_at
from export_tools.kernels.rotary import rotate_norm, rotated_and_normed
from export_tools.kernels.tiles import launch_persistent


class Heads(NamedTuple):
    """The projection's outputs: query heads, key heads, as many value heads, then gate logits."""

    queries: int
    keys: int
    query_scale: Tensor  # (head width,) float32
    key_scale: Tensor
    epsilon: float


class Projected(NamedTuple):
    queries: Tensor | None
    keys_values: Tensor
    gates: Tensor | None


@triton.jit
def _store_head(
    total: tl.tensor,
    head: int,
    row: int,
    angles: tl.tensor,
    query_scale: tl.tensor,
    key_scale: tl.tensor,
    out: tl.tensor,
    keys_values: tl.tensor,
    gates: tl.tensor,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    POSITIONS: tl.constexpr,
    EPSILON: tl.constexpr,
) -> None:
    WIDTH: tl.constexpr = total.shape[1]
    QUERIES_END: tl.constexpr = HEADS * WIDTH
    VALUES_END: tl.constexpr = (HEADS + 2 * KEY_HEADS) * WIDTH
    rows = row + tl.arange(0, total.shape[0])[:, None]
    is_query, is_gate = head < HEADS, head >= HEADS + 2 * KEY_HEADS
    low, high = halves(total)
    scale = tl.where(is_query, query_scale, key_scale)
    rotated = rotated_and_normed(low, high, angles + rows % POSITIONS * WIDTH, scale, EPSILON)
    low = tl.where(head < HEADS + KEY_HEADS, rotated[0], low)
    high = tl.where(head < HEADS + KEY_HEADS, rotated[1], high)

    first = tl.where(is_query, 0, tl.where(is_gate, VALUES_END, QUERIES_END))
    stop = tl.where(is_query, QUERIES_END, tl.where(is_gate, OUTPUTS, VALUES_END))
    columns = head * WIDTH + tl.arange(0, WIDTH // 2)[None, :]
    elements = tl.where(is_query, out, tl.where(is_gate, gates, keys_values))
    elements += rows * (stop - first) + (columns - first)
    tl.store(elements, low, (rows < ROWS) & (columns < stop))
    tl.store(elements + WIDTH // 2, high, (rows < ROWS) & (columns + WIDTH // 2 < stop))


@triton.jit
def heads_kernel(
    factor_x: tl.tensor_descriptor,
    x_scales: tl.tensor,
    factor_weight: tl.tensor_descriptor,
    weight_scales: tl.tensor,
    angles: tl.tensor,
    query_scale: tl.tensor,
    key_scale: tl.tensor,
    out: tl.tensor,
    keys_values: tl.tensor,
    gates: tl.tensor,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    POSITIONS: tl.constexpr,
    EPSILON: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
    TILE_DEPTH: tl.constexpr,
    BAND: tl.constexpr,
    PROGRAMS: tl.constexpr,
    SCALED: tl.constexpr,
    SCALE_STRIDE: tl.constexpr,
    FLATTEN: tl.constexpr,
) -> None:
    ACROSS: tl.constexpr = (OUTPUTS + TILE_COLUMNS - 1) // TILE_COLUMNS
    DOWN: tl.constexpr = (ROWS + TILE_ROWS - 1) // TILE_ROWS
    for tile in tl.range(tl.program_id(0), DOWN * ACROSS, PROGRAMS, flatten=FLATTEN):
        row, column = tile_at(tile, DOWN, ACROSS, BAND)
        row, column = row * TILE_ROWS, column * TILE_COLUMNS
        total = tl.zeros((TILE_ROWS, TILE_COLUMNS), tl.float32)
        for start in range(0, INPUTS, TILE_DEPTH):
            block = as_factor(factor_x.load([row, start]))
            total = tl.dot(block, as_factor(factor_weight.load([column, start])).T, total)
        if SCALED:
            rows, columns = row + tl.arange(0, TILE_ROWS), column + tl.arange(0, TILE_COLUMNS)
            total *= tl.load(x_scales + rows * SCALE_STRIDE, rows < ROWS, 0.0)[:, None]
            total *= tl.load(weight_scales + columns, columns < OUTPUTS, 0.0)[None, :]

        # A tile holds one head or two.
        for index in tl.static_range(TILE_COLUMNS // WIDTH):
            _store_head(
                total if TILE_COLUMNS == WIDTH else halves(total)[index],
                column // WIDTH + index,
                row,
                angles,
                query_scale,
                key_scale,
                out,
                keys_values,
                gates,
                ROWS,
                OUTPUTS,
                HEADS,
                KEY_HEADS,
                POSITIONS,
                EPSILON,
            )


def _project_with_kernel(
    x: Factor, weight: Factor, angles: Tensor, heads: Heads, dtype: torch.dtype
) -> Projected:
    x, width, outputs = like_weight(x, weight), angles.shape[1], len(stored(weight))
    rows = stored(x)

    def new(size: int) -> Tensor | None:
        return rows.new_empty(len(rows), size, dtype=dtype) if size else None

    def unused() -> Tensor:
        """Inductor copies a result that is passed twice, and may then read the wrong copy."""
        return keys_values if current_target().backend.launch_lists else keys_values.new_empty(1)

    keys_values = rows.new_empty(len(rows), 2 * heads.keys * width, dtype=dtype)
    queries, gates = (
        new(heads.queries * width),
        new(outputs - (heads.queries + 2 * heads.keys) * width),
    )
    arguments: dict[str, Any] = {
        "angles": angles,
        "query_scale": heads.query_scale,
        "key_scale": heads.key_scale,
        "out": unused() if queries is None else queries,
        "keys_values": keys_values,
        "gates": unused() if gates is None else gates,
        "ROWS": len(rows),
        "OUTPUTS": outputs,
        "HEADS": heads.queries,
        "KEY_HEADS": heads.keys,
        "WIDTH": width,
        "POSITIONS": len(angles),
        "EPSILON": heads.epsilon,
    }
    if width in (64, 128) and hopper.supports_matmul(rows, stored(weight), dtype):
        tile = hopper.matmul_tile(rows, stored(weight), width)
        hopper.matmul(tile, **arguments, **factor_arguments(x, weight, tile))
    else:
        tile = linear_tile(x, weight)
        # The angles need as many registers as a head's accumulator, and also use shared memory.
        columns, warps = min(max(tile.columns, width), 2 * width), max(tile.warps, tile.rows // 16)
        tile = tile._replace(columns=columns, warps=warps, stages=min(tile.stages, 3))
        tiles = ceil_div(len(rows), tile.rows) * ceil_div(outputs, columns)
        launch_persistent(
            heads_kernel, tile, tiles, **arguments, **factor_arguments(x, weight, tile)
        )
    return Projected(queries, keys_values, gates)


@with_kernel(_project_with_kernel)
def project_heads(
    x: Factor, weight: Factor, angles: Tensor, heads: Heads, dtype: torch.dtype
) -> Projected:
    """`linear`, then `rotate_norm` of the queries and of the keys."""
    projected, epsilon = linear(x, weight, dtype=dtype), heads.epsilon
    queries = None
    if heads.queries:
        queries = rotate_norm(projected, angles, heads.query_scale, epsilon, heads=heads.queries)
    keys_values = rotate_norm(
        projected,
        angles,
        heads.key_scale,
        epsilon,
        heads=heads.keys,
        first=heads.queries,
        values=True,
    )
    first = (heads.queries + 2 * heads.keys) * angles.shape[1]
    gates = projected[:, first:].contiguous() if first < projected.shape[1] else None
    return Projected(queries, keys_values, gates)
