"""Microbenchmarks for a profile: the GPU's peak rates, and the time that fusions save."""

from collections.abc import Callable
from typing import Any

import torch
from triton.testing import do_bench

from export_tools.kernels.combine import gate_add
from export_tools.kernels.launch import kernels_for
from export_tools.kernels.norm import Norm, enter_block
from export_tools.model.sizes import PATCH, Sizes
from export_tools.targets.target import Target


def _ms(function: Callable[[], Any]) -> float:
    return float(do_bench(function, warmup=25, rep=100, return_mode="median"))


def _random(*shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def card_rates(with_fp8: bool) -> dict[str, float]:
    """Rates of cuBLAS on random values, and of a device copy (bytes read plus bytes written)."""
    a, b, source = _random(8192, 8192), _random(8192, 8192), _random(1 << 28)
    rates = {
        "tflop_per_s": 2 * 8192**3 / _ms(lambda: a @ b) / 1e9,
        "gigabytes_per_s": 2 * source.nbytes / _ms(source.clone) / 1e6,
    }
    if with_fp8:
        a, b, one = a.to(torch.float8_e4m3fn), b.to(torch.float8_e4m3fn).T, a.new_ones(()).float()
        ms = _ms(lambda: torch._scaled_mm(a, b, one, one, None, None, source.dtype, True))
        rates["fp8_tflop_per_s"] = 2 * 8192**3 / ms / 1e9
    return rates


def fusion_savings(target: Target, sizes: Sizes) -> dict[str, dict[str, Any]]:
    """Modulation and gate-add at a decoder block's size, as kernels and as PyTorch operations."""
    tokens = 2 * (sizes.registers + PATCH * sizes.chunk_tokens)
    width, chosen = sizes.width, sizes.chosen_experts
    x, scale = _random(tokens, width), _random(width).float()
    table_rows = torch.arange(tokens, dtype=torch.int32, device="cuda") // PATCH
    results = _random(tokens * (chosen + 1), width)
    rows = (tokens + torch.randperm(tokens * chosen, device="cuda")).int().view(tokens, chosen)
    table, gates = _random(tokens // PATCH + 1, 2 * width), _random(tokens, chosen).abs()
    operations: dict[str, Callable[[], torch.Tensor]] = {
        "modulation": lambda: enter_block(x, Norm(scale, 1e-6, (table, table_rows)))[0],
        "gate-add": lambda: gate_add(x, results, rows, gates, sizes.expert_gain),
    }
    savings = {}
    for name, operation in operations.items():
        with kernels_for(target):
            fused, fused_ms = operation(), _ms(operation)
        savings[name] = {
            "fused_ms": fused_ms,
            "unfused_ms": _ms(operation),
            "bit_identical": torch.equal(fused, operation()),
        }
    return savings
