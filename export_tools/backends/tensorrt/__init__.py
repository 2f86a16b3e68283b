"""Lowers the stages to TensorRT engines. The routed experts stay ExecuTorch CUDA programs.

`record` traces a stage's plain definition, `pieces` splits the trace at the experts and rewrites
the schedules, `onnx_graph` writes each piece as ONNX, and `engines` builds it.
"""

import shutil
from pathlib import Path

from msgspec.structs import replace

from export_tools.backends.executorch_cuda import ExecuTorchCudaBackend
from export_tools.backends.protocol import LoweredGraph
from export_tools.backends.tensorrt.engines import EngineBuilder
from export_tools.common.progress import progress
from export_tools.model.graph import Graph
from praxis_ros.bundle.manifest import Manifest, Program
from praxis_ros.bundle.writer import BundleWriter


class TensorRtBackend(ExecuTorchCudaBackend):
    sources = (*ExecuTorchCudaBackend.sources, "export_tools/backends/tensorrt/pieces.py")

    def require_tools(self) -> None:
        super().require_tools()
        EngineBuilder(self.gpu)  # raises unless an installed TensorRT builds for this GPU

    def lower(self, graph: Graph, writer: BundleWriter) -> LoweredGraph:
        """Builds the engines now, because TensorRT times kernels and needs an idle GPU."""
        from export_tools.backends.tensorrt.pieces import split_graph  # imports onnx

        split, builder, programs = split_graph(graph), EngineBuilder(self.gpu), {}
        models = progress(split.models.items(), "Building engines", len(split.models))
        for name, (model, inputs, outputs) in models:
            file = f"programs/{name}.engine"
            shutil.copyfile(builder.engine(name, model), writer.path(file))
            programs[name] = Program(runtime="tensorrt", file=file, inputs=inputs, outputs=outputs)
        return LoweredGraph(split.experts, split.schedules, programs)

    def finish(self, manifest: Manifest, graph: Graph, folder: Path) -> Manifest:
        return replace(manifest, tensorrt=EngineBuilder(self.gpu).tensorrt)
