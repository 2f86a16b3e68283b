"""Writes traced steps as an ONNX model, in forms that TensorRT's parser takes.

Names follow the order of the steps, so blocks that differ only in weights give equal bytes.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
import torch
from onnx import TensorProto, helper, numpy_helper

from export_tools.backends.tensorrt.record import OperatorCall, Value
from export_tools.common.arrays import to_numpy
from praxis_ros.runtime.tensorrt import input_name, output_name

OPSET, IR_VERSION = 20, 9  # the oldest with Gelu
TYPES = {
    torch.float32: TensorProto.FLOAT,
    torch.float16: TensorProto.FLOAT16,
    torch.bfloat16: TensorProto.BFLOAT16,
    torch.int32: TensorProto.INT32,
    torch.int64: TensorProto.INT64,
    torch.uint8: TensorProto.UINT8,
    torch.bool: TensorProto.BOOL,
}
ARITHMETIC = {"add": "Add", "sub": "Sub", "mul": "Mul", "div": "Div"}


def to_onnx(
    inputs: Sequence[Value], steps: Sequence[OperatorCall], outputs: Sequence[Value]
) -> bytes:
    writer = _OnnxWriter()
    for index, value in enumerate(inputs):
        writer.names[value] = input_name(index)
        if value.dtype == torch.uint8:  # TensorRT supports only casts of uint8
            writer.names[value] = writer.node("Cast", input_name(index), to=TensorProto.FLOAT)
    for step in steps:
        writer.names.update(zip(step.results, writer.write(step), strict=True))
    for index, value in enumerate(outputs):
        writer.nodes.append(
            helper.make_node("Identity", [writer.names[value]], [output_name(index)])
        )

    def declare(name: str, value: Value) -> onnx.ValueInfoProto:
        return helper.make_tensor_value_info(name, TYPES[value.dtype], value.shape)

    graph = helper.make_graph(
        writer.nodes,
        "praxis",
        [declare(input_name(index), value) for index, value in enumerate(inputs)],
        [declare(output_name(index), value) for index, value in enumerate(outputs)],
        writer.constants,
    )
    opsets = [helper.make_opsetid("", OPSET)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=IR_VERSION)
    return bytes(model.SerializeToString(deterministic=True))


class _OnnxWriter:
    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []
        self.names: dict[Value, str] = {}

    def node(self, kind: str, *inputs: str, **attributes: Any) -> str:
        name = f"{kind}.{len(self.nodes)}"
        self.nodes.append(helper.make_node(kind, inputs, [name], name, **attributes))
        return name

    def constant(self, values: Any, dtype: torch.dtype = torch.int64) -> str:
        name = f"constant.{len(self.constants)}"
        shape = np.shape(values)
        array = to_numpy(torch.tensor(values, dtype=dtype).flatten()).reshape(shape)
        self.constants.append(numpy_helper.from_array(array, name))
        return name

    def operand(self, x: Value | float, dtype: torch.dtype) -> str:
        """PyTorch promotes types by itself. ONNX does not."""
        if not isinstance(x, Value):
            return self.constant(x, dtype)
        name = self.names[x]
        return name if x.dtype == dtype else self.node("Cast", name, to=TYPES[dtype])

    def reshape(self, name: str, shape: Sequence[int]) -> str:
        return self.node("Reshape", name, self.constant(shape))

    def cut(self, x: Value, axis: int, part: slice) -> str:
        start, stop, step = part.indices(x.shape[axis])
        if (start, stop, step) == (0, x.shape[axis], 1):
            return self.names[x]
        bounds = (self.constant([number]) for number in (start, stop, axis, step))
        return self.node("Slice", self.names[x], *bounds)

    def pick(self, x: Value, axis: int, index: int) -> str:
        return self.node("Gather", self.names[x], self.constant(index % x.shape[axis]), axis=axis)

    def write(self, step: OperatorCall) -> list[str]:
        """The names of the step's results."""
        # The operator's name, then every argument in the order of its schema, defaults included.
        call: list[Any] = [step.operator.overloadpacket.__name__, *step.args]
        call += [
            step.kwargs.get(argument.name, argument.default_value)
            for argument in step.operator._schema.arguments[len(step.args) :]
        ]
        match call:
            case "split", x, size, axis:
                starts = range(0, x.shape[axis], size)
                return [self.cut(x, axis, slice(start, start + size)) for start in starts]
            case "unbind", x, axis:
                return [self.pick(x, axis, index) for index in range(x.shape[axis])]
        (out,) = step.results
        name = self._move(call, out) or self._compute(call, out)
        if name is None:
            raise NotImplementedError(f"{step.operator} has no ONNX form here yet")
        return [name]

    def _move(self, call: list[Any], out: Value) -> str | None:
        match call:
            case "clone" | "alias" | "detach" | "_to_copy", x, *_:
                return self.operand(x, out.dtype)
            case "view" | "_unsafe_view" | "unsqueeze" | "squeeze", x, *_:
                same = x.shape == out.shape
                return self.names[x] if same else self.reshape(self.names[x], out.shape)
            case "expand", x, *_:
                if x.shape == out.shape:
                    return self.names[x]
                return self.node("Expand", self.names[x], self.constant(out.shape))
            case "t", x:
                return self.node("Transpose", self.names[x], perm=[1, 0])
            case "transpose", x, first, second:
                order = list(range(len(x.shape)))
                order[first], order[second] = order[second], order[first]
                return self.node("Transpose", self.names[x], perm=order)
            case "permute", x, order:
                return self.node("Transpose", self.names[x], perm=[i % len(order) for i in order])
            case "slice", x, axis, start, stop, step:
                return self.cut(x, axis, slice(start, stop, step))
            case "select", x, axis, index:
                return self.pick(x, axis, index)
            case "index_select", x, axis, rows:
                return self.node("Gather", self.names[x], self.names[rows], axis=axis)
            case "cat", parts, axis:
                names = [self.operand(part, out.dtype) for part in parts if all(part.shape)]
                return self.node("Concat", *names, axis=axis)
            case "stack", parts, axis:
                shape = list(out.shape)
                shape[axis] = 1
                names = [self.reshape(self.operand(part, out.dtype), shape) for part in parts]
                return self.node("Concat", *names, axis=axis)
            case "constant_pad_nd", x, pads, 0:
                pads = [*pads, *[0] * (2 * len(x.shape) - len(pads))]  # last axis first
                return self.node("Pad", self.names[x], self.constant(pads[-2::-2] + pads[::-2]))
            case "new_zeros", *_:
                return self.node("Expand", self.constant(0, out.dtype), self.constant(out.shape))
        return None

    def _compute(self, call: list[Any], out: Value) -> str | None:
        match call:
            case (operator, a, b) | (operator, a, b, 1) if operator in ARITHMETIC:
                operands = (self.operand(x, out.dtype) for x in (a, b))
                return self.node(ARITHMETIC[operator], *operands)
            case "mm" | "matmul", a, b:
                return self.node("MatMul", self.names[a], self.names[b])
            case "convolution", x, weight, None, strides, padding, [1, 1, 1], False, _, 1:
                geometry = {"kernel_shape": weight.shape[2:], "strides": strides}
                names = (self.names[x], self.names[weight])
                return self.node("Conv", *names, pads=[*padding, *padding], **geometry)
            case "mean" | "sum", x, [*axes], keep, None:
                kind = "ReduceMean" if call[0] == "mean" else "ReduceSum"
                return self.node(kind, self.names[x], self.constant(axes), keepdims=int(keep))
            case "_softmax", x, axis, False:
                return self.node("Softmax", self.names[x], axis=axis)
            case "rsqrt", x:
                return self.node("Reciprocal", self.node("Sqrt", self.names[x]))
            case "sigmoid", x:
                return self.node("Sigmoid", self.names[x])
            case "silu", x:
                return self.node("Mul", self.names[x], self.node("Sigmoid", self.names[x]))
            case "gelu", x, approximation:
                return self.node("Gelu", self.names[x], approximate=approximation)
            case "arange", _, None, *_:
                return self.constant(list(range(out.shape[0])), out.dtype)
            case "lt", a, b:
                return self.node("Less", self.names[a], self.operand(b, a.dtype))
        return None
