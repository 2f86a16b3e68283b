"""Cuts each stage at its mixtures of experts, and rewrites the schedules to call the pieces.

What lies between two mixtures is the same in most blocks of a tower, so few pieces are distinct.
"""

from collections.abc import Iterator
from itertools import count
from typing import Any, NamedTuple, cast

import torch
from torch.utils import _pytree as pytree

from export_tools.backends.tensorrt.onnx_graph import to_onnx
from export_tools.backends.tensorrt.record import Recording, Step, Value, record
from export_tools.kernels.experts import mix_experts
from export_tools.model.graph import Graph, Stage
from export_tools.model.sizes import Weights
from praxis_ros.bundle.manifest import Call, DType, TensorSpec


class OnnxProgram(NamedTuple):
    model: bytes
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]


class Lowered(NamedTuple):
    models: dict[str, OnnxProgram]  # for TensorRT
    experts: dict[str, Stage]  # for our own kernels
    schedules: dict[str, list[Call]]


class _Piece(NamedTuple):
    program: str
    inputs: list[Value]
    outputs: list[Value]


def lower(graph: Graph) -> Lowered:
    lowered = Lowered({}, {}, {})
    cut = {}
    for name, stage in graph.stages.items():
        recording = record(stage)
        cut[name] = recording, list(_pieces(name, recording, lowered))
    for name, calls in graph.schedules.items():
        lowered.schedules[name] = [
            part for call in calls for part in _calls(call, *cut[call.program], lowered)
        ]
    return lowered


def experts(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Weights:
    """The stage that is one mixture and nothing else."""
    return {"mixed": mix_experts(*args, **kwargs)}


def _runs(recording: Recording) -> list[list[Step]]:
    """Steps for TensorRT, then a mixture alone, and so on by turns."""
    runs: list[list[Step]] = [[]]
    inputs = set(recording.inputs)
    for step in recording.steps:
        if step.operator is mix_experts:
            runs += [[step], []]
        elif step.operator is torch.ops.aten.select.int and step.args[0] in inputs:
            runs[0].append(step)  # a block's share of a cache: its index would make blocks differ
        else:
            runs[-1].append(step)
    return runs


def _pieces(stage: str, recording: Recording, lowered: Lowered) -> Iterator[_Piece]:
    """Adds the programs that `lowered` does not have yet."""
    runs = _runs(recording)
    reads = [[value for step in run for value in step.reads] for run in runs]
    for index, run in enumerate(runs):
        made = dict.fromkeys(value for step in run for value in step.results)
        if index % 2:
            arguments = pytree.tree_map_only(Value, _spec, (run[0].args, run[0].kwargs))
            mixture = Stage(experts, arguments, tuple(map(_spec, made)))
            yield _Piece(_name(lowered.experts, mixture, "experts"), reads[index], list(made))
            continue
        inputs = list(dict.fromkeys(value for value in reads[index] if value not in made))
        read_later = set(recording.outputs).union(*reads[index + 1 :])
        outputs = [value for value in made if value in read_later]
        specs = (tuple(map(_spec, values)) for values in (inputs, outputs))
        program = OnnxProgram(to_onnx(inputs, run, outputs), *specs)
        yield _Piece(_name(lowered.models, program, stage), inputs, outputs)


def _name[T](known: dict[str, T], program: T, prefix: str) -> str:
    equal = (name for name, other in known.items() if other == program)
    unused = (name for number in count() if (name := f"{prefix}.{number}") not in known)
    name = next(equal, None) or next(unused)
    known[name] = program
    return name


def _calls(
    call: Call, recording: Recording, pieces: list[_Piece], lowered: Lowered
) -> Iterator[Call]:
    """A value between pieces takes the first free buffer, whose old memory that releases."""
    names = dict(zip(recording.inputs, call.inputs, strict=True))
    names |= zip(recording.outputs, call.outputs, strict=True)
    last_reader = {value: index for index, piece in enumerate(pieces) for value in piece.inputs}
    for index, piece in enumerate(pieces):
        busy = {name for value, name in names.items() if last_reader.get(value, -1) >= index}
        # Mixtures have buffers of their own: the interpreter copies a result that is not replaced.
        kind = "mixed" if piece.program in lowered.experts else "between"
        free = (name for number in count() if (name := f"{kind}.{number}") not in busy)
        names |= {value: next(free) for value in piece.outputs if value not in names}
        yield Call(
            program=piece.program,
            inputs=tuple(names[value] for value in piece.inputs),
            outputs=tuple(names[value] for value in piece.outputs),
        )


def _spec(value: Value) -> TensorSpec:
    return TensorSpec(dtype=cast(DType, str(value.dtype).removeprefix("torch.")), shape=value.shape)
