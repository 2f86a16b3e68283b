"""Hopper's hand-written kernels against their plain definitions. Only that GPU runs them."""

import pytest
import torch
from support.kernels import ON_GPU, TARGETS, apart, assert_rounding_apart, integers, random, scales

from export_tools.kernels import fp8
from export_tools.kernels.attention import Pattern, attention
from export_tools.kernels.convolution import causal_layer
from export_tools.kernels.cuda import CudaKernel
from export_tools.kernels.experts import Experts, mix_experts
from export_tools.kernels.heads import Heads, project_heads
from export_tools.kernels.launch import kernels_for, run_now
from export_tools.kernels.linear import linear
from export_tools.kernels.norm import Activation
from export_tools.kernels.quantized_experts import QuantizedExperts

pytestmark = pytest.mark.skipif(
    not ON_GPU or torch.cuda.get_device_capability() != (9, 0), reason="no Hopper GPU"
)


def handwritten(operation, *args, **kwargs):
    kernels = []
    with kernels_for(TARGETS[1], lambda call: (kernels.append(call.kernel), run_now(call))):
        result = operation(*args, **kwargs)
    assert any(isinstance(kernel, CudaKernel) for kernel in kernels)
    return result


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(
    ("pattern", "queries", "keys", "padding"),
    [
        (Pattern(2, 250, 1092), 2434, 2434, [37, 63]),
        (Pattern(1, 0, 130), 130, 1408, [0]),  # whole blocks of keys
        (Pattern(2, 4, 200), 204, 204, None),
    ],
)
def test_attention(pattern, queries, keys, padding, packed):
    rows = pattern.branches * queries
    tensors = (random(rows, 3072, scale=2), random(pattern.branches * keys, 2048), pattern, 128)
    options = {"padding": padding and integers(padding), "gates": random(rows, 64)}
    options["code_scale"] = scales(1) / 50 if packed else None
    fast, plain = handwritten(attention, *tensors, **options), attention(*tensors, **options)
    if packed:
        assert apart(fast, plain) < 0.02
    else:
        assert_rounding_apart(fast, plain)


def factors(rows, outputs, packed):
    x, weight = random(rows, 1056), random(outputs, 1056, scale=1 / 32)
    return x, fp8.pack(weight * scales(outputs)[:, None], (-1,)) if packed else weight


def assert_alike(fast, plain, packed):
    if packed:  # FP8 cores keep about 14 bits of a sum
        assert max(map(apart, fast, plain)) < 0.01
    else:
        assert_rounding_apart(fast, plain)


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("epilogue", ["gate", "residual"])
@pytest.mark.parametrize(("rows", "outputs"), [(300, 320), (2100, 3072)])
def test_linear(rows, outputs, epilogue, packed):
    arguments = (*factors(rows, outputs, packed), scales(outputs))
    options = {epilogue: "silu" if epilogue == "gate" else random(rows, outputs)}
    fast = handwritten(linear, *arguments, **options)
    assert_alike(fast, linear(*arguments, **options), packed)


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(("queries", "keys", "width", "gates"), [(24, 8, 128, 64), (0, 5, 64, 0)])
def test_heads(queries, keys, width, gates, packed):
    turns = random(730, width // 2, dtype=torch.float32, scale=3)
    arguments = (
        *factors(1460, (queries + 2 * keys) * width + gates, packed),
        torch.cat([turns.cos(), turns.sin()], dim=1),
        Heads(queries, keys, scales(width), scales(width), 1e-6),
        torch.bfloat16,
    )
    for pair in zip(handwritten(project_heads, *arguments), project_heads(*arguments), strict=True):
        assert_alike(*pair, packed and pair[1] is not None)


@pytest.mark.parametrize("quantized", [False, True])
@pytest.mark.parametrize("tokens", [1, 77, 1500])
def test_experts_with_every_load_from_none_to_all(tokens, quantized, monkeypatch):
    up, down = random(33, 1536, 1024, scale=1 / 32), random(33, 1024, 768, scale=1 / 28)
    experts = Experts(
        random(32, 1024, scale=1 / 32), torch.linspace(-0.5, 0.5, 32).cuda(), up, down
    )
    if quantized:
        routed = QuantizedExperts(*(fp8.pack(stack[:-1], (-2, -1)) for stack in (up, down)))
        experts = Experts(*experts[:2], up[-1:], down[-1:], routed)
    arguments = (random(tokens, 1024), random(tokens, 1024), experts, 4, 2.5)
    fast, plain = handwritten(mix_experts, *arguments), mix_experts(*arguments)
    assert max(map(apart, fast, plain)) < (0.03 if quantized else 0.006)
    monkeypatch.setattr("export_tools.kernels.experts._parts", lambda *_: 2)
    assert torch.equal(handwritten(mix_experts, *arguments), fast)


@pytest.mark.parametrize(
    ("inputs", "outputs", "size", "packed"),
    [
        (16, 160, (20, 30), False),
        *((160, 160, (40, 24), packed) for packed in (False, True)),
        *((160, 320, (20, 30), packed) for packed in (False, True)),
        *((640, 640, (14, 52), packed) for packed in (False, True)),
    ],
)
def test_a_clip_is_convolved_as_defined_and_as_its_groups_are(inputs, outputs, size, packed):
    x, residual = random(6, *size, inputs).half(), random(6, *size, outputs).half()
    weight, scale = random(outputs, 3, 3, 3, inputs, scale=(27 * inputs) ** -0.5).half(), None
    if packed:
        weight, scale = fp8.pack(weight, (1, 2, 3, 4)), scales(1) / 20
    layer, following = (
        (weight, scales(outputs), torch.float16),
        Activation(scales(outputs), 0.0, scale),
    )

    def frames(start, stop):
        return fp8.pack_under(x[start:stop], scale) if packed else x[start:stop]

    options = {"residual": residual, "following": following}
    fast = handwritten(causal_layer, frames(0, 6), *layer, **options)
    plain = causal_layer(frames(0, 6), *layer, **options)
    assert apart(fast.sums, plain.sums) < (5e-3 if packed else 1e-3)
    assert apart(fast.activated, plain.activated) < (0.02 if packed else 2e-3)
    options |= {"residual": residual[5:], "past": frames(3, 5), "keep": False}
    last = handwritten(causal_layer, frames(5, 6), *layer, **options).activated
    assert torch.equal(fp8.stored(last), fp8.stored(fast.activated)[5:])
