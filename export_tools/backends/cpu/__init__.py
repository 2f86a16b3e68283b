"""Stages as ExecuTorch programs for the CPU."""

import importlib.util

from export_tools.backends.protocol import ExportBackend
from praxis_ros.errors import PraxisError


def require_executorch() -> None:
    if importlib.util.find_spec("executorch") is None:
        raise PraxisError('this bundle\'s programs need ExecuTorch. Run: pip install ".[export]"')


class CpuBackend(ExportBackend):
    compiler = f"{__name__}.program"
    sources = ("export_tools/backends/cpu/program.py",)
    packages = ("executorch",)

    def require_tools(self) -> None:
        require_executorch()
