"""RMS normalisation, alone or fused with the residual add or the modulation before it."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from export_tools.kernels.launch import ceil_div, launch, power_of_two, with_kernel

VALUES_PER_PROGRAM = 4096


@triton.jit
def modulated(x: tl.tensor, entry: tl.tensor, inside: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    factor = (1.0 + tl.load(entry + WIDTH, inside, 0.0).to(tl.float32)).to(x.dtype)
    # A product of two 16-bit values is exact in float32: fusing the add changes no bit.
    return x.to(tl.float32) * factor.to(tl.float32) + tl.load(entry, inside, 0.0).to(tl.float32)


@triton.jit
def norm_kernel(
    x: tl.tensor,
    other: tl.tensor,
    table_rows: tl.tensor,
    scale: tl.tensor,
    updated: tl.tensor,
    out: tl.tensor,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_WIDTH: tl.constexpr,
    EPSILON: tl.constexpr,
    ADD: tl.constexpr,
    MODULATE: tl.constexpr,
    SILU: tl.constexpr,
) -> None:
    rows = tl.program_id(0) * TILE_ROWS + tl.arange(0, TILE_ROWS)[:, None]
    columns = tl.arange(0, TILE_WIDTH)[None, :]
    inside = (rows < ROWS) & (columns < WIDTH)
    cells = rows * WIDTH + columns
    stored = tl.load(x + cells, inside, 0.0)
    values = stored.to(tl.float32)
    if ADD:
        values += tl.load(other + cells, inside, 0.0).to(tl.float32)
    if MODULATE:
        entry = other + tl.load(table_rows + rows, rows < ROWS, 0) * (2 * WIDTH) + columns
        values = modulated(stored, entry, inside, WIDTH)
    if ADD or MODULATE:
        stored = values.to(stored.dtype)
        tl.store(updated + cells, stored, inside)
        values = stored.to(tl.float32)

    values *= tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / WIDTH + EPSILON)
    values *= tl.load(scale + columns, columns < WIDTH, 0.0)
    if SILU:
        values = tl.fdiv(values, 1.0 + tl.exp(-values))
    tl.store(out + cells, values, inside)


def _launch(
    x: Tensor,
    scale: Tensor,
    epsilon: float,
    dtype: torch.dtype,
    *,
    other: Tensor | None = None,
    table_rows: Tensor | None = None,
    silu: bool = False,
) -> tuple[Tensor, Tensor]:
    width = x.shape[-1]
    rows = x.numel() // width
    tile_rows = max(1, VALUES_PER_PROGRAM // power_of_two(width))
    updated = x if other is None else x.new_empty(x.shape)
    out = x.new_empty(x.shape, dtype=dtype)
    launch(
        norm_kernel,
        (ceil_div(rows, tile_rows),),
        warps=4,
        stages=1,
        x=x,
        other=x if other is None else other,
        table_rows=x if table_rows is None else table_rows,
        scale=scale,
        updated=updated,
        out=out,
        ROWS=rows,
        WIDTH=width,
        TILE_ROWS=tile_rows,
        TILE_WIDTH=power_of_two(width),
        EPSILON=epsilon,
        ADD=other is not None and table_rows is None,
        MODULATE=table_rows is not None,
        SILU=silu,
    )
    return updated, out


def _norm_with_kernel(
    x: Tensor,
    scale: Tensor,
    epsilon: float,
    *,
    silu: bool = False,
    dtype: torch.dtype | None = None,
) -> Tensor:
    return _launch(x, scale, epsilon, dtype or x.dtype, silu=silu)[1]


@with_kernel(_norm_with_kernel)
def norm(
    x: Tensor,
    scale: Tensor,
    epsilon: float,
    *,
    silu: bool = False,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """Each row over its root mean square, times the float32 `scale`; then SiLU if asked."""
    y = x.float()
    y = y * torch.rsqrt((y * y).mean(-1, keepdim=True) + epsilon) * scale
    return (functional.silu(y) if silu else y).to(dtype or x.dtype)


def _add_norm_with_kernel(
    x: Tensor, branch: Tensor, scale: Tensor, epsilon: float
) -> tuple[Tensor, Tensor]:
    return _launch(x, scale, epsilon, branch.dtype, other=branch)


@with_kernel(_add_norm_with_kernel)
def add_norm(x: Tensor, branch: Tensor, scale: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    """`x + branch`, and its norm in the dtype of `branch`."""
    x = x + branch
    return x, norm(x, scale, epsilon, dtype=branch.dtype)


def modulate(x: Tensor, table: Tensor, table_rows: Tensor) -> Tensor:
    """`x * (1 + stretch) + shift`.

    A row of `table` is a shift followed by a stretch; `table_rows` names each token's row.
    """
    shift, stretch = table.index_select(0, table_rows.long()).chunk(2, dim=-1)
    return (x.float() * (1 + stretch).float() + shift.float()).to(x.dtype)


def _modulate_norm_with_kernel(
    x: Tensor, table: Tensor, table_rows: Tensor, scale: Tensor, epsilon: float
) -> tuple[Tensor, Tensor]:
    return _launch(x, scale, epsilon, x.dtype, other=table, table_rows=table_rows)


@with_kernel(_modulate_norm_with_kernel)
def modulate_norm(
    x: Tensor, table: Tensor, table_rows: Tensor, scale: Tensor, epsilon: float
) -> tuple[Tensor, Tensor]:
    """The modulated `x`, and its norm."""
    x = modulate(x, table, table_rows)
    return x, norm(x, scale, epsilon)
