"""The mixture of experts: route, two grouped products, and the gated sum into the residual."""

import math
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from export_tools.kernels import mxfp8
from export_tools.kernels.block_scaled import has_block_scaled_cores
from export_tools.kernels.combine import Product, combine, gate_add
from export_tools.kernels.expert_inputs import expert_inputs
from export_tools.kernels.fp8 import Factor, Fp8, stored
from export_tools.kernels.hopper import launches as hopper
from export_tools.kernels.launch import ceil_div, with_kernel
from export_tools.kernels.linear import linear, matmul
from export_tools.kernels.norm import Norm, enter_block, norm
from export_tools.kernels.quantized_experts import QuantizedExperts, apply_all, apply_chosen
from export_tools.kernels.routing import Routes, route, route_into_tiles
from export_tools.kernels.tiles import Part, tile_for

# A mixture has nine rows of results per token, which set a chunk's peak memory. Larger results than
# this are computed in parts of their columns, one after another.
MAX_RESULT_BYTES = 384 << 20
NARROWEST_PART = 64  # columns


class Experts(NamedTuple):
    """One layer's weights. The shared expert is the last of `up` and `down`.

    With `quantized` routed experts, `up` and `down` hold only the shared expert, possibly in FP8.
    """

    router: Tensor  # (routed, width)
    bias: Tensor  # (routed,) float32
    up: Factor  # (routed + 1, 2 * hidden, width); rows alternate gate and value
    down: Factor  # (routed + 1, width, hidden)
    quantized: QuantizedExperts | None = None

    @property
    def packs_results(self) -> bool:
        """With 4-bit products, MXFP8 results add little error and save 10% of memory traffic."""
        routed = self.quantized
        return isinstance(self.up, Fp8) and routed is not None and not isinstance(routed.down, Fp8)


def _shared_expert(x: Factor, experts: Experts, dtype: torch.dtype) -> Tensor:
    def only(stack: Factor) -> Factor:
        if isinstance(stack, Fp8):
            return Fp8(stack.codes.flatten(0, 1), stack.scale.flatten(0, 1))
        return stack.flatten(0, 1)

    return linear(linear(x, only(experts.up), gate="silu", dtype=dtype), only(experts.down))


def _parts(x: Tensor, routes: Routes) -> int:
    size = routes.capacity * x.shape[1] * x.element_size()
    wanted = 1 << (ceil_div(size, MAX_RESULT_BYTES) - 1).bit_length()
    return math.gcd(wanted, max(1, x.shape[1] // NARROWEST_PART))


def _tile_rows(experts: Experts, dtype: torch.dtype) -> int:
    quantized = experts.quantized
    matrices = quantized or (experts.up, experts.down)
    if all(
        isinstance(m, Tensor | Fp8) and hopper.supports_experts(stored(m), dtype) for m in matrices
    ):
        return hopper.EXPERT_ALIGNMENT
    return (quantized.tiles()[0] if quantized else tile_for("experts.up")).rows


def _mix(
    residual: Tensor,
    x: Tensor,
    before: Norm | None,
    experts: Experts,
    chosen: int,
    gain: float,
    following: Norm | None,
) -> tuple[Tensor, Factor | None]:
    quantized, dtype = experts.quantized, x.dtype
    routed_fp8 = quantized is not None and isinstance(quantized.up, Fp8)
    nvfp4 = quantized is not None and not routed_fp8 and has_block_scaled_cores()
    inputs = expert_inputs(x, before, routed_fp8 or isinstance(experts.up, Fp8), nvfp4)
    tile_rows = _tile_rows(experts, dtype)
    routes = route_into_tiles(
        inputs.rows, experts.router, experts.bias, chosen, tile_rows, not quantized
    )
    parts, shared = _parts(x, routes), None
    products: list[Product]
    if quantized is not None:
        tokens = inputs.fp8 if inputs.fp8 and isinstance(experts.up, Fp8) else inputs.rows
        shared = _shared_expert(tokens, experts, dtype)
        products = apply_chosen(inputs, quantized, routes, parts, experts.packs_results)
    else:
        up, down = tile_for("experts.up"), tile_for("experts.down")
        hidden = matmul(inputs.rows, experts.up, up, dtype, gate="silu", routes=routes, gather=True)
        second = partial(matmul, hidden, experts.down, down, dtype, routes=routes)
        products = [partial(second, part=Part(number, parts)) for number in range(parts)]
    return combine(residual, products, routes.rows, routes.gates, gain, shared, following)


def _mix_with_kernels(
    residual: Tensor, x: Tensor, experts: Experts, chosen: int, gain: float
) -> Tensor:
    return _mix(residual, x, None, experts, chosen, gain, None)[0]


@with_kernel(_mix_with_kernels)
def mix_experts(residual: Tensor, x: Tensor, experts: Experts, chosen: int, gain: float) -> Tensor:
    """`residual` plus the mixture's output for `x`.

    Every expert is applied to every token, which keeps shapes fixed. The kernels compute only
    the chosen ones.
    """
    tokens = len(x)
    picks, gates = route(x, experts.router, experts.bias, chosen)
    if experts.quantized is not None:
        rows = picks * tokens + torch.arange(tokens, device=x.device)[:, None]
        results = apply_all(x, experts.quantized).flatten(0, 1)
        if experts.packs_results:
            results = mxfp8.round_blocks(results)
        return gate_add(residual, results, rows, gates, gain, _shared_expert(x, experts, x.dtype))

    up, down = stored(experts.up), stored(experts.down)
    hidden = linear(x, up.flatten(0, 1), gate="silu").view(tokens, len(up), -1)
    results = hidden.transpose(0, 1).float() @ down.float().transpose(1, 2)
    shared_first = torch.cat([results[-1:], results[:-1]]).flatten(0, 1).to(x.dtype)
    rows = (picks + 1) * tokens + torch.arange(tokens, device=x.device)[:, None]
    return gate_add(residual, shared_first, rows, gates, gain)


def _between_norms_with_kernels(
    x: Tensor, before: Norm, experts: Experts, chosen: int, gain: float, following: Norm | None
) -> tuple[Tensor, Factor | None]:
    return _mix(x, x, before, experts, chosen, gain, following)


@with_kernel(_between_norms_with_kernels)
def mix_between_norms(
    x: Tensor, before: Norm, experts: Experts, chosen: int, gain: float, following: Norm | None
) -> tuple[Tensor, Factor | None]:
    """`x + mixture(norm(x))`, then `enter_block` with the `following` block's norm, if any."""
    x = mix_experts(x, norm(x, before.scale, before.epsilon), experts, chosen, gain)
    return enter_block(x, following) if following else (x, None)
