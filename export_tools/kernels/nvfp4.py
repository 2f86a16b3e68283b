"""NVFP4: two E2M1 values per byte, an E4M3 scale per 16 values, and an outer float32 scale.

The rounding is the one that Runway's quantization-trained checkpoints were trained with. Each
multiplication and division below is part of it: an equivalent formula gives other bytes.
"""

import math
from typing import NamedTuple, Self

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from export_tools.kernels.launch import ceil_div, launch
from export_tools.kernels.quantized import (
    E2M1,
    E4M3,
    IN_PLACE,
    INTERPRETED,
    Placement,
    magnitude_bits,
    next_power_of_two,
    round_magnitude,
    round_up_scale,
    row_scale,
    scale_for,
    store_rows,
)

BLOCK = 16  # values that share one E4M3 scale
GROUP = 64  # values that `in_register_order` permutes among themselves
PANEL = 128  # outputs whose block scales are stored together
LARGEST = 6.0 * 448.0


class Nvfp4(NamedTuple):
    codes: Tensor  # uint8 (..., rows, inputs / 2); the even value is in the low half
    block_scales: Tensor  # uint8 (..., rows, inputs / 16)
    scale: Tensor  # float32: (..., 1, 1) for matrices of weights, (rows, 1) for activations

    @classmethod
    def empty(cls, like: Tensor, *shape: int) -> Self:
        """Allocates the codes, the block scales and a float32 scale for each row."""
        *rows, width = shape
        return cls(
            like.new_empty(*rows, width // 2, dtype=torch.uint8),
            like.new_empty(*rows, width // BLOCK, dtype=torch.uint8),
            like.new_empty(*rows, 1, dtype=torch.float32),
        )

    def values(self) -> Tensor:
        """In float32. Only the last multiplication rounds."""
        high = (self.codes.float() * (1 / 16)).floor()
        pairs = torch.stack([self.codes.float() - 16 * high, high], dim=-1)
        blocks = E2M1.decode(pairs).view(*self.block_scales.shape, BLOCK)
        return (blocks * E4M3.decode(self.block_scales)[..., None]).flatten(-2) * self.scale


class Nvfp4Weights(NamedTuple):
    """`Nvfp4` matrices, with their block scales in the order that Blackwell's tensor cores load.

    A panel is `PANEL` outputs (fewer in a narrow matrix), as many from each half of the matrix.
    Its scales for one group of inputs are ordered by output % 32, then output // 32, then block.
    """

    codes: Tensor  # (matrices, outputs, inputs / 2); gated: all gate rows, then all value rows
    block_scales: Tensor  # (matrices, panels, groups, 4 * the outputs of a panel)
    scale: Tensor  # (matrices, 1, 1)

    @classmethod
    def of(cls, matrices: Nvfp4) -> Self:
        codes, block_scales, scale = matrices
        count, outputs, blocks = block_scales.shape
        panel = math.gcd(PANEL, outputs)
        padded = functional.pad(block_scales, (0, -blocks % 4))
        parts = padded.reshape(count, 2, outputs // panel, panel // 64, 32, -1, 4)
        return cls(codes, parts.permute(0, 2, 5, 4, 1, 3, 6).flatten(3).contiguous(), scale)

    @property
    def panel(self) -> int:
        return self.block_scales.shape[3] // 4

    def values(self) -> Tensor:
        parts = torch.unflatten(self.block_scales, 3, (32, 2, -1, 4)).permute(0, 4, 1, 5, 3, 2, 6)
        padded = parts.reshape(*self.codes.shape[:2], -1)
        return Nvfp4(self.codes, padded[..., : self.codes.shape[2] // 8], self.scale).values()


def _round(x: Tensor, dims: tuple[int, ...], binary: bool = False) -> tuple[Tensor, Tensor, Tensor]:
    scale = scale_for(x, LARGEST, dims)
    scale = round_up_scale(scale) if binary else scale
    blocks = torch.unflatten(x.float(), -1, (-1, BLOCK))
    block_scales = E4M3.round((blocks.abs().amax(-1) * (1 / 6) / scale).clamp(min=2**-6))
    values = E2M1.round(blocks * (scale.reciprocal() / block_scales)[..., None])
    return values, block_scales, scale


def pack(x: Tensor, dims: tuple[int, ...]) -> Nvfp4:
    """One float32 scale is shared over `dims`."""
    values, block_scales, scale = _round(x, dims)
    # Multiplied by 2^-14, an E2M1 value has its code in the top bits of a float16.
    bits = (values.flatten(-2) * 2**-14).half().view(torch.int16)
    codes = (bits >> 9 & 7 | bits >> 12 & 8).to(torch.uint8)
    block_codes = block_scales.to(torch.float8_e4m3fn).view(torch.uint8)
    return Nvfp4(codes[..., 0::2] | codes[..., 1::2] << 4, block_codes, scale)


def round_rows(x: Tensor, binary: bool = False) -> Tensor:
    """`pack(x, (-1,)).values()`, using only operators that ExecuTorch supports.

    With `binary` a row's scale is a power of two. A block's values then depend on no other block,
    so a product's epilogue can pack them.
    """
    values, block_scales, scale = _round(x, (-1,), binary)
    return (values * block_scales[..., None]).flatten(-2) * scale


@triton.jit
def in_register_order(values: tl.tensor) -> tl.tensor:
    # A tensor core gives each of four threads every fourth pair of a row. This permutes each group
    # of 64 values so that a thread's pairs are one block: 8 adjacent bytes with a single scale.
    ROWS: tl.constexpr = values.shape[0]
    WIDTH: tl.constexpr = values.shape[1]
    parts = values.reshape(ROWS, WIDTH // 64, 4, 4, 2, 2)  # block, two bytes, byte, half
    return parts.permute(0, 1, 3, 5, 2, 4).reshape(ROWS, WIDTH)


@triton.jit
def decode_block(codes: tl.tensor, block_scales: tl.tensor) -> tl.tensor:
    # Returns values * block scales * 2^-7, which is exact in float16. Shifted to the top of a
    # float16, a code reads as 2^-14 times its value, and a block scale as 2^-8 times its value.
    ROWS: tl.constexpr = codes.shape[0]
    BLOCKS: tl.constexpr = codes.shape[1] // 8
    scales = (block_scales.to(tl.uint16) << 7).to(tl.float16, bitcast=True) * 32768.0
    scales = scales[:, :, None].broadcast_to(ROWS, BLOCKS, 8).reshape(ROWS, 8 * BLOCKS)
    if INTERPRETED:  # the interpreter cannot run inline assembly
        bits = codes.to(tl.uint16)
        low = ((bits & 0x08) << 12 | (bits & 0x07) << 9).to(tl.float16, bitcast=True) * scales
        high = ((bits & 0x80) << 8 | (bits & 0x70) << 5).to(tl.float16, bitcast=True) * scales
    else:
        low, high = tl.inline_asm_elementwise(
            "{ .reg .b32 a, b, c, d, e, f;"
            "shl.b32 a, $4, 4; shl.b32 b, $4, 1; and.b32 a, a, 0x80808080;"
            "lop3.b32 a, b, 0x0E0E0E0E, a, 0xEA;"
            "shr.u32 c, $4, 3; and.b32 b, $4, 0x80808080;"
            "lop3.b32 b, c, 0x0E0E0E0E, b, 0xEA;"
            "prmt.b32 c, a, 0, 0x1404; prmt.b32 d, a, 0, 0x3424;"
            "prmt.b32 e, b, 0, 0x1404; prmt.b32 f, b, 0, 0x3424;"
            "mul.f16x2 c, c, $5; mul.f16x2 d, d, $6; mul.f16x2 e, e, $5; mul.f16x2 f, f, $6;"
            "mov.b32 $0, c; mov.b32 $1, d; mov.b32 $2, e; mov.b32 $3, f; }",
            "=r,=r,=r,=r,r,r,r",
            [codes, scales],
            (tl.float16, tl.float16),
            is_pure=True,
            pack=4,
        )
    return tl.join(low, high).reshape(ROWS, 16 * BLOCKS)


@triton.jit
def _rounded(values: tl.tensor, scale: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    # The magnitudes in E2M1 as (rows, blocks, 16), and each block's scale in E4M3.
    blocks = tl.abs(values).reshape(values.shape[0], values.shape[1] // 16, 16)
    scales = tl.div_rn(tl.max(blocks, 2) * (1 / 6), scale)
    scales = round_magnitude(tl.minimum(tl.maximum(scales, 0.015625), 448.0), 3, 0.015625)
    reciprocal = tl.div_rn(tl.full((1, 1), 1.0, tl.float32), scale)
    sizes = blocks * tl.div_rn(reciprocal, scales)[:, :, None]
    return round_magnitude(tl.minimum(sizes, 6.0), 1, 1.0), scales


@triton.jit
def pair_codes(sizes: tl.tensor, signed: tl.tensor) -> tl.tensor:
    bits = (sizes * (1 / 16384)).to(tl.float16).to(tl.uint16, bitcast=True)
    codes = bits >> 9 | signed.to(tl.uint32, bitcast=True) >> 31 << 3
    low, high = codes.reshape(sizes.shape[0], sizes.shape[1] // 2, 2).split()
    return (low | high << 4).to(tl.uint8)


@triton.jit
def store_nvfp4_rows(
    stored: tl.tensor,
    codes: tl.tensor,
    block_scales: tl.tensor,
    scales: tl.tensor,
    rows: tl.tensor,
    present: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    # `stored` holds whole rows, padded with zeros.
    values = stored.to(tl.float32)
    scale = row_scale(magnitude_bits(values), 1 / 2688)
    sizes, rounded_scales = _rounded(values, scale)
    blocks = ((rounded_scales.to(tl.int32, bitcast=True) >> 20) - (120 << 3)).to(tl.uint8)
    pairs = pair_codes(sizes.reshape(values.shape[0], values.shape[1]), values)
    columns = tl.arange(0, pairs.shape[1])[None, :]
    tl.store(codes + rows * (WIDTH // 2) + columns, pairs, present & (columns < WIDTH // 2))
    columns = tl.arange(0, blocks.shape[1])[None, :]
    inside = present & (columns < WIDTH // 16)
    tl.store(block_scales + rows * (WIDTH // 16) + columns, blocks, inside)
    tl.store(scales + rows, scale, present)


@triton.jit
def _load_step(
    x: tl.tensor,
    rows: tl.tensor,
    inside: tl.tensor,
    start: int,
    WIDTH: tl.constexpr,
    STEP: tl.constexpr,
) -> tl.tensor:
    columns = start + tl.arange(0, STEP)[None, :]
    return tl.load(x + rows * WIDTH + columns, inside & (columns < WIDTH), 0.0).to(tl.float32)


@triton.jit
def nvfp4_pack_kernel(
    x: tl.tensor,
    places: tl.tensor,
    tile_experts: tl.tensor,
    out: tl.tensor,
    out_scales: tl.tensor,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    COPIES: tl.constexpr,
    EXPERT_TILE: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    STEP: tl.constexpr,
    BINARY: tl.constexpr,
) -> None:
    count = tl.load(tile_experts) * EXPERT_TILE if EXPERT_TILE > 0 else ROWS
    if tl.program_id(0) * TILE_ROWS < count:
        rows = tl.program_id(0) * TILE_ROWS + tl.arange(0, TILE_ROWS)[:, None]
        inside = rows < count
        peaks = tl.zeros((TILE_ROWS, STEP), tl.int32)
        for start in tl.static_range(0, PADDED, STEP):
            values = _load_step(x, rows, inside, start, WIDTH, STEP)
            peaks = tl.maximum(peaks, magnitude_bits(values))
        scale = row_scale(peaks, 1 / 2688)
        if BINARY:
            scale = next_power_of_two(scale)

        for start in tl.static_range(0, PADDED, STEP):
            values = _load_step(x, rows, inside, start, WIDTH, STEP)
            sizes, scales = _rounded(values, scale)
            bits = (sizes * scales[:, :, None]).reshape(TILE_ROWS, STEP).to(tl.uint32, bitcast=True)
            bits |= values.to(tl.uint32, bitcast=True) >> 31 << 31
            decoded = in_register_order(bits.to(tl.float32, bitcast=True).to(tl.float16))
            store_rows(out, rows, inside, places, decoded, start, PADDED, COPIES)
        store_rows(out_scales, rows, inside, places, scale, 0, 1, COPIES)


class Decoded(NamedTuple):
    """Activations rounded to NVFP4, for chips whose tensor cores cannot read the packed form."""

    values: Tensor  # float16 (rows, inputs): times their block scales, `in_register_order`
    scale: Tensor


def place_decoded_rows(x: Tensor, placement: Placement = IN_PLACE, binary: bool = False) -> Decoded:
    """`round_rows` as a kernel, with each row's scale returned separately."""
    rows, padded = placement.result_rows(x), ceil_div(x.shape[1], GROUP) * GROUP
    out = x.new_empty(rows, padded, dtype=torch.float16)
    scales = x.new_empty(rows, 1, dtype=torch.float32)
    grid, arguments = placement.layout(x, padded)
    arguments |= {"PADDED": padded, "BINARY": binary}
    launch(nvfp4_pack_kernel, grid, 4, 1, out=out, out_scales=scales, **arguments)
    return Decoded(out, scales)
