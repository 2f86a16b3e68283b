"""CuPy and NVIDIA's driver in host memory. Triton's interpreter runs what the driver is handed.

A kernel here sees only what a real one would: the bytes of its parameters. Fresh memory holds NaN.
"""

import ctypes
import re
from functools import partial
from types import SimpleNamespace

import numpy as np
import torch
from triton.tools.tensor_descriptor import TensorDescriptor

from export_tools.backends.graph import program
from export_tools.targets import target
from praxis_ros.bundle.chips import Chip
from praxis_ros.checks import kernels
from praxis_ros.jobs import Job
from praxis_ros.policy import bundle_player
from praxis_ros.policy.canvas import Canvas
from praxis_ros.runtime import driver, gpu
from praxis_ros.runtime.gpu import GpuInfo

CHIP = Chip(90, 1, "H100")
DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "i32": torch.int32, "u8": torch.uint8}
DTYPES["fp8e4nv"] = torch.float8_e4m3fn


class Pointer:
    def __init__(self, memory, offset):
        self.memory, self.offset, self.ptr = memory, offset, memory.ctypes.data + offset

    def __add__(self, count):
        return Pointer(self.memory, self.offset + count)

    def __buffer__(self, flags):
        return memoryview(self.memory)

    def copy_from_host(self, address, count):
        assert self.offset + count <= self.memory.nbytes
        ctypes.memmove(self.ptr, address, count)

    def memset(self, value, count):
        self.memory[self.offset : self.offset + count] = value

    def copy_from_device_async(self, source, count):
        self.copy_from_host(source.ptr, count)


class DeviceArray(np.ndarray):
    @property
    def data(self):
        return SimpleNamespace(ptr=self.ctypes.data)

    def get(self):
        return np.array(self)


def memory(size):
    buffer = np.full(size + 256, 255, np.uint8)
    return buffer[-buffer.ctypes.data % 256 :][:size]


def on_device(array):
    return np.array(array).view(DeviceArray)


def tensor_at(address, triton_type):
    dtype = DTYPES[triton_type]
    return torch.frombuffer((ctypes.c_char * dtype.itemsize).from_address(address), dtype=dtype)


class Gpu:
    """The compiler, the driver's library and the capturing stream in one."""

    ptr = 7  # the stream's handle
    done = True  # the stream's work: here a launch returns only when its kernel has

    def __init__(self):
        self.variants, self.maps, self.captured = [], [], None
        self.events, self.clock = [], 0

    def install(self, patch):
        runtime = SimpleNamespace(
            CUDARuntimeError=MemoryError, cudaLimitStackSize=0, deviceSetLimit=lambda *_: None
        )
        runtime.streamQuery = lambda _: 0 if self.done else 600
        cupy = SimpleNamespace(
            ndarray=lambda shape, dtype, at: DeviceArray(shape, dtype, at.memory, at.offset),
            asarray=on_device,
            zeros=lambda size, dtype: on_device(np.zeros(size, dtype)),
            stack=lambda arrays: on_device(np.stack(arrays)),
            from_dlpack=lambda array: array,
            cuda=SimpleNamespace(
                Memory=memory,
                MemoryPointer=Pointer,
                PinnedMemory=memory,
                PinnedMemoryPointer=Pointer,
                Stream=lambda non_blocking: self,
                get_current_stream=lambda: self,
                runtime=runtime,
            ),
        )
        patch.setattr(gpu, "import_cupy", lambda: cupy)
        patch.setattr(gpu, "find_gpu", lambda: GpuInfo("H100", 90, 10**9, 10**9, False))
        patch.setattr(driver, "open_library", lambda: self)
        patch.setattr(bundle_player, "CudaCanvas", Canvas)
        patch.setattr(kernels, "Job", partial(Job, fork=True))  # so the child has this GPU too
        patch.setattr(target, "local_chip", lambda: CHIP)
        patch.setattr(target, "GPU_DTYPE", torch.float32)  # the interpreter has no bfloat16
        patch.setattr(program, "COMPILERS", 1)
        patch.setattr(program, "compile_variant", self.compile)

    def compile(self, variant, capability):
        layouts, parameters = [], []
        for kind in variant.types:
            if described := re.fullmatch(r"tensordesc<\w+\[(.*)\]>", kind):
                block = list(map(int, described[1].split(",")))
                layouts.append({"fp4_padded": 0, "elem_type": 0, "swizzle": 0, "block_size": block})
                parameters += [".b8 p[128]", *[".u32 p"] * len(block), *[".u64 p"] * len(block)]
            elif kind != "constexpr":
                parameters.append(".u64 p")
        ptx = "".join(f".param {parameter},\n" for parameter in [*parameters, ".u64 p", ".u64 p"])
        self.variants.append(variant)
        return SimpleNamespace(
            asm={"cubin": b"%d" % len(self.variants), "ptx": f".entry({ptx})"},
            metadata=SimpleNamespace(
                name=variant.kernel.fn.__name__,
                num_warps=variant.warps,
                num_ctas=1,
                tensordesc_meta=layouts,
                **dict.fromkeys(("shared", "global_scratch_size", "profile_scratch_size"), 0),
            ),
        )

    def synchronize(self):
        pass

    def begin_capture(self):
        self.captured = []

    def end_capture(self):
        launches, self.captured = self.captured, None
        return SimpleNamespace(launch=lambda: [launch() for launch in launches])

    def cuDriverGetVersion(self, version):
        version._obj.value = 13000

    def cuGetErrorString(self, status, text):
        text._obj.value = {1: b"invalid argument", 200: b"device kernel image is invalid"}[status]

    def cuModuleLoadData(self, module, cubin):
        module._obj.value = int(cubin)

    def cuModuleGetFunction(self, function, module, name):
        assert self.variants[module.value - 1].kernel.fn.__name__ == name.decode()
        function._obj.value = module.value

    def cuFuncSetAttribute(self, function, attribute, value):
        pass

    def cuFuncGetAttribute(self, value, attribute, function):
        pass

    def cuModuleUnload(self, module):
        pass

    def cuEventCreate(self, event, flags):
        self.events.append(None)
        event._obj.value = len(self.events)

    def cuEventRecordWithFlags(self, event, stream, flags):
        self.captured.append(lambda: self.events.__setitem__(event.value - 1, self.clock))

    def cuEventElapsedTime(self, elapsed, start, stop):
        elapsed._obj.value = self.events[stop.value - 1] - self.events[start.value - 1]

    def cuEventDestroy_v2(self, event):
        pass

    def run(self, variant, grid, arguments):
        """Tests replace this to plant faults. Time passes by a unit for each block."""
        self.clock += np.prod(grid)
        variant.kernel[grid](**arguments)

    def cuTensorMapEncodeTiled(self, out, dtype, axes, address, shape, strides, block, *_):
        assert out.value % 64 == address.value % 16 == 0 and not any(s % 16 for s in strides)
        ctypes.c_uint64.from_address(out.value).value = len(self.maps)
        self.maps.append((address.value, shape[::-1], strides[: axes - 1][::-1], block[::-1]))

    def cuLaunchKernel(self, function, x, y, z, threads, _y, _z, shared, stream, parameters, extra):
        variant = self.variants[function.value - 1]
        assert (threads, stream.value) == (32 * variant.warps, self.ptr)
        places = iter(ctypes.cast(parameters, ctypes.POINTER(ctypes.c_void_p))[: len(parameters)])

        def take(kind=ctypes.c_uint64):
            return kind.from_address(next(places)).value

        arguments = dict(variant.constants)
        for index, (name, kind) in enumerate(
            zip(variant.kernel.arg_names, variant.types, strict=True)
        ):
            if kind.startswith("*"):
                arguments[name] = tensor_at(address := take(), kind[1:])
                assert index not in variant.aligned or address % 16 == 0
            elif kind != "constexpr":
                address, shape, steps, block = self.maps[take()]
                base = tensor_at(address, re.match(r"tensordesc<(\w+)", kind)[1])
                strides = [*(step // base.element_size() for step in steps), 1]
                assert [take(ctypes.c_int32) for _ in shape] == shape
                assert [take() for _ in shape] == strides
                arguments[name] = TensorDescriptor(base, shape, strides, block)
        assert [take(), take(), next(places, None)] == [0, 0, None]
        self.captured.append(partial(self.run, variant, (x, y, z), arguments))
