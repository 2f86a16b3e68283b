"""The few calls of NVIDIA's driver that CuPy does not offer: cubins, tensor maps, raw launches."""

import ctypes
from collections.abc import Sequence
from contextlib import suppress
from ctypes import byref, c_char_p, c_float, c_int, c_uint32, c_uint64, c_void_p
from pathlib import Path
from typing import Any

from praxis_ros.bundle.launch_list import Address, Argument, Integer, Kernel, Launch, TensorMap
from praxis_ros.errors import PraxisError

LOCAL_SIZE_BYTES, MAX_DYNAMIC_SHARED_SIZE_BYTES = 3, 8  # of CUfunction_attribute
L2_PROMOTION_128B = 2  # of CUtensorMapL2promotion
EVENT_RECORD_EXTERNAL = 1  # of CUevent_record_flags
TENSOR_MAP_ALIGNMENT = 64
# Drivers up to 13.1 set a bit in the map of a tensor under 128 KiB that can make its reads fault.
# Triton and CUTLASS clear it too.
LAST_DRIVER_WITH_MAP_FAULT, SMALL_TENSOR_BYTES, FAULTY_MAP_BIT = 13010, 128 << 10, 64 + 21
OUT_OF_MEMORY = 2  # of CUresult


class CubinRefused(PraxisError):
    """The driver does not take a kernel's machine code."""


def open_library() -> Any:
    return ctypes.CDLL("libcuda.so.1")


def release() -> str:
    """Changes when the driver is updated."""
    version = c_int()
    open_library().cuDriverGetVersion(byref(version))
    with suppress(OSError):
        return f"{version.value} {Path('/proc/driver/nvidia/version').read_text()}"
    return str(version.value)


class Driver:
    """Works in the calling thread's context, so CuPy must have used the GPU on that thread."""

    def __init__(self, assembler: str = "") -> None:
        """`assembler` is the CUDA release that made the cubins, if that is known."""
        self._library, version = open_library(), c_int()
        self._call("cuDriverGetVersion", byref(version))
        self._assembler, self._cuda = (
            assembler,
            f"{version.value // 1000}.{version.value % 1000 // 10}",
        )
        self._clears_map_bit = version.value <= LAST_DRIVER_WITH_MAP_FAULT
        self._modules: dict[bytes, c_void_p] = {}  # by cubin: programs have many in common
        self.stack_bytes = 0  # the most that a thread of a loaded kernel needs

    def load(self, kernel: Kernel, code: bytes) -> c_void_p:
        """The kernel's function. `code` is its program's data file."""
        cubin, function = code[kernel.start : kernel.start + kernel.size], c_void_p()
        if cubin not in self._modules:
            self._modules[cubin] = self._load_module(cubin)
        self._call(
            "cuModuleGetFunction", byref(function), self._modules[cubin], kernel.name.encode()
        )
        self._call(
            "cuFuncSetAttribute", function, MAX_DYNAMIC_SHARED_SIZE_BYTES, kernel.shared_bytes
        )
        stack = c_int()
        self._call("cuFuncGetAttribute", byref(stack), LOCAL_SIZE_BYTES, function)
        self.stack_bytes = max(self.stack_bytes, stack.value)
        return function

    def unload(self) -> None:
        while self._modules:
            self._library.cuModuleUnload(self._modules.popitem()[1])

    def launch(
        self, kernel: Kernel, function: c_void_p, launch: Launch, bases: Sequence[int], stream: int
    ) -> None:
        """`bases` are the addresses of the program's inputs, its outputs and its scratch memory."""
        values = [self._bytes(argument, bases) for argument in launch.arguments]
        shape = (*launch.grid, kernel.threads, 1, 1, kernel.shared_bytes)
        parameters = (c_char_p * len(values))(*values)
        self._call("cuLaunchKernel", function, *shape, c_void_p(stream), parameters, None)

    def capture_event(self, stream: int) -> c_void_p:
        """A new event, which every run of the graph that `stream` is capturing records here."""
        event = c_void_p()
        self._call("cuEventCreate", byref(event), 0)
        self._call("cuEventRecordWithFlags", event, c_void_p(stream), EVENT_RECORD_EXTERNAL)
        return event

    def milliseconds_between(self, start: c_void_p, stop: c_void_p) -> float:
        elapsed = c_float()
        self._call("cuEventElapsedTime", byref(elapsed), start, stop)
        return elapsed.value

    def destroy_event(self, event: c_void_p) -> None:
        self._library.cuEventDestroy_v2(event)

    def _load_module(self, cubin: bytes) -> c_void_p:
        module = c_void_p()
        status = self._library.cuModuleLoadData(byref(module), cubin)
        if status and status != OUT_OF_MEMORY:
            source = f" from CUDA {self._assembler}'s assembler" if self._assembler else ""
            raise CubinRefused(
                f"NVIDIA's driver, for CUDA {self._cuda}, refused machine code{source}: "
                + self._error_text(status),
                "Update the driver (on a Jetson, JetPack), or export the bundle again with "
                f"TRITON_PTXAS_BLACKWELL_PATH set to the ptxas of CUDA {self._cuda}",
            )
        self._require("cuModuleLoadData", status)
        return module

    def _bytes(self, argument: Argument, bases: Sequence[int]) -> bytes:
        match argument:
            case Address(tensor, offset):
                value = bases[tensor] + offset
            case Integer():
                value = argument.value
            case TensorMap(Address(tensor, offset)):
                value = self._encode(argument, bases[tensor] + offset)
        return value.to_bytes(argument.size, "little")

    def _encode(self, wanted: TensorMap, address: int) -> int:
        buffer = ctypes.create_string_buffer(wanted.size + TENSOR_MAP_ALIGNMENT)
        start, axes = -ctypes.addressof(buffer) % TENSOR_MAP_ALIGNMENT, len(wanted.shape)
        self._call(
            "cuTensorMapEncodeTiled",
            c_void_p(ctypes.addressof(buffer) + start),
            wanted.dtype,
            axes,
            c_void_p(address),
            (c_uint64 * axes)(*wanted.shape),
            (c_uint64 * axes)(*wanted.strides[1:]),
            (c_uint32 * axes)(*wanted.block),
            (c_uint32 * axes)(*[1] * axes),  # every element
            0,  # not interleaved
            wanted.swizzle,
            L2_PROMOTION_128B,
            0,  # zeros outside the tensor
        )
        encoded = int.from_bytes(buffer.raw[start : start + wanted.size], "little")
        reach = 1 + sum(
            (n - 1) * step for n, step in zip(wanted.shape, wanted.strides, strict=True)
        )
        if self._clears_map_bit and reach < SMALL_TENSOR_BYTES:
            encoded &= ~(1 << FAULTY_MAP_BIT)
        return encoded

    def _call(self, name: str, *arguments: Any) -> None:
        self._require(name, getattr(self._library, name)(*arguments))

    def _require(self, name: str, status: int) -> None:
        if status:
            raise PraxisError(
                f"NVIDIA's driver refused {name}: {self._error_text(status)}",
                "The bundle needs a driver for CUDA 13; check `nvidia-smi`.",
            )

    def _error_text(self, status: int) -> str:
        text = c_char_p()
        self._library.cuGetErrorString(status, byref(text))
        return (text.value or b"").decode() or str(status)
