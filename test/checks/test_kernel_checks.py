"""Kernel checks and tuning, from the export to the commands, on a pretended GPU.

The network is a stand-in with one small operation of each kind: the interpreter is slow.
"""

import os
import re
import sys
import time
from contextlib import closing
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
from export_tools.kernels.by_pointer import SUFFIX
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
from praxis_ros.bundle.folder import Bundle
from praxis_ros.bundle.launch_list import read_launch_list
from praxis_ros.bundle.tuning import PORTABLE
from praxis_ros.bundle.writer import BundleWriter
from praxis_ros.checks import kernel_cases, kernels, tune
from praxis_ros.checks.kernel_cases import list_cases
from praxis_ros.checks.kernels import require_right_kernels
from praxis_ros.inference.process import InferenceProcess
from praxis_ros.jobs import Job
from praxis_ros.runtime import driver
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
    graph = Graph(None, replace(target, variants=VARIANTS, portable=True))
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
            assembler="13.4",
        )
        return writer.commit(staged)


@pytest.fixture(autouse=True)
def first_load(tmp_path, monkeypatch):
    monkeypatch.setenv("PRAXIS_STATE", str(tmp_path))


@pytest.fixture
def plant(gpu, monkeypatch):
    """`fault(grid, arguments)` changes each launch of that kernel, and may return another grid."""

    def planting(name, fault, portable_too=False):
        run = gpu.run

        def faulty(variant, grid, arguments):
            spared = variant.capability != pretend_gpu.CHIP.capability and not portable_too
            if variant.kernel.fn.__name__.removesuffix(SUFFIX) == name and not spared:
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
def test_a_kernel_whose_portable_variant_is_wrong_too_is_refused_and_named(
    bundle, plant, kernel, fault, words
):
    plant(kernel, fault, portable_too=True)
    with pytest.raises(PraxisError, match=rf"on this machine: [^;]*{kernel}[^;]*{words}") as caught:
        require_right_kernels(bundle)
    assert "convolution_kernel" not in str(caught.value)


def network_error(runtime):
    x = torch.randn(TOKENS, WIDTH, generator=torch.Generator().manual_seed(1))
    expected = network(make_weights(None), x)["y"].numpy()
    runtime.upload("x", x.numpy())
    runtime.run("plan.0")
    return np.linalg.norm(runtime.download("y") - expected) / np.linalg.norm(expected)


def test_any_choice_of_variants_gives_the_networks_answer_and_is_timed(bundle):
    runtime = loader_for(bundle).open()
    keys, times = [key_of(bundle, name) for name in ("linear", "mix_experts")], []
    for variants in (0, 0), (1, 2):
        stopwatch = Stopwatch(runtime.programs.driver)
        runtime.use(dict(zip(keys, variants, strict=True)), stopwatch)
        assert network_error(runtime) < 2e-3
        times.append(stopwatch.milliseconds())
    assert set(times[0]) == set(keys) and all(times[0][key] != times[1][key] for key in keys)


def test_the_portable_kernels_alone_give_the_networks_answer(bundle, gpu, monkeypatch):
    run, used = gpu.run, set()
    monkeypatch.setattr(gpu, "run", lambda x, *rest: used.add(x.capability) or run(x, *rest))
    assert network_error(loader_for(kernels.with_portable_kernels(bundle)).open()) < 2e-3
    assert used == {89}


WORKER = """
from support.fake_policy import FakePolicy
from praxis_ros.inference import worker
from praxis_ros.rigs import get_rig
from praxis_ros.runtime import driver, gpu

gpu.find_gpu = lambda: gpu.GpuInfo("H100", 90, 10**9, 10**9, False)
driver.release = lambda: {release!r}
worker.main(lambda bundle: FakePolicy(get_rig("droid")))
"""


def test_a_wrong_a_hanging_and_a_crashing_kernel_are_replaced_and_the_node_is_told(
    bundle, gpu, plant, monkeypatch, tmp_path
):
    monkeypatch.setattr(kernel_cases, "HANG_S", 0.1)
    plant("attention_kernel", changed("SCALE", lambda scale: 2 * scale))
    plant("convolution_kernel", lambda *_: setattr(gpu, "done", False))  # only in the child
    plant("route_kernel", lambda *_: os._exit(1))
    right = require_right_kernels(bundle)
    replaced = {key_of(bundle, x): PORTABLE for x in ("attention", "convolve", "mix_experts")}
    assert right.tuning == replaced and network_error(loader_for(right).open()) < 2e-3
    named = "convolution_kernel.* did not finish.*attention_kernel.* is off.*route_kernel.* ended"
    assert re.search(f"portable kernels run 3 .*{named}", right.notices()[-1])

    # The node's own process has no GPU to check on, so it can only go by what was remembered.
    (tmp_path / "gpu_worker.py").write_text(WORKER.format(release=driver.release()))
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(tmp_path), *sys.path]))
    with closing(InferenceProcess(bundle, "gpu_worker")) as endpoint:
        assert endpoint.description.tuning == {}
        endpoint.load(lambda: False)
        assert endpoint.description.tuning == replaced
        assert endpoint.description.notices == right.notices()
    assert Bundle.open(bundle.path).identity == bundle.identity  # or a restart would be refused


def test_a_kernel_that_keeps_crashing_is_not_tried_at_every_shape(bundle, plant):
    cases = {case.operation.name: case for case in list_cases(Programs(bundle), {})}
    plant("norm_kernel", lambda *_: os._exit(1))
    results = kernels.check_kernels(bundle, [*[cases["norm"]] * 5, cases["linear"]])
    failures = [result.failure and result.failure[:9] for _, result in results]
    assert failures == [*["ended the"] * 3, *["was not t"] * 2, None]


def test_refused_machine_code_names_the_driver_and_the_assembler(bundle, gpu, monkeypatch):
    monkeypatch.setattr(gpu, "cuModuleLoadData", lambda *_: 200)
    cause = r"for CUDA 13\.0, refused machine code from CUDA 13\.4's assembler: device kernel image"
    with pytest.raises(PraxisError, match=f"{cause}.*Update the driver") as caught:
        require_right_kernels(bundle)
    assert "praxis tune" not in str(caught.value)


def hang(*_):
    time.sleep(600)


def test_a_kernel_that_hangs_stops_the_first_load(bundle, gpu, monkeypatch):
    first = list_cases(Programs(bundle), {})[:1]
    monkeypatch.setattr(kernels, "list_cases", lambda *_: first)
    monkeypatch.setattr(kernels, "TIMEOUT_S", 2)
    monkeypatch.setattr(gpu, "run", hang)
    with pytest.raises(PraxisError, match=f"{first[0].kernels[0]}.* did not finish in 2 s"):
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
        (hang, "did not finish"),
    ],
)
def test_tuning_drops_a_bad_variant_and_keeps_the_rest(
    bundle, gpu, plant, capsys, monkeypatch, fault, words
):
    if fault is hang:
        monkeypatch.setattr(kernel_cases, "HANG_S", 0.1)

        def fault(*_):
            gpu.done = False  # only in the child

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


def test_a_default_that_cannot_be_launched_is_replaced(bundle, gpu, monkeypatch):
    def refuse(function, *_):
        variant = gpu.variants[function.value - 1]
        given, name = dict(variant.constants), variant.kernel.fn.__name__
        is_wide_fp8 = given.get("GROUPED") and given["TILE_ROWS"] != NARROW.rows
        return int(variant.capability == 90 and (is_wide_fp8 or name == "norm_kernel"))

    monkeypatch.setattr(gpu, "cuFuncSetAttribute", refuse)
    mixture, norm = key_of(bundle, "mix_experts"), key_of(bundle, "norm")
    right = require_right_kernels(bundle)
    assert right.tuning == {mixture: PORTABLE, norm: PORTABLE}
    assert re.search("norm_kernel.* cannot be launched: .*invalid argument", right.notices()[-1])
    usable = tune._check_variants(bundle).usable  # tuning prefers any other that is right
    assert (usable[mixture], usable[norm]) == ([2], [PORTABLE])


def test_overlap_holds_up_to_the_schedulers_limit():
    assert tune.overlap_verdict(730).startswith("will hold")
    assert tune.overlap_verdict(740).startswith("will not hold")
