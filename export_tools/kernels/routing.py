"""Choosing each token's experts, and sorting the choices into row tiles of one expert each."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from export_tools.kernels.launch import Blocks, ceil_div, launch, power_of_two
from export_tools.kernels.tiles import tile_for

TOKENS_PER_PLACEMENT = 16


def route(x: Tensor, router: Tensor, bias: Tensor, chosen: int) -> tuple[Tensor, Tensor]:
    """Each token's `chosen` experts, best first, and their gates, which sum to one.

    The bias decides which experts are chosen, but not their gates.
    """
    scores = functional.linear(x.float(), router.float()).sigmoid()
    experts = (scores + bias).topk(chosen, dim=-1).indices
    gates = scores.gather(1, experts)
    return experts, (gates / gates.sum(-1, keepdim=True)).to(x.dtype)


@triton.jit
def route_kernel(
    x: tl.tensor_descriptor,
    router: tl.tensor_descriptor,
    bias: tl.tensor,
    counts: tl.tensor,
    assignments: tl.tensor,
    gates: tl.tensor,
    TOKENS: tl.constexpr,
    WIDTH: tl.constexpr,
    EXPERTS: tl.constexpr,
    CHOSEN: tl.constexpr,
    LANES: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_DEPTH: tl.constexpr,
) -> None:
    first = tl.program_id(0) * TILE_ROWS
    tokens = first + tl.arange(0, TILE_ROWS)[:, None]
    experts = tl.arange(0, LANES)
    logits = tl.zeros((TILE_ROWS, LANES), tl.float32)
    for start in range(0, WIDTH, TILE_DEPTH):
        logits = tl.dot(x.load([first, start]), router.load([0, start]).T, logits)
    scores = tl.sigmoid(logits)

    remaining = scores + tl.load(bias + experts, experts < EXPERTS, float("-inf"))[None, :]
    # A NaN never equals the maximum, which would leave the token's assignments unwritten.
    remaining = tl.where(
        scores == scores, remaining, tl.where(experts < EXPERTS, 0.0, -1.0)[None, :]
    )
    slots = tl.full((TILE_ROWS, LANES), -1, tl.int32)
    for slot in tl.static_range(CHOSEN):
        best = remaining == tl.max(remaining, 1, keep_dims=True)
        best = experts[None, :] == tl.min(
            tl.where(best, experts[None, :], LANES), 1, keep_dims=True
        )
        slots = tl.where(best, slot, slots)
        remaining = tl.where(best, float("-inf"), remaining)
    taken = (slots >= 0) & (tokens < TOKENS)

    # An assignment is `index among the expert's tokens * LANES + expert`. The indices vary from run
    # to run, which changes no result, because rows are multiplied independently.
    ones = taken.to(tl.int32)
    queued = tl.atomic_add(counts + experts, tl.sum(ones, 0), sem="relaxed")
    places = queued[None, :] + tl.cumsum(ones, 0) - 1
    tl.store(assignments + tokens * CHOSEN + slots, places * LANES + experts[None, :], taken)
    share = scores / tl.sum(tl.where(slots >= 0, scores, 0.0), 1, keep_dims=True)
    tl.store(gates + tokens * CHOSEN + slots, share, taken)


@triton.jit
def place_kernel(
    counts: tl.tensor,
    assignments: tl.tensor,
    rows: tl.tensor,
    sources: tl.tensor,
    tile_experts: tl.tensor,
    loads: tl.tensor,
    TOKENS: tl.constexpr,
    EXPERTS: tl.constexpr,
    CHOSEN: tl.constexpr,
    LANES: tl.constexpr,
    TILES: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    SHARED_TILES: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    # The shared expert takes the first tiles, with the tokens in order. Each routed expert then
    # starts on a tile of its own.
    experts = tl.arange(0, LANES)
    tiles = (tl.load(counts + experts) + TILE_ROWS - 1) // TILE_ROWS
    tile_ends = SHARED_TILES + tl.cumsum(tiles, 0)
    items = tl.program_id(0) * STEP + tl.arange(0, STEP)

    owners = tl.sum((tile_ends[None, :] <= items[:, None]).to(tl.int32), 1)
    owners = tl.where(items < SHARED_TILES, EXPERTS, owners)
    tl.store(tile_experts + 1 + items, owners, items < TILES)
    if tl.program_id(0) == 0:
        tl.store(tile_experts, tl.max(tile_ends, 0))
        tl.store(loads + tl.arange(0, 2), tl.arange(0, 2) * (TOKENS if SHARED_TILES > 0 else 0))
        tl.store(loads + 2 + experts, tl.load(counts + experts), experts < EXPERTS)

    starts = (tile_ends - tiles)[None, :] * TILE_ROWS
    inside = items < TOKENS
    if SHARED_TILES > 0:
        tl.store(sources + items, items, inside)
    for slot in tl.static_range(CHOSEN):
        assignment = tl.load(assignments + items * CHOSEN + slot, inside, 0)
        start = tl.sum(tl.where(experts[None, :] == assignment[:, None] % LANES, starts, 0), 1)
        tl.store(rows + items * CHOSEN + slot, start + assignment // LANES, inside)
        tl.store(sources + start + assignment // LANES, items, inside)


@triton.jit
def token_at(
    sources: tl.tensor, rows: tl.tensor, TOKENS: tl.constexpr, GATHER: tl.constexpr
) -> tl.tensor:
    # `sources` is uninitialised for the padding rows of an expert's last tile. They are clamped to
    # a valid token, and their results are never read.
    if GATHER:
        rows = tl.maximum(tl.load(sources + rows), 0)
    return tl.minimum(rows, TOKENS - 1)


class Routes(NamedTuple):
    gates: Tensor  # (tokens, chosen)
    rows: Tensor  # (tokens, chosen): the row at which each choice is computed
    tile_experts: Tensor  # the number of tiles in use, then the expert of each
    sources: Tensor  # for each row, its token
    loads: Tensor  # a zeroed counter, then the token count of the shared and each routed expert
    tile_rows: int

    @property
    def capacity(self) -> int:
        return len(self.sources)


def route_into_tiles(
    x: Tensor, router: Tensor, bias: Tensor, chosen: int, tile_rows: int, shared: bool = True
) -> Routes:
    """`route` as kernels. Buffers are sized for the worst case, so the host never synchronises.

    With `shared`, the first tiles are kept for the shared expert.
    """
    tokens, width = x.shape
    experts, lanes = len(router), power_of_two(len(router))
    tile = tile_for("router")
    depth = min(tile.depth, power_of_two(width))
    counts = x.new_zeros(lanes, dtype=torch.int32)
    assignments = x.new_empty(tokens, chosen, dtype=torch.int32)
    gates = x.new_empty(tokens, chosen)
    sizes = {"TOKENS": tokens, "EXPERTS": experts, "CHOSEN": chosen, "LANES": lanes}
    launch(
        route_kernel,
        (ceil_div(tokens, tile.rows),),
        tile.warps,
        tile.stages,
        x=Blocks(x, (tile.rows, depth)),
        router=Blocks(router, (lanes, depth)),
        bias=bias,
        counts=counts,
        assignments=assignments,
        gates=gates,
        **sizes,
        WIDTH=width,
        TILE_ROWS=tile.rows,
        TILE_DEPTH=depth,
    )

    shared_tiles = ceil_div(tokens, tile_rows) if shared else 0
    tiles = shared_tiles + (tokens * chosen + experts * (tile_rows - 1)) // tile_rows
    rows = assignments.new_empty(assignments.shape)
    tile_experts, sources = rows.new_empty(1 + tiles), rows.new_empty(tiles * tile_rows)
    loads = assignments.new_empty(2 + experts)
    launch(
        place_kernel,
        (ceil_div(max(tokens, tiles), TOKENS_PER_PLACEMENT),),
        warps=4,
        stages=1,
        counts=counts,
        assignments=assignments,
        rows=rows,
        sources=sources,
        tile_experts=tile_experts,
        loads=loads,
        **sizes,
        TILES=tiles,
        TILE_ROWS=tile_rows,
        SHARED_TILES=shared_tiles,
        STEP=TOKENS_PER_PLACEMENT,
    )
    return Routes(gates, rows, tile_experts, sources, loads, tile_rows)
