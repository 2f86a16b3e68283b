"""A `graph` bundle from export to actions: on the GPU if there is one, else on a pretended one."""

import sys
from functools import partial

import numpy as np
import pytest
from msgspec import UNSET
from msgspec.structs import replace
from support import pretend_gpu
from support.kernels import ON_GPU
from support.small import TASK, largest_difference, small_checkpoint, ticks_of

from export_tools import export
from export_tools.backends.eager import eager_player
from export_tools.backends.graph.program import compile_stage
from export_tools.pipeline import network, preflight
from export_tools.pipeline.preflight import (
    require_tools,  # the `bundle` fixture patches the module's
)
from export_tools.synthetic.writer import synthesize
from export_tools.targets import target
from export_tools.verify.episodes import open_episode
from praxis_ros import Policy, PraxisError
from praxis_ros.bundle.inspect import describe
from praxis_ros.bundle.manifest import Span
from praxis_ros.bundle.manifest_file import read_manifest, write_manifest
from praxis_ros.checks.record import CheckRecord
from praxis_ros.doctor import machine
from praxis_ros.policy.playback import play
from praxis_ros.runtime.network import Network
from praxis_ros.runtime.opening import loader_for

pretended = pytest.mark.skipif(ON_GPU, reason="the kernels are not interpreted beside a GPU")
needs_gpu = pytest.mark.skipif(not ON_GPU, reason="no GPU")
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # of rows that nothing reads


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return small_checkpoint(tmp_path_factory.mktemp("graphs"))


@pytest.fixture(scope="module")
def bundle(checkpoint, tmp_path_factory):
    """In float32, and without a self-test, which would take the interpreter minutes."""

    def compile_stages(stages, target):
        for name, stage in stages.items():
            compile_stage(stage, folder := tmp_path_factory.mktemp("program"), target)
            yield name, folder

    with pytest.MonkeyPatch.context() as patch:
        pretend_gpu.Gpu().install(patch)
        patch.setattr(network, "compile_stages", compile_stages)
        patch.setenv("PRAXIS_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setattr(network, "device_for", lambda _: "cpu")
        patch.setattr(preflight, "require_tools", lambda *_: None)
        patch.setattr(export, "_tested", lambda _, manifest, *__: manifest)
        output = tmp_path_factory.mktemp("exported") / "bundle"
        yield export.export_bundle(
            checkpoint.folder, output, [TASK], "cuda", checked=False, max_task_tokens=16
        )


@pretended
@pytest.mark.slow
def test_a_cold_and_a_warm_chunk_are_those_of_the_plain_definitions(bundle, checkpoint):
    """The second chunk reads history from a workspace that the first has written all over."""
    CheckRecord(bundle).store_kernels()  # checking them would take minutes
    plain, ticks = eager_player(checkpoint, TASK, text_tokens=16), ticks_of(checkpoint)
    actions = play(Policy(bundle), ticks, 2)
    assert largest_difference(plain.rig, actions, play(plain, ticks, 2)) < 1e-4


@pretended
def test_a_call_runs_alone_with_other_weights(bundle):
    runtime, manifest = loader_for(bundle).open(), bundle.manifest
    call = manifest.schedules["finish.0"][0]
    for name, spec in zip(call.inputs, manifest.programs[call.program].inputs, strict=True):
        if name in manifest.workspace.buffers:
            runtime.upload(name, np.ones(spec.shape, spec.numpy_dtype))
    replaced = {"expert.out_bias": np.full(40, 2, np.float32), "step.0.interval": np.float32([3])}
    runtime.run_call(call, ["expert.out"], replaced)
    np.testing.assert_array_equal(runtime.download("actions"), np.full((6, 40), 1 + 3 * 2))


@pretended
def test_inspect_and_the_doctor_name_the_runtime(bundle):
    assert "run as CUDA graphs" in describe(bundle) and bundle.manifest.made_by.gpu == "H100"
    findings = " ".join(map(str, machine.check_machine(bundle)))
    assert "need no ExecuTorch" in findings and "executorch" not in findings


@pretended
def test_a_schedule_whose_inputs_are_not_there_is_not_run(bundle):
    network = Network(loader_for(bundle).open())
    assert not network.can_finish(1) and not network.can_continue_with(1)
    with pytest.raises(PraxisError, match=r"'plan\.1' reads .* not been set"):
        network.plan(1, np.zeros(1, np.float32))
    with pytest.raises(PraxisError, match="'state' has 40 bytes, not 44"):
        network.finish(0, np.zeros(1, np.float32), np.zeros(11, np.float32))


def moved(manifest, name, **changes):
    workspace = manifest.workspace
    buffers = workspace.buffers | {name: replace(workspace.buffers[name], **changes)}
    return replace(manifest, workspace=replace(workspace, buffers=buffers))


def with_scratch_over_everything(manifest):
    scratch = dict.fromkeys(manifest.programs, Span(offset=0, size=manifest.workspace.size))
    return replace(manifest, workspace=replace(manifest.workspace, scratch=scratch))


@pretended
@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (partial(replace, workspace=UNSET), "programs and its workspace do not match"),
        (partial(moved, name="video", offset=1 << 40), "'video' leaves the workspace"),
        (partial(moved, name="frames", size=16), "too little space for 'frames'"),
        (with_scratch_over_everything, "overwrites .* too early"),
    ],
)
def test_a_workspace_that_would_corrupt_data_is_refused(bundle, tmp_path, damage, cause):
    write_manifest(tmp_path, damage(bundle.manifest))
    with pytest.raises(PraxisError, match=cause):
        read_manifest(tmp_path)


def test_other_bundles_have_no_workspace_and_refuse_the_graph_runtime(tiny_bundle, tmp_path):
    assert "workspace" not in (tiny_bundle / "manifest.json").read_text()
    with pytest.raises(PraxisError, match="--runtime graph goes with --backend cuda"):
        export.export_bundle("unread", tmp_path / "bundle", [TASK], "cpu", runtime="graph")


def test_only_executorch_needs_nvcc_and_both_need_cupy(monkeypatch):
    monkeypatch.setattr(target, "local_chip", lambda: pretend_gpu.CHIP)
    monkeypatch.setenv("PATH", "")
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(PraxisError, match="needs CuPy"):
        require_tools(target.choose_target("cuda", "graph", None))
    monkeypatch.setitem(sys.modules, "cupy", np)  # any module will do
    require_tools(target.choose_target("cuda", "graph", None))
    with pytest.raises(PraxisError, match="need nvcc"):
        require_tools(target.choose_target("cuda", "executorch", None))


@needs_gpu
@pytest.mark.parametrize("quantize", [None, "fp8", "nvfp4"])
def test_on_the_gpu_it_passes_the_check_and_working_ahead_changes_no_action(tmp_path, quantize):
    pytest.importorskip("cupy")
    source = synthesize(tmp_path / "tiny")
    bundle = export.export_bundle(source, tmp_path / "bundle", [TASK], quantize=quantize)
    assert bundle.manifest.workspace and bundle.manifest.check
    policy, episode = Policy(bundle), open_episode(bundle.manifest.policy)
    expected, random, tick = play(policy, episode, 4), np.random.default_rng(0), 0
    other = policy.fork()
    other.observe(*episode[50])
    policy.reset(0)
    for chunk, rows in enumerate([1, *map(len, expected[:-1])]):
        for ticks_left in reversed(range(rows)):
            policy.observe(*episode[tick])
            policy.work_ahead(ticks_left if random.random() < 0.8 else int(random.integers(24)))
            other.predict()
            tick += 1
        np.testing.assert_array_equal(policy.predict(), expected[chunk])
