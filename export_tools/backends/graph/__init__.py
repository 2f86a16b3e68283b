"""Stages as lists of kernel launches in memory that is planned at export.

The robot replays each schedule as one CUDA graph. Compiling needs no GPU and no CUDA toolkit.
"""

import re
from pathlib import Path

from msgspec.structs import replace

from export_tools.backends.graph.workspace import in_place_stages, plan_workspace
from export_tools.backends.protocol import GpuBackend, LoweredGraph
from export_tools.model.graph import Graph
from praxis_ros.bundle.launch_list import read_launch_list
from praxis_ros.bundle.manifest import Manifest
from praxis_ros.bundle.writer import BundleWriter
from praxis_ros.errors import PraxisError


class GraphBackend(GpuBackend):
    compiler = f"{__name__}.program"
    suffixes = (".json", ".cubins")
    sources = ("export_tools/backends/graph", "praxis_ros/bundle/kernel_checks.py")
    packages = ("triton",)

    def require_tools(self) -> None:
        super().require_tools()
        self._nvrtc_version()

    def tool_versions(self) -> list[str]:
        return [*super().tool_versions(), self._nvrtc_version()]

    def lower(self, graph: Graph, writer: BundleWriter) -> LoweredGraph:
        return LoweredGraph(in_place_stages(graph), graph.schedules, {})

    def finish(self, manifest: Manifest, graph: Graph, folder: Path) -> Manifest:
        files = {name: folder / program.file for name, program in manifest.programs.items()}
        scratch = {name: read_launch_list(file).scratch_bytes for name, file in files.items()}
        (release,) = re.findall(r"release ([\d.]+)", self._assembler_output("--version"))
        return replace(manifest, workspace=plan_workspace(graph, scratch), assembler=release)

    def _nvrtc_version(self) -> str:
        """Empty unless the GPU is a Hopper, the only one with kernels in CUDA C++."""
        if self.gpu.compute_capability != 90:
            return ""
        try:
            from cuda.bindings import nvrtc

            return str(nvrtc.nvrtcVersion()[1:])
        except Exception as error:  # the bindings raise their own type for a missing library
            raise PraxisError(
                "Hopper's kernels need NVRTC, which comes with PyTorch's CUDA build. Install it "
                "with: pip install cuda-bindings nvidia-cuda-nvrtc"
            ) from error
