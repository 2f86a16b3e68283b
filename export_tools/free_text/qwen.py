"""The layers of Qwen3.5's language model, in float32, for one sentence of a fixed length.

Each takes (tokens, width) states, and its weights by their names in transformers. A weight is
always the left factor of its product: XNNPACK repacks the right one at every call.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

type Weights = Mapping[str, Tensor]

KEY_EPSILON = 1e-6


def layer(config: Any, x: Tensor, weights: Weights) -> Tensor:
    def norm(name: str, x: Tensor) -> Tensor:
        return _unit_rms(config, x) * (1 + weights[f"{name}.weight"])

    mix = _delta_net if "linear_attn.A_log" in weights else _attention
    x = x + mix(config, norm("input_layernorm", x), weights)
    hidden = norm("post_attention_layernorm", x)
    gate, up = (_linear(weights, f"mlp.{name}_proj", hidden) for name in ("gate", "up"))
    return x + _linear(weights, "mlp.down_proj", functional.silu(gate) * up)


def tables(layer_type: str, rotary: torch.nn.Module, tokens: int) -> dict[str, Tensor]:
    """A layer's masks and rotary tables. They depend only on the number of tokens."""
    index = torch.arange(tokens)
    row, column = index[:, None], index[None]
    found = {"causal": (column <= row).float()}
    if layer_type == "full_attention":
        cos, sin = rotary(torch.zeros(()), index[None, None].expand(3, 1, -1))
        return found | {"cos": cos[0], "sin": sin[0]}
    # Masks of the off-diagonal block between neighbouring blocks of 1, 2, 4, ... tokens.
    sizes = [1 << level for level in range(max(tokens - 1, 1).bit_length())]
    corners = [(row // size == column // size + 1) & (column // size % 2 == 0) for size in sizes]
    return found | {"identity": torch.eye(tokens), "corners": torch.stack(corners).float()}


def _linear(weights: Weights, name: str, x: Tensor) -> Tensor:
    y = torch.bmm(weights[f"{name}.weight"][None], x.T[None])[0].T
    return y + weights[f"{name}.bias"] if f"{name}.bias" in weights else y


def _unit_rms(config: Any, x: Tensor) -> Tensor:
    return x * torch.rsqrt((x * x).mean(-1, keepdim=True) + config.rms_norm_eps)


def _heads(x: Tensor, size: int, count: int | None = None) -> Tensor:
    """(tokens, heads * size) -> (heads, tokens, size), each head repeated to make `count`."""
    x = x.reshape(len(x), -1, size).transpose(0, 1)
    return x if count in (None, len(x)) else x.repeat_interleave((count or 0) // len(x), 0)


def _merge_heads(x: Tensor) -> Tensor:
    return x.transpose(0, 1).flatten(1)


def _attention(config: Any, x: Tensor, weights: Weights) -> Tensor:
    """Grouped-query attention, with an output gate and partial rotary embeddings."""
    size, heads, cos = config.head_dim, config.num_attention_heads, weights["cos"]

    def project(name: str, size: int) -> Tensor:
        return _heads(_linear(weights, f"self_attn.{name}_proj", x), size, heads)

    def norm_and_rotate(name: str, x: Tensor) -> Tensor:
        x = _unit_rms(config, x) * (1 + weights[f"self_attn.{name}_norm.weight"])
        half, span = cos.shape[1] // 2, cos.shape[1]
        rotated = torch.cat([-x[..., half:span], x[..., :half]], -1)
        return torch.cat([x[..., :span] * cos + rotated * weights["sin"], x[..., span:]], -1)

    query, gate = project("q", 2 * size).chunk(2, -1)
    scores = norm_and_rotate("q", query) @ norm_and_rotate("k", project("k", size)).mT * size**-0.5
    mixed = (scores + (weights["causal"] - 1) * 1e30).softmax(-1) @ project("v", size)
    return _linear(weights, "self_attn.o_proj", _merge_heads(mixed * gate.sigmoid()))


def _delta_net(config: Any, x: Tensor, weights: Weights) -> Tensor:
    """The gated delta rule for all tokens at once, as one triangular system for each head."""
    key_size, value_size = config.linear_key_head_dim, config.linear_value_head_dim
    heads, key_width = config.linear_num_value_heads, config.linear_num_key_heads * key_size

    def project(name: str) -> Tensor:
        return _linear(weights, f"linear_attn.in_proj_{name}", x)

    def unit(x: Tensor) -> Tensor:
        x = _heads(x, key_size, heads)
        return x * torch.rsqrt((x * x).sum(-1, keepdim=True) + KEY_EPSILON)

    taps = weights["linear_attn.conv1d.weight"][:, 0].T
    padded = functional.pad(project("qkv"), (0, 0, len(taps) - 1, 0))
    windows = (padded[at : at + len(x)] * taps[at] for at in range(len(taps)))
    mixed = functional.silu(sum(windows, start=next(windows)))
    query, key = unit(mixed[:, :key_width]), unit(mixed[:, key_width : 2 * key_width])
    value, beta = (
        _heads(mixed[:, 2 * key_width :], value_size),
        _heads(project("b"), 1).sigmoid(),
    )

    # decay[i, j]: the factor by which token j's update has decayed at token i.
    rate = functional.softplus(project("a") + weights["linear_attn.dt_bias"])
    log_decay = _heads(-weights["linear_attn.A_log"].exp() * rate, 1)
    causal, inverse = (weights[name].expand(heads, -1, -1) for name in ("causal", "identity"))
    decay = (causal @ (log_decay * (causal - inverse))).exp() * causal
    # Inverting block by block is as stable as substitution, in log2(tokens) steps.
    overlap = (key * beta) @ key.mT * decay
    for corner in weights["corners"]:
        inverse = inverse - inverse @ (overlap * corner) @ inverse
    read = (query @ key.mT * decay * key_size**-0.5) @ (inverse @ (value * beta))

    gate = functional.silu(_heads(project("z"), value_size))
    gated = _unit_rms(config, read) * weights["linear_attn.norm.weight"] * gate
    return _linear(weights, "linear_attn.out_proj", _merge_heads(gated))
