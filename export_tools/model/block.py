"""The transformer block that the encoder and the decoder share."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from export_tools.common.options import Format
from export_tools.kernels.attention import Pattern, attention
from export_tools.kernels.experts import Experts, mix_between_norms
from export_tools.kernels.fp8 import LARGEST, Factor, Fp8
from export_tools.kernels.heads import Heads, project_heads
from export_tools.kernels.linear import linear
from export_tools.kernels.norm import Norm, enter_block
from export_tools.kernels.quantized_experts import QuantizedExperts
from export_tools.model.sizes import Read, Sizes, Weights, interleave
from export_tools.quantization.quantize import (
    dense_weights,
    expert_format,
    matrix,
    quantize_experts,
)

EPSILON = 1e-6
HEADROOM = 1.15  # margin over a product's bound, for rounding both operands to FP8


def input_norm(weights: Weights, modulation: tuple[Tensor, Tensor] | None = None) -> Norm:
    """The norm, and modulation if any, that this block applies before `attend`."""
    packed = isinstance(matrix(weights, "attention_in"), Fp8)
    return Norm(weights["attention_scale"], EPSILON, modulation, packed)


def attend(
    sizes: Sizes,
    weights: Weights,
    normed: Factor | None,
    angles: Tensor,
    pattern: Pattern,
    padding: Tensor | None = None,
    earlier: Tensor | None = None,
) -> tuple[Factor, Tensor]:
    """Self-attention up to its output projection. Also returns the keys and values it read.

    `earlier` is (branches, tokens, keys and values) of the tokens that come before these.
    """
    assert normed is not None
    scales = (weights["query_scale"], weights["key_scale"])
    heads = Heads(sizes.heads, sizes.key_heads, *scales, EPSILON)
    queries, keys_values, gates = project_heads(
        normed, matrix(weights, "attention_in"), angles, heads, sizes.dtype
    )
    assert queries is not None
    if earlier is not None:
        keys_values = continue_branches(earlier, keys_values)
    attended = attention(
        queries,
        keys_values,
        pattern,
        sizes.head_width,
        padding=padding,
        gates=gates,
        code_scale=weights.get("attended_scale"),
    )
    return attended, keys_values


def continue_branches(earlier: Tensor, rows: Tensor) -> Tensor:
    """Puts each branch of (branches, tokens, width) before that branch's share of `rows`."""
    return torch.cat([earlier, rows.view(len(earlier), -1, rows.shape[1])], dim=1).flatten(0, 1)


def feed_forward(
    sizes: Sizes, weights: Weights, x: Tensor, attended: Factor, following: Norm | None = None
) -> tuple[Tensor, Factor | None]:
    """The rest of the block: both residual branches added to `x`, and the `following` norm."""
    out, up, down = (matrix(weights, name) for name in ("attention_out", "up", "down"))
    x = linear(attended, out, weights["attention_bias"], residual=x, dtype=x.dtype)
    before = Norm(weights["feed_scale"], EPSILON)
    if "router" in weights:
        routed = QuantizedExperts.from_weights(weights)
        experts = Experts(weights["router"], weights["router_bias"], up, down, routed)
        return mix_between_norms(
            x, before, experts, sizes.chosen_experts, sizes.expert_gain, following
        )
    _, normed = enter_block(x, before._replace(packed=isinstance(up, Fp8)))
    x = linear(linear(normed, up, gate="silu", dtype=x.dtype), down, residual=x)
    return enter_block(x, following) if following else (x, None)


def block_weights(
    read: Read,
    sizes: Sizes,
    tower: str,
    index: int,
    dense: bool,
    quantize: Format | None,
    dense_format: Format | None = None,
) -> Weights:
    """Block `index` of `tower`. Norm scales are float32, with the block's depth factor in them."""
    prefix = f"backbone.{tower}.core.blocks.{index}"

    def part(name: str) -> Tensor:
        return read(f"{prefix}.{name}")

    def scale(name: str) -> Tensor:
        return 1 + part(f"{name}.weight").float()

    weights = {
        "attention_scale": scale("ln_in") * part("s").float(),
        "query_scale": scale("mha.q_norm"),
        "key_scale": scale("mha.k_norm"),
        "attention_bias": part("mha.out_proj.bias").float(),
        "feed_scale": scale("ln_out") * part("s").float(),
    }
    inputs = [part(f"mha.in_proj.{name}_weight") for name in "qkv"] + [part("mha.gate_proj.weight")]
    out = part("mha.out_proj.weight")
    if dense_format:
        inputs[2], out = _with_bounded_values(sizes, inputs[2], out, weights["attention_scale"])
        weights["attended_scale"] = out.new_full((1,), HEADROOM / LARGEST)
    # Rows of the projection must start on 16-byte boundaries.
    attention_in = functional.pad(torch.cat(inputs), (0, 0, 0, -sizes.heads % 64))
    matrices = {"attention_in": attention_in, "attention_out": out}
    if dense:
        matrices["up"] = interleave(part("ffn.0.linear.a_weight"), part("ffn.0.linear.b_weight"))
        matrices["down"] = part("ffn.1.weight")
    else:
        for name, stored in (("up", "gate_up"), ("down", "down")):
            routed = f"{prefix}.ffn.routed.{stored}_weight"
            stack, shared = read(routed), part(f"ffn.shared.{stored}")[None]
            if quantize:
                weights |= _routed_weights(name, stack.mT, expert_format(routed, quantize))
            stack = (shared if quantize else torch.cat([stack, shared])).mT
            stack = interleave(*stack.chunk(2, dim=1)) if name == "up" else stack
            if quantize:
                matrices[name] = stack
            else:  # the shared expert runs in the routed experts' product, in their format
                weights[name] = stack.to(sizes.dtype)
        weights["router"] = part("ffn.router.weight").to(sizes.dtype)
        weights["router_bias"] = part("ffn.expert_bias").float()
    if tower == "decoder":
        modulator = f"backbone.decoder.core.modulators.{index}"
        matrices["modulator"] = read(f"{modulator}.weight")
        weights["modulator_bias"] = read(f"{modulator}.bias").float()
    for name, values in matrices.items():
        weights |= dense_weights(name, values, sizes.dtype, dense_format)
    return weights


def _routed_weights(name: str, stack: Tensor, quantize: Format) -> Weights:
    packed = quantize_experts(stack, quantize)
    if name == "up" and isinstance(packed, Fp8):
        packed = packed._replace(codes=interleave(*packed.codes.chunk(2, dim=1)))
    return {f"{name}_{key}": value for key, value in packed._asdict().items()}


def _with_bounded_values(
    sizes: Sizes, values: Tensor, out: Tensor, norm_scale: Tensor
) -> tuple[Tensor, Tensor]:
    """The value and output projections, rescaled so that attention's result never exceeds one.

    The result can then be written in FP8 with a fixed scale.
    """
    of_values, of_result = result_bounds(values, norm_scale, sizes.head_width)
    return values.float() / of_values[:, None], out.float() * of_result


def result_bounds(values: Tensor, norm_scale: Tensor, head_width: int) -> tuple[Tensor, Tensor]:
    """The largest magnitude of each value, and of each channel of attention's result.

    A normed token's length is at most sqrt(width), and attention only averages the values.
    """
    count, width = values.shape
    bounds = ((values.float() * norm_scale).norm(dim=1) * math.sqrt(width)).clamp(min=1e-12)
    return bounds, bounds.view(-1, head_width).repeat_interleave(width // count, 0).flatten()
