"""Layers that the vision encoder and the actor share."""

import math

import torch
from torch import Tensor
from torch.nn import functional


class Parameters(dict[str, Tensor]):
    """Float32 tensors to train, under the checkpoint's names where it has them."""

    def __init__(self, device: str) -> None:
        super().__init__()
        self.device = device
        self.dtype = torch.bfloat16 if device == "cuda" else torch.float32  # of the activations
        self.hidden: list[str] = []  # the matrices between two inner layers

    def add(self, name: str, values: Tensor) -> None:
        self[name] = values.float().to(self.device).requires_grad_()

    def add_layer(
        self, name: str, *shape: int, gain: float = 1.0, bias: bool = False, hidden: bool = True
    ) -> None:
        """`shape` is outputs, inputs and any taps. With `bias`, `name` is the layer's."""
        if bias:
            self.add(f"{name}.bias", torch.zeros(shape[0]))
            name += ".weight"
        self.add(name, torch.randn(shape) * gain / math.sqrt(math.prod(shape[1:])))
        self.hidden += [name] * hidden

    def linear(self, name: str, x: Tensor) -> Tensor:
        if name in self:
            return functional.linear(x, self[name].to(x.dtype))
        weight, bias = (self[f"{name}.{part}"].to(x.dtype) for part in ("weight", "bias"))
        return functional.linear(x, weight, bias)

    def detached(self) -> dict[str, Tensor]:
        return {name: tensor.detach().cpu() for name, tensor in self.items()}


def rms_norm(x: Tensor, dim: int = -1) -> Tensor:
    """PyTorch's own kernel is slow on rows this short."""
    return x * torch.rsqrt((x * x).mean(dim, keepdim=True) + 1e-6)
