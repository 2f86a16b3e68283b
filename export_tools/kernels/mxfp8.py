"""MXFP8: E4M3 values with one power-of-two scale per 32. A product's epilogue can write it."""

from typing import NamedTuple, Self

import torch
import triton
import triton.language as tl
from torch import Tensor

from export_tools.kernels.fp8 import LARGEST, e4m3_codes
from export_tools.kernels.launch import ceil_div, launch
from export_tools.kernels.quantized import (
    E4M3,
    VALUES_PER_STEP,
    magnitude_bits,
    next_power_of_two,
    round_up_scale,
    row_scale,
    scale_for,
)

BLOCK = 32


class Mxfp8(NamedTuple):
    codes: Tensor  # uint8 (rows, width)
    exponents: Tensor  # uint8 (rows, width / 32), biased as float32's

    @classmethod
    def empty(cls, like: Tensor, rows: int, width: int) -> Self:
        sizes = (width, width // BLOCK)
        return cls(*(like.new_empty(rows, size, dtype=torch.uint8) for size in sizes))


def round_blocks(x: Tensor) -> Tensor:
    """`x` rounded to MXFP8, in float32."""
    blocks = torch.unflatten(x.float(), -1, (-1, BLOCK))
    scale = round_up_scale(scale_for(blocks, LARGEST, (-1,)))
    return (E4M3.round(blocks / scale) * scale).flatten(-2)


@triton.jit
def store_mxfp8(
    values: tl.tensor,
    codes: tl.tensor,
    exponents: tl.tensor,
    rows: tl.tensor,
    column: int,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    HEIGHT: tl.constexpr = values.shape[0]
    SPAN: tl.constexpr = values.shape[1]
    blocks = values.reshape(HEIGHT * SPAN // 32, 32)
    scales = next_power_of_two(row_scale(magnitude_bits(blocks), 1 / 448))
    packed = e4m3_codes(blocks * (1.0 / scales)).reshape(HEIGHT, SPAN)
    columns = column + tl.arange(0, SPAN)[None, :]
    tl.store(codes + rows * WIDTH + columns, packed, (rows < ROWS) & (columns < WIDTH))
    powers = (scales.to(tl.int32, bitcast=True) >> 23).to(tl.uint8).reshape(HEIGHT, SPAN // 32)
    columns = column // 32 + tl.arange(0, SPAN // 32)[None, :]
    inside = (rows < ROWS) & (columns < WIDTH // 32)
    tl.store(exponents + rows * (WIDTH // 32) + columns, powers, inside)


@triton.jit
def load_mxfp8(
    codes: tl.tensor, exponents: tl.tensor, row: int, WIDTH: tl.constexpr, SPAN: tl.constexpr
) -> tl.tensor:
    # One whole row, as (1, SPAN).
    blocks = tl.arange(0, SPAN // 32)[:, None]
    inside = blocks < WIDTH // 32
    packed = tl.load(codes + row * WIDTH + blocks * 32 + tl.arange(0, 32)[None, :], inside, 0)
    powers = tl.load(exponents + row * (WIDTH // 32) + blocks, inside, 0).to(tl.int32) << 23
    values = packed.to(tl.float8e4nv, bitcast=True).to(tl.float32)
    return (values * powers.to(tl.float32, bitcast=True)).reshape(1, SPAN)


@triton.jit
def mxfp8_pack_kernel(
    x: tl.tensor,
    codes: tl.tensor,
    exponents: tl.tensor,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    rows = tl.program_id(0) * TILE_ROWS + tl.arange(0, TILE_ROWS)[:, None]
    column = tl.program_id(1) * STEP
    values = tl.load(x + rows * WIDTH + column + tl.arange(0, STEP)[None, :], rows < ROWS, 0.0)
    store_mxfp8(values.to(tl.float32), codes, exponents, rows, column, ROWS, WIDTH)


def pack_blocks(x: Tensor) -> Mxfp8:
    """Packs in a separate kernel, for a product whose epilogue cannot write MXFP8."""
    rows, width = x.shape
    out, step = Mxfp8.empty(x, rows, width), min(VALUES_PER_STEP, width & -width)
    height = 2 * VALUES_PER_STEP // step
    sizes = {"ROWS": rows, "WIDTH": width, "TILE_ROWS": height, "STEP": step}
    grid = (ceil_div(rows, height), width // step)
    launch(mxfp8_pack_kernel, grid, 4, 1, x=x, **out._asdict(), **sizes)
    return out
