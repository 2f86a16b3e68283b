"""Causal 3D convolution on channels-last video, as a matrix product that gathers its own rows."""

import functools

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from export_tools.kernels.launch import (
    Blocks,
    ceil_div,
    current_chip,
    launch,
    power_of_two,
    with_kernel,
)
from export_tools.kernels.tiles import tile_for

type Shape = tuple[int, int, int]  # frames, height, width


@triton.jit
def _store_channels(
    total: tl.tensor,
    first: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    pixels: tl.tensor,
    inside: tl.tensor,
    OUTPUTS: tl.constexpr,
    ADD: tl.constexpr,
) -> None:
    channels = first + tl.arange(0, total.shape[1])[None, :]
    cells = pixels[:, None] * OUTPUTS + channels
    mask = inside[:, None] & (channels < OUTPUTS)
    total += tl.load(bias + channels, channels < OUTPUTS, 0.0)
    if ADD:
        total += tl.load(residual + cells, mask, 0.0).to(tl.float32)
    tl.store(out + cells, total, mask)


@triton.jit
def convolution_kernel(
    x: tl.tensor,
    weight: tl.tensor_descriptor,
    extra_weight: tl.tensor_descriptor,
    bias: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    TAPS_IN_TIME: tl.constexpr,
    TAPS: tl.constexpr,
    TIME_STRIDE: tl.constexpr,
    STRIDE: tl.constexpr,
    MISSING: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
    EXTRA_COLUMNS: tl.constexpr,
    TILE_DEPTH: tl.constexpr,
    ADD: tl.constexpr,
) -> None:
    OUT_HEIGHT: tl.constexpr = HEIGHT // STRIDE
    OUT_WIDTH: tl.constexpr = WIDTH // STRIDE
    BORDER: tl.constexpr = TAPS // 2 if STRIDE == 1 else 0
    SUMMED_A_FRAME: tl.constexpr = TAPS * TAPS * INPUTS
    column = tl.program_id(0) * (TILE_COLUMNS + EXTRA_COLUMNS)
    frame = tl.num_programs(2) - 1 - tl.program_id(2)  # the short first frames finish the launch
    first_frame = frame * TIME_STRIDE - MISSING
    cells = tl.program_id(1) * TILE_ROWS + tl.arange(0, TILE_ROWS)
    ys = (cells // OUT_WIDTH * STRIDE - BORDER)[:, None]
    xs = (cells % OUT_WIDTH * STRIDE - BORDER)[:, None]
    corner = x + ((first_frame * HEIGHT + ys) * WIDTH + xs) * INPUTS

    total = tl.zeros((TILE_ROWS, TILE_COLUMNS), tl.float32)
    if EXTRA_COLUMNS > 0:
        extra = tl.zeros((TILE_ROWS, EXTRA_COLUMNS), tl.float32)
    # Frames before the clip are zeros: their taps are skipped.
    first_step = tl.maximum(-first_frame, 0) * SUMMED_A_FRAME // TILE_DEPTH
    for step in range(first_step, (TAPS_IN_TIME * SUMMED_A_FRAME + TILE_DEPTH - 1) // TILE_DEPTH):
        start = step * TILE_DEPTH
        summed = start + tl.arange(0, TILE_DEPTH)[None, :]
        # A step stays within one tap if the channels divide evenly, and else it spans several.
        tap = (start if INPUTS % TILE_DEPTH == 0 else summed) // INPUTS
        dt, dy, dx = tap // (TAPS * TAPS), tap // TAPS % TAPS, tap % TAPS
        # As unsigned numbers, places above and left of the frame are beyond it too.
        seen = ((ys + dy).to(tl.uint32) < HEIGHT) & ((xs + dx).to(tl.uint32) < WIDTH)
        if INPUTS % TILE_DEPTH != 0:
            seen &= (first_frame + dt >= 0) & (dt < TAPS_IN_TIME)
        offset = ((dt * HEIGHT + dy) * WIDTH + dx - tap) * INPUTS + summed
        block = tl.load(corner + offset, seen, 0.0)
        total = tl.dot(block, weight.load([column, start]).T, total)
        if EXTRA_COLUMNS > 0:
            extra = tl.dot(block, extra_weight.load([column + TILE_COLUMNS, start]).T, extra)

    pixels = frame * OUT_HEIGHT * OUT_WIDTH + cells
    inside = cells < OUT_HEIGHT * OUT_WIDTH
    _store_channels(total, column, bias, residual, out, pixels, inside, OUTPUTS, ADD)
    if EXTRA_COLUMNS > 0:
        column += TILE_COLUMNS
        _store_channels(extra, column, bias, residual, out, pixels, inside, OUTPUTS, ADD)


def _output_shape(size: Shape, taps: Shape, missing: int, time_stride: int, stride: int) -> Shape:
    return (size[0] + missing - taps[0]) // time_stride + 1, size[1] // stride, size[2] // stride


def _shape(sizes: torch.Size) -> Shape:
    return sizes[0], sizes[1], sizes[2]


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
    outputs, inputs = len(weight), weight.shape[-1]
    taps = _shape(weight.shape[1:])
    frames, height, width = _output_shape(_shape(x.shape), taps, missing, time_stride, stride)
    tile = tile_for("convolution")
    tiles = frames * ceil_div(height * width, tile.rows) * ceil_div(outputs, tile.columns)
    if tiles < 2 * current_chip().multiprocessors:
        tile = tile_for("convolution.short")
    # Block shapes are powers of two, so 160 channels are computed as 128 and 32.
    span = min(tile.columns, power_of_two(outputs))
    columns = 1 << (span.bit_length() - 1)
    extra = span - columns
    depth = min(tile.depth, power_of_two(weight[0].numel()))
    # With 16 channels and as many stages as steps, Triton 3.6 gives wrong sums on Hopper.
    stages = max(1, min(tile.stages, ceil_div(weight[0].numel(), depth) - 1))
    matrix = weight.view(outputs, -1)
    out = x.new_empty(frames, height, width, outputs)
    launch(
        convolution_kernel,
        (ceil_div(outputs, span), ceil_div(height * width, tile.rows), frames),
        tile.warps,
        stages,
        x=x,
        weight=Blocks(matrix, (columns, depth)),
        extra_weight=Blocks(matrix, (extra or columns, depth)),
        bias=bias,
        residual=x if residual is None else residual,
        out=out,
        HEIGHT=x.shape[1],
        WIDTH=x.shape[2],
        INPUTS=inputs,
        OUTPUTS=outputs,
        TAPS_IN_TIME=taps[0],
        TAPS=taps[1],
        TIME_STRIDE=time_stride,
        STRIDE=stride,
        MISSING=missing,
        TILE_ROWS=tile.rows,
        TILE_COLUMNS=columns,
        EXTRA_COLUMNS=extra,
        TILE_DEPTH=depth,
        ADD=residual is not None,
    )
    return out


@functools.lru_cache(maxsize=8)
def _tap_rows(
    size: Shape, taps: Shape, missing: int, time_stride: int, stride: int
) -> NDArray[np.int64]:
    """For each output pixel and tap, the pixel it reads; one past the last stands for a zero."""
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

    `missing` frames of zeros come before the clip. In space the frame is padded with zeros all
    round, or with `stride` 2 below and to the right. `inputs` is a multiple of 16.

    Written as a gather and a product because XNNPACK convolves only with constant weights.
    """
    geometry = (_shape(x.shape), _shape(weight.shape[1:]), missing, time_stride, stride)
    rows = x.float().flatten(0, 2)
    if weight[0].numel() > x.shape[-1]:
        taps = torch.from_numpy(_tap_rows(*geometry)).to(x.device)
        rows = functional.pad(rows, (0, 0, 0, 1)).index_select(0, taps)
    y = functional.linear(rows.view(-1, weight[0].numel()), weight.float().flatten(1)) + bias
    y = y.view(*_output_shape(*geometry), -1)
    return (y if residual is None else y + residual).to(x.dtype)
