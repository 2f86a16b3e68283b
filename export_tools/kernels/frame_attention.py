"""The VAE's attention: one head over the pixels of each frame, too wide to keep in registers."""

import math

import triton
import triton.language as tl
from torch import Tensor

from export_tools.kernels.attention import add_softmax_block
from export_tools.kernels.launch import ceil_div, launch, power_of_two, with_kernel
from export_tools.kernels.tiles import tile_for


@triton.jit
def frame_attention_kernel(
    projected: tl.tensor,
    out: tl.tensor,
    PIXELS: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_KEYS: tl.constexpr,
    TILE_DEPTH: tl.constexpr,
    SCALE: tl.constexpr,
) -> None:
    # A program computes all scores of its rows and one slice of their output channels.
    frame = projected + tl.program_id(2) * PIXELS * 3 * WIDTH
    rows = tl.program_id(0) * TILE_ROWS + tl.arange(0, TILE_ROWS)[:, None]
    depth = tl.arange(0, TILE_DEPTH)[None, :]
    channels = tl.program_id(1) * TILE_DEPTH + depth
    query_rows = frame + tl.minimum(rows, PIXELS - 1) * 3 * WIDTH

    row_max = tl.full((TILE_ROWS,), float("-inf"), tl.float32)
    row_sum = tl.zeros((TILE_ROWS,), tl.float32)
    total = tl.zeros((TILE_ROWS, TILE_DEPTH), tl.float32)
    for start in range(0, PIXELS, TILE_KEYS):
        keys = start + tl.arange(0, TILE_KEYS)
        key_rows = frame + tl.minimum(keys, PIXELS - 1)[:, None] * 3 * WIDTH + WIDTH
        scores = tl.zeros((TILE_ROWS, TILE_KEYS), tl.float32)
        for channel in range(0, WIDTH, TILE_DEPTH):
            used = channel + depth < WIDTH
            query = tl.load(query_rows + channel + depth, used, 0.0)
            scores = tl.dot(query, tl.load(key_rows + channel + depth, used, 0.0).T, scores)
        scores = tl.where(keys[None, :] < PIXELS, scores, float("-inf"))
        values = tl.load(key_rows + WIDTH + channels, channels < WIDTH, 0.0)
        row_max, row_sum, total = add_softmax_block(row_max, row_sum, total, scores, values, SCALE)
    elements = (tl.program_id(2) * PIXELS + rows) * WIDTH + channels
    tl.store(out + elements, total / row_sum[:, None], (rows < PIXELS) & (channels < WIDTH))


def _frame_attention_with_kernel(projected: Tensor) -> Tensor:
    frames, height, width, triple = projected.shape
    channels = triple // 3
    tile = tile_for("attention.wide")
    depth = min(tile.depth, power_of_two(channels))
    out = projected.new_empty(frames, height, width, channels)
    launch(
        frame_attention_kernel,
        (ceil_div(height * width, tile.rows), ceil_div(channels, depth), frames),
        tile.warps,
        tile.stages,
        projected=projected,
        out=out,
        PIXELS=height * width,
        WIDTH=channels,
        TILE_ROWS=tile.rows,
        TILE_KEYS=tile.columns,
        TILE_DEPTH=depth,
        SCALE=math.log2(math.e) / math.sqrt(channels),
    )
    return out


@with_kernel(_frame_attention_with_kernel)
def frame_attention(projected: Tensor) -> Tensor:
    """`projected` is (frames, height, width, 3 * channels): queries, keys and values."""
    queries, keys, values = projected.float().flatten(1, 2).chunk(3, dim=-1)
    weights: Tensor = (queries @ keys.transpose(1, 2) * queries.shape[-1] ** -0.5).softmax(-1)
    return (weights @ values).view(*projected.shape[:3], -1).to(projected.dtype)
