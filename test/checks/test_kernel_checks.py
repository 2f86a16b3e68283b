"""Kernel checks and tuning, from the export to the commands, on a pretended GPU.

The network is a stand-in with one small operation of each kind: the interpreter is slow.
"""

import os
import time
from dataclasses import replace

import msgspec
import numpy as np
import pytest
import torch
from support import manifests, pretend_gpu
from support.kernels import ON_GPU

from export_tools.backends.graph import program
from export_tools.backends.graph.workspace import plan_workspace
from export_tools.common.arrays import to_numpy
from export_tools.kernels.attention import Pattern, attention
from export_tools.kernels.convolution import convolve
from export_tools.kernels.experts import Experts, mix_experts
from export_tools.kernels.linear import linear
from export_tools.kernels.norm import norm
from export_tools.kernels.quantized_experts import QuantizedExperts
from export_tools.model.graph import Buffer, Graph
from export_tools.quantization.quantize import quantize_experts
from export_tools.targets.chips import Tile
from export_tools.targets.target import Target
from export_tools.verify.kernels import kernel_checks
from praxis_ros import Policy, PraxisError
from praxis_ros.bundle import manifest
from praxis_ros.bundle.launch_list import read_launch_list
from praxis_ros.bundle.writer import BundleWriter
from praxis_ros.checks import kernels, tune
from praxis_ros.checks.kernel_cases import list_cases
from praxis_ros.checks.kernels import require_right_kernels
from praxis_ros.jobs import Job
from praxis_ros.runtime.opening import loader_for
from praxis_ros.runtime.programs import Programs
from praxis_ros.runtime.stopwatch import Stopwatch

pytestmark = [
    pytest.mark.skipif(ON_GPU, reason="the kernels are not interpreted beside a GPU"),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),  # of rows that nothing reads
    pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning"),
]

TOKENS, WIDTH = 64, 64
NARROW = Tile(32, 32, 32, 4, 2)
VARIANTS = ((("linear.short", NARROW),), (("fp8.up", NARROW), ("fp8.down", NARROW)))


def make_weights(_):
    random = torch.Generator().manual_seed(0)

    def draw(*shape):
        return torch.randn(shape, generator=random) / shape[-1] ** 0.5

    weights = {"matrix": draw(WIDTH, WIDTH), "scale": 1 + draw(WIDTH), "bias": draw(3)}
    weights |= {"taps": draw(WIDTH, 1, 1, 1, WIDTH), "router": draw(3, WIDTH)}
    for name, shape in {"up": (64, WIDTH), "down": (WIDTH, 32)}.items():
        packed = quantize_experts(draw(3, *shape), "fp8")._asdict()
        weights |= {name: draw(1, *shape)} | {f"{name}_{key}": x for key, x in packed.items()}
    return weights


def network(weights, x):
    x = linear(norm(x, weights["scale"], 1e-6), weights["matrix"])
    x = convolve(x.view(1, 8, 8, WIDTH), weights["taps"], weights["scale"]).view(TOKENS, WIDTH)
    x = x + attention(x, torch.cat([x[:32], x[:32] * 0.5]), Pattern(1, 0, TOKENS), 32)
    matrices = (weights[name] for name in ("router", "bias", "up", "down"))
    experts = Experts(*matrices, QuantizedExperts.from_weights(weights))
    return {"y": mix_experts(x, x, experts, 2, 2.5)}


@pytest.fixture(scope="module")
def gpu():
    with pytest.MonkeyPatch.context() as patch:
        (pretended := pretend_gpu.Gpu()).install(patch)
        yield pretended


@pytest.fixture(scope="module")
def bundle(gpu, tmp_path_factory):
    folder, target = tmp_path_factory.mktemp("checks"), Target.of(pretend_gpu.CHIP)
    graph = Graph(None, replace(target, variants=VARIANTS))
    x = Buffer("x", manifest.TensorSpec(dtype="float32", shape=(TOKENS, WIDTH)))
    graph.call("plan.0", network, graph.weights("all", make_weights), x)
    graph.schedules |= {"group.0": [], "finish.0": []}
    ((name, stage),) = graph.stages.items()
    with BundleWriter(folder / "bundle") as writer, pytest.MonkeyPatch.context() as patch:
        patch.setenv("PRAXIS_CACHE", str(folder))
        program.compile_stage(stage, writer.folder, graph.target)
        writer.path("checks.json").write_bytes(msgspec.json.encode(kernel_checks(graph, "cpu")))
        weights = {f"all.{key}": to_numpy(value) for key, value in make_weights(None).items()}
        writer.write_tensors("all.safetensors", weights)
        files = {"file": program.LIST_FILE, "data_file": program.CODE_FILE}
        tensors = {"inputs": stage.inputs, "outputs": stage.outputs}
        scratch = read_launch_list(writer.folder / program.LIST_FILE).scratch_bytes
        staged = manifests.stage_bundle(
            writer,
            backend="cuda",
            gpu=target.gpu,
            programs={name: manifest.Program(runtime="graph", **files, **tensors)},
            schedules={"plan.0": tuple(graph.schedules["plan.0"])},
            workspace=plan_workspace(graph, {name: scratch}),
            weight_files=("all.safetensors",),
            kernel_checks_file="checks.json",
        )
        return writer.commit(staged)


@pytest.fixture(autouse=True)
def first_load(tmp_path, monkeypatch):
    monkeypatch.setenv("PRAXIS_STATE", str(tmp_path))


@pytest.fixture
def plant(gpu, monkeypatch):
    """`fault(grid, arguments)` changes each launch of that kernel, and may return another grid."""

    def planting(name, fault):
        run = gpu.run

        def faulty(variant, grid, arguments):
            if variant.kernel.fn.__name__ == name:
                grid = fault(grid, arguments := dict(arguments)) or grid
            run(variant, grid, arguments)

        monkeypatch.setattr(gpu, "run", faulty)

    return planting


def changed(name, change):
    return lambda _, arguments: arguments.update({name: change(arguments[name])})


def key_of(bundle, name):
    return next(x.key for x in list_cases(Programs(bundle), {}) if x.operation.name == name)


def test_right_kernels_pass_and_are_checked_once_for_each_tuning(bundle, monkeypatch):
    runs, check = [], kernels.check_kernels
    monkeypatch.setattr(kernels, "check_kernels", lambda *args: runs.append(1) or check(*args))

    def runs_kernels(bundle):
        runs.clear()
        require_right_kernels(bundle)
        return bool(runs)

    assert runs_kernels(bundle) and not runs_kernels(bundle)
    assert runs_kernels(replace(bundle, tuning={key_of(bundle, "linear"): 1}))


@pytest.mark.parametrize(
    ("kernel", "fault", "words"),
    [
        ("matmul_kernel", changed("INPUTS", lambda _: 0), "is off by"),
        ("attention_kernel", changed("SCALE", lambda scale: 1.01 * scale), "is off"),
        ("norm_kernel", changed("ROWS", lambda rows: rows - 1), "unwritten"),
        ("gate_add_kernel", changed("GAIN", lambda gain: 1.03 * gain), "is off"),
        ("elementwise_kernel", changed("NUMBER", lambda number: 0.99 * number), "is off"),
    ],
)
def test_a_wrong_kernel_is_refused_and_named(bundle, plant, kernel, fault, words):
    plant(kernel, fault)
    with pytest.raises(PraxisError, match=rf"on this machine: [^;]*{kernel}[^;]*{words}") as caught:
        require_right_kernels(bundle)
    assert "convolution_kernel" not in str(caught.value)


def test_any_choice_of_variants_gives_the_networks_answer_and_is_timed(bundle):
    x = torch.randn(TOKENS, WIDTH, generator=torch.Generator().manual_seed(1))
    expected, runtime = network(make_weights(None), x)["y"].numpy(), loader_for(bundle).open()
    keys, times = [key_of(bundle, name) for name in ("linear", "mix_experts")], []
    for variants in (0, 0), (1, 2):
        stopwatch = Stopwatch(runtime.programs.driver)
        runtime.use(dict(zip(keys, variants, strict=True)), stopwatch)
        runtime.upload("x", x.numpy())
        runtime.run("plan.0")
        error = np.linalg.norm(runtime.download("y") - expected) / np.linalg.norm(expected)
        assert error < 2e-3
        times.append(stopwatch.milliseconds())
    assert set(times[0]) == set(keys) and all(times[0][key] != times[1][key] for key in keys)


def hang(*_):
    time.sleep(600)


def test_a_kernel_that_hangs_stops_the_first_load(bundle, gpu, monkeypatch):
    first = list_cases(Programs(bundle), {})[:1]
    monkeypatch.setattr(kernels, "list_cases", lambda *_: first)
    monkeypatch.setattr(kernels, "TIMEOUT_S", 3)
    monkeypatch.setattr(gpu, "run", hang)
    with pytest.raises(PraxisError, match=f"{first[0].kernels[0]}.* did not finish in 3 s"):
        Policy(bundle)


def test_the_checks_start_a_fresh_interpreter_and_pass_on_its_error(bundle, monkeypatch):
    monkeypatch.setattr(kernels, "Job", Job)  # not forked, so without the pretended GPU
    with pytest.raises(PraxisError, match=r"^this bundle needs an NVIDIA GPU"):
        require_right_kernels(bundle)


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (changed("INPUTS", lambda inputs: inputs - 32), "is off by"),
        (lambda *_: os._exit(1), "ended the process"),
        pytest.param(hang, "did not finish", marks=pytest.mark.slow),
    ],
)
def test_tuning_drops_a_bad_variant_and_keeps_the_rest(
    bundle, plant, capsys, monkeypatch, fault, words
):
    if fault is hang:
        monkeypatch.setattr(kernels, "TIMEOUT_S", 15)

    def in_narrow_dense_tiles(grid, x):
        return (
            fault(grid, x)
            if x["TILE_ROWS"] == NARROW.rows and not x["SCALED"] and not x["GROUPED"]
            else None
        )

    plant("matmul_kernel", in_narrow_dense_tiles)
    usable = tune._check_variants(bundle).usable
    assert usable[key_of(bundle, "linear")] == [0]
    assert usable[key_of(bundle, "mix_experts")] == [0, 2]
    assert f"matmul_kernel (`linear` in network.0, variant 1) {words}" in capsys.readouterr().out


def test_tuning_replaces_a_default_that_cannot_be_launched(bundle, gpu, monkeypatch):
    def refuse_wide_fp8(function, *_):
        variant = gpu.variants[function.value - 1]
        is_fp8 = dict(variant.constants).get("GROUPED", False)
        return int(is_fp8 and dict(variant.constants)["TILE_ROWS"] != NARROW.rows)

    monkeypatch.setattr(gpu, "cuFuncSetAttribute", refuse_wide_fp8)
    monkeypatch.setattr(gpu, "cuGetErrorString", lambda *_: None, raising=False)
    with pytest.raises(PraxisError, match=r"matmul_kernel.*cannot be launched.*praxis tune"):
        require_right_kernels(bundle)
    assert tune._check_variants(bundle).usable[key_of(bundle, "mix_experts")] == [2]


def test_overlap_holds_up_to_the_schedulers_limit():
    assert tune.overlap_verdict(730).startswith("will hold")
    assert tune.overlap_verdict(740).startswith("will not hold")
