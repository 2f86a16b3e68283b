"""The TensorRT runtime: a bundle's engines, through `tensorrt` or `tensorrt_rtx`.

Built, never run on hardware. Both packages have every call that is made here.
"""

import functools
import importlib
import logging
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from praxis_ros.bundle.folder import Bundle
from praxis_ros.bundle.reading import read_file
from praxis_ros.errors import PraxisError
from praxis_ros.runtime.executorch import ExecuTorchLoader
from praxis_ros.runtime.executorch_cuda import CudaRunner
from praxis_ros.runtime.protocol import Array

ALIGNMENT = 256  # bytes; TensorRT asks it of every address


def input_name(index: int) -> str:
    return f"input.{index}"


def output_name(index: int) -> str:
    return f"output.{index}"


@functools.cache  # it must outlive every object of TensorRT
def logger_for(trt: Any) -> Any:
    """TensorRT returns None or False when a call fails, and tells only its logger why."""

    class Logger(trt.ILogger):  # type: ignore[misc]
        def __init__(self) -> None:
            trt.ILogger.__init__(self)
            self.errors: list[str] = []

        def log(self, severity: Any, message: str) -> None:
            if int(severity) <= int(trt.ILogger.Severity.ERROR):
                self.errors.append(message)
            else:
                logging.getLogger("praxis_ros").debug("TensorRT: %s", message)

        def take_errors(self) -> str:
            text, self.errors = "; ".join(self.errors[:3]), []
            return text or "it gave no reason"

    return Logger()


def import_package(package: str) -> Any:
    trt = importlib.import_module(package)
    if not hasattr(trt, "__version__"):  # Python imports any folder of that name on its path
        raise ImportError(f"{trt!r} is not TensorRT")
    return trt


def import_tensorrt(bundle: Bundle) -> Any:
    """The package that built the bundle's engines. No other one, nor another version, runs them."""
    built = bundle.manifest.tensorrt
    assert built is not None
    try:
        trt = import_package(built.package)
        found = f"this machine has {trt.__version__}"
    except ImportError as error:
        trt, found = None, f"that cannot be imported here ({error})"
    if trt is None or trt.__version__ != built.version:
        raise PraxisError(
            f"the engines of {bundle.path} were built by {built.package} {built.version}, and "
            f"{found}",
            f"Install that version, or rebuild them here: {bundle.export_command()}",
        )
    return trt


class TensorRtRunner(CudaRunner):
    """Calls engines and the experts' ExecuTorch programs alternately, all on the GPU.

    An engine's call only queues work. Its stream is a blocking one, which synchronises with
    CuPy's default stream, so uploads, copies and the reuse of freed memory all keep their order.
    """

    def __init__(self, bundle: Bundle) -> None:
        self._trt = import_tensorrt(bundle)  # refused before the weights are read
        super().__init__(bundle)
        try:
            self.weights = {name: aligned(weight) for name, weight in self.weights.items()}
            self._load_engines()
        except MemoryError as error:
            raise PraxisError(
                f"the GPU has too little memory for the engines beside the weights ({error}). "
                "Stop what else uses it, or export with --quantize."
            ) from error

    def call(self, program: str, inputs: Sequence[Array]) -> Sequence[Array]:
        if program in self._contexts:
            return self._call_engine(program, inputs)
        # ExecuTorch has a stream of its own, which does not synchronise with the engines'.
        self.cupy.cuda.runtime.deviceSynchronize()
        results = super().call(program, inputs)
        self.cupy.cuda.runtime.deviceSynchronize()
        return results

    def keep(self, result: Array) -> Array:
        return result if isinstance(result, self.cupy.ndarray) else super().keep(result)

    def _load_engines(self) -> None:
        self._logger = logger_for(self._trt)
        self._runtime = self._trt.Runtime(self._logger)
        self._engines = {
            name: self._deserialize(program.file)
            for name, program in self._bundle.manifest.programs.items()
            if program.runtime == "tensorrt"
        }
        self._stream = self.cupy.cuda.Stream(non_blocking=False)
        # Engines run one at a time, so they share the memory for their intermediate tensors.
        size = max(ALIGNMENT, *(engine.device_memory_size_v2 for engine in self._engines.values()))
        self._scratch = self.cupy.empty(size, np.uint8)
        self._contexts = {name: self._create_context(name) for name in self._engines}

    def _call_engine(self, program: str, inputs: Sequence[Array]) -> list[Array]:
        """The results are new CuPy arrays. Inputs are contiguous, and may be ExecuTorch's."""
        context, cupy = self._contexts[program], self.cupy
        arrays = [
            aligned(x if isinstance(x, cupy.ndarray) else cupy.from_dlpack(x)) for x in inputs
        ]
        specs = self._bundle.manifest.programs[program].outputs
        results = [cupy.empty(spec.shape, spec.numpy_dtype) for spec in specs]
        bound = all(
            context.set_tensor_address(name(index), array.data.ptr)
            for name, tensors in ((input_name, arrays), (output_name, results))
            for index, array in enumerate(tensors)
        )
        if not (bound and context.execute_async_v3(self._stream.ptr)):
            raise self._failure(f"run {program}")
        return results

    def _deserialize(self, file: str) -> Any:
        engine = self._runtime.deserialize_cuda_engine(read_file(self._bundle, file))
        if engine is None:
            raise self._failure(f"load {file}")
        return engine

    def _create_context(self, program: str) -> Any:
        """TensorRT-RTX compiles the engine's kernels now."""
        strategy = self._trt.ExecutionContextAllocationStrategy.USER_MANAGED
        context = self._engines[program].create_execution_context(strategy)
        if context is None:
            raise self._failure(f"prepare {program}")
        context.set_device_memory(self._scratch.data.ptr, self._scratch.nbytes)
        return context

    def _failure(self, action: str) -> PraxisError:
        return PraxisError(
            f"TensorRT cannot {action} of {self._bundle.path} ({self._logger.take_errors()}). "
            f"Check the driver, or rebuild the bundle here: {self._bundle.export_command()}"
        )


class TensorRtLoader(ExecuTorchLoader):
    runner = TensorRtRunner
    repeatable = False  # TensorRT may choose other kernels in each load

    def install_checks(self) -> list[Callable[[], str]]:
        return [*super().install_checks(), self._check_version]

    def _check_version(self) -> str:
        trt = import_tensorrt(self._bundle)
        return f"{trt.__name__} {trt.__version__} is what built the engines"


def aligned(array: Array) -> Array:
    return array.copy() if array.data.ptr % ALIGNMENT else array
