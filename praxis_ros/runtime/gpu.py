"""The GPU through CuPy: finding it, and moving weights, inputs and results to and from it."""

import threading
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from praxis_ros.bundle.folder import Bundle
from praxis_ros.bundle.launch_list import VECTOR_BYTES
from praxis_ros.bundle.reading import read_weights, stream_file
from praxis_ros.bundle.weights import ALIGNMENT, head_size, parse_head
from praxis_ros.errors import PraxisError
from praxis_ros.runtime.host_memory import available_memory, evict_page_cache
from praxis_ros.runtime.protocol import Array

PIECE_BYTES = 4 << 20  # each thread that loads weights has one, in page-locked memory


class GpuInfo(NamedTuple):
    name: str
    compute_capability: int  # major * 10 + minor
    free_bytes: int
    total_bytes: int
    shares_host_memory: bool  # as on a Jetson or a DGX Spark
    identity: str = ""  # the card's UUID


def import_cupy() -> Any:
    try:
        import cupy
    except ImportError as error:
        raise PraxisError(
            "this bundle needs an NVIDIA GPU and CuPy, and CuPy cannot be imported",
            "Install it with: pip install 'cupy-cuda13x[ctk]'",
        ) from error
    return cupy


def find_gpu() -> GpuInfo:
    """The first visible GPU, which is the one that every runtime uses."""
    runtime = import_cupy().cuda.runtime
    try:
        properties = runtime.getDeviceProperties(0)
        free, total = runtime.memGetInfo()
    except runtime.CUDARuntimeError as error:
        raise PraxisError(
            f"this bundle needs an NVIDIA GPU, and none can be used ({error})",
            "Check `nvidia-smi`, or export with --backend cpu.",
        ) from error
    return GpuInfo(
        name=properties["name"].decode(),
        compute_capability=properties["major"] * 10 + properties["minor"],
        # On such a board CUDA counts the page cache as used, though it can be evicted.
        free_bytes=available_memory() if properties["integrated"] else free,
        total_bytes=total,
        shares_host_memory=bool(properties["integrated"]),
        identity=bytes(properties["uuid"][:16]).hex(),
    )


class GpuMemory:
    def __init__(self, bundle: Bundle) -> None:
        """Refuses a GPU that the bundle was not compiled for."""
        self._bundle, self.cupy, self._gpu = bundle, import_cupy(), find_gpu()
        bundle.require_gpu(self._gpu.compute_capability, self._gpu.name)
        self._staging = threading.local()

    def allocate(self, size: int) -> Any:
        """A block that is freed with its last view. Raises CuPy's `CUDARuntimeError`."""
        cuda = self.cupy.cuda
        try:
            return cuda.MemoryPointer(cuda.Memory(size), 0)
        except cuda.runtime.CUDARuntimeError:
            if not (self._gpu.shares_host_memory and evict_page_cache(size)):
                raise
        return cuda.MemoryPointer(cuda.Memory(size), 0)

    def load_weights(self) -> dict[str, Array]:
        bundle, names = self._bundle, self._bundle.manifest.weight_files
        sizes = (bundle.manifest.files[name].size for name in names)
        *starts, total = accumulate((size + -size % ALIGNMENT for size in sizes), initial=0)
        try:
            block = self.allocate(total)  # one block, since the driver rounds each up to 2 MiB
            places = {name: block + start for name, start in zip(names, starts, strict=True)}
            return read_weights(bundle, lambda name: self._load(name, places[name]))
        except self.cupy.cuda.runtime.CUDARuntimeError as error:
            raise PraxisError(
                f"the weights take {bundle.manifest.weight_bytes / 2**30:.1f} GiB and "
                f"{self._gpu.name} had {self._gpu.free_bytes / 2**30:.1f} GiB free ({error}). "
                "Stop what else uses the GPU."
            ) from error

    def upload(self, array: NDArray[Any]) -> Array:
        return self.cupy.asarray(np.ascontiguousarray(array))

    def download(self, array: Array) -> NDArray[Any]:
        return np.asarray(self.cupy.from_dlpack(array).get())

    def stack(self, arrays: Sequence[Array]) -> Array:
        return self.cupy.stack(arrays)

    def _load(self, name: str, block: Any) -> dict[str, Array]:
        """Copies the file to `block` in GPU memory, and returns views of its tensors."""
        cuda, bundle, head = self.cupy.cuda, self._bundle, bytearray()
        if not hasattr(self._staging, "piece"):
            self._staging.piece = cuda.PinnedMemoryPointer(cuda.PinnedMemory(PIECE_BYTES), 0)
        buffer = memoryview(self._staging.piece)
        # With its pages left in the cache, a board would hold the weights twice.
        for start, count in stream_file(
            bundle, name, buffer, cached=not self._gpu.shares_host_memory
        ):
            (block + start).copy_from_host(self._staging.piece.ptr, count)
            if len(head) < head_size(head):
                head += buffer[:count]
        tensors = {}
        stored = parse_head(head, bundle.manifest.files[name].size, bundle.path / name)
        for key, (dtype, shape, offset) in stored.items():
            view = self.cupy.ndarray(shape, dtype, block + offset)
            tensors[key] = view.copy() if offset % VECTOR_BYTES else view
        return tensors
