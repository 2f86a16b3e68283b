"""The mixture of experts: route, two grouped products, and the gated sum into the residual."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from export_tools.kernels.launch import ceil_div, launch, power_of_two, with_kernel
from export_tools.kernels.linear import linear, matmul
from export_tools.kernels.narrow_experts import NarrowExperts, apply_all, apply_chosen
from export_tools.kernels.routing import route, route_into_tiles
from export_tools.kernels.tiles import tile_for

COLUMNS_PER_PROGRAM = 1024


class Experts(NamedTuple):
    """One layer's weights. The shared expert is the last of `up` and `down`.

    With `narrow` routed experts, it is the only one there.
    """

    router: Tensor  # (routed, width)
    bias: Tensor  # (routed,) float32
    up: Tensor  # (routed + 1, 2 * hidden, width); rows alternate gate and value
    down: Tensor  # (routed + 1, width, hidden)
    narrow: NarrowExperts | None = None


@triton.jit
def scatter_kernel(
    x: tl.tensor,
    rows: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    CHOSEN: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    token = tl.program_id(0)
    columns = tl.program_id(1) * STEP + tl.arange(0, STEP)
    inside = columns < WIDTH
    values = tl.load(x + token * WIDTH + columns, inside)
    tl.store(out + token * WIDTH + columns, values, inside)
    for slot in tl.static_range(CHOSEN):
        tl.store(out + tl.load(rows + token * CHOSEN + slot) * WIDTH + columns, values, inside)


@triton.jit
def gate_add_kernel(
    residual: tl.tensor,
    results: tl.tensor,
    shared_results: tl.tensor,
    rows: tl.tensor,
    gates: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    CHOSEN: tl.constexpr,
    GAIN: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    token = tl.program_id(0)
    columns = tl.program_id(1) * STEP + tl.arange(0, STEP)
    inside = columns < WIDTH
    routed = tl.zeros((STEP,), tl.float32)
    for lane in tl.static_range(4):
        partial = tl.zeros((STEP,), tl.float32)
        for slot in tl.static_range(lane, CHOSEN, 4):
            row = tl.load(rows + token * CHOSEN + slot)
            gate = tl.load(gates + token * CHOSEN + slot).to(tl.float32) * GAIN
            # With 16-bit values and a gain such as 2.5 the product is exact: fusing changes no bit.
            partial += tl.load(results + row * WIDTH + columns, inside).to(tl.float32) * gate
        routed += partial
    cells = token * WIDTH + columns
    shared = tl.load(shared_results + cells, inside)
    branch = (routed.to(shared.dtype).to(tl.float32) + shared.to(tl.float32)).to(shared.dtype)
    total = tl.load(residual + cells, inside).to(tl.float32) + branch.to(tl.float32)
    tl.store(out + cells, total, inside)


def _per_token(x: Tensor) -> tuple[tuple[int, int], dict[str, int]]:
    step = min(COLUMNS_PER_PROGRAM, power_of_two(x.shape[1]))
    return (len(x), ceil_div(x.shape[1], step)), {"WIDTH": x.shape[1], "STEP": step}


def _gate_add_with_kernel(
    residual: Tensor,
    results: Tensor,
    rows: Tensor,
    gates: Tensor,
    gain: float,
    shared: Tensor | None = None,
) -> Tensor:
    out = residual.new_empty(residual.shape)
    grid, sizes = _per_token(residual)
    launch(
        gate_add_kernel,
        grid,
        warps=4,
        stages=1,
        residual=residual,
        results=results,
        shared_results=results if shared is None else shared,
        rows=rows,
        gates=gates,
        out=out,
        CHOSEN=rows.shape[1],
        GAIN=gain,
        **sizes,
    )
    return out


@with_kernel(_gate_add_with_kernel)
def gate_add(
    residual: Tensor,
    results: Tensor,
    rows: Tensor,
    gates: Tensor,
    gain: float,
    shared: Tensor | None = None,
) -> Tensor:
    """The residual, plus the shared expert, plus `gain` times the gated sum of the chosen experts.

    `rows` names each token's rows of `results`. The shared expert's are `shared`, or else the first
    of `results`. The sum runs in four interleaved parts and is rounded three times, as LeRobot's.
    """
    picked = results.index_select(0, rows.flatten().long()).view(*rows.shape, -1)
    terms = (picked.float() * (gates.float() * gain)[..., None]).unbind(1)
    parts = [sum(terms[lane + 4 :: 4], terms[lane]) for lane in range(min(4, len(terms)))]
    routed = sum(parts[1:], parts[0]).to(residual.dtype)
    return residual + (routed + (results[: len(residual)] if shared is None else shared))


def _shared_alone(x: Tensor, experts: Experts) -> Tensor:
    return linear(linear(x, experts.up.flatten(0, 1), gate="silu"), experts.down.flatten(0, 1))


def _mix_with_kernels(
    residual: Tensor, x: Tensor, experts: Experts, chosen: int, gain: float
) -> Tensor:
    if experts.narrow is not None:
        tile_rows = experts.narrow.tiles()[0].rows
        routes = route_into_tiles(x, experts.router, experts.bias, chosen, tile_rows, shared=False)
        shared = _shared_alone(x, experts)
        results = apply_chosen(x, experts.narrow, routes)
        return gate_add(residual, results, routes.rows, routes.gates, gain, shared)

    up, down = tile_for("experts.up"), tile_for("experts.down")
    routes = route_into_tiles(x, experts.router, experts.bias, chosen, up.rows)
    # Copying the rows into tile order costs less than gathering them inside the product. The rest
    # of a tile stays unwritten; what comes of it is never read.
    in_order = x.new_empty((len(routes.tile_experts) - 1) * up.rows, x.shape[1])
    grid, sizes = _per_token(x)
    launch(scatter_kernel, grid, 4, 1, x=x, rows=routes.rows, out=in_order, CHOSEN=chosen, **sizes)
    hidden = matmul(in_order, experts.up, up, gate="silu", tile_experts=routes.tile_experts)
    results = matmul(hidden, experts.down, down, tile_experts=routes.tile_experts)
    return gate_add(residual, results, routes.rows, routes.gates, gain)


@with_kernel(_mix_with_kernels)
def mix_experts(residual: Tensor, x: Tensor, experts: Experts, chosen: int, gain: float) -> Tensor:
    """`residual` plus the mixture's answer to `x`.

    Every expert is applied to every token, which keeps shapes fixed. The kernels compute only
    the chosen ones.
    """
    tokens, count = len(x), len(experts.up)
    picks, gates = route(x, experts.router, experts.bias, chosen)
    if experts.narrow is not None:
        rows = picks * tokens + torch.arange(tokens, device=x.device)[:, None]
        results = apply_all(x, experts.narrow).flatten(0, 1)
        return gate_add(residual, results, rows, gates, gain, _shared_alone(x, experts))

    hidden = linear(x, experts.up.flatten(0, 1), gate="silu").view(tokens, count, -1)
    results = hidden.transpose(0, 1).float() @ experts.down.float().transpose(1, 2)
    shared_first = torch.cat([results[-1:], results[:-1]]).flatten(0, 1).to(x.dtype)
    rows = (picks + 1) * tokens + torch.arange(tokens, device=x.device)[:, None]
    return gate_add(residual, shared_first, rows, gates, gain)
