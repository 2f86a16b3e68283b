"""Linear layers, in 16 bits or FP8. The same kernel multiplies rows by their experts' matrices."""

from typing import Any, Literal

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from export_tools.kernels.fp8 import (
    Factor,
    Fp8,
    as_factor,
    factor_pointer,
    like_weight,
    scale_of,
    stored,
    values_of,
)
from export_tools.kernels.hopper import launches as hopper
from export_tools.kernels.launch import Blocks, ceil_div, current_chip, power_of_two, with_kernel
from export_tools.kernels.routing import Routes, token_at
from export_tools.kernels.tiles import WHOLE, Part, for_bytes, launch_persistent, tile_for
from export_tools.targets.chips import Tile

type Gate = Literal["silu", "gelu"] | None

CACHED_BYTES = 16 << 20  # half of Thor's L2 cache: the size of an operand that stays cached


@triton.jit
def tile_at(tile: int, down: int, ACROSS: tl.constexpr, BAND: tl.constexpr) -> tuple[int, int]:
    # Visits BAND row tiles at a time, column by column, so that their rows stay in the L2 cache.
    band = tile // (BAND * ACROSS) * BAND
    height = tl.minimum(down - band, BAND)
    return band + tile % (BAND * ACROSS) % height, tile % (BAND * ACROSS) // height


@triton.jit
def halves(block: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    left, right = block.reshape(block.shape[0], 2, block.shape[1] // 2).permute(0, 2, 1).split()
    return left, right


@triton.jit
def _finished(
    total: tl.tensor,
    column: int,
    row_scales: tl.tensor,
    weight_scales: tl.tensor,
    bias: tl.tensor,
    OUTPUTS: tl.constexpr,
    SCALED: tl.constexpr,
    GROUPED: tl.constexpr,
    BIASED: tl.constexpr,
) -> tl.tensor:
    columns = column + tl.arange(0, total.shape[1])[None, :]
    if SCALED:
        total *= row_scales
        if not GROUPED:
            total *= tl.load(weight_scales + columns, columns < OUTPUTS, 0.0)
    if BIASED:
        total += tl.load(bias + columns, columns < OUTPUTS, 0.0)
    return total


@triton.jit
def _store_sum(
    total: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor_descriptor,
    row: int,
    column: int,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    ADD: tl.constexpr,
) -> None:
    rounded = total.to(out.dtype)
    if ADD:
        rows = row + tl.arange(0, total.shape[0])[:, None]
        columns = column + tl.arange(0, total.shape[1])[None, :]
        other = tl.load(residual + rows * OUTPUTS + columns, (rows < ROWS) & (columns < OUTPUTS))
        rounded = (rounded.to(tl.float32) + other.to(tl.float32)).to(out.dtype)
    out.store([row, column], rounded)


@triton.jit
def matmul_kernel(
    factor_x: tl.tensor_descriptor,
    x_scales: tl.tensor,
    sources: tl.tensor,
    factor_weight: tl.tensor_descriptor,
    weight_scales: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    tile_experts: tl.tensor,
    out: tl.tensor_descriptor,
    ROWS: tl.constexpr,
    TOKENS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
    TILE_DEPTH: tl.constexpr,
    BAND: tl.constexpr,
    PROGRAMS: tl.constexpr,
    SCALED: tl.constexpr,
    SCALE_STRIDE: tl.constexpr,
    BIASED: tl.constexpr,
    GATE: tl.constexpr,
    ADD: tl.constexpr,
    GROUPED: tl.constexpr,
    GATHER: tl.constexpr,
    PART: tl.constexpr,
    PARTS: tl.constexpr,
    FLATTEN: tl.constexpr,
) -> None:
    ACROSS: tl.constexpr = (OUTPUTS + TILE_COLUMNS - 1) // TILE_COLUMNS
    HALF: tl.constexpr = TILE_COLUMNS // 2
    down = tl.load(tile_experts) if GROUPED else (ROWS + TILE_ROWS - 1) // TILE_ROWS
    for tile in tl.range(tl.program_id(0), down * ACROSS, PROGRAMS, flatten=FLATTEN):
        if GROUPED:  # row by row: an expert's matrix stays in the cache
            row_tile, column = tile // ACROSS, tile % ACROSS * TILE_COLUMNS
            expert = tl.load(tile_experts + 1 + row_tile)
            weight_row = (expert * PARTS + PART) * OUTPUTS + column
        else:
            row_tile, column = tile_at(tile, down, ACROSS, BAND)
            column *= TILE_COLUMNS
            weight_row = column
        row = row_tile * TILE_ROWS
        tokens = token_at(sources, row + tl.arange(0, TILE_ROWS), TOKENS, GATHER)[:, None]

        total = tl.zeros((TILE_ROWS, TILE_COLUMNS), tl.float32)
        for start in range(0, INPUTS, TILE_DEPTH):
            if GATHER:
                depth = start + tl.arange(0, TILE_DEPTH)[None, :]
                block = tl.load(
                    factor_pointer(factor_x) + tokens * INPUTS + depth, depth < INPUTS, 0.0
                )
            else:
                block = as_factor(factor_x.load([row, start]))
            total = tl.dot(block, as_factor(factor_weight.load([weight_row, start])).T, total)

        scales = tl.load(x_scales + tokens * SCALE_STRIDE) if SCALED else 1.0
        if SCALED and GROUPED:
            scales *= tl.load(weight_scales + expert)
        terms = (scales, weight_scales, bias)
        if GATE == 0:
            # Two stores of half a tile leave shared memory for one more stage of loads.
            left, right = halves(total)
            left = _finished(left, column, *terms, OUTPUTS, SCALED, GROUPED, BIASED)
            _store_sum(left, residual, out, row, column, ROWS, OUTPUTS, ADD)
            right = _finished(right, column + HALF, *terms, OUTPUTS, SCALED, GROUPED, BIASED)
            _store_sum(right, residual, out, row, column + HALF, ROWS, OUTPUTS, ADD)
        else:
            total = _finished(total, column, *terms, OUTPUTS, SCALED, GROUPED, BIASED)
            gate, value = total.reshape(TILE_ROWS, HALF, 2).split()
            # The tanh form of GELU is x * sigmoid(sqrt(8 / pi) * (x + 0.044715 x^3)).
            slope = 1.0 if GATE == 1 else 1.5957691216057308 * (1.0 + 0.044715 * gate * gate)
            gated = tl.fdiv(gate * value, 1.0 + tl.exp(-slope * gate))
            out.store([row, column // 2], gated.to(out.dtype))


def factor_arguments(x: Factor, weight: Factor, tile: Tile) -> dict[str, Any]:
    """The operands' arguments for `matmul_kernel` and `heads_kernel`, with this tile."""
    rows, matrix = stored(x), stored(weight)
    inputs = rows.shape[1]
    depth = min(tile.depth, max(32 // rows.element_size(), power_of_two(inputs)))
    bands = ceil_div(rows.nbytes, CACHED_BYTES)
    return {
        "factor_x": Blocks(rows, (tile.rows, depth)),
        "x_scales": scale_of(x),
        "factor_weight": Blocks(matrix.view(-1, inputs), (tile.columns, depth)),
        "weight_scales": scale_of(weight),
        "INPUTS": inputs,
        "TILE_COLUMNS": tile.columns,
        "TILE_DEPTH": depth,
        # Weights that fit in the cache stay there, so the bands can be short.
        "BAND": 8 if matrix.nbytes <= CACHED_BYTES else ceil_div(len(rows), bands * tile.rows),
        "SCALED": isinstance(x, Fp8),
        "SCALE_STRIDE": int(isinstance(x, Fp8) and len(x.scale) > 1),
    }


def matmul(
    x: Factor,
    weight: Factor,
    tile: Tile,
    dtype: torch.dtype,
    *,
    bias: Tensor | None = None,
    gate: Gate = None,
    residual: Tensor | None = None,
    routes: Routes | None = None,
    gather: bool = False,
    part: Part = WHOLE,
) -> Tensor:
    """Launches the kernel.

    With `routes`, `weight` is (experts, outputs, inputs), the result's rows are sorted by expert,
    and only `part` of its columns is computed. `x` is sorted likewise, or with `gather` has one row
    per token.
    """
    tokens, matrix = stored(x), stored(weight)
    rows, outputs = routes.capacity if routes else len(tokens), matrix.shape[-2] // part.total
    out = tokens.new_empty(rows, outputs // 2 if gate else outputs, dtype=dtype)
    arguments: dict[str, Any] = {
        "sources": routes.sources if routes and gather else tokens,
        "ROWS": rows,
        "OUTPUTS": outputs,
        "GROUPED": routes is not None,
        "GATHER": gather,
        "PART": part.number,
        "PARTS": part.total,
    }
    if routes and hopper.supports_experts(matrix, dtype, part.total):
        arguments |= {"x_scales": scale_of(x), "weight_scales": scale_of(weight), "out": out}
        arguments |= {"loads": routes.loads, "INPUTS": tokens.shape[1]}
        hopper.experts(tokens, matrix, gate is not None, routes.tile_rows, **arguments)
        return out

    arguments |= {
        "bias": tokens if bias is None else bias,
        "residual": tokens if residual is None else residual,
        "BIASED": bias is not None,
        "GATE": (None, "silu", "gelu").index(gate),
        "ADD": residual is not None,
    }
    if not routes and gate != "gelu" and hopper.supports_matmul(tokens, matrix, dtype):
        tile = hopper.matmul_tile(tokens, matrix)
        hopper.matmul(tile, out=out, **arguments, **factor_arguments(x, weight, tile))
        return out

    columns = min(tile.columns, max(32, power_of_two(outputs)))
    tile = tile._replace(rows=routes.tile_rows if routes else tile.rows, columns=columns)
    if residual is not None:  # the residual also uses shared memory
        tile = tile._replace(stages=min(tile.stages, 3))
    if gather:  # in a persistent kernel, Triton keeps too few gathered loads in flight
        tile = tile._replace(persistent=0)
    arguments |= factor_arguments(x, weight, tile) | ({"factor_x": tokens} if gather else {})
    launch_persistent(
        matmul_kernel,
        tile,
        ceil_div(rows, tile.rows) * ceil_div(outputs, columns),
        tile_experts=routes.tile_experts if routes else tokens,
        out=Blocks(out, (tile.rows, columns // 2)),
        TOKENS=len(tokens),
        **arguments,
    )
    return out


def linear_tile(x: Factor, weight: Factor) -> Tile:
    rows, tile = len(stored(x)), tile_for("linear")
    tiles = ceil_div(rows, tile.rows) * ceil_div(len(stored(weight)), tile.columns)
    if rows <= 32:
        tile = tile_for("linear.few")
    elif tiles < 2 * current_chip().multiprocessors:
        tile = tile_for("linear.short")
    return for_bytes(tile) if isinstance(weight, Fp8) else tile


def _linear_with_kernel(
    x: Factor,
    weight: Factor,
    bias: Tensor | None = None,
    *,
    gate: Gate = None,
    residual: Tensor | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    dtype, x = dtype or stored(x).dtype, like_weight(x, weight)
    return matmul(x, weight, linear_tile(x, weight), dtype, bias=bias, gate=gate, residual=residual)


@with_kernel(_linear_with_kernel)
def linear(
    x: Factor,
    weight: Factor,
    bias: Tensor | None = None,
    *,
    gate: Gate = None,
    residual: Tensor | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """`x @ weight.T + bias`, summed in float32 and rounded once, to `dtype` or to that of `x`.

    With a `gate`, the weight's rows alternate gate and value, and the result is half as wide:
    `silu(gate) * value` or `gelu(gate) * value`. Or the result is added to a `residual`.
    An FP8 weight has a scale for each row, and takes `x` in FP8.
    """
    y = functional.linear(values_of(like_weight(x, weight)), values_of(weight))
    if bias is not None:
        y = y + bias
    if gate is not None:
        y = gated(y, gate)
    y = y.to(dtype or stored(x).dtype)
    return y if residual is None else residual + y


def gated(y: Tensor, gate: Gate) -> Tensor:
    gates, values = y[:, 0::2], y[:, 1::2]
    if gate == "silu":
        return functional.silu(gates) * values
    return functional.gelu(gates, approximate="tanh") * values
