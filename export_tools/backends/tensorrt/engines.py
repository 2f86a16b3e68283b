"""Builds strongly typed engines with whichever TensorRT is installed, and caches them."""

import hashlib
import importlib.util
import os
import tempfile
from pathlib import Path
from typing import Any

from export_tools.common.cache import cache_folder
from praxis_ros.bundle.manifest import Gpu, TensorRt
from praxis_ros.errors import PraxisError
from praxis_ros.runtime.tensorrt import import_package, logger_for

PACKAGES = ("tensorrt", "tensorrt_rtx")


class EngineBuilder:
    """Uses the first of `packages` that is installed. Only `tensorrt_rtx` works without a GPU."""

    def __init__(self, gpu: Gpu, packages: tuple[str, ...] = PACKAGES) -> None:
        if importlib.util.find_spec("onnx") is None:
            raise PraxisError('--backend tensorrt needs onnx. Run: pip install ".[tensorrt]"')
        self._gpu = gpu
        self._trt = _import(packages)
        self.tensorrt = TensorRt(package=self._trt.__name__, version=self._trt.__version__)
        self._logger = logger_for(self._trt)
        self._target = None
        if self.tensorrt.package == "tensorrt_rtx":
            targets = self._trt.ComputeCapability.__members__
            self._target = targets.get(f"SM{gpu.compute_capability}")
            if self._target is None:
                raise PraxisError(
                    f"tensorrt-rtx {self.tensorrt.version} builds no engines for {gpu.name} "
                    f"(compute capability {gpu.compute_capability / 10}). Install the tensorrt "
                    "package, which JetPack has, or use --backend cuda."
                )

    def engine(self, name: str, model: bytes) -> Path:
        """The engine for an ONNX model, from the cache if it was built before."""
        made_by = repr((self.tensorrt, self._gpu)).encode() + Path(__file__).read_bytes()
        path = cache_folder() / "engines" / hashlib.sha256(made_by + model).hexdigest()[:32]
        if not path.is_file():
            engine = self.build(name, model)
            path.parent.mkdir(parents=True, exist_ok=True)
            descriptor, draft = tempfile.mkstemp(dir=path.parent, prefix="unfinished-")
            with os.fdopen(descriptor, "wb") as file:
                file.write(engine)
            Path(draft).replace(path)
        return path

    def build(self, name: str, model: bytes) -> bytes:
        trt = self._trt
        builder = trt.Builder(self._logger)
        network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
        parser = trt.OnnxParser(network, self._logger)
        config = builder.create_builder_config()
        config.clear_flag(trt.BuilderFlag.TF32)
        if self._target is not None:
            config.num_compute_capabilities = 1
            config.set_compute_capability(self._target, 0)
        engine = builder.build_serialized_network(network, config) if parser.parse(model) else None
        if engine is None:
            raise PraxisError(
                f"{self.tensorrt.package} {self.tensorrt.version} cannot build {name} "
                f"({self._logger.take_errors()}). Try a newer TensorRT, or use --backend cuda."
            )
        return bytes(engine)


def _import(packages: tuple[str, ...]) -> Any:
    problems = []
    for package in packages:
        try:
            return import_package(package)
        except ImportError as error:
            problems.append(str(error))
    raise PraxisError(
        f"--backend tensorrt needs TensorRT ({'; '.join(problems)}). JetPack has it; "
        'elsewhere run: pip install ".[tensorrt-rtx]"'
    )
