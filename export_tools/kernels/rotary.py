"""Rotary position embedding and the per-head norm that follows it, in one pass."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from export_tools.kernels.launch import ceil_div, launch, with_kernel
from export_tools.kernels.norm import norm

TILE_ROWS = 16


@triton.jit
def rotated_and_normed(
    low: tl.tensor, high: tl.tensor, angles: tl.tensor, scale: tl.tensor, EPSILON: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    # `low` and `high` are the two halves of a head. `angles` points at each row's cosines.
    HALF: tl.constexpr = low.shape[1]
    pairs = tl.arange(0, HALF)[None, :]
    cos, sin = tl.load(angles + pairs), tl.load(angles + HALF + pairs)
    low, high = low * cos - high * sin, high * cos + low * sin
    inverse = tl.rsqrt(tl.sum(low * low + high * high, 1, keep_dims=True) / (2 * HALF) + EPSILON)
    return low * inverse * tl.load(scale + pairs), high * inverse * tl.load(scale + HALF + pairs)


@triton.jit
def rotary_kernel(
    x: tl.tensor,
    angles: tl.tensor,
    scale: tl.tensor,
    out: tl.tensor,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    POSITIONS: tl.constexpr,
    FIRST: tl.constexpr,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
    VALUES: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    EPSILON: tl.constexpr,
) -> None:
    SPAN: tl.constexpr = HEADS * 2 * HALF
    rows = tl.program_id(1) * TILE_ROWS + tl.arange(0, TILE_ROWS)[:, None]
    pairs = tl.arange(0, HALF)[None, :]
    inside = rows < ROWS
    columns = tl.program_id(0) * 2 * HALF + pairs
    source = x + rows * WIDTH + FIRST + columns
    target = out + rows * (2 * SPAN if VALUES else SPAN) + columns

    low = tl.load(source, inside, 0.0).to(tl.float32)
    high = tl.load(source + HALF, inside, 0.0).to(tl.float32)
    low, high = rotated_and_normed(low, high, angles + rows % POSITIONS * 2 * HALF, scale, EPSILON)
    tl.store(target, low, inside)
    tl.store(target + HALF, high, inside)
    if VALUES:
        tl.store(target + SPAN, tl.load(source + SPAN, inside), inside)
        tl.store(target + SPAN + HALF, tl.load(source + SPAN + HALF, inside), inside)


def _rotate_with_kernel(
    x: Tensor,
    angles: Tensor,
    scale: Tensor,
    epsilon: float,
    *,
    heads: int,
    first: int = 0,
    values: bool = False,
) -> Tensor:
    head_width = len(scale)
    out = x.new_empty(len(x), (1 + values) * heads * head_width)
    launch(
        rotary_kernel,
        (heads, ceil_div(len(x), TILE_ROWS)),
        warps=4,
        stages=1,
        x=x,
        angles=angles,
        scale=scale,
        out=out,
        ROWS=len(x),
        WIDTH=x.shape[1],
        POSITIONS=len(angles),
        FIRST=first * head_width,
        HEADS=heads,
        HALF=head_width // 2,
        VALUES=values,
        TILE_ROWS=TILE_ROWS,
        EPSILON=epsilon,
    )
    return out


@with_kernel(_rotate_with_kernel)
def rotate_norm(
    x: Tensor,
    angles: Tensor,
    scale: Tensor,
    epsilon: float,
    *,
    heads: int,
    first: int = 0,
    values: bool = False,
) -> Tensor:
    """Rotates and norms `heads` heads of the columns of `x`, starting at head `first`.

    `angles` is (positions, head width): cosines, then sines. It repeats down the rows of `x`.
    Channel j is paired with channel j + head width / 2. With `values`, the next `heads` heads are
    appended unchanged, which gives the keys-then-values rows that `attention` reads.
    """
    width = len(scale)
    start, stop = first * width, (first + heads) * width
    low, high = x[:, start:stop].float().reshape(-1, len(angles), heads, width).chunk(2, dim=-1)
    cos, sin = angles[:, None].chunk(2, dim=-1)
    rotated = torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1)
    out = norm(rotated, scale, epsilon, dtype=x.dtype).view(len(x), -1)
    return torch.cat([out, x[:, stop : 2 * stop - start]], dim=1) if values else out
