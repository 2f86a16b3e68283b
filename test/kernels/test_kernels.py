"""Every kernel against its plain definition: on the GPU if there is one, else interpreted."""

import pytest
import torch
from support.kernels import DEVICE, HALF, TARGETS, assert_rounding_apart, both, integers, random
from torch.nn import functional

from export_tools.kernels import experts as mixture
from export_tools.kernels.attention import Pattern, attention
from export_tools.kernels.combine import gate_add
from export_tools.kernels.convolution import causal_layer, convolve
from export_tools.kernels.experts import Experts, mix_between_norms, mix_experts
from export_tools.kernels.frame_attention import frame_attention
from export_tools.kernels.heads import Heads, project_heads
from export_tools.kernels.launch import kernels_for
from export_tools.kernels.linear import linear
from export_tools.kernels.norm import Activation, Norm, add_norm, enter_block, norm
from export_tools.kernels.pixels import pixel_patches
from export_tools.kernels.pooling import pool
from export_tools.kernels.rotary import rotate_norm
from export_tools.kernels.routing import route, route_into_tiles
from export_tools.kernels.strided import assign, sum_rows

both_tiles = pytest.mark.parametrize("target", TARGETS, ids=["large tiles", "small tiles"])
# The interpreter warns of the rows that nothing wrote or reads.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def vector(size):
    return 1 + random(size, dtype=torch.float32, scale=0.3)


@both_tiles
@pytest.mark.parametrize(
    ("rows", "inputs", "outputs", "options"),
    [
        (1200, 80, 304, {}),  # more than one band of row tiles; ragged every way
        (130, 128, 544, {"gate": "silu"}),
        (15, 512, 96, {"gate": "gelu"}),
        (200, 48, 48, {"dtype": torch.float32}),
    ],
)
def test_linear(target, rows, inputs, outputs, options):
    x, weight = random(rows, inputs), random(outputs, inputs, scale=inputs**-0.5)
    assert_rounding_apart(*both(linear, x, weight, vector(outputs), target=target, **options))


@both_tiles
def test_linear_adds_to_a_residual(target):
    x, weight, residual = random(150, 80), random(304, 80, scale=0.1), random(150, 304)
    assert_rounding_apart(*both(linear, x, weight, vector(304), residual=residual, target=target))


def test_every_tile_is_computed_in_bands_of_any_height(monkeypatch):
    monkeypatch.setattr("export_tools.kernels.linear.CACHED_BYTES", 20_000)
    assert_rounding_apart(*both(linear, random(800, 32), random(600, 32, scale=0.2)))


@both_tiles
@pytest.mark.parametrize(
    ("queries", "keys", "width", "gates"), [(3, 1, 128, 64), (2, 1, 32, 64), (0, 3, 64, 0)]
)
def test_heads_are_rotated_and_normed_as_they_are_projected(target, queries, keys, width, gates):
    turns = random(70, width // 2, dtype=torch.float32, scale=3)
    angles = torch.cat([turns.cos(), turns.sin()], dim=1)
    weight = random((queries + 2 * keys) * width + gates, 96, scale=0.1)
    heads = Heads(queries, keys, vector(width), vector(width), 1e-6)
    fast, plain = both(project_heads, random(140, 96), weight, angles, heads, HALF, target=target)
    assert_rounding_apart(fast, plain)


@pytest.mark.parametrize(("width", "silu"), [(160, True), (3072, False)])
def test_norm(width, silu):
    x = random(37, width, scale=3)
    x[0] = 0
    assert_rounding_apart(*both(norm, x, vector(width), 1e-6, silu=silu))


@pytest.mark.parametrize("dtype", [HALF, torch.float32])
def test_add_norm_adds_bit_for_bit(dtype):
    fast, plain = both(add_norm, random(21, 96, dtype=dtype), random(21, 96), vector(96), 1e-6)
    assert torch.equal(fast[0], plain[0])
    assert_rounding_apart(fast[1], plain[1])


def test_modulation_is_bit_identical_to_the_unfused_sequence():
    rows = integers(torch.randint(9, (40,)))
    how = Norm(vector(3072), 1e-6, (random(9, 6144), rows))
    fast, plain = both(enter_block, random(40, 3072), how)
    assert torch.equal(fast[0], plain[0])
    assert_rounding_apart(fast[1], plain[1])


@pytest.mark.parametrize("chosen", [2, 8])
def test_gate_add_is_bit_identical_to_the_unfused_sequence(chosen):
    rows, gates = integers(torch.randint(90, (30, chosen))), random(30, chosen).abs()
    assert torch.equal(*both(gate_add, random(30, 1536), random(90, 1536), rows, gates, 2.5))


@pytest.mark.parametrize("options", [{"heads": 3}, {"heads": 1, "first": 3, "values": True}])
def test_rotate_norm(options):
    turns = random(19, 32, dtype=torch.float32, scale=3)
    angles = torch.cat([turns.cos(), turns.sin()], dim=1)
    assert_rounding_apart(
        *both(rotate_norm, random(38, 6 * 64), angles, vector(64), 1e-6, **options)
    )


ATTENTION_CASES = [
    (Pattern(2, 70, 140), 350, 350, [50, 63]),  # global tokens, history, chunk
    (Pattern(1, 0, 130), 130, 384, [0]),  # a later step; whole blocks of keys
    (Pattern(2, 4, 200), 204, 204, None),  # the decoder
    (Pattern(2, 0, 15), 15, 300, [10, 63]),  # the action expert
]


@both_tiles
@pytest.mark.parametrize(("pattern", "queries", "keys", "padding"), ATTENTION_CASES)
def test_attention(target, pattern, queries, keys, padding):
    rows = pattern.branches * queries
    tensors = (random(rows, 4 * 32), random(pattern.branches * keys, 2 * 2 * 32))
    options = {"padding": padding and integers(padding), "gates": random(rows, 16)}
    assert_rounding_apart(*both(attention, *tensors, pattern, 32, target=target, **options))


def test_plain_attention_is_pytorch_attention_under_the_mask():
    queries, keys_values = torch.randn(10, 4 * 8), torch.randn(10, 2 * 2 * 8)
    ends = torch.tensor([4] * 4 + [7] * 3 + [10] * 3)
    mask = (torch.arange(10) < ends[:, None]) & (torch.arange(10) >= 2)
    keys, values = keys_values.view(1, 10, 4, 8).transpose(1, 2).chunk(2, dim=1)
    expected = functional.scaled_dot_product_attention(
        queries.view(1, 10, 4, 8).transpose(1, 2), keys, values, mask, enable_gqa=True
    )
    result = attention(queries, keys_values, Pattern(1, 4, 3), 8, padding=torch.tensor([2]))
    torch.testing.assert_close(result, expected.transpose(1, 2).reshape(10, -1))


def test_frame_attention():
    assert_rounding_apart(*both(frame_attention, random(2, 7, 11, 3 * 160)))


CONVOLUTIONS = [
    ((3, 9, 20, 32), (160, 3, 3, 3), {"missing": 2}),
    ((2, 5, 8, 160), (320, 3, 3, 3), {"missing": 2}),  # steps straddle taps and frames
    ((4, 5, 6, 16), (48, 3, 3, 3), {}),
    ((2, 12, 26, 64), (320, 1, 3, 3), {"stride": 2}),
    ((1, 8, 32, 16), (16, 1, 3, 3), {"stride": 2}),  # a loop no longer than its pipeline
    ((5, 4, 9, 32), (32, 3, 1, 1), {"time_stride": 2}),
    ((2, 4, 9, 32), (64, 1, 1, 1), {}),
]


@both_tiles
@pytest.mark.parametrize(("shape", "kernel", "options"), CONVOLUTIONS)
def test_convolution(target, shape, kernel, options):
    x, weight = random(*shape), random(*kernel, shape[-1], scale=0.05)
    bias = vector(kernel[0])
    residual = random(*convolve(x, weight, bias, **options).shape)
    assert_rounding_apart(
        *both(convolve, x, weight, bias, residual=residual, target=target, **options)
    )


@pytest.mark.parametrize(("shape", "kernel", "options"), CONVOLUTIONS)
def test_plain_convolution_is_pytorch_convolution(shape, kernel, options):
    x, weight = torch.randn(shape), torch.randn(*kernel, shape[-1]) * 0.05
    bias, stride = torch.randn(kernel[0]), options.get("stride", 1)
    border = (0, 1) if stride == 2 else (kernel[2] // 2,) * 2
    padded = functional.pad(x.movedim(-1, 0), (*border, *border, options.get("missing", 0), 0))
    strides = (options.get("time_stride", 1), stride, stride)
    expected = functional.conv3d(padded, weight.movedim(-1, 1), bias, strides).movedim(0, -1)
    torch.testing.assert_close(convolve(x, weight, bias, **options), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("inputs", "outputs"), [(16, 160), (64, 48), (16, 320)])
@pytest.mark.parametrize(("with_past", "keep"), [(False, True), (True, False)])
def test_a_causal_layer_reads_its_past_and_activates_its_result(inputs, outputs, with_past, keep):
    x, weight = random(2, 5, 9, inputs), random(outputs, 3, 3, 3, inputs, scale=0.05)
    options = {
        "past": random(2, 5, 9, inputs) if with_past else None,
        "residual": random(2, 5, 9, outputs),
        "following": Activation(vector(outputs), 1e-26),
    }
    assert_rounding_apart(
        *both(causal_layer, x, weight, vector(outputs), HALF, keep=keep, **options)
    )


def test_pixels_become_patches():
    frames = torch.randint(256, (3, 6, 38, 3), dtype=torch.uint8, device=DEVICE)
    assert torch.equal(*both(pixel_patches, frames, torch.float16))


@pytest.mark.parametrize(("frames", "halve_time"), [(2, False), (1, True), (4, True), (5, True)])
def test_pooling_is_bit_identical(frames, halve_time):
    assert torch.equal(*both(pool, random(frames, 6, 20, 40), halve_time))


@pytest.mark.parametrize("operation", ["add", "sub", "mul", "div"])
def test_arithmetic_on_views_is_pytorchs_bit_for_bit(operation):
    x, column, out = random(9, 70, 5).permute(2, 0, 1)[:, 1:], random(8, 1), random(5, 8, 140)
    untouched = out[..., 1::2].clone()
    for other in (column, 4.0):
        with kernels_for(TARGETS[0]):
            assign(out[..., ::2], operation, x, other)
        assert torch.equal(out[..., ::2], getattr(torch, operation)(x, other))
    assert torch.equal(out[..., 1::2], untouched)


def test_casts_functions_and_sums():
    x = random(37, 50, dtype=torch.float32).abs()
    outs = [random(37, 50) for _ in range(4)]
    with kernels_for(TARGETS[0]):
        for out, operation in zip(outs, ("copy", "rsqrt", "silu"), strict=False):
            assign(out, operation, x)
        assign(outs[3], "copy", 1.5)
        sum_rows(means := x.new_empty(37), x, 1 / 50)
    assert torch.equal(outs[0], x.to(HALF)) and (outs[3] == 1.5).all()
    assert_rounding_apart(outs[1], x.rsqrt().to(HALF))
    assert_rounding_apart(outs[2], functional.silu(x).to(HALF))
    torch.testing.assert_close(means, x.mean(-1))


def experts_of(routed, width=64, hidden=32, bias=None):
    return Experts(
        random(routed, width, scale=width**-0.5),
        random(routed, dtype=torch.float32, scale=0.05) if bias is None else bias.to(DEVICE),
        random(routed + 1, 2 * hidden, width, scale=width**-0.5),
        random(routed + 1, width, hidden, scale=hidden**-0.5),
    )


@pytest.mark.parametrize(
    ("tokens", "bias"),
    [(40, None), (530, None), (300, torch.tensor([9.0, 0, 0, 9, 0, 0, 0, 0]))],
    ids=["few", "many", "two experts take all"],
)
def test_mixture_of_experts(tokens, bias):
    residual, x = random(tokens, 64), random(tokens, 64)
    assert_rounding_apart(*both(mix_experts, residual, x, experts_of(8, bias=bias), 2, 2.5))


def test_a_mixture_made_in_parts_has_the_same_bits(monkeypatch):
    residual, x, experts = random(150, 128), random(150, 128), experts_of(4, width=128)
    with kernels_for(TARGETS[0]):
        whole = mix_experts(residual, x, experts, 2, 2.5)
        monkeypatch.setattr(mixture, "MAX_RESULT_BYTES", 1)
        assert torch.equal(mix_experts(residual, x, experts, 2, 2.5), whole)
    launches = []
    with kernels_for(TARGETS[0], launches.append):
        mix_experts(residual, x, experts, 2, 2.5)
    assert sum(call.arguments.get("GROUPED", False) for call in launches) == 3


def test_the_norms_around_a_mixture_are_those_of_their_own_kernels(monkeypatch):
    x, experts, before = random(30, 128), experts_of(4, width=128), Norm(vector(128), 1e-6)
    following = Norm(vector(128), 1e-6, (random(5, 256), integers(torch.randint(5, (30,)))))
    with kernels_for(TARGETS[0]):
        apart = enter_block(mix_experts(x, norm(x, *before[:2]), experts, 2, 2.5), following)
        for most in (1 << 30, 1):
            monkeypatch.setattr(mixture, "MAX_RESULT_BYTES", most)
            fused = mix_between_norms(x, before, experts, 2, 2.5, following)
            assert torch.equal(fused[0], apart[0])
            assert_rounding_apart(fused[1], apart[1])


@pytest.mark.parametrize(("tokens", "routed", "chosen"), [(1, 8, 2), (150, 128, 8), (77, 20, 3)])
def test_every_choice_gets_a_row_of_its_own_in_its_experts_tile(tokens, routed, chosen):
    x, (router, bias, *_) = random(tokens, 64), experts_of(routed)
    with kernels_for(TARGETS[0]):
        routes = route_into_tiles(x, router, bias, chosen, tile_rows=16)
    experts, gates = route(x, router, bias, chosen)
    rows = routes.rows.long()
    assert torch.equal(routes.tile_experts[1:][rows // 16].long(), experts)
    assert len(rows.unique()) == rows.numel()
    assert rows.min() >= tokens and rows.max() < 16 * routes.tile_experts[0]
    assert_rounding_apart(routes.gates, gates)
    assert (routes.sources[rows].cpu() == torch.arange(tokens)[:, None]).all()
    loads = experts.flatten().bincount(minlength=routed).tolist()
    assert routes.loads.tolist() == [0, tokens, *loads]


def test_a_nan_token_stays_nan_and_harms_no_other():
    residual, x, experts = random(20, 64), random(20, 64), experts_of(8)
    x[3] = float("nan")
    with kernels_for(TARGETS[0]):
        result = mix_experts(residual, x, experts, 2, 2.5)
    others = [row for row in range(20) if row != 3]
    assert result[3].isnan().all()
    assert_rounding_apart(result[others], mix_experts(residual[others], x[others], experts, 2, 2.5))
