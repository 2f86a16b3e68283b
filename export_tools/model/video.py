"""Latent video as tokens, and its embedding at a flow time."""

import math

import torch
from torch import Tensor

from export_tools.kernels.linear import linear
from export_tools.model.sizes import PATCH, Read, Sizes, Weights, affine

VIDEO = "VideoTensor"  # the checkpoint's name for this input


def to_tokens(video: Tensor) -> Tensor:
    """LeRobot's (channels * 4, frames, rows, columns) as (tokens, 4 * channels), pixel by pixel.

    Cut into four, such a token is the decoder's four tokens.
    """
    by_pixel = video.view(len(video) // PATCH, PATCH, -1).permute(2, 1, 0)
    return by_pixel.reshape(-1, len(video))


def from_tokens(tokens: Tensor, shape: torch.Size) -> Tensor:
    return tokens.view(-1, PATCH, shape[0] // PATCH).permute(2, 1, 0).reshape(shape)


def embed(weights: Weights, name: str, tokens: Tensor) -> Tensor:
    return linear(tokens.to(weights[name].dtype), weights[name], weights[f"{name}_bias"])


def embedding_weights(
    read: Read, sizes: Sizes, name: str, tower: str, time: float | None = None
) -> Weights:
    """A tower's input layer. The sampler's times are known, so a flow `time` is folded into it."""
    prefix = f"backbone.{tower}"
    layer = f"{prefix}.input_projections.{VIDEO}.proj"
    weight, bias = read(f"{layer}.weight").float(), read(f"{layer}.bias").float()
    if tower == "encoder":  # pixel by pixel, as `to_tokens` gives
        weight = weight.view(sizes.width, -1, PATCH).transpose(1, 2).flatten(1)
    if time is not None:
        turns = time * read(f"{prefix}.t_embedding.freqs").float()
        turns = turns + read(f"{prefix}.t_embedding.phases").float()
        features = 0.5 * torch.cos(turns * 2 * math.pi)
        shift, stretch = affine(read, f"{prefix}.t_proj.{VIDEO}", features).view(2, -1)
        weight, bias = weight * (1 + stretch)[:, None], bias * (1 + stretch) + shift
    return {name: weight.to(sizes.dtype), f"{name}_bias": bias}
