"""Runs a `cuda` bundle that was exported with `--runtime executorch`."""

from collections.abc import Sequence

from praxis_ros.bundle.folder import Bundle
from praxis_ros.runtime import executorch
from praxis_ros.runtime.gpu import GpuMemory
from praxis_ros.runtime.protocol import Array


class CudaRunner(GpuMemory):
    def __init__(self, bundle: Bundle) -> None:
        super().__init__(bundle)
        self._methods = executorch.load_methods(bundle)
        self.weights = self.load_weights()

    def call(self, program: str, inputs: Sequence[Array]) -> Sequence[Array]:
        results: Sequence[Array] = self._methods[program].execute(inputs, clone_outputs=False)
        return results

    def keep(self, result: Array) -> Array:
        return self.cupy.from_dlpack(result).copy()


class CudaLoader(executorch.ExecuTorchLoader):
    runner = CudaRunner
