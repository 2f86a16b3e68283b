"""From `praxis export --backend tensorrt` to actions, with stand-ins for all that needs a GPU."""

import inspect
import json
import shlex
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import tensorrt_rtx
import torch
from support import pretend_tensorrt as pretend
from support.episode import TASK

from export_tools.backends import eager
from export_tools.backends.tensorrt.engines import EngineBuilder
from export_tools.common.arrays import to_numpy, to_torch
from export_tools.export import export_bundle
from export_tools.pipeline import network
from export_tools.targets import target
from export_tools.verify import self_test
from praxis_ros import Policy
from praxis_ros.bundle.chips import Chip
from praxis_ros.bundle.weights import read_tensors
from praxis_ros.cli import main
from praxis_ros.doctor import machine
from praxis_ros.errors import PraxisError
from praxis_ros.policy import bundle_player
from praxis_ros.policy.canvas import Canvas
from praxis_ros.runtime import executorch, gpu
from praxis_ros.runtime.gpu import GpuInfo
from praxis_ros.runtime.tensorrt import TensorRtRunner

SPARK = Chip(121, 48, "GB10")
LABEL = "built, never run on hardware"


@pytest.fixture(scope="module")
def exported(tiny_checkpoint, tmp_path_factory):
    """An unchecked float32 bundle whose engines are ONNX models, and the stages of its experts."""
    folder, experts = tmp_path_factory.mktemp("tensorrt"), {}
    (folder / "compiled").mkdir()
    (folder / "compiled" / "program.pte").touch()

    def compile_stages(stages, _):
        experts.update(stages)
        return ((name, folder / "compiled") for name in stages)

    def plain_player(*args, device, chip, **options):
        return eager.eager_player(*args, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PRAXIS_CACHE", str(folder / "cache"))
        patch.setattr("export_tools.pipeline.preflight.require_tools", lambda *_: None)
        patch.setattr(target, "GPU_DTYPE", torch.float32)
        patch.setattr(network, "compile_stages", compile_stages)
        patch.setattr(EngineBuilder, "build", lambda _, name, model: model)
        patch.setattr(self_test, "eager_player", plain_player)
        patch.setattr(target, "local_chip", lambda: SPARK)
        tasks = [TASK, "Don't"]
        bundle = export_bundle(tiny_checkpoint, folder / "bundle", tasks, "tensorrt", checked=False)
    return bundle, experts


@pytest.fixture
def bundle(exported, monkeypatch):
    """That bundle, on a pretended DGX Spark."""
    bundle, experts = exported

    def method(stage):
        results = []  # ExecuTorch writes each call's result over the last

        def execute(inputs, clone_outputs):
            (mixed,) = stage(*(to_torch(np.array(x)) for x in inputs))
            results.append(results.pop() if results else pretend.Borrowed(to_numpy(mixed)))
            results[0].array[...] = to_numpy(mixed)
            return results

        return SimpleNamespace(execute=execute)

    def load(_, file, block):
        path = bundle.path / file
        return {name: pretend.asarray(x, offset=16) for name, x in read_tensors(path).items()}

    methods = {name: method(stage) for name, stage in experts.items()}
    monkeypatch.setitem(sys.modules, "cupy", pretend.CUPY)
    monkeypatch.setattr(gpu, "find_gpu", lambda: GpuInfo("GB10", 121, 10**9, 10**9, True))
    monkeypatch.setattr(executorch, "load_methods", lambda _: methods)
    monkeypatch.setattr(gpu.GpuMemory, "_load", load)
    monkeypatch.setattr(bundle_player, "CudaCanvas", Canvas)
    monkeypatch.setattr(tensorrt_rtx, "Runtime", pretend.Runtime)
    return bundle


@pytest.mark.parametrize("name", ["Runtime", "ICudaEngine", "IExecutionContext"])
def test_the_stand_in_offers_only_calls_that_tensorrt_has(name):
    for call, ours in vars(getattr(pretend, name)).items():
        if not call.startswith("_"):
            real = getattr(getattr(tensorrt_rtx, name), call)
            assert isinstance(real, property) == isinstance(ours, property)
            for parameter in inspect.signature(ours).parameters if callable(ours) else ():
                assert f"{parameter}: " in real.__doc__


def test_the_first_load_checks_every_engine_against_pytorch(bundle, monkeypatch):
    test = bundle.manifest.self_test
    assert (bundle.manifest.check, test.reference, test.tolerance) == (None, "pytorch", 1e-3)
    runner, called = TensorRtRunner, set()
    call = runner.call
    monkeypatch.setattr(runner, "call", lambda *args: called.add(args[1]) or call(*args))
    Policy(bundle)
    assert called == set(bundle.manifest.programs)


def test_an_engine_that_miscomputes_stops_the_load(bundle, monkeypatch):
    runner, wrong = TensorRtRunner, bundle.manifest.schedules["group.5"][0].program
    call = runner.call

    def spoiled(self, program, inputs):
        results = call(self, program, inputs)
        return [pretend.asarray(-x) for x in results] if program == wrong else results

    monkeypatch.setattr(runner, "call", spoiled)
    with pytest.raises(PraxisError, match=r"failed its self-test.*differ from PyTorch's"):
        Policy(bundle)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda patch: patch.setattr(tensorrt_rtx, "__version__", "9.9"), "this machine has 9.9"),
        (lambda patch: patch.setitem(sys.modules, "tensorrt_rtx", None), "cannot be imported"),
        (
            lambda patch: patch.setattr(
                gpu, "find_gpu", lambda: GpuInfo("A100", 80, 10**9, 10**9, False)
            ),
            "another GPU: GB10",
        ),
        (
            lambda patch: patch.setattr(
                pretend.Runtime, "deserialize_cuda_engine", lambda *_: None
            ),
            "cannot load programs/",
        ),
        (
            lambda patch: patch.setattr(
                pretend.ICudaEngine, "create_execution_context", lambda *_: None
            ),
            "cannot prepare",
        ),
        (
            lambda patch: patch.setattr(
                pretend.IExecutionContext, "execute_async_v3", lambda *_: False
            ),
            "cannot run",
        ),
    ],
    ids=["version", "package", "gpu", "engine", "context", "call"],
)
def test_a_refusal_ends_with_the_command_that_rebuilds(bundle, monkeypatch, change, cause):
    change(monkeypatch)
    with pytest.raises(PraxisError, match=cause) as refusal:
        Policy(bundle)
    assert shlex.split(str(refusal.value).partition(": praxis export ")[2]) == [
        *(bundle.manifest.origin.checkpoint, "--output", f"{bundle.path}-rebuilt"),
        *(f"--task={TASK}", "--task=Don't", "--backend", "tensorrt", "--max-task-tokens", "64"),
        "--no-check",
    ]


def test_the_doctor_compares_tensorrts_version(bundle, monkeypatch):
    assert "is what built the engines" in str(list(machine.check_machine(bundle)))
    monkeypatch.setattr(tensorrt_rtx, "__version__", "9.9")
    assert "this machine has 9.9" in str(list(machine.check_machine(bundle)))


def test_the_untested_status_is_in_the_manifest_the_notices_and_the_help(exported, capsys):
    path = exported[0].path
    assert json.loads((path / "manifest.json").read_text())["tensorrt"]["status"] == LABEL
    assert main(["inspect", str(path)]) == 0
    assert LABEL in capsys.readouterr().out
    with pytest.raises(SystemExit):
        main(["export", "--help"])
    assert LABEL in " ".join(capsys.readouterr().out.split())


def test_without_a_gpu_the_export_is_refused(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    words = ["export", "a", "--task=b", f"--output={tmp_path / 'c'}", "--backend=tensorrt"]
    assert main(words) == 2
    assert "--backend tensorrt compiles for this machine's GPU" in capsys.readouterr().err
