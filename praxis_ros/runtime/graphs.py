"""The default GPU runtime: a CUDA graph for each schedule, in a workspace laid out at export.

The host only queues work: nothing waits for the GPU until a buffer is downloaded.
"""

import copy
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
from numpy.typing import NDArray

from praxis_ros.bundle.folder import Bundle
from praxis_ros.bundle.launch_list import LaunchList, read_launch_list
from praxis_ros.bundle.manifest import Call, TensorSpec, Workspace
from praxis_ros.bundle.tuning import Tuning
from praxis_ros.bundle.workspace import WorkspaceTracker
from praxis_ros.errors import PraxisError
from praxis_ros.runtime.gpu import GpuMemory
from praxis_ros.runtime.programs import Programs
from praxis_ros.runtime.protocol import Array, Loader
from praxis_ros.runtime.stopwatch import Stopwatch

CUDA_CONTEXT_BYTES = 1 << 29


class GraphRuntime:
    def __init__(self, bundle: Bundle, workspace: Workspace) -> None:
        manifest, self._gpu = bundle.manifest, GpuMemory(bundle)
        self._weights, self.programs = self._gpu.load_weights(), Programs(bundle)
        self.schedules: Mapping[str, Sequence[Call]] = manifest.schedules
        self._manifest, self._workspace = manifest, workspace
        self._tracker = WorkspaceTracker(manifest, workspace)
        try:
            self._memory = self._gpu.allocate(workspace.size)
            self.use(bundle.tuning)
        except self._gpu.cupy.cuda.runtime.CUDARuntimeError as error:
            raise PraxisError(
                f"the GPU cannot set up {workspace.size / 2**30:.1f} GiB of working memory beside "
                f"the weights ({error}). Stop what else uses it, or export with --quantize."
            ) from error

    def use(self, tuning: Tuning, stopwatch: Stopwatch | None = None) -> None:
        """Captures the schedules with these variants. `stopwatch` times what has variants."""
        self._steps = {
            name: list(self.programs.steps(name, tuning)) for name in self.programs.lists
        }
        for name, steps in self._steps.items():
            self.programs.load(name, [launch for _, launches in steps for launch in launches])
        # By default CUDA sets a kilobyte aside for every thread that could run: 264 MiB on an
        # H100. It grows the stack again for another kernel that declares a larger one.
        runtime = self._gpu.cupy.cuda.runtime
        runtime.deviceSetLimit(runtime.cudaLimitStackSize, self.programs.driver.stack_bytes)
        self._graphs = {
            name: self._capture(name, calls, stopwatch, {})
            for name, calls in self.schedules.items()
        }
        self._stopwatch = stopwatch

    def fork(self) -> "GraphRuntime":
        """A graph holds bare addresses, so another workspace needs graphs of its own."""
        twin = copy.copy(self)
        twin._tracker, twin._stopwatch = WorkspaceTracker(self._manifest, self._workspace), None
        try:
            twin._memory = self._gpu.allocate(self._workspace.size)
            twin._graphs = {
                name: twin._capture(name, calls, None, {}) for name, calls in self.schedules.items()
            }
        except self._gpu.cupy.cuda.runtime.CUDARuntimeError as error:
            raise MemoryError(str(error)) from error
        return twin

    def wait(self) -> None:
        self._gpu.cupy.cuda.get_current_stream().synchronize()

    def upload(self, buffer: str, array: NDArray[Any]) -> None:
        self._set(buffer, self._gpu.upload(array))

    def stack(self, buffer: str, arrays: Sequence[Array]) -> None:
        self._set(buffer, self._gpu.stack(arrays))

    def download(self, buffer: str) -> NDArray[Any]:
        spec, span = self._tracker.valid[buffer], self._workspace.buffers[buffer]
        view = self._gpu.cupy.ndarray(spec.shape, spec.numpy_dtype, self._memory + span.offset)
        return np.asarray(view.get())

    def has_results_for(self, schedule: str) -> bool:
        return self._tracker.has_results_for(schedule)

    def run(self, schedule: str) -> None:
        if missing := self._tracker.missing(schedule):
            raise PraxisError(
                f"schedule {schedule!r} reads {missing[0]!r}, which has not been set in that type "
                "and shape, or has been overwritten since."
            )
        self._graphs[schedule].launch()
        self._tracker.record_run(schedule)
        if self._stopwatch:
            self._stopwatch.ran.add(schedule)

    def run_call(
        self, call: Call, zeroed: Collection[str], replaced: Mapping[str, NDArray[Any]]
    ) -> None:
        size = max((self._weights[name].nbytes for name in zeroed), default=1)
        others = dict.fromkeys(zeroed, self._gpu.cupy.zeros(size, "uint8"))
        others |= {name: self._gpu.upload(array) for name, array in replaced.items()}
        # CuPy reuses the memory of `others` only for later work on the same stream.
        self._capture("", [call], None, others).launch()
        self._tracker.record_call(call)

    def _set(self, name: str, value: Array) -> None:
        """Copies a contiguous array into the buffer."""
        span = self._workspace.buffers[name]
        if value.nbytes > span.size:
            raise PraxisError(f"the buffer {name!r} has {span.size} bytes, not {value.nbytes}.")
        self._tracker.record_upload(name, _spec_of(value))
        (self._memory + span.offset).copy_from_device_async(value.data, value.nbytes)

    def _capture(
        self,
        schedule: str,
        calls: Sequence[Call],
        stopwatch: Stopwatch | None,
        others: Mapping[str, Array],
    ) -> Any:
        """`others` take the place of the weights of their names."""

        def address(name: str, spec: TensorSpec) -> int:
            return int(others[name].data.ptr) if name in others else self._address(name, spec)

        stream = self._gpu.cupy.cuda.Stream(non_blocking=True)
        stream.begin_capture()
        try:
            for call in calls:
                program = self._manifest.programs[call.program]
                bases = [*map(address, call.inputs + call.outputs, program.tensors)]
                scratch = self._memory.ptr + self._workspace.scratch[call.program].offset
                for operation, launches in self._steps[call.program]:
                    lap: AbstractContextManager[None] = nullcontext()
                    if stopwatch and operation and any(operation.variants):
                        lap = stopwatch.lap(schedule, operation.key, stream.ptr)
                    with lap:
                        self.programs.launch(call.program, launches, [*bases, scratch], stream)
        finally:
            graph = stream.end_capture()
        return graph

    def _address(self, name: str, spec: TensorSpec) -> int:
        if name in self._workspace.buffers:
            return int(self._memory.ptr) + self._workspace.buffers[name].offset
        if name not in self._weights or _spec_of(self._weights[name]) != spec:
            raise PraxisError(
                f"the bundle has no weight {name!r} of {spec.dtype} and shape {spec.shape}. "
                "Export it again."
            )
        return int(self._weights[name].data.ptr)


class GraphLoader(Loader):
    asynchronous = True

    def __init__(self, bundle: Bundle) -> None:
        super().__init__(bundle)
        assert bundle.manifest.workspace
        self._workspace = bundle.manifest.workspace

    def open(self) -> GraphRuntime:
        return GraphRuntime(self._bundle, self._workspace)

    def working_bytes(self) -> int:
        return self._workspace.size + CUDA_CONTEXT_BYTES

    def install_checks(self) -> list[Callable[[], str]]:
        return [lambda: f"all {len(self._lists())} programs can be read, and need no ExecuTorch"]

    def has_variants(self) -> bool:
        return any(any(each.variants) for listed in self._lists() for each in listed.operations)

    def _lists(self) -> list[LaunchList]:
        programs = self._bundle.manifest.programs.values()
        return [read_launch_list(self._bundle.path / program.file) for program in programs]


def _spec_of(array: Array) -> TensorSpec:
    return TensorSpec(dtype=array.dtype.name, shape=array.shape)
