"""Stand-ins for CuPy and TensorRT on the CPU: an engine is its ONNX model, run by ONNX Runtime.

They see raw addresses only, as TensorRT does, and refuse what its documentation forbids.
"""

import ctypes
import math
from types import SimpleNamespace

import numpy as np
import onnxruntime
import tensorrt_rtx

ALIGNMENT = 256
DTYPES = {"float": np.float32, "float16": np.float16, "int32": np.int32, "uint8": np.uint8}


def onnx_session(model):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


class DeviceArray(np.ndarray):
    @property
    def data(self):
        return SimpleNamespace(ptr=self.ctypes.data)

    def copy(self):
        return asarray(self)

    def get(self):
        return np.array(self)


def empty(shape, dtype, offset=0):
    """Full of NaN, so that reading what nothing wrote shows."""
    size = math.prod(np.atleast_1d(shape)) * np.dtype(dtype).itemsize
    memory = np.full(size + 2 * ALIGNMENT, 255, np.uint8)
    start = -memory.ctypes.data % ALIGNMENT + offset
    return memory[start : start + size].view(dtype).reshape(shape).view(DeviceArray)


def asarray(array, offset=0):
    copy = empty(array.shape, array.dtype, offset)
    copy[...] = array
    return copy


class Borrowed:
    """A result of ExecuTorch: no CuPy array, and only as aligned as our kernels need."""

    def __init__(self, array):
        self.array = asarray(array, offset=16)


CUPY = SimpleNamespace(
    ndarray=DeviceArray,
    empty=empty,
    asarray=asarray,
    stack=lambda arrays: asarray(np.stack(arrays)),
    from_dlpack=lambda x: x.array if isinstance(x, Borrowed) else x,
    cuda=SimpleNamespace(
        Memory=lambda size: None,
        MemoryPointer=lambda memory, offset: offset,
        Stream=lambda non_blocking: SimpleNamespace(ptr=7),
        runtime=SimpleNamespace(deviceSynchronize=lambda: None, CUDARuntimeError=OSError),
    ),
)


class Runtime:
    def __init__(self, logger):
        assert isinstance(logger, tensorrt_rtx.ILogger)

    def deserialize_cuda_engine(self, serialized_engine):
        return ICudaEngine(serialized_engine)


class ICudaEngine:
    def __init__(self, model):
        self._session, self._size = onnx_session(model), len(model)

    @property
    def device_memory_size_v2(self):
        return self._size

    def create_execution_context(self, strategy):
        assert strategy == tensorrt_rtx.ExecutionContextAllocationStrategy.USER_MANAGED
        return IExecutionContext(self)


class IExecutionContext:
    def __init__(self, engine):
        self._engine, self._scratch, self._addresses = engine, -1, {}
        self._inputs, self._outputs = engine._session.get_inputs(), engine._session.get_outputs()

    def set_device_memory(self, memory, size):
        assert memory % ALIGNMENT == 0
        self._scratch = size

    def set_tensor_address(self, name, memory):
        self._addresses[name] = memory
        return memory % ALIGNMENT == 0 and name in [t.name for t in self._inputs + self._outputs]

    def execute_async_v3(self, stream_handle):
        assert stream_handle and self._scratch >= self._engine.device_memory_size_v2
        inputs = {tensor.name: self._memory_of(tensor) for tensor in self._inputs}
        outputs = [self._memory_of(tensor) for tensor in self._outputs]
        assert not any(np.may_share_memory(a, b) for a in inputs.values() for b in outputs)
        for output, result in zip(outputs, self._engine._session.run(None, inputs), strict=True):
            output[...] = result
        return True

    def _memory_of(self, tensor):
        dtype = np.dtype(DTYPES[tensor.type.removeprefix("tensor(").removesuffix(")")])
        block = ctypes.c_char * (math.prod(tensor.shape) * dtype.itemsize)
        memory = block.from_address(self._addresses.pop(tensor.name))
        return np.frombuffer(memory, dtype).reshape(tensor.shape)
