"""FP8 and NVFP4 as number formats: the rounding rule, and the kernels that pack and decode."""

import math

import ml_dtypes
import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from support.kernels import DEVICE, HALF, TARGETS, both, random

from export_tools.kernels import fp8, mxfp8, nvfp4
from export_tools.kernels.expert_inputs import expert_inputs
from export_tools.kernels.launch import kernels_for
from export_tools.kernels.nvfp4 import decode_block
from export_tools.kernels.quantized import E2M1, E4M3
from export_tools.quantization.quantize import quantize_experts

E2M1_VALUES = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0]


def awkward_rows(rows, width):
    """Blocks of very different sizes, a row of zeros, negative zeros and one outlier."""
    sizes = torch.exp2(torch.randint(-14, 4, (rows, width // 16, 1), device=DEVICE).float())
    x = (random(rows, width // 16, 16) * sizes).flatten(1).to(HALF)
    x[0], x[1, :20], x[2, 5] = 0.0, -0.0, 3e4
    return x


def packed_rows(kind, x):
    """The rows as each kernel packs them, and then as the plain definition does."""
    with kernels_for(TARGETS[0]):
        inputs = expert_inputs(x, None, fp8=True, nvfp4=True)
    if kind is fp8:
        return inputs.fp8, *both(fp8.pack_rows, x)
    return inputs.nvfp4, nvfp4.pack(x, (-1,))


def same_bits(first, second):
    return torch.equal(first.view(torch.uint8), second.view(torch.uint8))


@pytest.mark.parametrize("kind", [E4M3, E2M1], ids=["E4M3", "E2M1"])
def test_rounding_is_that_of_ml_dtypes_for_every_16_bit_value_and_its_neighbours(kind):
    values = np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32)
    values = values[np.abs(values) <= float(ml_dtypes.finfo(kind.dtype).max)]
    values = np.concatenate([values, np.nextafter(values, 0), np.nextafter(values, 2 * values)])
    expected = torch.from_numpy(values.astype(kind.dtype).astype(np.float32))
    assert same_bits(kind.round(torch.from_numpy(values).to(DEVICE)).cpu(), expected)


def test_e4m3_codes_are_pytorchs_for_every_16_bit_value():
    values = torch.arange(-(1 << 15), 1 << 15).short().view(torch.float16).float().to(DEVICE)
    values = values[~values.isnan()]
    assert same_bits(E4M3.encode(values), values.clamp(-448, 448).to(torch.float8_e4m3fn))
    assert E4M3.decode(E4M3.encode(torch.tensor([float("nan")]))).isnan().all()


def test_mxfp8_holds_the_values_of_its_definition():
    x = awkward_rows(21, 96)
    with kernels_for(TARGETS[0]):
        codes, exponents = mxfp8.pack_blocks(x)
    scales = torch.exp2(exponents.cpu().double() - 127).repeat_interleave(32, 1)
    torch.testing.assert_close(
        (E4M3.decode(codes.cpu()) * scales).float(), mxfp8.round_blocks(x.cpu())
    )


def test_nvfp4_ties_go_to_even_codes_and_the_even_value_to_the_low_half():
    ties = [0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0, 6.0]
    packed = nvfp4.pack(448 * torch.tensor([ties + [-tie for tie in ties]]), (-1,))
    assert packed.scale.item() == 1.0
    assert packed.block_scales.tolist() == [[126]]  # 448
    assert packed.codes.tolist() == [[0x20, 0x42, 0x64, 0x76, 0xA8, 0xCA, 0xEC, 0xFE]]


def scale_places(outputs, blocks):
    """Where each block's scale is stored: its panel, its group, and its place among their bytes."""
    (output, block), panel = np.indices((outputs, blocks)), math.gcd(128, outputs)
    half, inside = divmod(output, outputs // 2)
    row = half * panel // 2 + inside % (panel // 2)
    return inside // (panel // 2), block // 4, row % 32 * (panel // 8) + row // 32 * 4 + block % 4


def by_runways_rule(matrix):
    """The rule step by step in NumPy's float32, with the roundings of `ml_dtypes`."""
    one = np.float32(1)
    scale = max(np.abs(matrix).max(), np.float32(1e-12)) * (one / np.float32(2688))
    blocks = matrix.reshape(len(matrix), -1, 16)
    block_scales = np.abs(blocks).max(-1) * (one / np.float32(6)) / scale
    block_scales = block_scales.clip(2**-6, 448).astype(ml_dtypes.float8_e4m3fn)
    values = blocks * ((one / scale) / block_scales.astype(np.float32))[..., None]
    codes = values.clip(-6, 6).astype(ml_dtypes.float4_e2m1fn).view(np.uint8)
    codes = codes.reshape(matrix.shape)
    return codes[:, 0::2] | codes[:, 1::2] << 4, block_scales.view(np.uint8), scale


def test_each_expert_is_packed_by_runways_rule(monkeypatch):
    monkeypatch.setattr("export_tools.quantization.quantize.VALUES_AT_ONCE", 2 * 256 * 512)
    experts = torch.stack(
        [random(256, 512, scale=0.02), awkward_rows(256, 512), torch.zeros_like(random(256, 512))]
    ).bfloat16()
    packed = quantize_experts(experts, "nvfp4")
    for index, matrix in enumerate(experts.float().cpu().numpy()):
        codes, block_scales, scale = by_runways_rule(matrix)
        assert packed.scale[index].item() == scale
        assert np.array_equal(packed.codes[index].cpu(), codes)
        stored = packed.block_scales[index].cpu().numpy()
        assert np.array_equal(stored[scale_places(*block_scales.shape)], block_scales)


def test_nvfp4_packing_is_torchaos():
    from torchao.prototype.mx_formats.nvfp4_tensor import nvfp4_quantize

    matrix = (torch.randn(512, 1024) * 0.02).bfloat16()
    ours = nvfp4.pack(matrix, (-2, -1))
    block_scales, codes = nvfp4_quantize(matrix, per_tensor_scale=ours.scale.squeeze())
    # torchao divides a block's peak by 6, where Runway multiplies it by 1/6. That can decide a tie.
    peaks = matrix.float().view(512, -1, 16).abs().amax(-1)
    alike = (peaks / 6 / ours.scale).to(torch.float8_e4m3fn).view(torch.uint8) == (
        peaks * (1 / 6) / ours.scale
    ).to(torch.float8_e4m3fn).view(torch.uint8)
    assert alike.float().mean() > 0.98
    assert torch.equal(ours.block_scales[alike], block_scales.view(torch.uint8)[alike])
    assert torch.equal(ours.codes.view(512, -1, 8)[alike], codes.view(512, -1, 8)[alike])


@pytest.mark.parametrize("kind", [fp8, nvfp4], ids=["fp8", "nvfp4"])
@pytest.mark.parametrize("width", [32, 1280, 3072])
def test_the_kernel_packs_rows_to_the_same_bytes(kind, width):
    x = awkward_rows(21, width)
    *from_kernels, plain = packed_rows(kind, x)
    for fast in from_kernels:
        assert all(map(same_bits, fast, plain))
    assert torch.equal(plain.values(), kind.round_rows(x))


@pytest.mark.parametrize(("kind", "error"), [(fp8, 0.03), (nvfp4, 0.1)], ids=["fp8", "nvfp4"])
def test_the_error_of_normal_values_is_the_formats_own(kind, error):
    x = random(64, 1024, dtype=torch.float32, scale=37)
    assert 0.8 * error < (kind.round_rows(x) - x).norm() / x.norm() < error


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("kind", [fp8, nvfp4], ids=["fp8", "nvfp4"])
@pytest.mark.parametrize("bad", [float("nan"), float("inf")])
def test_packing_hides_no_value_that_is_not_finite(kind, bad):
    x = random(3, 64)
    x[1, 7] = bad
    for packed in packed_rows(kind, x):
        assert packed.values().isfinite().any(1).tolist() == [True, False, True]


@triton.jit
def decode_kernel(codes, block_scales, out):
    row = tl.program_id(0) + tl.zeros((1, 1), tl.int32)
    packed = tl.load(codes + row * 256 + tl.arange(0, 256)[None, :])
    values = decode_block(packed, tl.load(block_scales + row * 32 + tl.arange(0, 32)[None, :]))
    tl.store(out + row * 512 + tl.arange(0, 512)[None, :], values.to(tl.float32) * 128.0)


def test_decoding_is_bit_exact_for_every_byte_under_every_scale():
    codes = torch.arange(256, dtype=torch.uint8, device=DEVICE).repeat(127, 1)
    block_scales = torch.arange(127, dtype=torch.uint8, device=DEVICE)[:, None].repeat(1, 32)
    values = torch.tensor(E2M1_VALUES + [-value for value in E2M1_VALUES], device=DEVICE)
    pairs = torch.stack([values[codes.long() & 15], values[codes.long() >> 4]], dim=-1).flatten(1)
    exact = pairs * block_scales[:, :1].view(torch.float8_e4m3fn).float()

    decoded = torch.empty_like(exact)
    decode_kernel[(len(codes),)](codes, block_scales, decoded)
    assert same_bits(decoded, exact)
    assert same_bits(nvfp4.Nvfp4(codes, block_scales, exact.new_ones(1, 1)).values(), exact)
