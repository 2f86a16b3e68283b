"""The ExecuTorch runtime, which runs `cpu` bundles and the text encoder."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from praxis_ros.bundle.folder import Bundle
from praxis_ros.bundle.reading import load_tensors, read_file, read_weights
from praxis_ros.errors import PraxisError
from praxis_ros.runtime.interpreter import Interpreter
from praxis_ros.runtime.no_torch import torch_hidden
from praxis_ros.runtime.protocol import Array, Loader, Runtime

FULL_SIZE_WORKING_BYTES = 5 << 29  # 2.5 GiB of activations and caches


def executorch_runtime() -> Any:
    try:
        with torch_hidden():
            import executorch.runtime

            return executorch.runtime.Runtime.get()
    except ImportError as error:
        raise PraxisError(
            f"ExecuTorch cannot be imported ({error})",
            "Install it without PyTorch: pip install --no-deps executorch==1.6.0",
        ) from error


def load_methods(bundle: Bundle) -> dict[str, Any]:
    """The `forward` method of each program that is ExecuTorch's."""
    runtime, methods = executorch_runtime(), {}
    for name, program in bundle.manifest.programs.items():
        if program.runtime != "executorch":
            continue
        data = None if program.data_file is None else bundle.path / program.data_file
        content = read_file(bundle, program.file)
        try:
            # ExecuTorch takes a data file only by its path, and then needs the program's too.
            source = content if data is None else bundle.path / program.file
            methods[name] = runtime.load_program(source, data_path=data).load_method("forward")
            if program.data_file is not None:
                read_file(bundle, program.data_file)
        except RuntimeError as error:
            raise PraxisError(
                f"ExecuTorch cannot load {bundle.path / program.file} ({error})",
                "Use ExecuTorch 1.6, and export a cuda bundle on this kind of processor.",
            ) from error
    return methods


class CpuRunner:
    """Tensors are NumPy arrays, and the weights are copied from their files, not mapped."""

    def __init__(self, bundle: Bundle) -> None:
        self._methods = load_methods(bundle)
        self.weights = read_weights(bundle, lambda name: load_tensors(bundle, name))

    def call(self, program: str, inputs: Sequence[Array]) -> list[Array]:
        return [np.asarray(result) for result in self._methods[program].execute(list(inputs))]

    def keep(self, result: Array) -> Array:
        return result  # `execute` has copied it

    def upload(self, array: Array) -> Array:
        return np.ascontiguousarray(array)

    def download(self, array: Array) -> Array:
        return array

    def stack(self, arrays: Sequence[Array]) -> Array:
        return np.stack(arrays)


class ExecuTorchLoader(Loader):
    packages = ("executorch",)
    runner: Callable[[Bundle], Any] = CpuRunner

    def open(self) -> Runtime:
        runner = self.runner(self._bundle)
        return Interpreter(runner, self._bundle.manifest.schedules, runner.weights)

    def working_bytes(self) -> int:
        return min(self._bundle.manifest.weight_bytes, FULL_SIZE_WORKING_BYTES)

    def install_checks(self) -> list[Callable[[], str]]:
        return [lambda: f"ExecuTorch loads all {len(load_methods(self._bundle))} programs"]
