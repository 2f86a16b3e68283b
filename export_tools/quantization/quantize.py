"""Stores weights in FP8 or NVFP4. Every scale comes from the weights themselves."""

import math
import re
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from export_tools.common.options import Format
from export_tools.kernels import fp8, nvfp4
from export_tools.kernels.fp8 import Factor, Fp8
from export_tools.kernels.nvfp4 import Nvfp4, Nvfp4Weights
from export_tools.quantization import packing
from export_tools.targets.target import Target
from praxis_ros.errors import PraxisError

BYTES_PER_WEIGHT = {Format.FP8: 1.0, Format.NVFP4: 0.5 + 1 / nvfp4.BLOCK}
VALUES_AT_ONCE = 1 << 25  # rounding takes about 40 bytes for each
SIZE_MULTIPLE = 32  # a row of packed values must start on a 16-byte boundary
# What `mixed` keeps in FP8. On the published DROID weights, lighttransport/gemm measured a velocity
# error of 3.2e-2 with these in FP8, against 7.8e-2 with all in four bits.
SENSITIVE = re.compile(r"down_weight$|\.encoder\.core\.blocks\.(3|10|13)\.")
# The checkpoint's names for what the model passes to `dense_weights`. A test compares the two.
DENSE = re.compile(
    r"^backbone\..*(in_proj\.\w+|(gate_proj|out_proj|ffn\.1|modulators\.\d+)\.weight|[ab]_weight)$"
    r"|^vae\.encoder\..*residual\.[26]\.weight$"
)


def is_routed(name: str) -> bool:
    """Whether this tensor of a checkpoint belongs to the routed experts."""
    return ".ffn.routed." in name


def expert_format(name: str, quantize: Format) -> Format:
    """FP8 or NVFP4, for the routed experts' tensor of this name."""
    if quantize != Format.MIXED:
        return quantize
    return Format.FP8 if SENSITIVE.search(name) else Format.NVFP4


def format_of(name: str, target: Target) -> Format | None:
    """How a bundle stores the checkpoint's tensor of this name, if it is quantized."""
    if is_routed(name):
        return target.experts and expert_format(name, target.experts)
    return target.dense if DENSE.search(name) or (target.experts and ".shared." in name) else None


def rounded(name: str, tensor: Tensor, target: Target) -> Tensor:
    """A checkpoint's tensor, rounded to the format that the bundle stores it in."""
    if (stored := format_of(name, target)) is None:
        return tensor
    if is_routed(name):  # experts are stored as (inputs, outputs)
        return round_experts(tensor.mT, stored).mT
    dims = (0,) if ".shared." in name else tuple(range(1, tensor.dim()))
    return fp8.pack(tensor, dims).values().to(tensor.dtype)


def dense_weights(
    name: str, values: Tensor, dtype: torch.dtype, dense: Format | None
) -> dict[str, Tensor]:
    """A matrix, a stack of them or a convolution's kernel. FP8 has a scale for each output."""
    if dense is None:
        return {name: values.to(dtype)}
    if values.shape[-1] % nvfp4.BLOCK:
        raise PraxisError(
            f"this checkpoint's {name} has {values.shape[-1]} inputs, and --dense needs a multiple "
            f"of {nvfp4.BLOCK}. Leave out --dense."
        )
    packed = fp8.pack(values.contiguous(), (1, 2, 3, 4) if values.dim() == 5 else (-1,))
    return {name: packed.codes, f"{name}_row_scales": packed.scale}


def matrix(weights: Mapping[str, Tensor], name: str) -> Factor:
    """Reads a matrix that `dense_weights` stored."""
    scales = weights.get(f"{name}_row_scales")
    return weights[name] if scales is None else Fp8(weights[name], scales)


def quantize_experts(matrices: Tensor, quantize: Format) -> Fp8 | Nvfp4Weights:
    """Packs (experts, outputs, inputs), a few experts at a time. Each gets a scale of its own."""
    _, outputs, inputs = matrices.shape
    if outputs % (2 * SIZE_MULTIPLE) or inputs % SIZE_MULTIPLE:
        raise PraxisError(
            f"this checkpoint's experts are {outputs} by {inputs}, and --quantize needs multiples "
            f"of {2 * SIZE_MULTIPLE} and {SIZE_MULTIPLE}. Leave out --quantize."
        )
    if packing.can_pack(matrices):
        if quantize == Format.FP8:
            return packing.pack_fp8(matrices)
        return Nvfp4Weights.of(packing.pack_nvfp4(matrices))
    pack = fp8.pack if quantize == Format.FP8 else nvfp4.pack
    parts = [pack(part.contiguous(), (-2, -1)) for part in _few_at_a_time(matrices)]
    fields = [torch.cat(field) for field in zip(*parts, strict=True)]
    return Fp8(*fields) if quantize == Format.FP8 else Nvfp4Weights.of(Nvfp4(*fields))


def round_experts(matrices: Tensor, quantize: Format) -> Tensor:
    """The values that `quantize_experts` stores, in the dtype of `matrices`."""
    if packing.can_pack(matrices):
        return (packing.round_fp8 if quantize == Format.FP8 else packing.round_nvfp4)(matrices)
    parts = (quantize_experts(part, quantize) for part in _few_at_a_time(matrices))
    return torch.cat([part.values().to(matrices.dtype) for part in parts])


def _few_at_a_time(matrices: Tensor) -> Sequence[Tensor]:
    if matrices.is_meta:
        return [matrices]
    return matrices.chunk(math.ceil(matrices.numel() / VALUES_AT_ONCE))
