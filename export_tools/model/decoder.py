"""The decoder tower: one sampler step of the predicted video, with one token per latent pixel."""

import torch
from torch import Tensor

from export_tools.kernels.attention import Pattern
from export_tools.kernels.fp8 import Factor, like_weight
from export_tools.kernels.linear import linear
from export_tools.kernels.norm import Norm, enter_block
from export_tools.model.block import EPSILON, attend, feed_forward, input_norm
from export_tools.model.sizes import PATCH, Read, Sizes, Weights, frame_positions, guide
from export_tools.model.video import VIDEO, embed, from_tokens, to_tokens
from export_tools.quantization.quantize import matrix


def step_video(
    sizes: Sizes,
    guidance: float,
    io_weights: Weights,
    blocks: list[Weights],
    tables: Weights,
    step: Weights,
    condition: Tensor,
    video: Tensor,
) -> Weights:
    """One Euler step. Each branch is `registers | chunk`, and attends only to itself."""
    branches = len(condition) // sizes.chunk_tokens
    pixels = to_tokens(video).view(sizes.chunk_tokens * PATCH, -1)
    x = torch.cat([io_weights["registers"], embed(step, "decoder", pixels)] * branches)
    pattern = Pattern(branches, sizes.registers, len(pixels))
    conditions = like_weight(condition, matrix(blocks[0], "modulator"))

    def input_norm_of(index: int) -> Norm:
        if index == len(blocks):
            return Norm(io_weights["out_scale"], EPSILON)
        # The table has one row per encoder token: a quarter of the work of one row per pixel.
        weight, bias = matrix(blocks[index], "modulator"), blocks[index]["modulator_bias"]
        table = linear(conditions, weight, bias, dtype=sizes.dtype)
        return input_norm(blocks[index], (table, tables["condition_rows"]))

    normed: Factor | None
    x, normed = enter_block(x, input_norm_of(0))
    for index, weights in enumerate(blocks):
        attended, _ = attend(sizes, weights, normed, tables["decoder_angles"], pattern)
        x, normed = feed_forward(sizes, weights, x, attended, input_norm_of(index + 1))

    assert normed is not None
    velocities = linear(normed, io_weights["out"], io_weights["out_bias"], dtype=torch.float32)
    velocity = guide(velocities.view(branches, -1, pixels.shape[1])[:, sizes.registers :], guidance)
    return {"video": video + step["interval"] * from_tokens(velocity, video.shape)}


def positions(sizes: Sizes, depth: int) -> Tensor:
    """Rotary positions of one branch, with the four pixels of an encoder token side by side."""
    rows, columns = sizes.frame_rows, sizes.frame_columns
    grid = frame_positions(depth * sizes.chunk_frames, sizes.chunk_frames, 2 * rows, 2 * columns)
    by_token = grid.view(-1, rows, 2, columns, 2).transpose(2, 3).flatten()
    return torch.cat([torch.zeros(sizes.registers, dtype=torch.int64), by_token])


def condition_rows(sizes: Sizes, branches: int) -> Tensor:
    """For each decoder token, its row of the encoder's `condition`. Registers take the last."""
    rows = torch.arange(branches * sizes.chunk_tokens).repeat_interleave(PATCH).view(branches, -1)
    registers = torch.full((branches, sizes.registers), branches * sizes.chunk_tokens)
    return torch.cat([registers, rows], dim=1).flatten().int()


def read_io_weights(read: Read, sizes: Sizes) -> Weights:
    """The registers, and the weights of the output projection."""
    outputs = f"backbone.decoder.output_projections.{VIDEO}.proj"
    return {
        "registers": read("backbone.decoder.registers")[0].to(sizes.dtype),
        "out_scale": 1 + read(f"{outputs}.0.weight").float(),
        "out": read(f"{outputs}.1.weight").to(sizes.dtype),
        "out_bias": read(f"{outputs}.1.bias").float(),
    }
