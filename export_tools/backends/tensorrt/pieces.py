"""Splits each stage at its mixtures of experts, and rewrites the schedules to call the pieces.

The steps between two mixtures are the same in most transformer blocks, so few pieces are distinct.
"""

from collections.abc import Iterator
from itertools import count
from typing import Any, NamedTuple, cast

import torch
from torch.utils import _pytree as pytree

from export_tools.backends.tensorrt.onnx_graph import to_onnx
from export_tools.backends.tensorrt.record import OperatorCall, OperatorTrace, Value, record
from export_tools.kernels.experts import mix_experts
from export_tools.model.graph import Graph, Stage
from export_tools.model.sizes import Weights
from praxis_ros.bundle.manifest import Call, DType, TensorSpec


class OnnxProgram(NamedTuple):
    model: bytes
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]


class SplitGraph(NamedTuple):
    models: dict[str, OnnxProgram]  # for TensorRT
    experts: dict[str, Stage]  # for our own kernels
    schedules: dict[str, list[Call]]


class _Piece(NamedTuple):
    program: str
    inputs: list[Value]
    outputs: list[Value]


def split_graph(graph: Graph) -> SplitGraph:
    split = SplitGraph({}, {}, {})
    cut = {}
    for name, stage in graph.stages.items():
        trace = record(stage)
        cut[name] = trace, list(_pieces(name, trace, split))
    for name, calls in graph.schedules.items():
        split.schedules[name] = [
            part for call in calls for part in _calls(call, *cut[call.program], split)
        ]
    return split


def experts(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Weights:
    """A stage that computes one mixture of experts."""
    return {"mixed": mix_experts(*args, **kwargs)}


def _segments(trace: OperatorTrace) -> list[list[OperatorCall]]:
    """Even segments hold steps for TensorRT. Each odd one holds a single mixture."""
    segments: list[list[OperatorCall]] = [[]]
    inputs = set(trace.inputs)
    for step in trace.steps:
        if step.operator is mix_experts:
            segments += [[step], []]
        elif step.operator is torch.ops.aten.select.int and step.args[0] in inputs:
            # Selects a block's part of a cache. Left in place, its index would make blocks differ.
            segments[0].append(step)
        else:
            segments[-1].append(step)
    return segments


def _pieces(stage: str, trace: OperatorTrace, split: SplitGraph) -> Iterator[_Piece]:
    """Adds the programs that `split` does not have yet."""
    segments = _segments(trace)
    reads = [[value for step in segment for value in step.reads] for segment in segments]
    for index, segment in enumerate(segments):
        produced = dict.fromkeys(value for step in segment for value in step.results)
        if index % 2:
            arguments = pytree.tree_map_only(Value, _spec, (segment[0].args, segment[0].kwargs))
            mixture = Stage(experts, arguments, tuple(map(_spec, produced)))
            yield _Piece(_name(split.experts, mixture, "experts"), reads[index], list(produced))
            continue
        inputs = list(dict.fromkeys(value for value in reads[index] if value not in produced))
        read_later = set(trace.outputs).union(*reads[index + 1 :])
        outputs = [value for value in produced if value in read_later]
        specs = (tuple(map(_spec, values)) for values in (inputs, outputs))
        program = OnnxProgram(to_onnx(inputs, segment, outputs), *specs)
        yield _Piece(_name(split.models, program, stage), inputs, outputs)


def _name[T](known: dict[str, T], program: T, prefix: str) -> str:
    equal = (name for name, other in known.items() if other == program)
    unused = (name for number in count() if (name := f"{prefix}.{number}") not in known)
    name = next(equal, None) or next(unused)
    known[name] = program
    return name


def _calls(
    call: Call, trace: OperatorTrace, pieces: list[_Piece], split: SplitGraph
) -> Iterator[Call]:
    """A value between pieces reuses the first free buffer name, which frees its old memory."""
    names = dict(zip(trace.inputs, call.inputs, strict=True))
    names |= zip(trace.outputs, call.outputs, strict=True)
    last_reader = {value: index for index, piece in enumerate(pieces) for value in piece.inputs}
    for index, piece in enumerate(pieces):
        busy = {name for value, name in names.items() if last_reader.get(value, -1) >= index}
        # Mixtures have buffers of their own: the interpreter copies a result that is not replaced.
        kind = "mixed" if piece.program in split.experts else "between"
        free = (name for number in count() if (name := f"{kind}.{number}") not in busy)
        names |= {value: next(free) for value in piece.outputs if value not in names}
        yield Call(
            program=piece.program,
            inputs=tuple(names[value] for value in piece.inputs),
            outputs=tuple(names[value] for value in piece.outputs),
        )


def _spec(value: Value) -> TensorSpec:
    return TensorSpec(dtype=cast(DType, str(value.dtype).removeprefix("torch.")), shape=value.shape)
