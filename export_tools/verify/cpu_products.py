"""LeRobot's products on a CPU: summed in float32 and rounded once, as a tensor core does.

PyTorch's own choices are slow. Most processors have no 16-bit products, and its fallbacks would
take hours. For float32 it calls MKL, which on an AMD EPYC has half of oneDNN's speed.
"""

from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

NARROW = (torch.bfloat16, torch.float16)
OTHER_PRODUCTS = (
    *("mm", "addmm", "bmm", "baddbmm", "matmul", "convolution", "conv2d", "conv3d"),
    *("scaled_dot_product_attention", "_scaled_dot_product_flash_attention_for_cpu"),
)
# What oneDNN multiplies on this processor, by the instructions that each needs.
NATIVE = {
    dtype
    for dtype, feature in ((torch.float32, "avx512_f"), (torch.bfloat16, "avx512_bf16"))
    if torch.cpu.get_capabilities().get(feature)
}


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """As `torch.nn.functional.linear`: `weight` is (outputs, inputs)."""
    if x.dtype in NATIVE and x.numel():
        product: Tensor = torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
        return product
    if x.dtype in NARROW:
        return linear(*_widened((x, weight, bias))).to(x.dtype)
    return torch.nn.functional.linear(x, weight, bias)


def expert_product(rows: Tensor, matrix: Tensor) -> Tensor:
    """`rows @ matrix`."""
    # oneDNN keeps a program for each count of rows. Without padding they take 4 GB.
    padded = torch.nn.functional.pad(rows, (0, 0, 0, -len(rows) % 16))
    return linear(padded, matrix.T)[: len(rows)]


class CpuProducts(TorchDispatchMode):  # type: ignore[no-untyped-call]
    """Replaces the matrix products of the thread that enters it."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.overloadpacket.__name__, kwargs or {}
        if name == "linear" and not kwargs:
            return linear(*args)
        if name in ("mm", "matmul") and args[1].dim() == 2 and not kwargs:
            return linear(args[0], args[1].T)
        if name == "addmm" and args[0].dim() == 1 and not kwargs:
            return linear(args[1], args[2].T, args[0])
        if name in ("norm", "linalg_vector_norm") and args[0].dtype == torch.float16:
            # As under a GPU's autocast. In float16 the VAE's epsilon is 0, and zeros become NaN.
            return func(args[0].float(), *args[1:], **kwargs)
        if name not in OTHER_PRODUCTS or args[0].dtype not in NARROW:
            return func(*args, **kwargs)
        result = func(*_widened(args), **_widened(kwargs))
        if isinstance(result, Tensor):
            return result.to(args[0].dtype)
        return result[0].to(args[0].dtype), *result[1:]  # attention's, with its float32 sums


def _widened(operands: Any) -> Any:
    return pytree.tree_map_only(Tensor, lambda x: x.float() if x.dtype in NARROW else x, operands)
