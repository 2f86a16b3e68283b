"""Traces a stage on meta tensors: every kernel launch, and the address of each of its tensors."""

import inspect
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from export_tools.backends.graph.operations import Use, describe, elementwise, results_in, row_sums
from export_tools.backends.graph.packing import ALIGNMENT, Allocation, lifetime, pack
from export_tools.kernels.launch import Blocks, KernelCall, kernels_for, observed
from export_tools.kernels.strided import Operand, assign, elementwise_kernel, sum_rows
from export_tools.kernels.strided import Operation as Arithmetic
from export_tools.model.graph import Stage, empty
from export_tools.targets.target import Target
from praxis_ros.bundle.launch_list import Address, Operation

aten = torch.ops.aten

NO_KERNEL_NEEDED = (aten.new_empty.default, aten._unsafe_view.default)  # besides the views
ELEMENTWISE: dict[Any, Arithmetic] = {
    aten.add.Tensor: "add",
    aten.sub.Tensor: "sub",
    aten.mul.Tensor: "mul",
    aten.div.Tensor: "div",
    aten.rsqrt.default: "rsqrt",
    aten.silu.default: "silu",
}


@dataclass(eq=False)
class _Block:
    """The memory behind a tensor and its views."""

    size: int  # bytes
    number: int | None = None  # among the inputs and outputs; None: scratch
    inside: "tuple[_Block, int] | None" = None  # a larger block, and the offset in it


@dataclass
class _OperationCall:
    """One call of an operation."""

    use: Use
    inputs: list[Tensor]
    results: list[Tensor]
    span: range  # the indices of its launches
    parts: "list[_OperationCall]"
    variants: list[range] = field(default_factory=list)  # one for each of `Target.alternatives`


type PlacedLaunch = tuple[KernelCall, dict[str, Address]]  # with its tensor arguments' addresses


class LaunchTrace(NamedTuple):
    launches: list[KernelCall]
    addresses: list[dict[str, Address]]  # of each launch's tensor arguments
    scratch_bytes: int
    operations: list[
        tuple[Operation, list[list[PlacedLaunch]]]
    ]  # each with its variants, uncompiled


def tensors_of(launch: KernelCall) -> Iterator[tuple[str, Tensor]]:
    for name, value in launch.arguments.items():
        if isinstance(value, Tensor | Blocks):
            yield name, value.tensor if isinstance(value, Blocks) else value


def record(stage: Stage, target: Target) -> LaunchTrace:
    tracer, scratch_number = _run(stage, target), len(stage.inputs) + len(stage.outputs)
    scratch = {block: used for block, used in tracer.uses().items() if block.number is None}
    offsets, size = pack(
        {b: Allocation(b.size, lifetime(min(at), max(at))) for b, at in scratch.items()}
    )

    def address(tensor: Tensor) -> Address:
        block, offset = tracer.locate(tensor)
        if block.number is None:
            return Address(scratch_number, offsets[block] + offset)
        return Address(block.number, offset)

    def placed(at: Iterable[int]) -> list[PlacedLaunch]:
        launches = (tracer.launches[index] for index in at)
        return [(call, {name: address(t) for name, t in tensors_of(call)}) for call in launches]

    own = [index for call in tracer.calls for index in call.span]

    def operation(call: _OperationCall) -> Operation:
        indices = chain(call.span, *call.variants)
        tensors = (t for index in indices for _, t in tensors_of(tracer.launches[index]))
        read = {tracer.locate(tensor)[0] for tensor in (*tensors, *call.results)}
        first = bisect_left(own, call.span.start)
        return Operation(
            name=call.use.plain.__name__,
            key=call.use.key,
            first=first,
            stop=first + len(call.span),
            inputs=tuple(address(x) if tracer.locate(x)[0] in read else None for x in call.inputs),
            results=tuple(map(address, call.results)),
            parts=tuple(map(operation, call.parts)),
            variants=(),
        )

    launches = placed(own)
    operations = [(operation(call), [*map(placed, call.variants)]) for call in tracer.calls]
    return LaunchTrace([x for x, _ in launches], [x for _, x in launches], size, operations)


def uses_in(stage: Stage, target: Target) -> Iterator[tuple[Use, list[int | None]]]:
    """Each operation of `record`. With it, for each of its inputs, that input's stage index."""
    tracer = _run(stage, target)
    calls = list(tracer.calls)
    for call in calls:
        calls += call.parts
        yield call.use, [tracer.block_of(tensor).number for tensor in call.inputs]


def _run(stage: Stage, target: Target) -> "_LaunchTracer":
    inputs, tracer = [empty(spec, "meta") for spec in stage.inputs], _LaunchTracer(target)
    for number, tensor in enumerate(inputs):
        tracer.block_of(tensor).number = number
    with kernels_for(target, tracer.add_launch), observed(tracer.call):
        with tracer:
            results = stage(*inputs)
        results = [tracer.as_output(result, results) for result in results]

        # An output that reuses an input's memory may be written only after its last read.
        uses = tracer.uses()
        for source, result in stage.replaces:
            last_read = max(uses[tracer.block_of(inputs[source])])
            if min(uses[tracer.block_of(results[result])]) <= last_read:
                results[result] = tracer.copy_of(results[result])
    for number, tensor in enumerate(results, len(inputs)):
        tracer.block_of(tensor).number = number
    return tracer


def _code_of(launches: Sequence[KernelCall]) -> list[Any]:
    """Equal for launches that differ only in their tensors' addresses."""

    def shape_of(value: Any) -> Any:
        return value.shape if isinstance(value, Tensor | Blocks) else value

    return [
        call._replace(arguments={n: shape_of(x) for n, x in call.arguments.items()})
        for call in launches
    ]


class _LaunchTracer(TorchDispatchMode):
    """Collects our kernels' launches, and turns PyTorch's operators into launches.

    An operation's variants are traced right after it, so the memory plan is valid for any of them.
    """

    def __init__(self, target: Target) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.launches: list[KernelCall] = []
        self.calls: list[_OperationCall] = []
        self._alternatives, self._depth = target.alternatives(), 0
        self._blocks: dict[torch.UntypedStorage, _Block] = {}

    def add_launch(self, launch: KernelCall) -> None:
        assert self._depth, f"{launch.kernel} is launched by no operation with a plain definition"
        self.launches.append(launch)

    def call(
        self, plain: Any, kernels: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        run = partial(kernels, *args, **kwargs)
        answer, span, parts = self._run_nested(run)
        call = self._add_call(plain, args, kwargs, results_in(answer, (args, kwargs)), span, parts)
        self._add_variants(call, run)
        return answer

    def copy_of(self, tensor: Tensor) -> Tensor:
        copy = tensor.new_empty(tensor.shape)
        self._assign(copy, "copy", tensor)
        return copy

    def _run_nested(self, run: Callable[[], Any]) -> tuple[Any, range, list[_OperationCall]]:
        """Returns `run`'s result, its launches' indices, and the operations that it calls."""
        first, outer, self.calls = len(self.launches), self.calls, []
        self._depth += 1
        answer = run()
        self._depth -= 1
        # A part with int32 inputs cannot be checked alone: random ones are no valid routing table.
        parts = [c for c in self.calls if all(x.dtype != torch.int32 for x in c.inputs)]
        self.calls = outer
        return answer, range(first, len(self.launches)), parts

    def _add_call(
        self,
        plain: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        results: list[Tensor],
        span: range,
        parts: list[_OperationCall],
    ) -> _OperationCall:
        use, inputs = describe(inspect.unwrap(plain), args, kwargs, results)
        call = _OperationCall(use, inputs, results, span, parts)
        if span:
            self.calls.append(call)
        return call

    def _add_variants(self, call: _OperationCall, run: partial[Any]) -> None:
        if not self._depth:
            call.variants += (self._variant(call, run, target) for target in self._alternatives)

    def _variant(self, call: _OperationCall, run: partial[Any], target: Target) -> range:
        """Empty if this target changes none of its launches."""
        with kernels_for(target, self.add_launch):
            answer, span, _ = self._run_nested(run)
        usual = self.launches[call.span.start : call.span.stop]
        if _code_of(self.launches[span.start :]) == _code_of(usual):
            del self.launches[span.start :]
            return range(0)
        for own, other in zip(
            call.results, results_in(answer, (run.args, run.keywords)), strict=True
        ):
            layouts = [(x.shape, x.stride(), x.storage_offset()) for x in (own, other)]
            block, variant_block = self.block_of(own), self.block_of(other)
            assert layouts[0] == layouts[1] and block.size == variant_block.size
            if variant_block is not block:
                variant_block.inside = (block, 0)
        return span

    def _assign(self, out: Tensor, operation: Arithmetic, *operands: Operand) -> None:
        self._write(elementwise, assign, out, operation, *operands)

    def _write(self, plain: Any, kernel: Callable[..., None], out: Tensor, *args: Any) -> None:
        def run() -> Tensor:
            kernel(out, *args)
            return out

        _, span, _ = self._run_nested(run)
        call = self._add_call(plain, (tuple(out.shape), out.dtype, *args), {}, [out], span, [])
        self._add_variants(call, partial(run))

    def block_of(self, tensor: Tensor) -> _Block:
        storage = tensor.untyped_storage()
        return self._blocks.setdefault(storage, _Block(storage.nbytes()))

    def locate(self, tensor: Tensor) -> tuple[_Block, int]:
        block, offset = self.block_of(tensor), int(tensor.storage_offset()) * tensor.element_size()
        while block.inside is not None:
            block, start = block.inside
            offset += start
        return block, offset

    def uses(self) -> dict[_Block, list[int]]:
        """The launches that read or write each block."""
        uses: dict[_Block, list[int]] = {}
        for index, launch in enumerate(self.launches):
            for _, tensor in tensors_of(launch):
                assert tensor.is_contiguous() or launch.kernel is elementwise_kernel
                uses.setdefault(self.locate(tensor)[0], []).append(index)
        calls = list(self.calls)
        for call in calls:  # a kernel check reads every result, even one that is otherwise unused
            calls += call.parts
            for result in call.results:
                uses.setdefault(self.locate(result)[0], []).append(call.span[-1])
        return uses

    def as_output(self, result: Tensor, results: Sequence[Tensor]) -> Tensor:
        """The result or a copy of it, alone in a block that can be an output of the stage."""
        sharing = sum(self.block_of(other) is self.block_of(result) for other in results)
        return result if sharing == 1 and self._is_movable(result) else self.copy_of(result)

    def _is_movable(self, tensor: Tensor) -> bool:
        block = self.block_of(tensor)
        unplaced = block.number is None and block.inside is None
        return unplaced and tensor.is_contiguous() and tensor.nbytes == block.size

    def _place_in(self, target: Tensor, source: Tensor) -> None:
        """Copies `source`, or if possible makes its kernel write directly to `target`."""
        block, offset = self.locate(target)
        fits = target.is_contiguous() and target.dtype == source.dtype and offset % ALIGNMENT == 0
        if fits and self._is_movable(source):
            self.block_of(source).inside = (block, offset)
        else:
            self._assign(target, "copy", source)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        out = func(*args, **(kwargs or {}))
        if func.is_view or func in NO_KERNEL_NEEDED:
            return out
        x, *options = args
        if func in ELEMENTWISE and not kwargs:
            self._assign(out, ELEMENTWISE[func], x, *options)
        elif func in (aten.clone.default, aten._to_copy.default):
            self._assign(out, "copy", x)
        elif func is aten.new_zeros.default:
            self._assign(out, "copy", 0.0)
        elif func is aten.cat.default:
            axis = options[0] if options else 0
            for target, part in zip(out.split([p.shape[axis] for p in x], axis), x, strict=True):
                self._place_in(target, part)
        elif func is aten.stack.default:
            for target, part in zip(out.unbind(*options), x, strict=True):
                self._place_in(target, part)
        elif func is aten.constant_pad_nd.default:
            self._assign(out, "copy", options[1] if options[1:] else 0.0)
            inner = out
            for back, before in enumerate(options[0][::2], 1):
                inner = inner.narrow(-back, before, x.shape[-back])
            self._assign(inner, "copy", x)
        elif func in (aten.sum.dim_IntList, aten.mean.dim) and options[0] == [-1]:
            factor = 1 / x.shape[-1] if func is aten.mean.dim else 1.0
            self._write(row_sums, sum_rows, out, x, factor)
        else:
            raise NotImplementedError(f"there is no kernel for {func} with {options}")
        return out
