"""The only place that chooses among the runtimes. It imports just the one that a bundle needs."""

import pkgutil

from praxis_ros.bundle.folder import Bundle
from praxis_ros.runtime.protocol import Loader

LOADERS = {  # by the manifest's backend and runtime
    ("cuda", "graph"): "graphs:GraphLoader",
    ("cpu", "executorch"): "executorch:ExecuTorchLoader",
    ("cuda", "executorch"): "executorch_cuda:CudaLoader",
    ("tensorrt", "executorch"): "tensorrt:TensorRtLoader",
}


def loader_for(bundle: Bundle) -> Loader:
    name = LOADERS[bundle.manifest.backend, bundle.manifest.runtime]
    loader: Loader = pkgutil.resolve_name(f"{__package__}.{name}")(bundle)
    return loader
