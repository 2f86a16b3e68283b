"""LeRobot's products on a CPU, with and without this processor's own instructions."""

import pytest
import torch
from torch.nn import functional

from export_tools.verify import cpu_products
from export_tools.verify.cpu_products import CpuProducts

DEPTH = 4096  # long enough that a library sums it in parts
PRODUCTS = {
    "linear": (functional.linear, [(2, 9, DEPTH), (40, DEPTH)]),
    "linear with a bias": (functional.linear, [(9, DEPTH), (40, DEPTH), (40,)]),
    "linear of one vector": (functional.linear, [(DEPTH,), (40, DEPTH), (40,)]),
    "linear of no rows": (functional.linear, [(0, DEPTH), (40, DEPTH)]),
    "matmul": (torch.matmul, [(2, 9, DEPTH), (DEPTH, 40)]),
    "matmul of views": (lambda x, y: x.T[::2] @ y[:, 3:43], [(DEPTH, 18), (DEPTH, 50)]),
    "an expert's": (cpu_products.expert_product, [(9, DEPTH), (DEPTH, 40)]),
    "batched matmul": (torch.matmul, [(2, 9, DEPTH), (2, DEPTH, 40)]),
    "addmm of a matrix": (torch.addmm, [(9, 40), (9, DEPTH), (DEPTH, 40)]),
    "scaled addmm": (lambda *x: torch.addmm(*x, alpha=2), [(40,), (9, DEPTH), (DEPTH, 40)]),
    "convolution": (functional.conv3d, [(2, 4, 3, 8, 8), (5, 4, 3, 3, 3)]),
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("native", [cpu_products.NATIVE, set()], ids=["native", "plain"])
@pytest.mark.parametrize("name", PRODUCTS)
def test_a_product_is_the_exact_sum_rounded_once(name, native, dtype, mode, monkeypatch):
    monkeypatch.setattr(cpu_products, "NATIVE", native)
    torch.manual_seed(0)
    product, shapes = PRODUCTS[name]
    # Whole numbers: float32 sums them exactly in any order, and 16 bits do not.
    operands = [torch.randint(-15, 16, shape).to(dtype) for shape in shapes]
    with mode(), CpuProducts():
        result = product(*operands)
    assert result.dtype == dtype
    plain = torch.matmul if product is cpu_products.expert_product else product
    assert torch.equal(result, plain(*(each.double() for each in operands)).to(dtype))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_attention_is_rounded_once(mode):
    torch.manual_seed(0)
    operands = torch.randn(3, 4, 3, 8, 8).bfloat16()
    with mode(), CpuProducts():
        result = functional.scaled_dot_product_attention(*operands)
    assert torch.equal(
        result, functional.scaled_dot_product_attention(*operands.float()).bfloat16()
    )


def test_a_float16_norm_of_zeros_is_finite_as_on_a_gpu():
    with CpuProducts():
        assert functional.normalize(torch.zeros(2, 4).half()).isfinite().all()
