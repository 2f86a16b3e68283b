"""The table of backends. Code outside a backend's own folder reads a row's fields, not its name.

It imports no torch, so that `--help` can use it.
"""

from dataclasses import dataclass, field

from praxis_ros.bundle.manifest import TENSORRT_STATUS, Backend, Manifest, Runtime
from praxis_ros.errors import PraxisError


@dataclass(frozen=True)
class BackendInfo:
    name: Backend  # `--backend`
    runtime: Runtime  # `--runtime`
    implementation: str  # its `ExportBackend`, as "folder:class" in `export_tools.backends`
    option: str  # what selects it, for messages
    summary: str = field(repr=False)  # for `--help`
    cross_compiles: bool = False  # it can compile for a GPU that this machine lacks
    dense_fp8: bool = False  # it supports `--dense fp8`
    launch_lists: bool = False  # a program is a list of launches of our kernels, with no host code
    third_party_kernels: bool = False  # a library chooses most kernels while the bundle is built


CPU = BackendInfo(
    "cpu",
    "executorch",
    "cpu:CpuBackend",
    "--backend cpu",
    "float32 under ExecuTorch, for tests and small models",
    dense_fp8=True,
)
GRAPH = BackendInfo(
    "cuda",
    "graph",
    "graph:GraphBackend",
    "--backend cuda",
    "bfloat16 kernels, replayed as CUDA graphs",
    cross_compiles=True,
    dense_fp8=True,
    launch_lists=True,
)
EXECUTORCH_CUDA = BackendInfo(
    "cuda",
    "executorch",
    "executorch_cuda:ExecuTorchCudaBackend",
    "--runtime executorch",
    "the same kernels under ExecuTorch, which is slower and needs nvcc and g++",
)
TENSORRT = BackendInfo(
    "tensorrt",
    "executorch",
    "tensorrt:TensorRtBackend",
    "--backend tensorrt",
    f"TensorRT engines, which also need nvcc and g++ for the experts ({TENSORRT_STATUS})",
    third_party_kernels=True,
)
BACKENDS = (CPU, GRAPH, EXECUTORCH_CUDA, TENSORRT)  # the first row of a name is its default


def choose_backend(name: Backend, runtime: Runtime | None) -> BackendInfo:
    for backend in BACKENDS:
        if backend.name == name and runtime in (None, backend.runtime):
            return backend
    raise PraxisError(
        f"--runtime {runtime} goes with --backend cuda, and the backend is {name}. Leave it out."
        if runtime
        else f"there is no backend {name!r}."
    )


def backend_of(manifest: Manifest) -> BackendInfo:
    """The backend that exported a bundle."""
    return choose_backend(manifest.backend, "graph" if manifest.workspace else "executorch")
