"""Projects a task's encoded text for the encoder. It runs at export, in float32."""

import torch
from torch import Tensor
from torch.nn import functional

from export_tools.model.block import EPSILON
from export_tools.model.sizes import Read, Weights, affine

LAYERS = ("0.weight", "0.bias", "2.weight", "2.bias", "3.weight")


def projection_weights(read: Read, blank_caption: Tensor, dtype: torch.dtype) -> Weights:
    """The weights of `task_tensors`. A bundle stores them, to add tasks without a checkpoint."""
    prefix = "backbone.encoder.input_projections.TextEncodingTensor.proj"
    layers = {name: read(f"{prefix}.{name}").to(dtype) for name in LAYERS}
    return layers | {"blank_caption": blank_caption.float()}


def task_tensors(projection: Weights, encoded: Tensor, text_tokens: int) -> Weights:
    """The task and the blank caption, each reversed and left-padded, and the paddings' lengths.

    `encoded` is the text encoder's (tokens, width) output.
    """
    read = projection.__getitem__
    texts, paddings = [], []
    for states in (encoded, projection["blank_caption"]):
        x = affine(read, "2", functional.gelu(affine(read, "0", states.float())))
        x = functional.rms_norm(x, x.shape[1:], 1 + read("3.weight").float(), EPSILON)
        paddings.append(text_tokens - len(x))
        texts.append(functional.pad(x.flip(0), (0, 0, paddings[-1], 0)))
    return {
        "text": torch.stack(texts).to(read("0.weight").dtype),
        "padding": torch.tensor(paddings, dtype=torch.int32),
    }
