"""`--quantize` on the CPU backend. A whole export takes minutes, so its parts are tested apart."""

import pytest
import torch
from executorch.runtime import Runtime
from msgspec.structs import replace
from support import manifests
from support.episode import TASK, play

from export_tools.backends.cpu.program import compile_stage
from export_tools.backends.eager import eager_player
from export_tools.checkpoint import Checkpoint
from export_tools.model.block import block_weights, feed_forward
from export_tools.model.graph import Graph
from export_tools.model.schedules import trace
from export_tools.model.sizes import Sizes
from export_tools.quantization.quantize import quantize_experts
from export_tools.targets.target import Target
from export_tools.verify import check
from export_tools.verify.episodes import open_episode
from export_tools.verify.expectation import LeRobot, expectation
from praxis_ros import PraxisError
from praxis_ros.bundle.folder import Bundle

both_formats = pytest.mark.parametrize("quantize", ["fp8", "nvfp4"])


@pytest.fixture(scope="module")
def checkpoint(tiny_checkpoint):
    return Checkpoint.open(tiny_checkpoint)


def stored(checkpoint, quantize):
    groups = trace(checkpoint, Target.of(None, quantize), 64).weight_groups()
    return {name: tensor for _, make in groups for name, tensor in make(checkpoint.tensor).items()}


@both_formats
def test_only_the_routed_experts_change(checkpoint, quantize):
    whole, quantized = stored(checkpoint, None), stored(checkpoint, quantize)
    for name, tensor in whole.items():
        if f"{name}_codes" in quantized:
            assert torch.equal(quantized[name], tensor[-1:])  # the shared expert
            values_a_byte = tensor[:-1].numel() / quantized[f"{name}_codes"].nbytes
            assert values_a_byte == {"fp8": 1, "nvfp4": 2}[quantize]
        else:
            assert torch.equal(quantized[name], tensor)
    assert sum(name.endswith("_codes") for name in quantized) == 2 * 3


@pytest.mark.parametrize(("quantize", "dense"), [("fp8", None), ("nvfp4", "fp8")])
@pytest.mark.slow
def test_executorch_runs_a_quantized_block_as_pytorch_does(checkpoint, quantize, dense, tmp_path):
    sizes = Sizes.from_config(checkpoint.model_config, (64, 256), 64, torch.float32)
    weights = block_weights(checkpoint.tensor, sizes, "encoder", 1, False, quantize, dense)
    weights["x"] = torch.randn(200, sizes.width, generator=torch.Generator().manual_seed(0))

    def block(weights):
        return {"out": feed_forward(sizes, weights, weights["x"], weights["x"])[0]}

    graph = Graph(checkpoint.tensor, Target.of(None))
    graph.call("test", block, graph.weights("block", lambda _: weights))
    (call,), (stage,) = graph.schedules["test"], graph.stages.values()
    inputs = [weights[name.removeprefix("block.")].contiguous() for name in call.inputs]
    compile_stage(stage, tmp_path, graph.target)
    program = Runtime.get().load_program(tmp_path / "program.pte")
    result = program.load_method("forward").execute([tensor.numpy() for tensor in inputs])[0]
    rows_apart = (torch.as_tensor(result) - stage(*inputs)[0]).abs().amax(1)
    # A value on the edge between two codes may fall either way.
    assert (rows_apart < 1e-4).float().mean() > 0.97


@both_formats
@pytest.mark.slow
def test_the_check_reports_the_quantization_error_and_still_detects_a_fault(
    checkpoint, quantize, tmp_path, monkeypatch
):
    manifest = Bundle.open(manifests.write_bundle(tmp_path / "bundle").path).manifest
    task = replace(manifest.tasks[0], text=TASK)
    manifest = replace(
        manifest, precision=f"float32+{quantize}", policy=checkpoint.settings, tasks=(task,)
    )

    def actions():
        player = eager_player(checkpoint, TASK, quantize=quantize)
        return play(player, open_episode(checkpoint.settings), 3)

    expected = expectation(LeRobot(TASK, "cpu", {}, 3), checkpoint, Target.of(None, quantize))
    record = check.check_bundle(actions(), manifest, expected)
    assert 0.5 < record.mean_error / record.quantization_error < 2

    def with_scales_doubled(*arguments):
        packed = quantize_experts(*arguments)
        return packed._replace(scale=2 * packed.scale)

    monkeypatch.setattr("export_tools.model.block.quantize_experts", with_scales_doubled)
    with pytest.raises(PraxisError, match=r"over the tolerance.*Its number formats cost"):
        check.check_bundle(actions(), manifest, expected)


def test_experts_that_do_not_fill_whole_blocks_are_refused():
    with pytest.raises(PraxisError, match="64 by 40"):
        quantize_experts(torch.zeros(2, 64, 40), "nvfp4")
