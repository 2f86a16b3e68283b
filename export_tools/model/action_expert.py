"""The action expert: a small transformer over `pose | future tokens | actions` of one chunk.

Even layers cross-attend to the encoder through `context`, and odd layers are self-attention. No
token of this chunk attends to the tokens of history chunks, so those are left out. With so few
tokens, the residual stream and the input and output layers stay in float32 at no cost.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional

from export_tools.kernels.attention import Pattern, attention
from export_tools.kernels.heads import Heads, project_heads
from export_tools.kernels.linear import linear
from export_tools.kernels.norm import add_norm, norm
from export_tools.kernels.rotary import rotate_norm
from export_tools.model.block import continue_branches
from export_tools.model.sizes import (
    Read,
    Sizes,
    Weights,
    affine,
    frame_positions,
    guide,
    interleave,
)

EPSILON = 1e-4
OUTPUT_EPSILON = 1e-6
TIME_FREQUENCIES = 128


def context(
    sizes: Sizes, taps: Weights, tap: int, frames: Tensor, globals_: Tensor | None, angles: Tensor
) -> Tensor:
    """Keys and values for one cross-attention layer, from an encoder block's frame tokens."""
    source = linear(norm(frames, taps["scale"], EPSILON), taps["frames"])
    if globals_ is not None:
        source = continue_branches(globals_, source)
    heads = Heads(0, sizes.action_heads, taps["head_scale"], taps["head_scale"], EPSILON)
    return project_heads(source, taps[f"keys_values.{tap}"], angles, heads, sizes.dtype).keys_values


def step_actions(
    sizes: Sizes,
    guidance: float,
    io_weights: Weights,
    layers: list[Weights],
    tables: Weights,
    step: Weights,
    padding: Tensor,
    contexts: Tensor,
    state: Tensor,
    actions: Tensor,
) -> Weights:
    """One Euler step of the (frames, 4 * values) action tokens, from the normalised `state`."""
    branches, dtype = 1 if guidance == 1 else 2, sizes.dtype
    pose = _thin_linear(state[None], io_weights["state"]) + io_weights["state_bias"]
    hidden = functional.silu(_thin_linear(actions, io_weights["actions"]) + step["actions_bias"])
    embedded = linear(
        hidden.to(dtype), io_weights["embed"], io_weights["embed_bias"], dtype=torch.float32
    )
    x = torch.cat([pose, tables["future_tokens"], embedded] * branches)
    pattern = Pattern(branches, 0, len(x) // branches)
    heads, head_width, scales = sizes.action_heads, sizes.action_head_width, step["action_scales"]

    def rotate(projected: Tensor, first: int) -> Tensor:
        angles, scale = tables["action_angles"], io_weights["head_scale"]
        return rotate_norm(
            projected, angles, scale, EPSILON, heads=heads, first=first, values=first > 0
        )

    normed = norm(x, scales[0], EPSILON, dtype=dtype)
    for index, weights in enumerate(layers):
        projected = linear(normed, weights["attention_in"])
        queries = rotate(projected, 0)
        if index % 2:
            attended = attention(queries, rotate(projected, heads), pattern, head_width)
        else:
            attended = attention(
                queries, contexts[index // 2], pattern, head_width, padding=padding
            )
        branch = linear(attended, weights["attention_out"])
        x, normed = add_norm(x, branch, scales[2 * index + 1], EPSILON)
        hidden = linear(normed, weights["up"], weights["up_bias"], gate="gelu")
        branch = linear(hidden, weights["down"], weights["down_bias"])
        if index + 1 < len(layers):
            x, normed = add_norm(x, branch, scales[2 * index + 2], EPSILON)

    x = (x + branch).view(branches, pattern.run, -1)[:, -len(actions) :].flatten(0, 1)
    x = x - x.mean(-1, keepdim=True)
    x = x * torch.rsqrt((x * x).mean(-1, keepdim=True) + OUTPUT_EPSILON)
    velocities = _thin_linear(x, io_weights["out"]) + io_weights["out_bias"]
    velocity = guide(velocities.view(branches, *actions.shape), guidance)
    return {"actions": actions + step["interval"] * velocity}


def _thin_linear(x: Tensor, weight: Tensor) -> Tensor:
    """A float32 product for matrices too narrow for tensor cores."""
    return (x[:, None, :] * weight).sum(-1)


def future_tokens(read: Read, depth: int) -> Tensor:
    chunk = read("action_expert.future_chunk_embed.weight")[depth].float()
    return read("action_expert.future_tokens").float() + chunk


def positions(sizes: Sizes, depth: int, future: int) -> Tensor:
    """Rotary positions: each action token has its latent frame's, the others the first's."""
    frames = frame_positions(2 + depth * sizes.chunk_frames, sizes.chunk_frames, 1, 1).flatten()
    return torch.cat([frames[:1].repeat(1 + future), frames])


def time_weights(read: Read, layers: int, time: float) -> Weights:
    """The tensors that depend only on the flow time: the input's bias and every norm's scale."""
    exponents = -math.log(10_000) * torch.arange(TIME_FREQUENCIES) / TIME_FREQUENCIES
    angles = time * exponents.exp()

    def embed_time(name: str) -> Tensor:
        hidden = affine(
            read, f"action_expert.{name}.mlp.0", torch.cat([angles.cos(), angles.sin()])
        )
        return affine(read, f"action_expert.{name}.mlp.2", functional.silu(hidden))

    condition = functional.silu(embed_time("timestep_embedder"))
    scales = [
        1 + affine(read, f"action_expert.blocks.{index}.adaln_{half}.proj", condition)
        for index in range(layers)
        for half in ("attn", "mlp")
    ]
    inputs = [
        read("action_expert.action_encoder.w1.bias").float(),
        embed_time("action_encoder.tau"),
    ]
    return {
        "action_scales": torch.stack(scales),
        "actions_bias": affine(read, "action_expert.action_encoder.w2", torch.cat(inputs)),
    }


def read_io_weights(read: Read, sizes: Sizes) -> Weights:
    def part(name: str) -> Tensor:
        return read(f"action_expert.{name}").float()

    first = part("action_encoder.w1.weight")
    return {
        "state": part("embed_proprio.weight"),
        "state_bias": part("embed_proprio.bias") + part("proprio_token"),
        # Two consecutive linear layers, folded into one. `time_weights` has its bias.
        "actions": part("action_encoder.w2.weight")[:, : len(first)] @ first,
        "embed": part("action_encoder.w3.weight").to(sizes.dtype),
        "embed_bias": part("action_encoder.w3.bias"),
        "head_scale": torch.ones(sizes.action_head_width),
        "out": part("head.weight"),
        "out_bias": part("head.bias"),
    }


def tap_weights(read: Read, sizes: Sizes) -> Weights:
    matrices = {"frames": "tap_proj", "globals": "text_proj"} | {
        f"keys_values.{tap}": f"blocks.{2 * tap}.to_kv" for tap in range(len(sizes.taps))
    }
    return {
        "scale": read("action_expert.tap_norm_scale").float(),
        "head_scale": torch.ones(sizes.action_head_width),
    } | {
        key: read(f"action_expert.{name}.weight").to(sizes.dtype) for key, name in matrices.items()
    }


def layer_weights(read: Read, sizes: Sizes, index: int) -> Weights:
    def part(name: str) -> Tensor:
        return read(f"action_expert.blocks.{index}.{name}")

    inputs = [part("to_q.weight"), part("to_kv.weight")] if index % 2 else [part("to_q.weight")]
    return {
        "attention_in": torch.cat(inputs).to(sizes.dtype),
        "attention_out": part("to_out.weight").to(sizes.dtype),
        "up": interleave(*part("mlp_in.weight").chunk(2)).to(sizes.dtype),
        "up_bias": interleave(*part("mlp_in.bias")[:, None].chunk(2)).flatten().float(),
        "down": part("mlp_out.weight").to(sizes.dtype),
        "down_bias": part("mlp_out.bias").float(),
    }
