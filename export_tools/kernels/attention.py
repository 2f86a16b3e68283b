"""Attention in which each query reads one contiguous range of keys, so masked keys are skipped."""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from export_tools.kernels.fp8 import Factor, Fp8, e4m3_codes, pack_under
from export_tools.kernels.hopper import launches as hopper
from export_tools.kernels.launch import Blocks, ceil_div, launch, with_kernel
from export_tools.kernels.tiles import tile_for


class Pattern(NamedTuple):
    """The attention mask, for each of `branches` independent sequences of equal length.

    The queries are a first group of `lead` rows, then groups of `run` rows, and are aligned with
    the last keys. A query attends to the keys from the end of the padding to the end of its own
    group.
    """

    branches: int
    lead: int
    run: int


@triton.jit
def add_softmax_block(
    row_max: tl.tensor,
    row_sum: tl.tensor,
    total: tl.tensor,
    scores: tl.tensor,
    values: tl.tensor,
    SCALE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    # One step of an online softmax in base 2, relative to each row's running maximum.
    new_max = tl.maximum(row_max, tl.max(scores, 1) * SCALE)
    weights = tl.exp2(scores * SCALE - new_max[:, None])
    decay = tl.exp2(row_max - new_max)
    row_sum = row_sum * decay + tl.sum(weights, 1)
    return new_max, row_sum, tl.dot(weights.to(values.dtype), values, total * decay[:, None])


@triton.jit
def attention_kernel(
    queries: tl.tensor_descriptor,
    keys_values: tl.tensor_descriptor,
    padding: tl.tensor,
    gates: tl.tensor,
    out_scale: tl.tensor,
    out: tl.tensor,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    LEAD: tl.constexpr,
    RUN: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    GATE_STRIDE: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_KEYS: tl.constexpr,
    PADDED: tl.constexpr,
    PACKED: tl.constexpr,
    SCALE: tl.constexpr,
) -> None:
    LEAD_TILES: tl.constexpr = (LEAD + TILE_ROWS - 1) // TILE_ROWS
    RUN_TILES: tl.constexpr = (RUN + TILE_ROWS - 1) // TILE_ROWS
    head = tl.program_id(0) % HEADS
    branch = tl.program_id(0) // HEADS
    tile = tl.num_programs(1) - 1 - tl.program_id(1)  # the rows with the most keys start first
    run = (tile - LEAD_TILES + RUN_TILES) // RUN_TILES
    in_run = LEAD + (run - 1) * RUN + (tile - LEAD_TILES) % RUN_TILES * TILE_ROWS
    first = tl.where(tile < LEAD_TILES, tile * TILE_ROWS, in_run)
    stop = tl.where(tile < LEAD_TILES, LEAD, LEAD + run * RUN)

    key_start = branch * KEYS + (tl.load(padding + branch) if PADDED else 0)
    key_stop = branch * KEYS + KEYS - QUERIES + stop
    key_column = head // (HEADS // KEY_HEADS) * WIDTH
    value_column = key_column + KEY_HEADS * WIDTH
    query = queries.load([branch * QUERIES + first, head * WIDTH])

    row_max = tl.full((TILE_ROWS,), float("-inf"), tl.float32)
    row_sum = tl.zeros((TILE_ROWS,), tl.float32)
    total = tl.zeros((TILE_ROWS, WIDTH), tl.float32)
    last = key_stop - 1 - (key_stop - 1 - key_start) % TILE_KEYS  # the only block that needs a mask
    for start in range(key_start, last, TILE_KEYS):
        scores = tl.dot(query, keys_values.load([start, key_column]).T)
        values = keys_values.load([start, value_column])
        row_max, row_sum, total = add_softmax_block(row_max, row_sum, total, scores, values, SCALE)
    scores = tl.dot(query, keys_values.load([last, key_column]).T)
    scores = tl.where(last + tl.arange(0, TILE_KEYS)[None, :] < key_stop, scores, float("-inf"))
    values = keys_values.load([last, value_column])
    row_max, row_sum, total = add_softmax_block(row_max, row_sum, total, scores, values, SCALE)

    rows = first + tl.arange(0, TILE_ROWS)
    inside = rows < stop
    rows += branch * QUERIES
    factor = 1.0 / row_sum
    if GATE_STRIDE > 0:
        logits = gates + rows * GATE_STRIDE + head
        factor *= tl.sigmoid(tl.load(logits, inside, 0.0).to(tl.float32))
    elements = rows[:, None] * (HEADS * WIDTH) + head * WIDTH + tl.arange(0, WIDTH)[None, :]
    if PACKED:
        factor /= tl.load(out_scale)
        tl.store(out + elements, e4m3_codes(total * factor[:, None]), inside[:, None])
    else:
        tl.store(out + elements, total * factor[:, None], inside[:, None])


def _attention_with_kernel(
    queries: Tensor,
    keys_values: Tensor,
    pattern: Pattern,
    width: int,
    *,
    padding: Tensor | None = None,
    gates: Tensor | None = None,
    code_scale: Tensor | None = None,
) -> Factor:
    branches, lead, run = pattern
    length, heads = len(queries) // branches, queries.shape[1] // width
    out = queries.new_empty(queries.shape, dtype=None if code_scale is None else torch.uint8)
    arguments: dict[str, Any] = {
        "padding": queries if padding is None else padding,
        "gates": queries if gates is None else gates,
        "out_scale": queries if code_scale is None else code_scale,
        "out": out,
        "QUERIES": length,
        "KEYS": len(keys_values) // branches,
        "LEAD": lead,
        "RUN": run,
        "HEADS": heads,
        "KEY_HEADS": keys_values.shape[1] // (2 * width),
        "GATE_STRIDE": 0 if gates is None else gates.shape[1],
        "PADDED": padding is not None,
        "PACKED": code_scale is not None,
        "SCALE": math.log2(math.e) / math.sqrt(width),
    }
    if hopper.supports_attention(queries, length, width):
        hopper.attention(queries, keys_values, **arguments)
    else:
        tile = tile_for("attention.few" if length <= 32 else "attention")
        tiles = ceil_div(lead, tile.rows) + (length - lead) // run * ceil_div(run, tile.rows)
        launch(
            attention_kernel,
            (branches * heads, tiles),
            tile.warps,
            tile.stages,
            queries=Blocks(queries, (tile.rows, width)),
            keys_values=Blocks(keys_values, (tile.columns, width)),
            WIDTH=width,
            TILE_ROWS=tile.rows,
            TILE_KEYS=tile.columns,
            **arguments,
        )
    return out if code_scale is None else Fp8(out, code_scale)


@with_kernel(_attention_with_kernel)
def attention(
    queries: Tensor,
    keys_values: Tensor,
    pattern: Pattern,
    width: int,
    *,
    padding: Tensor | None = None,
    gates: Tensor | None = None,
    code_scale: Tensor | None = None,
) -> Factor:
    """Grouped-query attention with heads `width` wide. A row of `keys_values` is keys, then values.

    `padding` counts the unused keys at the start of each branch. A row of `gates` starts with one
    logit per head, whose sigmoid scales the result. With a `code_scale`, the result is FP8 with
    that scale.
    """
    branches, lead, run = pattern
    heads, key_heads = queries.shape[1] // width, keys_values.shape[1] // (2 * width)
    grouped = queries.float().view(branches, -1, key_heads, heads // key_heads * width)
    grouped = grouped.transpose(1, 2) * width**-0.5
    by_head = keys_values.float().view(branches, -1, 2 * key_heads, width).transpose(1, 2)
    keys, values = by_head.chunk(2, dim=1)
    length, key_count = grouped.shape[2], keys.shape[2]
    if padding is not None:
        unused = torch.arange(key_count, device=queries.device) < padding[:branches, None]
        bias = unused.float().view(branches, 1, 1, -1) * -1e30

    results, start = [], 0
    for stop in range(lead or run, length + 1, run):
        visible = key_count - length + stop
        rows = grouped[:, :, start:stop].reshape(branches, key_heads, -1, width)
        scores = rows @ keys[:, :, :visible].transpose(2, 3)
        if padding is not None:
            scores = scores + bias[..., :visible]
        result = scores.softmax(-1) @ values[:, :, :visible]
        results.append(result.view(branches, key_heads, stop - start, -1))
        start = stop
    out = torch.cat(results, dim=2).transpose(1, 2).reshape(len(queries), heads, width)
    if gates is not None:
        out = out * gates[:, :heads, None].float().sigmoid()
    out = out.reshape(queries.shape)
    return out.to(queries.dtype) if code_scale is None else pack_under(out, code_scale)
