"""FP8: E4M3 values with a float32 scale, as the operands of FP8 tensor cores."""

from typing import NamedTuple, Self

import torch
import triton
import triton.language as tl
from torch import Tensor

from export_tools.kernels.launch import launch, with_kernel
from export_tools.kernels.quantized import (
    E4M3,
    IN_PLACE,
    INTERPRETED,
    Placement,
    magnitude_bits,
    round_magnitude,
    row_scale,
    scale_for,
    store_rows,
)

LARGEST = 448.0


class Fp8(NamedTuple):
    codes: Tensor  # uint8 (..., rows, inputs)
    scale: Tensor  # float32: one for each row, for each matrix, or for all

    @classmethod
    def empty(cls, like: Tensor, *shape: int) -> Self:
        """Allocates the codes and a scale for each row."""
        scale = like.new_empty(*shape[:-1], 1, dtype=torch.float32)
        return cls(like.new_empty(shape, dtype=torch.uint8), scale)

    def values(self) -> Tensor:
        return E4M3.decode(self.codes) * self.scale


type Factor = Tensor | Fp8


def stored(x: Factor) -> Tensor:
    return x.codes if isinstance(x, Fp8) else x


def scale_of(x: Factor) -> Tensor:
    """The scale to pass to a kernel. Unless `x` is FP8, it is a placeholder that is never read."""
    return x.scale if isinstance(x, Fp8) else x


def values_of(x: Factor) -> Tensor:
    return x.values() if isinstance(x, Fp8) else x.float()


def like_weight(x: Factor, weight: Factor) -> Factor:
    return pack_rows(x) if isinstance(weight, Fp8) and not isinstance(x, Fp8) else x


def _round(x: Tensor, dims: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    scale = scale_for(x, LARGEST, dims)
    return E4M3.round(x.float() * scale.reciprocal()), scale


def pack(x: Tensor, dims: tuple[int, ...]) -> Fp8:
    """One scale is shared over `dims`."""
    values, scale = _round(x, dims)
    return Fp8(values.to(torch.float8_e4m3fn).view(torch.uint8), scale)


def pack_under(x: Tensor, scale: Tensor) -> Fp8:
    """Packs with the given scale, using only operators that ExecuTorch supports."""
    return Fp8(E4M3.encode(x.float() * scale.reciprocal()), scale)


def round_rows(x: Tensor) -> Tensor:
    """`pack_rows(x).values()`, without the codes."""
    values, scale = _round(x, (-1,))
    return values * scale


@triton.jit
def as_factor(block: tl.tensor) -> tl.tensor:
    if block.dtype == tl.uint8:
        block = block.to(tl.float8e4nv, bitcast=True)
    return block


@triton.jit
def factor_pointer(x: tl.tensor) -> tl.tensor:
    # Casts the pointer, because casting the loaded block would move it through registers.
    if x.dtype.element_ty == tl.uint8:
        x = x.to(tl.pointer_type(tl.float8e4nv))
    return x


@triton.jit
def e4m3_codes(values: tl.tensor) -> tl.tensor:
    if INTERPRETED:  # the interpreter's conversion rounds wrongly and does not handle NaN
        magnitude = round_magnitude(tl.minimum(tl.abs(values), 448.0), 3, 0.015625)
        normal = (magnitude.to(tl.int32, bitcast=True) >> 20) - (120 << 3)
        codes = tl.where(magnitude < 0.015625, (magnitude * 512.0).to(tl.int32), normal)
        codes |= values.to(tl.int32, bitcast=True) >> 24 & 128
        codes = tl.where(values == values, codes, 127).to(tl.uint8)
    else:
        codes = values.to(tl.float8e4nv).to(tl.uint8, bitcast=True)
    return codes


@triton.jit
def store_fp8_rows(
    stored: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    rows: tl.tensor,
    present: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    # `stored` holds whole rows, padded with zeros.
    values = stored.to(tl.float32)
    columns = tl.arange(0, values.shape[1])[None, :]
    scale = row_scale(magnitude_bits(values), 1 / 448)
    packed = e4m3_codes(values * tl.div_rn(tl.full((1, 1), 1.0, tl.float32), scale))
    tl.store(codes + rows * WIDTH + columns, packed, present & (columns < WIDTH))
    tl.store(scales + rows, scale, present)


@triton.jit
def fp8_pack_kernel(
    x: tl.tensor,
    places: tl.tensor,
    tile_experts: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    COPIES: tl.constexpr,
    EXPERT_TILE: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    count = tl.load(tile_experts) * EXPERT_TILE if EXPERT_TILE > 0 else ROWS
    if tl.program_id(0) * TILE_ROWS < count:
        rows = tl.program_id(0) * TILE_ROWS + tl.arange(0, TILE_ROWS)[:, None]
        inside = rows < count
        elements = x + rows * WIDTH + tl.arange(0, STEP)[None, :]
        peaks = tl.zeros((TILE_ROWS, STEP), tl.int32)
        for start in tl.static_range(0, WIDTH, STEP):
            values = tl.load(elements + start, inside, 0.0).to(tl.float32)
            peaks = tl.maximum(peaks, magnitude_bits(values))
        scale = row_scale(peaks, 1 / 448)
        reciprocal = tl.div_rn(tl.full((1, 1), 1.0, tl.float32), scale)
        for start in tl.static_range(0, WIDTH, STEP):
            values = tl.load(elements + start, inside, 0.0).to(tl.float32) * reciprocal
            store_rows(codes, rows, inside, places, e4m3_codes(values), start, WIDTH, COPIES)
        store_rows(scales, rows, inside, places, scale, 0, 1, COPIES)


def place_rows(x: Tensor, placement: Placement = IN_PLACE) -> Fp8:
    """`pack_rows` as a kernel, which can skip the rows that a mixture does not use."""
    out = Fp8.empty(x, placement.result_rows(x), x.shape[1])
    grid, arguments = placement.layout(x, x.shape[1])
    launch(fp8_pack_kernel, grid, 4, 1, codes=out.codes, scales=out.scale, **arguments)
    return out


@with_kernel(lambda x: place_rows(x))
def pack_rows(x: Tensor) -> Fp8:
    return pack_under(x, scale_for(x, LARGEST, (-1,)))
