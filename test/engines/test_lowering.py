"""Stages as ONNX: run by ONNX Runtime through the real schedules, and built by TensorRT."""

from dataclasses import replace

import numpy as np
import onnx
import pytest
import torch
from support.episode import TASK
from support.pretend_tensorrt import onnx_session

from export_tools.backends import eager
from export_tools.backends.tensorrt.engines import EngineBuilder
from export_tools.backends.tensorrt.pieces import split_graph
from export_tools.checkpoint import Checkpoint
from export_tools.common.arrays import to_numpy, to_torch
from export_tools.model.schedules import trace
from export_tools.synthetic.writer import synthesize
from export_tools.targets.target import Target
from export_tools.verify.comparison import compare
from export_tools.verify.episodes import open_episode
from export_tools.verify.reference import LeRobotPolicy
from praxis_ros.bundle.chips import Chip
from praxis_ros.bundle.manifest import Gpu
from praxis_ros.errors import PraxisError
from praxis_ros.policy.playback import play
from praxis_ros.runtime.tensorrt import input_name

SPARK = Chip(121, 48)
RTX = ("tensorrt_rtx",)


def lowered_for(checkpoint, quantize=None):
    return split_graph(trace(checkpoint, Target.of(SPARK, quantize), 64))


@pytest.fixture(scope="module")
def tiny(tiny_checkpoint):
    return Checkpoint.open(tiny_checkpoint)


@pytest.fixture(scope="module")
def lowered(tiny):
    return lowered_for(tiny)


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    """Engines are called again and again, with two guidance branches, over three steps."""
    shapes = {"encoder_depth": 7, "decoder_depth": 5, "tile": (32, 64), "camera": (40, 64)}
    sampler = {"cfg_scale": 3.0, "num_steps": 3}
    return Checkpoint.open(synthesize(tmp_path_factory.mktemp("deep"), "yam", **shapes, **sampler))


@pytest.fixture
def onnx_player(monkeypatch):
    """The eager player, with the pieces in place of the stages. The experts stay in PyTorch."""

    def as_stage(model):
        session = onnx_session(model)

        def run(*tensors):
            inputs = {input_name(index): to_numpy(x) for index, x in enumerate(tensors)}
            return [to_torch(result) for result in session.run(None, inputs)]

        return run

    def trace_pieces(checkpoint, plain, text_tokens):
        spark = replace(Target.of(SPARK, plain.experts), dtype=plain.dtype)
        graph = trace(checkpoint, spark, text_tokens)
        models, experts, graph.schedules = split_graph(graph)
        graph.stages = experts | {name: as_stage(piece.model) for name, piece in models.items()}
        graph.target = plain
        return graph

    def make(checkpoint, **options):
        with monkeypatch.context() as patch:
            patch.setattr(eager, "trace", trace_pieces)
            return eager.eager_player(checkpoint, TASK, **options)

    return make


@pytest.mark.parametrize("name", ["tiny", "deep"])
def test_onnx_runtime_gives_lerobots_actions(name, request, onnx_player):
    checkpoint = request.getfixturevalue(name)
    episode = open_episode(checkpoint.settings)
    expected = play(LeRobotPolicy(checkpoint, TASK), episode, 3)
    player = onnx_player(checkpoint)
    actions = play(player, episode, 2)  # the history as a clip; then group by group
    for tick in range(24):
        player.observe(*episode[22 + tick])
        player.work_ahead(23 - tick)
    actions.append(player.predict())
    difference = player.rig.difference(np.concatenate(actions), np.concatenate(expected))
    assert np.abs(difference).max() < 1e-4


def test_sixteen_bit_pieces_are_as_close_as_the_plain_definitions(tiny, onnx_player):
    """In float16, since ONNX Runtime multiplies no bfloat16 on a CPU. The graphs are the same."""
    episode, rig = open_episode(tiny.settings), tiny.settings.rig
    exact = play(eager.eager_player(tiny, TASK), episode, 2)
    plain = play(eager.eager_player(tiny, TASK, dtype=torch.float16), episode, 2)
    pieces = play(onnx_player(tiny, dtype=torch.float16), episode, 2)
    assert compare(rig, pieces, exact).mean < 2 * compare(rig, plain, exact).mean


def test_every_product_is_in_sixteen_bits_and_no_engine_holds_a_weight(lowered):
    for program in lowered.models.values():
        graph = onnx.shape_inference.infer_shapes(program.model, True, True).graph
        types = {value.name: value.type.tensor_type.elem_type for value in graph.value_info}
        products = [node for node in graph.node if node.op_type in ("MatMul", "Conv")]
        assert products
        assert onnx.TensorProto.FLOAT not in {types[node.output[0]] for node in products}
        for constant in graph.initializer:  # shapes, row numbers and single factors
            assert constant.data_type == onnx.TensorProto.INT64 or not constant.dims


@pytest.mark.parametrize("quantize", [None, "nvfp4"])
def test_routed_experts_never_reach_an_engine(tiny, lowered, quantize):
    lowered = lowered_for(tiny, quantize=quantize) if quantize else lowered
    readers = {
        call.program
        for calls in lowered.schedules.values()
        for call in calls
        if any(name.startswith(("encoder.1.up", "decoder.1.down")) for name in call.inputs)
    }
    assert readers
    assert readers <= lowered.experts.keys()


def test_one_engine_serves_every_block_of_a_kind(deep):
    lowered = lowered_for(deep)
    for stage, blocks in (("encode_window", 7), ("encode_chunk", 7), ("step_video", 5)):
        called = [call.program for call in lowered.schedules["plan.1"] if stage in call.program]
        assert len(called) >= blocks
        first = called[:blocks]
        assert len(set(first)) < blocks


@pytest.mark.parametrize("capability", [80, 121])
@pytest.mark.slow
def test_engines_build(lowered, capability, tmp_path, monkeypatch):
    monkeypatch.setenv("PRAXIS_CACHE", str(tmp_path))
    builder = EngineBuilder(Gpu(name="absent", compute_capability=capability), RTX)
    models = lowered.models  # only the experts depend on the chip
    engines = {name: builder.engine(name, program.model) for name, program in models.items()}
    for name, engine in engines.items():
        assert f"sm{capability}".encode() in engine.read_bytes(), name
    assert b"_gemm_mha" in engines["step_video.0.0"].read_bytes(), "attention is no longer fused"

    monkeypatch.delattr(EngineBuilder, "build")
    assert all(builder.engine(name, models[name].model) == engines[name] for name in models)


def test_what_tensorrt_cannot_build_is_explained(tmp_path, monkeypatch):
    with pytest.raises(PraxisError, match=r"no engines for H100.*tensorrt package.*--backend cuda"):
        EngineBuilder(Gpu(name="H100", compute_capability=90), RTX)
    spark = Gpu(name="GB10", compute_capability=121)
    (tmp_path / "just_a_folder").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(PraxisError, match=r"needs TensorRT.*is not TensorRT.*pip install"):
        EngineBuilder(spark, ("tensorrt_that_is_absent", "just_a_folder"))
    with pytest.raises(PraxisError, match=r"cannot build piece \(.*parse.*\)"):
        EngineBuilder(spark, RTX).build("piece", b"not a model")
