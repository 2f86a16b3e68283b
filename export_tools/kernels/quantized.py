"""What FP8 and NVFP4 share: rounding to a few bits, and a scale for each row of activations.

A row's scale comes from that row alone, so no token's result depends on the others in its batch.
The plain definitions use no 8-bit float type, because ExecuTorch has none.
"""

from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from export_tools.kernels.launch import ceil_div

SMALLEST_PEAK = 1e-12  # keeps the scale of a row of zeros above zero
VALUES_PER_STEP = 1024
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


class Minifloat(NamedTuple):
    dtype: Any  # of ml_dtypes

    @property
    def info(self) -> Any:
        return ml_dtypes.finfo(self.dtype)  # type: ignore[no-untyped-call]

    def decode(self, codes: Tensor) -> Tensor:
        """Each code's value, in float32."""
        count = 1 << self.info.bits
        return _look_up(np.arange(count, dtype=np.uint8).view(self.dtype), codes)

    def round(self, x: Tensor) -> Tensor:
        """Rounds to the nearest value, ties to even, and saturates at the largest."""
        x, _, step = self._steps(x)
        return (x / step).round() * step

    def encode(self, x: Tensor) -> Tensor:
        """The codes of `round(x)`. NaN gets the last positive code, which is E4M3's NaN."""
        info, (x, exponents, step) = self.info, self._steps(x)
        sign = 1 << (info.bits - 1)
        codes: Tensor = (exponents - info.minexp) * 2**info.nmant + (x.abs() / step).round()
        signed: Tensor = codes + (x.reciprocal() < 0).float() * sign  # a negative zero too
        return signed.where(x == x, sign - 1).to(torch.uint8)

    def _steps(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """`x` clamped to the range, its exponents, and the format's spacing at each value."""
        info = self.info
        x = x.clamp(-float(info.max), float(info.max))
        # Near a power of two, log2 may round up or down. Either spacing then rounds to that power.
        exponents = x.abs().log2().floor().where(x.abs() > 2.0**info.minexp, info.minexp)
        steps = 2.0 ** np.arange(info.minexp - 1 - info.nmant, info.maxexp - info.nmant)
        return x, exponents, _look_up(steps, exponents + (1 - info.minexp))


E4M3 = Minifloat(ml_dtypes.float8_e4m3fn)
E2M1 = Minifloat(ml_dtypes.float4_e2m1fn)


def _look_up(table: Any, indices: Tensor) -> Tensor:
    values = torch.from_numpy(table.astype(np.float32)).to(indices.device)
    return values.index_select(0, indices.flatten().long()).view(indices.shape)


def scale_for(x: Tensor, largest: float, dims: tuple[int, ...]) -> Tensor:
    """The float32 scale that maps the largest magnitude of `x` over `dims` to `largest`."""
    return x.abs().amax(dims, keepdim=True).float().clamp(min=SMALLEST_PEAK) * (1 / largest)


def round_up_scale(scale: Tensor) -> Tensor:
    """The next power of two."""
    return torch.pow(2.0, scale.log2().ceil())


@triton.jit
def next_power_of_two(scale: tl.tensor) -> tl.tensor:
    bits = tl.minimum(magnitude_bits(scale), 0x7F800000)  # NaN becomes infinite
    return ((bits + 0x7FFFFF) & 0x7F800000).to(tl.float32, bitcast=True)


@triton.jit
def round_magnitude(
    magnitude: tl.tensor, MANTISSA_BITS: tl.constexpr, SMALLEST_NORMAL: tl.constexpr
) -> tl.tensor:
    # Adding a number whose ULP is the format's spacing makes float32 addition do the rounding.
    power = tl.maximum(magnitude, SMALLEST_NORMAL).to(tl.int32, bitcast=True) & 0x7F800000
    shifter = (power + ((23 - MANTISSA_BITS) << 23)).to(tl.float32, bitcast=True)
    return (magnitude + shifter) - shifter


@triton.jit
def magnitude_bits(values: tl.tensor) -> tl.tensor:
    # These integers sort like the magnitudes, with NaN largest, so a NaN propagates to the scale.
    return values.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def row_scale(peaks: tl.tensor, RECIPROCAL: tl.constexpr) -> tl.tensor:
    floor = magnitude_bits(tl.full((1, 1), 1e-12, tl.float32))
    peak = tl.maximum(tl.max(peaks, 1, keep_dims=True), floor)
    return peak.to(tl.float32, bitcast=True) * RECIPROCAL


@triton.jit
def swiglu(gates: tl.tensor, values: tl.tensor, scale: tl.tensor) -> tl.tensor:
    # silu(x) = x/2 + x/2 tanh(x/2) needs one special-function instruction instead of two. Those
    # instructions limit the epilogue's speed.
    half = gates * (0.5 * scale)
    if INTERPRETED:
        tanh = 2.0 * tl.sigmoid(2.0 * half) - 1.0
    else:
        tanh = tl.inline_asm_elementwise(
            "tanh.approx.f32 $0, $1;", "=f,f", [half], tl.float32, is_pure=True, pack=1
        )
    return (half + half * tanh) * (values * scale)


@triton.jit
def store_rows(
    out: tl.tensor,
    rows: tl.tensor,
    inside: tl.tensor,
    places: tl.tensor,
    values: tl.tensor,
    first: int,
    WIDTH: tl.constexpr,
    COPIES: tl.constexpr,
) -> None:
    columns = first + tl.arange(0, values.shape[1])[None, :]
    if COPIES == 0:
        tl.store(out + rows * WIDTH + columns, values, inside)
    for copy in tl.static_range(COPIES):
        place = tl.load(places + rows * COPIES + copy, inside, 0)
        tl.store(out + place * WIDTH + columns, values, inside)


class Placement(NamedTuple):
    """Where a kernel that quantizes rows writes them. By default row i goes to row i."""

    places: Tensor | None = None  # the destination rows of each input row
    capacity: int = 0  # rows of the result, with `places`
    tile_experts: Tensor | None = None  # `Routes.tile_experts`, to skip the unused tiles
    tile_rows: int = 0

    def result_rows(self, x: Tensor) -> int:
        return self.capacity or len(x)

    def layout(self, x: Tensor, width: int) -> tuple[tuple[int], dict[str, Any]]:
        """The grid and arguments of a kernel that walks rows of `width` values in equal steps."""
        step = min(VALUES_PER_STEP, width & -width)
        rows = VALUES_PER_STEP // step
        return (ceil_div(len(x), rows),), {
            "x": x,
            "places": x if self.places is None else self.places,
            "tile_experts": x if self.tile_experts is None else self.tile_experts,
            "ROWS": len(x),
            "WIDTH": x.shape[1],
            "COPIES": 0 if self.places is None else self.places.shape[1],
            "EXPERT_TILE": self.tile_rows,
            "TILE_ROWS": rows,
            "STEP": step,
        }


IN_PLACE = Placement()
