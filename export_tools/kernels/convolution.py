"""Causal 3D convolution on channels-last video, as an implicit GEMM."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from export_tools.kernels.fp8 import Factor, Fp8, as_factor, factor_pointer, scale_of, stored
from export_tools.kernels.hopper import launches as hopper
from export_tools.kernels.launch import (
    Blocks,
    ceil_div,
    current_chip,
    current_target,
    launch,
    power_of_two,
    with_kernel,
)
from export_tools.kernels.norm import Activation, activate, store_activated
from export_tools.kernels.tiles import for_bytes, tile_for
from export_tools.targets.chips import Tile

type Shape = tuple[int, int, int]  # frames, height, width

MAX_GATHERED = 1 << 26  # values that the plain definition gathers at once


class Layer(NamedTuple):
    """A convolution's result, and that result normed and activated. Each is None if not needed."""

    sums: Tensor | None
    activated: Factor | None


@triton.jit
def _finish_channels(
    total: tl.tensor,
    first: tl.tensor,
    x_scale: tl.tensor,
    weight_scales: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    pixels: tl.tensor,
    inside: tl.tensor,
    OUTPUTS: tl.constexpr,
    SCALED: tl.constexpr,
    ADD: tl.constexpr,
    KEEP: tl.constexpr,
) -> tl.tensor:
    channels = first + tl.arange(0, total.shape[1])[None, :]
    elements = pixels[:, None] * OUTPUTS + channels
    mask = inside[:, None] & (channels < OUTPUTS)
    if SCALED:
        total *= tl.load(weight_scales + channels, channels < OUTPUTS, 0.0) * tl.load(x_scale)
    total += tl.load(bias + channels, channels < OUTPUTS, 0.0)
    if ADD:
        total += tl.load(residual + elements, mask, 0.0).to(tl.float32)
    if KEEP:
        tl.store(out + elements, total, mask)
    return total


@triton.jit
def _activate_channels(
    total: tl.tensor,
    first: tl.constexpr,
    norm_scale: tl.tensor,
    normed_scale: tl.tensor,
    normed: tl.tensor,
    pixels: tl.tensor,
    inside: tl.tensor,
    OUTPUTS: tl.constexpr,
    PACKED: tl.constexpr,
) -> None:
    channels = first + tl.arange(0, total.shape[1])[None, :]
    total *= tl.load(norm_scale + channels, channels < OUTPUTS, 0.0)
    elements = normed + pixels[:, None] * OUTPUTS + channels
    store_activated(total, elements, inside[:, None] & (channels < OUTPUTS), normed_scale, PACKED)


@triton.jit
def convolution_kernel(
    x: tl.tensor,
    past: tl.tensor,
    x_scale: tl.tensor,
    factor_weight: tl.tensor_descriptor,
    factor_extra_weight: tl.tensor_descriptor,
    weight_scales: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    norm_scale: tl.tensor,
    normed_scale: tl.tensor,
    out: tl.tensor,
    normed: tl.tensor,
    FRAMES: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    TAPS_IN_TIME: tl.constexpr,
    TAPS: tl.constexpr,
    TIME_STRIDE: tl.constexpr,
    STRIDE: tl.constexpr,
    MISSING: tl.constexpr,
    PAST: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
    EXTRA_COLUMNS: tl.constexpr,
    TILE_DEPTH: tl.constexpr,
    SCALED: tl.constexpr,
    ADD: tl.constexpr,
    KEEP: tl.constexpr,
    NORM: tl.constexpr,
    EPSILON: tl.constexpr,
    PACKED: tl.constexpr,
) -> None:
    OUT_HEIGHT: tl.constexpr = HEIGHT // STRIDE
    OUT_WIDTH: tl.constexpr = WIDTH // STRIDE
    BORDER: tl.constexpr = TAPS // 2 if STRIDE == 1 else 0
    DEPTH_PER_FRAME: tl.constexpr = TAPS * TAPS * INPUTS
    column = tl.program_id(0) * (TILE_COLUMNS + EXTRA_COLUMNS)
    frame = FRAMES - 1 - tl.program_id(2)  # the first frames have fewer taps, so they run last
    first_frame = frame * TIME_STRIDE - MISSING
    elements = tl.program_id(1) * TILE_ROWS + tl.arange(0, TILE_ROWS)
    ys = (elements // OUT_WIDTH * STRIDE - BORDER)[:, None]
    xs = (elements % OUT_WIDTH * STRIDE - BORDER)[:, None]
    corner = ((first_frame * HEIGHT + ys) * WIDTH + xs) * INPUTS

    total = tl.zeros((TILE_ROWS, TILE_COLUMNS), tl.float32)
    if EXTRA_COLUMNS > 0:
        extra = tl.zeros((TILE_ROWS, EXTRA_COLUMNS), tl.float32)
    # Frames before the clip are in `past`. Without it they are zeros, and their taps are skipped.
    first_step = 0 if PAST else tl.maximum(-first_frame, 0) * DEPTH_PER_FRAME // TILE_DEPTH
    for step in range(first_step, (TAPS_IN_TIME * DEPTH_PER_FRAME + TILE_DEPTH - 1) // TILE_DEPTH):
        start = step * TILE_DEPTH
        summed = start + tl.arange(0, TILE_DEPTH)[None, :]
        # A step stays within one tap if its depth divides the channels. Otherwise it spans several.
        tap = (start if INPUTS % TILE_DEPTH == 0 else summed) // INPUTS
        dt, dy, dx = tap // (TAPS * TAPS), tap // TAPS % TAPS, tap % TAPS
        # Negative coordinates wrap when unsigned, so one comparison checks both bounds.
        in_bounds = ((ys + dy).to(tl.uint32) < HEIGHT) & ((xs + dx).to(tl.uint32) < WIDTH)
        if INPUTS % TILE_DEPTH != 0:
            in_bounds &= (first_frame + dt >= (-MISSING if PAST else 0)) & (dt < TAPS_IN_TIME)
        clip = factor_pointer(x)
        if PAST:
            earlier = factor_pointer(past) + MISSING * HEIGHT * WIDTH * INPUTS
            clip = tl.where(first_frame + dt < 0, earlier, clip)
        offset = ((dt * HEIGHT + dy) * WIDTH + dx - tap) * INPUTS + summed
        sources = tl.max_contiguous(tl.multiple_of(clip + (corner + offset), [1, 16]), [1, 16])
        block = tl.load(sources, in_bounds, 0.0)
        total = tl.dot(block, as_factor(factor_weight.load([column, start])).T, total)
        if EXTRA_COLUMNS > 0:
            weights = as_factor(factor_extra_weight.load([column + TILE_COLUMNS, start]))
            extra = tl.dot(block, weights.T, extra)

    pixels = frame * OUT_HEIGHT * OUT_WIDTH + elements
    inside = elements < OUT_HEIGHT * OUT_WIDTH
    sums = (x_scale, weight_scales, bias, residual, out, pixels, inside)
    total = _finish_channels(total, column, *sums, OUTPUTS, SCALED, ADD, KEEP)
    squares = tl.sum(total * total, 1, keep_dims=True)
    if EXTRA_COLUMNS > 0:
        extra = _finish_channels(extra, column + TILE_COLUMNS, *sums, OUTPUTS, SCALED, ADD, KEEP)
        squares += tl.sum(extra * extra, 1, keep_dims=True)
    if NORM:
        inverse = tl.rsqrt(squares / OUTPUTS + EPSILON)
        norms = (norm_scale, normed_scale, normed, pixels, inside)
        _activate_channels(total * inverse, 0, *norms, OUTPUTS, PACKED)
        if EXTRA_COLUMNS > 0:
            _activate_channels(extra * inverse, TILE_COLUMNS, *norms, OUTPUTS, PACKED)


def _output_shape(size: Shape, taps: Shape, missing: int, time_stride: int, stride: int) -> Shape:
    return (size[0] + missing - taps[0]) // time_stride + 1, size[1] // stride, size[2] // stride


def _shape(sizes: torch.Size) -> Shape:
    return sizes[0], sizes[1], sizes[2]


def _tile_for_norm(outputs: int) -> Tile | None:
    """A tile that holds all channels of its pixels, if the chip has one."""
    tiles = dict(current_target().tiles)
    choices = (tiles[name] for name in ("convolution", "convolution.wide") if name in tiles)
    return next((tile for tile in choices if outputs <= tile.columns), None)


def _launch(x: Tensor, weight: Tensor, size: Shape, **arguments: Any) -> None:
    outputs, (frames, height, width) = len(weight), size
    tile = tile_for("convolution")
    tiles = frames * ceil_div(height * width, tile.rows) * ceil_div(outputs, tile.columns)
    if arguments["NORM"]:
        tile = _tile_for_norm(outputs) or tile
    elif 4 * tiles <= current_chip().multiprocessors and not arguments["SCALED"]:
        tile = tile_for("convolution.few")
    elif tiles < 2 * current_chip().multiprocessors:
        tile = tile_for("convolution.short")
    tile = for_bytes(tile) if arguments["SCALED"] else tile
    # Block shapes are powers of two, so 160 channels are computed as 128 and 32.
    span = min(tile.columns, power_of_two(outputs))
    columns = 1 << (span.bit_length() - 1)
    extra = span - columns
    depth = min(tile.depth, power_of_two(weight[0].numel()))
    # Triton 3.6 gives wrong sums on Hopper with 16 channels and as many stages as loop steps.
    stages = max(1, min(tile.stages, ceil_div(weight[0].numel(), depth) - 1))
    matrix = weight.view(outputs, -1)
    launch(
        convolution_kernel,
        (ceil_div(outputs, span), ceil_div(height * width, tile.rows), frames),
        tile.warps,
        stages,
        x=x,
        factor_weight=Blocks(matrix, (columns, depth)),
        factor_extra_weight=Blocks(matrix, (extra or columns, depth)),
        TILE_ROWS=tile.rows,
        TILE_COLUMNS=columns,
        EXTRA_COLUMNS=extra,
        TILE_DEPTH=depth,
        **arguments,
    )


def _layer_with_kernel(
    x: Factor,
    weight: Factor,
    bias: Tensor,
    dtype: torch.dtype,
    *,
    past: Factor | None = None,
    residual: Tensor | None = None,
    following: Activation | None = None,
    keep: bool = True,
    geometry: tuple[int, int, int] = (2, 1, 1),  # missing frames, stride in time, and in space
) -> Layer:
    clip, kernel = stored(x), stored(weight)
    outputs, taps = len(kernel), _shape(kernel.shape[1:])
    size = _output_shape(_shape(clip.shape), taps, *geometry)
    on_hopper = geometry == (2, 1, 1) and hopper.supports_convolution(clip, kernel, dtype)
    can_fuse = hopper.can_fuse_norm(outputs) if on_hopper else _tile_for_norm(outputs) is not None
    fused = following if can_fuse else None
    out = clip.new_empty(*size, outputs, dtype=dtype) if keep or not fused else None
    activated = fused.result(clip, (*size, outputs), dtype) if fused else None
    arguments: dict[str, Any] = {
        "past": clip if past is None else stored(past),
        "x_scale": scale_of(x),
        "weight_scales": scale_of(weight),
        "bias": bias,
        "residual": bias if residual is None else residual,
        "norm_scale": fused.scale if fused else bias,
        "normed_scale": activated.scale if isinstance(activated, Fp8) else bias,
        "out": bias if out is None else out,
        "normed": bias if activated is None else stored(activated),
        "FRAMES": size[0],
        "HEIGHT": clip.shape[1],
        "WIDTH": clip.shape[2],
        "INPUTS": clip.shape[3],
        "OUTPUTS": outputs,
        "TAPS_IN_TIME": taps[0],
        "TAPS": taps[1],
        **dict(zip(("MISSING", "TIME_STRIDE", "STRIDE"), geometry, strict=True)),
        "PAST": past is not None,
        "SCALED": isinstance(weight, Fp8),
        "ADD": residual is not None,
        "KEEP": out is not None,
        "NORM": fused is not None,
        "EPSILON": fused.epsilon if fused else 0.0,
        "PACKED": isinstance(activated, Fp8),
    }
    if on_hopper:
        hopper.convolution(clip, weight=kernel, **arguments)
    else:
        _launch(clip, kernel, size, **arguments)
    if following and not fused and out is not None:
        activated = activate(out, following)
    return Layer(out if keep else None, activated)


def _convolve_with_kernel(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    *,
    missing: int = 0,
    time_stride: int = 1,
    stride: int = 1,
    residual: Tensor | None = None,
) -> Tensor:
    geometry = (missing, time_stride, stride)
    out = _layer_with_kernel(x, weight, bias, x.dtype, residual=residual, geometry=geometry).sums
    assert out is not None
    return out


@functools.lru_cache(maxsize=8)
def _tap_rows(
    size: Shape, taps: Shape, missing: int, time_stride: int, stride: int
) -> NDArray[np.int64]:
    """The input pixel's index for each output pixel and tap. Padding has the index `count`."""
    count = size[0] * size[1] * size[2]
    before = taps[1] // 2 if stride == 1 else 0
    border = (before, taps[1] - stride - before)
    padded = np.pad(
        np.arange(count).reshape(size), [(missing, 0), border, border], constant_values=count
    )
    windows = np.lib.stride_tricks.sliding_window_view(padded, taps)
    return windows[::time_stride, ::stride, ::stride].flatten()


@with_kernel(_convolve_with_kernel)
def convolve(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    *,
    missing: int = 0,
    time_stride: int = 1,
    stride: int = 1,
    residual: Tensor | None = None,
) -> Tensor:
    """Convolves (frames, height, width, inputs) with (outputs, frames, height, width, inputs).

    `missing` frames of zeros come before the clip. A frame is padded with zeros on all sides, or
    with `stride` 2 only below and to the right. `inputs` is a multiple of 16.

    Written as a gather and a product because XNNPACK convolves only with constant weights.
    """
    geometry = (_shape(x.shape), _shape(weight.shape[1:]), missing, time_stride, stride)
    rows, matrix = x.float().flatten(0, 2), weight.float().flatten(1)
    if matrix.shape[1] > x.shape[-1]:
        taps = torch.from_numpy(_tap_rows(*geometry)).to(x.device)
        rows = functional.pad(rows, (0, 0, 0, 1))
        at_once = MAX_GATHERED // matrix.shape[1] * (matrix.shape[1] // x.shape[-1])
        parts = [
            functional.linear(rows.index_select(0, some).view(-1, matrix.shape[1]), matrix)
            for some in (torch.split(taps, at_once) if len(taps) > at_once else [taps])
        ]
        y = torch.cat(parts) if len(parts) > 1 else parts[0]
    else:
        y = functional.linear(rows, matrix)
    y = (y + bias).view(*_output_shape(*geometry), -1)
    return (y if residual is None else y + residual).to(x.dtype)


@with_kernel(cast(Callable[..., Layer], _layer_with_kernel))  # it also serves `convolve`
def causal_layer(
    x: Factor,
    weight: Factor,
    bias: Tensor,
    dtype: torch.dtype,
    *,
    past: Factor | None = None,
    residual: Tensor | None = None,
    following: Activation | None = None,
    keep: bool = True,
) -> Layer:
    """Convolves each frame and the two before it, which for the first are `past` or zeros.

    In FP8, `x` and `past` share one scale, and the weight has one for each output channel.
    """
    clip = stored(x) if past is None else torch.cat([stored(past), stored(x)])
    if isinstance(x, Fp8):
        clip = Fp8(clip, x.scale).values()
    kernel = weight.values() if isinstance(weight, Fp8) else weight
    y = convolve(clip, kernel, bias, missing=2 if past is None else 0, residual=residual).to(dtype)
    return Layer(y if keep else None, activate(y, following) if following else None)
