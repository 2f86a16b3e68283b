"""The FP8 and NVFP4 products against their plain definitions, on the same quantized operands."""

import math

import ml_dtypes
import pytest
import torch
from support.kernels import (
    HALF,
    ON_GPU,
    TARGETS,
    apart,
    assert_rounding_apart,
    both,
    integers,
    random,
    scales,
)
from torch.nn import functional

from export_tools.kernels import block_scaled, fp8, nvfp4, nvfp4_linear
from export_tools.kernels.attention import Pattern, attention
from export_tools.kernels.convolution import causal_layer
from export_tools.kernels.experts import Experts, mix_between_norms, mix_experts
from export_tools.kernels.heads import Heads, project_heads
from export_tools.kernels.launch import kernels_for
from export_tools.kernels.linear import gated, linear, matmul
from export_tools.kernels.norm import Activation, Norm, activate, enter_block
from export_tools.kernels.quantized_experts import QuantizedExperts
from export_tools.kernels.routing import Routes
from export_tools.kernels.tiles import tile_for
from export_tools.model.sizes import interleave
from export_tools.quantization.quantize import quantize_experts
from export_tools.targets.target import Target
from praxis_ros.bundle.chips import Chip

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # from unwritten rows of tiles
# The interpreter can also follow the other chips' tiles, and Ampere's wrappers. A Hopper emulates
# Spark's block-scaled products.
OTHERS = [Target.of(Chip(capability, 2)) for capability in ((121,) if ON_GPU else (80, 110, 121))]
FORMATS_AND_TARGETS = [
    pytest.param(quantize, target, id=f"{quantize}-{target.chip.capability}")
    for quantize in ("fp8", "nvfp4")
    for target in [TARGETS[0], *OTHERS]
    if (quantize, target.chip.capability) != ("fp8", 80)
]
SUM_LIMIT = 5e-3 if ON_GPU else 1e-3  # bfloat16's rounding, and Hopper's short FP8 sums
FP8_RESULT_LIMIT = 0.02 if ON_GPU else 0.01  # some of an FP8 result's values take the next code


@pytest.fixture(autouse=True)
def interpreter_reads_e4m3_scales(monkeypatch):
    """Triton's interpreter takes every block scale for a power of two, whatever its type."""

    def decode(handle, _):
        return handle.data.view(ml_dtypes.float8_e4m3fn).astype("float32")

    if not ON_GPU:
        monkeypatch.setattr("triton.runtime.interpreter._dot_scaled_scale_to_f32", decode)


def weights(*shape):
    """Each matrix has another size, so that a scale taken from the wrong one shows."""
    sizes = torch.linspace(1.4, 0.6, shape[0])[:, None, None] * shape[-1] ** -0.5
    matrices = random(*shape)
    return (matrices * sizes.to(matrices.device)).to(HALF)


@pytest.mark.parametrize(("quantize", "target"), FORMATS_AND_TARGETS)
@pytest.mark.parametrize("work", ["up", "down"])
def test_grouped_product(quantize, target, work):
    outputs, inputs = {"up": (2560, 3072), "down": (3072, 1280)}[work] if ON_GPU else (512, 160)
    weight, owners = quantize_experts(weights(3, outputs, inputs), quantize), [0, 2, 2]
    with kernels_for(target):
        tile = tile_for(f"{quantize}.{work}")
        x, table = random(4 * tile.rows, inputs), integers([3, *owners, 99])
        sources = integers(torch.randperm(len(x)) if work == "up" else range(len(x)))
        loads = integers([0, 0, tile.rows, 0, 2 * tile.rows])
        routes, up = Routes(x, x, table, sources, loads, tile.rows), work == "up"
        if quantize == "fp8":
            gate = "silu" if up else None
            fast = matmul(fp8.pack_rows(x), weight, tile, HALF, gate=gate, routes=routes, gather=up)
        elif block_scaled.has_block_scaled_cores():
            fast = block_scaled.matmul(nvfp4.pack(x, (-1,)), weight, tile, routes, HALF, gated=up)
        else:
            decoded = nvfp4.place_decoded_rows(x[sources])
            fast = nvfp4_linear.matmul(decoded, weight, tile, routes, HALF, gated=up)
    rounded = (fp8 if quantize == "fp8" else nvfp4).round_rows(x[sources])
    plain = rounded.view(4, tile.rows, -1)[:3] @ weight.values()[owners].mT
    if up and quantize == "fp8":
        plain = gated(plain.flatten(0, 1), "silu")[None]
    elif up:
        gates, values = plain.chunk(2, dim=-1)
        plain = functional.silu(gates) * values
    fast, plain = fast[: 3 * tile.rows], plain.flatten(0, 1).to(HALF)
    if ON_GPU and quantize == "fp8":  # Hopper's FP8 cores sum in about 14 bits
        assert max(map(apart, fast.T, plain.T)) < 0.02
    else:
        assert_rounding_apart(fast, plain)


@pytest.mark.skipif(ON_GPU, reason="the kernels are not interpreted beside a GPU")
@pytest.mark.parametrize("variant", [1, 2])
def test_nvfp4_in_thors_wide_tile_and_in_its_portable_kernel(variant):
    target = Target.of(Chip(110, 2)).alternatives()[variant]
    test_grouped_product("nvfp4", target, "up")


def mixtures(quantize, routed=8, width=64, hidden=32):
    """The same experts as they are, and quantized."""
    up, down = weights(routed + 1, 2 * hidden, width), weights(routed + 1, width, hidden)
    router, bias = weights(1, routed, width)[0], random(routed, dtype=torch.float32, scale=0.05)
    whole = Experts(router, bias, interleave(*up.chunk(2, dim=1)), down)
    first, second = ("nvfp4", "fp8") if quantize == "mixed" else (quantize, quantize)
    ups = whole.up if first == "fp8" else up
    quantized = QuantizedExperts(
        quantize_experts(ups[:-1], first), quantize_experts(down[:-1], second)
    )
    return whole, Experts(router, bias, whole.up[-1:], whole.down[-1:], quantized)


@pytest.mark.parametrize(("quantize", "target"), FORMATS_AND_TARGETS)
def test_mixture_of_quantized_experts(quantize, target):
    sizes = (16, 3072, 1280) if ON_GPU else (3, 64, 32)
    whole, quantized = mixtures(quantize, *sizes)
    x = random(1500 if ON_GPU else 24, sizes[1])
    fast, plain = both(mix_experts, torch.zeros_like(x), x, quantized, 2, 2.5, target=target)
    cost = apart(plain, mix_experts(torch.zeros_like(x), x, whole, 2, 2.5))
    assert cost < {"fp8": 0.08, "nvfp4": 0.27}[quantize]
    # A hidden value that differs in its last bits may be quantized to the next code.
    assert apart(fast, plain) < cost / (2 if ON_GPU and quantize == "fp8" else 4)


def test_an_fp8_mixture_made_in_parts_has_the_same_bits(monkeypatch):
    x, (_, experts) = random(20, 128), mixtures("fp8", routed=3, width=128)
    with kernels_for(TARGETS[0]):
        whole = mix_experts(x, x, experts, 2, 2.5)
        monkeypatch.setattr("export_tools.kernels.experts.MAX_RESULT_BYTES", 1)
        assert torch.equal(mix_experts(x, x, experts, 2, 2.5), whole)


@pytest.mark.parametrize("quantize", ["fp8", "nvfp4"])
def test_no_token_depends_on_the_others_in_its_batch(quantize):
    x, (_, experts) = random(20, 64), mixtures(quantize, routed=4)
    with kernels_for(TARGETS[0]):
        alone = mix_experts(x[:5], x[:5], experts, 2, 2.5)
        x[7], x[8] = float("nan"), 40 * x[8]
        together = mix_experts(x, x, experts, 2, 2.5)
    assert torch.equal(alone, together[:5])
    assert together[7].isnan().all()


@pytest.mark.parametrize("target", [TARGETS[0], OTHERS[-1]], ids=lambda t: t.chip.capability)
@pytest.mark.parametrize("quantize", ["fp8", "nvfp4", "mixed"])
def test_a_mixture_between_norms_with_the_shared_expert_in_fp8(quantize, target):
    sizes = (16, 3072, 1280) if ON_GPU else (3, 128, 64)
    whole, experts = mixtures(quantize, *sizes)
    experts = experts._replace(up=fp8.pack(experts.up, (-1,)), down=fp8.pack(experts.down, (-1,)))
    assert experts.packs_results == (quantize == "nvfp4")
    x, before = random(700 if ON_GPU else 24, sizes[1], scale=0.01), Norm(scales(sizes[1]), 1e-9)
    rest = (2, 2.5, Norm(scales(sizes[1]), 1e-6, packed=True))
    fast, plain = both(mix_between_norms, x, before, experts, *rest, target=target)
    cost = apart(plain[0], mix_between_norms(x, before, whole, *rest)[0])
    assert cost < {"fp8": 0.08, "nvfp4": 0.27, "mixed": 0.22}[quantize]
    assert apart(fast[0], plain[0]) < cost / (2 if ON_GPU and quantize == "fp8" else 4)
    assert apart(fast[1], enter_block(fast[0], rest[-1])[1]) < FP8_RESULT_LIMIT


def dense(*shape):
    """Each output has another size."""
    sizes = scales(shape[0]).view(-1, *[1] * (len(shape) - 1)) * math.prod(shape[1:]) ** -0.5
    return fp8.pack(random(*shape) * sizes, tuple(range(1, len(shape))))


@pytest.mark.parametrize("options", [{}, {"gate": "silu"}, {"residual": (150, 304)}], ids=str)
@pytest.mark.parametrize("one_scale", [False, True])
def test_a_dense_product_in_fp8(options, one_scale):
    x = random(150, 160) * scales(150)[:, None].to(HALF)
    x = fp8.pack_under(x, scales(1) / 50) if one_scale else x
    options = {key: random(*v) if key == "residual" else v for key, v in options.items()}
    assert apart(*both(linear, x, dense(304, 160), scales(304), dtype=HALF, **options)) < SUM_LIMIT


def test_heads_from_fp8_factors():
    angles, heads = random(35, 32, dtype=torch.float32), Heads(2, 1, scales(32), scales(32), 1e-6)
    fast, plain = both(project_heads, random(70, 64), dense(192, 64), angles, heads, HALF)
    assert max(map(apart, fast, plain)) < SUM_LIMIT


def test_attention_and_norms_write_fp8():
    x, scale = random(70, 64), scales(1) / 100
    assert apart(*both(attention, x, x, Pattern(1, 0, 70), 32, code_scale=scale)) < FP8_RESULT_LIMIT
    assert apart(*both(activate, x, Activation(scales(64), 1e-6, scale))) < FP8_RESULT_LIMIT
    fast, plain = both(enter_block, x, Norm(scales(64), 1e-6, packed=True))
    assert apart(fast[1], plain[1]) < FP8_RESULT_LIMIT


@pytest.mark.parametrize("target", [TARGETS[0], *OTHERS[1:2]], ids=lambda t: t.chip.capability)
@pytest.mark.parametrize(("inputs", "outputs"), [(48, 160), (128, 320)])
def test_a_causal_layer_in_fp8(inputs, outputs, target):
    scale = scales(1) / 50
    x, past = (fp8.pack_under(random(frames, 4, 7, inputs), scale) for frames in (1, 2))
    layer = (x, dense(outputs, 3, 3, 3, inputs), scales(outputs), HALF)
    following = Activation(scales(outputs), 1e-26, scales(1) / 20)
    fast, plain = both(causal_layer, *layer, past=past, following=following, target=target)
    assert apart(fast.sums, plain.sums) < SUM_LIMIT
    assert apart(fast.activated, plain.activated) < FP8_RESULT_LIMIT
