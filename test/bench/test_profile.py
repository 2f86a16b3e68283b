import pytest

from export_tools.bench import profile
from export_tools.bench.profile_costs import Cost, chunk_costs
from export_tools.checkpoint import Checkpoint
from export_tools.model.schedules import trace
from export_tools.synthetic.writer import synthesize
from export_tools.targets.target import Target
from praxis_ros import PraxisError
from praxis_ros.bundle.chips import Chip

RATES = {"tflop_per_s": 1000.0, "gigabytes_per_s": 1000.0}
COSTS = [
    Cost("VAE", "convolution", "convolution_kernel", 2 * 10**12, 10**9),  # arithmetic: 2 ms
    Cost("Decoder", "norm", "norm_kernel", 0, 3 * 10**9),  # memory: 3 ms
]


def test_time_is_shared_among_steps_copies_and_gaps():
    kernels = [("convolution_kernel", 4.0), ("some_copy", 0.5), ("norm_kernel", 5.0)]
    calls = [("VAE", 4.75), ("Decoder", 6.0)]
    rows = profile.attribute(COSTS * 2, kernels * 2, calls * 2, RATES, chunks=2)
    assert [row[:4] for row in rows] == [
        ("VAE", "convolution", 4.0, 2.0),
        ("VAE", "layout copies", 0.5, 0.0),
        ("VAE", "launch gaps", 0.25, 0.0),
        ("Decoder", "norm", 5.0, 3.0),
        ("Decoder", "launch gaps", 1.0, 0.0),
    ]


def test_a_graphs_gaps_are_the_idle_time_between_its_kernels():
    spans = [(15.0, 20.0, "norm_kernel"), (10.0, 14.0, "convolution_kernel"), (13.0, 14.5, "copy")]
    rows = profile.attribute(COSTS, list(profile.with_gaps(spans)), [], RATES, chunks=1)
    assert [row[:3] for row in rows] == [
        ("VAE", "convolution", 4.0),
        ("VAE", "launch gaps", 0.5),
        ("VAE", "layout copies", 0.5),
        ("Decoder", "norm", 5.0),
    ]


def test_a_bundle_with_other_kernels_is_not_mislabelled():
    with pytest.raises(PraxisError, match="other kernels"):
        profile.attribute(COSTS, [("norm_kernel", 1), ("norm_kernel", 1)], [], RATES, 1)


def test_a_postponed_launch_keeps_its_label():
    steps = {"taps": "matmul", "a": "norm", "b": "rotary", "QKV": "matmul", "c": "attention"}
    costs = [Cost("Decoder", step, kernel, 0, 0) for step, kernel in steps.items()]
    kernels = [("norm", 1), ("rotary", 2), ("matmul", 3), ("attention", 4), ("matmul", 5)]
    rows = profile.attribute(costs, kernels, [("Decoder", 15)], RATES, 1)
    assert [row.step for row in rows] == ["taps", "c", "QKV", "b", "a", "launch gaps"]


def test_the_full_size_experts_are_counted_by_their_chosen_rows(tmp_path):
    checkpoint = Checkpoint.open(synthesize(tmp_path / "full", "droid", "full"))
    costs = chunk_costs(trace(checkpoint, Target.of(Chip(90, 132)), 64), depth=1)
    rows, blocks, matrix = 2 * (4 + 4368) * 9, 5, 1280 * 3072
    for step, multiply_adds, values in [
        (
            "up-projection and SwiGLU",
            rows * 2 * matrix,
            129 * 2 * matrix + rows * (3072 / 9 + 1280),
        ),
        ("down-projection", rows * matrix, 129 * matrix + rows * (2 * 1280 + 3072)),  # two parts
    ]:
        parts = [c for c in costs if (c.stage, c.step) == ("Decoder", f"expert {step}")]
        assert sum(c.operations for c in parts) == blocks * 2 * multiply_adds
        assert sum(c.bytes for c in parts) == pytest.approx(blocks * 2 * values, rel=1e-3)
