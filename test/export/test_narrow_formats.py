"""What each number format costs, on weights that give activations as large as trained ones'."""

import numpy as np
import pytest
import torch
from support.small import TASK, small_checkpoint, ticks_of

from export_tools.backends.eager import eager_player
from export_tools.kernels import fp8, quantized_experts
from export_tools.model import block
from export_tools.model.schedules import trace
from export_tools.quantization.quantize import format_of, rounded
from export_tools.targets.target import Target, choose_target
from export_tools.verify.comparison import compare, rotation_errors
from export_tools.verify.reference import LeRobotPolicy
from praxis_ros import PraxisError
from praxis_ros.bundle.chips import TARGETS
from praxis_ros.policy.playback import play


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return small_checkpoint(tmp_path_factory.mktemp("outliers"), outliers=True)


@pytest.fixture(scope="module")
def expected(checkpoint):
    return play(LeRobotPolicy(checkpoint, TASK), ticks_of(checkpoint), 2)


def test_the_outliers_are_there_and_float32_follows_lerobot(checkpoint, expected, monkeypatch):
    assert (
        compare(
            "droid", play(eager_player(checkpoint, TASK), ticks_of(checkpoint), 2), expected
        ).max
        < 1e-3
    )
    player = eager_player(checkpoint, TASK, quantize="fp8")
    peaks, round_rows, mix = {"hidden": [], "tokens": []}, fp8.round_rows, block.mix_between_norms

    def noting(kind, function):
        return lambda x, *rest: (peaks[kind].append(x.abs().max()), function(x, *rest))[1]

    monkeypatch.setattr(quantized_experts.fp8, "round_rows", noting("hidden", round_rows))
    monkeypatch.setattr(block, "mix_between_norms", noting("tokens", mix))
    play(player, ticks_of(checkpoint), 1)
    assert max(peaks["tokens"]) > 900 and max(peaks["hidden"]) > 5500


@pytest.mark.parametrize(
    ("quantize", "dense"), [(None, "fp8"), ("fp8", "fp8"), ("mixed", None), ("nvfp4", "fp8")]
)
def test_no_format_overflows(checkpoint, expected, quantize, dense, monkeypatch):
    player = eager_player(checkpoint, TASK, quantize=quantize, dense=dense)
    encode, peaks = fp8.E4M3.encode, [0.0]
    monkeypatch.setattr(
        type(fp8.E4M3), "encode", lambda _, x: (peaks.append(x.abs().max()), encode(x))[1]
    )
    error = compare("droid", play(player, ticks_of(checkpoint), 2), expected).mean
    assert max(peaks) <= 448.001 and (len(peaks) > 1) == bool(dense)
    assert 1e-5 < error < (0.04 if quantize == "nvfp4" else 0.025)


def test_attentions_bound_holds_for_the_worst_token(checkpoint):
    sizes = trace(checkpoint, Target.of(None), 16).stages["step_video.0"].arguments[0]
    weights = block.block_weights(checkpoint.tensor, sizes, "encoder", 1, False, None, "fp8")
    first = (sizes.heads + sizes.key_heads) * sizes.head_width
    values = block.matrix(weights, "attention_in").values()[first : first + sizes.head_width]
    aligned = values * weights["attention_scale"]  # each row is the token that it answers most to
    normed = block.enter_block(aligned, block.input_norm(weights))[1].values()
    codes = (normed @ values.T).diagonal() / weights["attended_scale"]
    assert codes.min() > 0.8 * 448 and codes.max() <= 448


def test_the_check_rounds_the_tensors_that_the_bundle_does(checkpoint):
    target = Target.of(None, "mixed").with_dense("fp8")
    groups = trace(checkpoint, target, 16).weight_groups()
    stored = {name: x for _, make in groups for name, x in make(checkpoint.tensor).items()}
    assert "encoder.1.up_block_scales" in stored and "encoder.1.down_block_scales" not in stored
    narrow = [name for name in checkpoint.names if format_of(name, target)]
    sizes = {"fp8": 1, "nvfp4": 0.5}
    expected = sum(np.prod(checkpoint.shape(n)) * sizes[format_of(n, target)] for n in narrow)
    codes = [x for name, x in stored.items() if x.dtype == torch.uint8 and "scales" not in name]
    gate_padding = 5 * 62 * 64  # blocks, rows and width
    assert sum(x.numel() for x in codes) == expected + gate_padding
    for name in narrow:
        tensor = checkpoint.tensor(name)
        error = (rounded(name, tensor, target) - tensor).float().norm() / tensor.float().norm()
        assert 0.01 < error < 0.15, name


def test_dense_fp8_is_refused_where_it_cannot_run(monkeypatch):
    with pytest.raises(PraxisError, match=r"A100 has 8\.0"):
        Target.of(TARGETS["a100"]).with_dense("fp8")
    monkeypatch.setattr("export_tools.targets.target.local_chip", lambda: TARGETS["h100"])
    with pytest.raises(PraxisError, match="--runtime executorch"):
        choose_target("cuda", "executorch", None).with_dense("fp8")
    assert (
        Target.of(TARGETS["thor"], "mixed").with_dense("fp8").precision
        == "bfloat16+mixed+dense-fp8"
    )


def test_a_rotations_error_is_its_angle_where_roll_and_yaw_are_ill_conditioned():
    upright, tipped = np.zeros((2, 1, 7))
    upright[0, 3:6], tipped[0, 3:6] = (0, 1.56, 0), (1.5, 1.56, 1.5)
    assert compare("droid", [tipped], [upright]).max > 0.2
    assert rotation_errors("droid", [tipped], [upright])["max_degrees"] < 1
    tipped[0, 3:6] = (0, 1.56 - np.radians(20), 0)
    assert rotation_errors("droid", [tipped], [upright])["mean_degrees"] == pytest.approx(20)
    assert rotation_errors("so101", [np.zeros((1, 6))], [np.ones((1, 6))]) == {}
