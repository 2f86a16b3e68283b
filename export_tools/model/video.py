"""Latent video as tokens, and its embedding at a flow time."""

import math

import torch
from torch import Tensor

from export_tools.kernels.linear import linear
from export_tools.model.sizes import PATCH, Read, Weights, affine

VIDEO = "VideoTensor"  # the checkpoint's name for this input


def to_tokens(video: Tensor) -> Tensor:
    """LeRobot's (channels * 4, frames, rows, columns) as (tokens, 4 * channels), pixel by pixel.

    Cut into four, such a token is the decoder's four tokens.
    """
    by_pixel = video.view(len(video) // PATCH, PATCH, -1).permute(2, 1, 0)
    return by_pixel.reshape(-1, len(video))


def from_tokens(tokens: Tensor, shape: torch.Size) -> Tensor:
    return tokens.view(-1, PATCH, shape[0] // PATCH).permute(2, 1, 0).reshape(shape)


def embed(weights: Weights, tokens: Tensor, modulation: Tensor | None = None) -> Tensor:
    """`modulation` is a row of shifts and a row of factors, from `time_modulation`."""
    dtype = weights["embed"].dtype
    x = linear(tokens.to(dtype), weights["embed"], weights["embed_bias"])
    return x if modulation is None else (x * modulation[1] + modulation[0]).to(dtype)


def time_modulation(read: Read, tower: str, time: float) -> Tensor:
    """What the flow time does to a tower's input. The sampler's times are known at export."""
    prefix = f"backbone.{tower}"
    turns = time * read(f"{prefix}.t_embedding.freqs").float()
    turns = turns + read(f"{prefix}.t_embedding.phases").float()
    features = 0.5 * torch.cos(turns * 2 * math.pi)
    shift, stretch = affine(read, f"{prefix}.t_proj.{VIDEO}", features).view(2, -1)
    return torch.stack([shift, 1 + stretch])
