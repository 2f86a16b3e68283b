"""RMS normalisation, optionally fused with an add or a modulation before it and packing after."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from export_tools.kernels.fp8 import Factor, Fp8, e4m3_codes, pack_rows, pack_under, store_fp8_rows
from export_tools.kernels.launch import ceil_div, launch, power_of_two, with_kernel

VALUES_PER_PROGRAM = 4096


class Norm(NamedTuple):
    """The norm at the start of a transformer block, which the block before it may compute."""

    scale: Tensor
    epsilon: float
    modulation: tuple[Tensor, Tensor] | None = None  # applied first: a table, each token's row
    packed: bool = False  # the result is FP8, with a scale for each row

    def result_like(self, x: Tensor) -> Factor:
        return Fp8.empty(x, *x.shape) if self.packed else x.new_empty(x.shape)

    def arguments(self, result: Factor) -> dict[str, Any]:
        """The kernel arguments of `store_block_input`."""
        table, table_rows = self.modulation or (self.scale, self.scale)
        out, out_scales = result if isinstance(result, Fp8) else (result, self.scale)
        return {
            "table": table,
            "table_rows": table_rows,
            "scale": self.scale,
            "normed": out,
            "normed_scales": out_scales,
            "EPSILON": self.epsilon,
            "MODULATE": self.modulation is not None,
            "PACKED": self.packed,
        }


class Activation(NamedTuple):
    """The norm and SiLU before one of the VAE's convolutions."""

    scale: Tensor
    epsilon: float
    code_scale: Tensor | None = None  # the result is FP8 with this scale

    def result(self, like: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Factor:
        if self.code_scale is None:
            return like.new_empty(shape, dtype=dtype)
        return Fp8(like.new_empty(shape, dtype=torch.uint8), self.code_scale)


@triton.jit
def modulated(x: tl.tensor, entry: tl.tensor, inside: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    factor = (1.0 + tl.load(entry + WIDTH, inside, 0.0).to(tl.float32)).to(x.dtype)
    # A product of two 16-bit values is exact in float32, so a fused add gives the same bits.
    return x.to(tl.float32) * factor.to(tl.float32) + tl.load(entry, inside, 0.0).to(tl.float32)


@triton.jit
def normalized(
    stored: tl.tensor, scale: tl.tensor, WIDTH: tl.constexpr, EPSILON: tl.constexpr
) -> tl.tensor:
    # `stored` holds whole rows, padded with zeros.
    values = stored.to(tl.float32)
    columns = tl.arange(0, values.shape[1])[None, :]
    values *= tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / WIDTH + EPSILON)
    return values * tl.load(scale + columns, columns < WIDTH, 0.0)


@triton.jit
def store_activated(
    values: tl.tensor,
    elements: tl.tensor,
    inside: tl.tensor,
    code_scale: tl.tensor,
    PACKED: tl.constexpr,
) -> None:
    values = tl.fdiv(values, 1.0 + tl.exp(-values))
    if PACKED:
        tl.store(elements, e4m3_codes(values * (1.0 / tl.load(code_scale))), inside)
    else:
        tl.store(elements, values, inside)


@triton.jit
def store_block_input(
    stored: tl.tensor,
    rows: tl.tensor,
    present: tl.tensor,
    table: tl.tensor,
    table_rows: tl.tensor,
    scale: tl.tensor,
    updated: tl.tensor,
    normed: tl.tensor,
    normed_scales: tl.tensor,
    WIDTH: tl.constexpr,
    EPSILON: tl.constexpr,
    MODULATE: tl.constexpr,
    PACKED: tl.constexpr,
    UPDATE: tl.constexpr,
) -> None:
    columns = tl.arange(0, stored.shape[1])[None, :]
    inside = present & (columns < WIDTH)
    if MODULATE:
        entry = table + tl.load(table_rows + rows, present, 0) * (2 * WIDTH) + columns
        stored = modulated(stored, entry, inside, WIDTH).to(stored.dtype)
    if UPDATE:
        tl.store(updated + rows * WIDTH + columns, stored, inside)
    values = normalized(stored, scale, WIDTH, EPSILON)
    if PACKED:
        store_fp8_rows(values.to(stored.dtype), normed, normed_scales, rows, present, WIDTH)
    else:
        tl.store(normed + rows * WIDTH + columns, values, inside)


@triton.jit
def norm_kernel(
    x: tl.tensor,
    branch: tl.tensor,
    table: tl.tensor,
    table_rows: tl.tensor,
    scale: tl.tensor,
    updated: tl.tensor,
    normed: tl.tensor,
    normed_scales: tl.tensor,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_WIDTH: tl.constexpr,
    EPSILON: tl.constexpr,
    ADD: tl.constexpr,
    MODULATE: tl.constexpr,
    PACKED: tl.constexpr,
    SILU: tl.constexpr,
) -> None:
    rows = tl.program_id(0) * TILE_ROWS + tl.arange(0, TILE_ROWS)[:, None]
    columns = tl.arange(0, TILE_WIDTH)[None, :]
    inside = (rows < ROWS) & (columns < WIDTH)
    elements = rows * WIDTH + columns
    stored = tl.load(x + elements, inside, 0.0)
    if ADD:
        total = stored.to(tl.float32) + tl.load(branch + elements, inside, 0.0).to(tl.float32)
        stored = total.to(stored.dtype)
    if SILU:
        values = normalized(stored, scale, WIDTH, EPSILON)
        store_activated(values, normed + elements, inside, normed_scales, PACKED)
    else:
        store_block_input(
            stored,
            rows,
            rows < ROWS,
            table,
            table_rows,
            scale,
            updated,
            normed,
            normed_scales,
            WIDTH,
            EPSILON,
            MODULATE,
            PACKED,
            ADD or MODULATE,
        )


def whole_rows(x: Tensor, values: int = VALUES_PER_PROGRAM) -> tuple[tuple[int], dict[str, int]]:
    """The grid and sizes of a kernel whose programs each take whole rows, about `values` in all."""
    width = x.shape[-1]
    rows, height = x.numel() // width, max(1, values // power_of_two(width))
    sizes = {"ROWS": rows, "WIDTH": width, "TILE_ROWS": height, "TILE_WIDTH": power_of_two(width)}
    return (ceil_div(rows, height),), sizes


def _launch(
    x: Tensor, config: Norm, result: Factor, branch: Tensor | None = None, silu: bool = False
) -> Tensor:
    """Writes the norm to `result`. Returns its input: `x` after the add and the modulation."""
    updated = x if branch is None and config.modulation is None else x.new_empty(x.shape)
    grid, sizes = whole_rows(x)
    launch(
        norm_kernel,
        grid,
        warps=4,
        stages=1,
        x=x,
        branch=x if branch is None else branch,
        updated=updated,
        ADD=branch is not None,
        SILU=silu,
        **config.arguments(result),
        **sizes,
    )
    return updated


def _norm_with_kernel(
    x: Tensor,
    scale: Tensor,
    epsilon: float,
    *,
    silu: bool = False,
    dtype: torch.dtype | None = None,
) -> Tensor:
    out = x.new_empty(x.shape, dtype=dtype or x.dtype)
    _launch(x, Norm(scale, epsilon), out, silu=silu)
    return out


@with_kernel(_norm_with_kernel)
def norm(
    x: Tensor,
    scale: Tensor,
    epsilon: float,
    *,
    silu: bool = False,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """Each row divided by its root mean square, times the float32 `scale`; then SiLU if asked."""
    y = x.float()
    y = y * torch.rsqrt((y * y).mean(-1, keepdim=True) + epsilon) * scale
    return (functional.silu(y) if silu else y).to(dtype or x.dtype)


def _add_norm_with_kernel(
    x: Tensor, branch: Tensor, scale: Tensor, epsilon: float
) -> tuple[Tensor, Tensor]:
    out = branch.new_empty(x.shape)
    return _launch(x, Norm(scale, epsilon), out, branch), out


@with_kernel(_add_norm_with_kernel)
def add_norm(x: Tensor, branch: Tensor, scale: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    """`x + branch`, and its norm in the dtype of `branch`."""
    x = x + branch
    return x, norm(x, scale, epsilon, dtype=branch.dtype)


def modulate(x: Tensor, table: Tensor, table_rows: Tensor) -> Tensor:
    """The decoder's modulation: `x * (1 + stretch) + shift`.

    A row of `table` is a shift followed by a stretch. `table_rows` indexes each token's row.
    """
    shift, stretch = table.index_select(0, table_rows.long()).chunk(2, dim=-1)
    return (x.float() * (1 + stretch).float() + shift.float()).to(x.dtype)


def _enter_with_kernel(x: Tensor, config: Norm) -> tuple[Tensor, Factor]:
    result = config.result_like(x)
    return _launch(x, config, result), result


@with_kernel(_enter_with_kernel)
def enter_block(x: Tensor, config: Norm) -> tuple[Tensor, Factor]:
    """Returns `x`, modulated if `config` has a modulation, and its norm."""
    if config.modulation is not None:
        x = modulate(x, *config.modulation)
    normed = norm(x, config.scale, config.epsilon)
    return x, pack_rows(normed) if config.packed else normed


def _activate_with_kernel(x: Tensor, config: Activation) -> Factor:
    result = config.result(x, x.shape, x.dtype)
    _launch(
        x, Norm(config.scale, config.epsilon, packed=isinstance(result, Fp8)), result, silu=True
    )
    return result


@with_kernel(_activate_with_kernel)
def activate(x: Tensor, config: Activation) -> Factor:
    if config.code_scale is None:
        return norm(x, config.scale, config.epsilon, silu=True)
    activated = norm(x, config.scale, config.epsilon, silu=True, dtype=torch.float32)
    return pack_under(activated, config.code_scale)
