"""Forks of the graph runtime, on a pretended GPU."""

import numpy as np
import pytest
import torch
from support import manifests, pretend_gpu
from support.kernels import ON_GPU

from export_tools.backends.graph import program
from export_tools.backends.graph.workspace import plan_workspace
from export_tools.kernels.linear import linear
from export_tools.model.graph import Buffer, Graph
from export_tools.targets.target import Target
from praxis_ros import PraxisError
from praxis_ros.bundle import manifest
from praxis_ros.bundle.launch_list import read_launch_list
from praxis_ros.bundle.writer import BundleWriter
from praxis_ros.runtime import gpu
from praxis_ros.runtime.opening import loader_for

pytestmark = [
    pytest.mark.skipif(ON_GPU, reason="the kernels are not interpreted beside a GPU"),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),  # of rows that nothing reads
]
MATRIX, *INPUTS = np.random.default_rng(0).normal(size=(4, 64, 64)).astype(np.float32)


def two_products(weights, x):
    """The first result lies in scratch memory."""
    return {"y": linear(linear(x, weights["matrix"]), weights["matrix"])}


@pytest.fixture
def runtime(tmp_path, monkeypatch):
    pretend_gpu.Gpu().install(monkeypatch)
    monkeypatch.setenv("PRAXIS_CACHE", str(tmp_path))
    graph = Graph(None, Target.of(pretend_gpu.CHIP))
    x = Buffer("x", manifest.TensorSpec(dtype="float32", shape=MATRIX.shape))
    weights = graph.weights("all", lambda _: {"matrix": torch.from_numpy(MATRIX)})
    graph.call("plan.0", two_products, weights, x)
    graph.schedules |= {"group.0": [], "finish.0": []}
    ((name, stage),) = graph.stages.items()
    with BundleWriter(tmp_path / "bundle") as writer:
        program.compile_stage(stage, writer.folder, graph.target)
        writer.write_tensors("all.safetensors", {"all.matrix": MATRIX})
        files = {"file": program.LIST_FILE, "data_file": program.CODE_FILE}
        tensors = {"inputs": stage.inputs, "outputs": stage.outputs}
        scratch = read_launch_list(writer.folder / program.LIST_FILE).scratch_bytes
        staged = manifests.stage_bundle(
            writer,
            backend="cuda",
            gpu=graph.target.gpu,
            programs={name: manifest.Program(runtime="graph", **files, **tensors)},
            schedules={"plan.0": tuple(graph.schedules["plan.0"])},
            workspace=plan_workspace(graph, {name: scratch}),
            weight_files=("all.safetensors",),
        )
        return loader_for(writer.commit(staged)).open()


def test_a_fork_has_the_same_weights_and_only_a_workspace_of_its_own(runtime, monkeypatch):
    alone = []
    for x in INPUTS:
        runtime.upload("x", x)
        runtime.run("plan.0")
        alone.append(runtime.download("y"))
    np.testing.assert_allclose(alone[0], INPUTS[0] @ MATRIX.T @ MATRIX.T, atol=1e-2)

    cuda, allocated = gpu.import_cupy().cuda, []
    monkeypatch.setattr(cuda, "Memory", lambda n: allocated.append(n) or pretend_gpu.memory(n))
    forks = [runtime, runtime.fork(), runtime.fork()]
    assert allocated == [runtime._workspace.size] * 2
    with pytest.raises(PraxisError, match="has not been set"):
        forks[1].run("plan.0")
    for fork, x in zip(forks, INPUTS, strict=True):
        fork.upload("x", x)
    for fork in forks:
        fork.run("plan.0")
        fork.wait()
    np.testing.assert_array_equal([fork.download("y") for fork in forks], alone)
