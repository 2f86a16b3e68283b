"""What the export asks of a backend."""

import importlib.metadata
import importlib.util
import os
import pkgutil
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from export_tools.model.graph import Graph, Stage
from export_tools.targets.target import Target
from praxis_ros.bundle.chips import FIRST_BLACKWELL
from praxis_ros.bundle.manifest import Call, Manifest, Program
from praxis_ros.bundle.writer import BundleWriter
from praxis_ros.errors import PraxisError

PTXAS_VARIABLE, PTXAS_FILE = "TRITON_PTXAS_BLACKWELL_PATH", "nvidia/cu13/bin/ptxas"


class LoweredGraph(NamedTuple):
    stages: Mapping[str, Stage]  # for the backend's `compiler`
    schedules: Mapping[str, Sequence[Call]]
    programs: dict[str, Program]  # already written to the bundle


class ExportBackend:
    """Importing one is cheap, and works without the tools that it compiles with."""

    compiler: str  # the module with `compile_stage(stage, folder, target)`
    compiler_starts_cuda = False  # when it is imported; a process cannot fork after that
    suffixes = (".pte", ".ptd")  # of a compiled stage's program file and data file
    # For the cache key: the backend's own source files, and the packages that it compiles with.
    sources: tuple[str, ...]
    packages: tuple[str, ...]

    def __init__(self, target: Target) -> None:
        self.target = target

    def require_tools(self) -> None:
        """Raises a `PraxisError` if this machine cannot export for the target."""

    def tool_versions(self) -> list[str]:
        """Of every tool that affects a compiled stage."""
        return [importlib.metadata.version(package) for package in ("torch", *self.packages)]

    def compiler_environment(self) -> dict[str, str]:
        return {}

    def lower(self, graph: Graph, writer: BundleWriter) -> LoweredGraph:
        """Runs first, while the GPU is idle."""
        return LoweredGraph(graph.stages, graph.schedules, {})

    def finish(self, manifest: Manifest, graph: Graph, folder: Path) -> Manifest:
        """Adds the backend's own manifest fields, once all programs are in `folder`."""
        return manifest


class GpuBackend(ExportBackend):
    """A backend that compiles Triton kernels."""

    def __init__(self, target: Target) -> None:
        assert target.gpu is not None
        self.target, self.gpu = target, target.gpu

    def require_tools(self) -> None:
        if not self.target.cross_compiling and importlib.util.find_spec("cupy") is None:
            raise PraxisError(
                f"the export runs a {self.target.backend.name} bundle to test it, which needs "
                "CuPy. Install it with: pip install 'cupy-cuda13x[ctk]'"
            )
        if f"sm_{self.gpu.compute_capability}" not in self._assembler_output("--help"):
            raise PraxisError(
                f"there is no assembler for {self.gpu.name}. Install the pinned Triton and "
                'nvidia-cuda-nvcc with: pip install ".[export]"'
            )

    def tool_versions(self) -> list[str]:
        return [*super().tool_versions(), self._assembler_output("--version")]

    def compiler_environment(self) -> dict[str, str]:
        """Triton's own assembler is newer than any JetPack's driver. The pinned one is not."""
        if self.gpu.compute_capability < FIRST_BLACKWELL or PTXAS_VARIABLE in os.environ:
            return {}
        ptxas = importlib.metadata.distribution("nvidia-cuda-nvcc").locate_file(PTXAS_FILE)
        return {PTXAS_VARIABLE: str(ptxas)}

    def _assembler_output(self, option: str) -> str:
        """Of the ptxas for this GPU, which $TRITON_PTXAS_*PATH can replace."""
        from triton.backends.nvidia.compiler import get_ptxas

        try:
            pinned = self.compiler_environment().get(PTXAS_VARIABLE)
            ptxas = pinned or get_ptxas(self.gpu.compute_capability).path
            return subprocess.check_output([ptxas, option], text=True)
        except (ImportError, RuntimeError, OSError, subprocess.CalledProcessError):
            return ""


def open_backend(target: Target) -> ExportBackend:
    name = f"{__package__}.{target.backend.implementation}"
    backend: ExportBackend = pkgutil.resolve_name(name)(target)
    return backend
