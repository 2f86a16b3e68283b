"""Stages as programs of ExecuTorch's CUDA backend, which call our Triton kernels."""

import shutil

from export_tools.backends.cpu import require_executorch
from export_tools.backends.protocol import GpuBackend
from praxis_ros.errors import PraxisError


class ExecuTorchCudaBackend(GpuBackend):
    compiler = f"{__name__}.program"
    compiler_starts_cuda = True
    sources: tuple[str, ...] = ("export_tools/backends/executorch_cuda/program.py",)
    packages = ("executorch", "triton")

    def require_tools(self) -> None:
        require_executorch()
        super().require_tools()
        for tool in ("nvcc", "g++"):
            if shutil.which(tool) is None:
                raise PraxisError(f"ExecuTorch's GPU programs need {tool} on the PATH. Install it.")
