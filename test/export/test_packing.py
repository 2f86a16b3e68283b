"""The CPU's fast packing gives the bytes of the plain definitions."""

import pytest
import torch

from export_tools.kernels import fp8, nvfp4
from export_tools.quantization import packing
from export_tools.synthetic import random

FORMATS = {
    "fp8": (packing.pack_fp8, packing.round_fp8, fp8.pack),
    "nvfp4": (packing.pack_nvfp4, packing.round_nvfp4, nvfp4.pack),
}


def awkward_matrices(seed):
    """Plain, widely spread, on the ties between two codes, tiny, and all zero."""
    torch.manual_seed(seed)
    x = torch.randn(5, 64, 288)
    x[1] *= 2.0 ** torch.randint(-20, 4, (64, 18)).repeat_interleave(16, 1)
    x[2] = torch.randint(-24, 25, (64, 288)) / 4
    x[2, 0, 0] = 2688 * 2.0 ** -(seed % 3)
    x[3] *= 1e-14
    x[4] *= 0.0
    return x.bfloat16()


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("name", FORMATS)
def test_the_bytes_and_values_are_the_plain_definitions(name, seed):
    pack, round_, plain = FORMATS[name]
    x = awkward_matrices(seed)
    expected = plain(x, (-2, -1))
    for layout in (x, x.mT.contiguous().mT):
        for ours, theirs in zip(pack(layout), expected, strict=True):
            assert ours.dtype == theirs.dtype and torch.equal(ours, theirs)
        assert torch.equal(round_(layout), expected.values().bfloat16())


@pytest.mark.parametrize("name", FORMATS)
def test_a_weight_that_is_not_finite_is_not_hidden(name):
    x = awkward_matrices(0)
    x[0, 3, 5], x[1, 0, 0] = torch.nan, torch.inf
    assert FORMATS[name][0](x).scale.isfinite().flatten().tolist() == [0, 0, 1, 1, 1]


def test_synthetic_values_depend_only_on_their_position(monkeypatch):
    whole = random.normal("key", (3, 1000))
    assert whole[0, :3].tolist() == pytest.approx([1.3643098, 0.0836505, -0.8139656])
    monkeypatch.setitem(random.STEP, "cpu", 37)
    assert torch.equal(random.normal("key", (999,), first=1001), whole[1, 1:])
