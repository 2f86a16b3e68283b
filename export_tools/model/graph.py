"""Records calls of stages as schedules, and the distinct stages as programs to compile."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from export_tools.kernels.launch import kernels_for
from export_tools.model.sizes import Read, Weights
from export_tools.targets.target import Target
from praxis_ros.bundle.manifest import Call, DType, TensorSpec


def spec_of(tensor: Tensor) -> TensorSpec:
    dtype = cast(DType, str(tensor.dtype).removeprefix("torch."))
    return TensorSpec(dtype=dtype, shape=tuple(tensor.shape))


def empty(spec: TensorSpec, device: str) -> Tensor:
    return torch.empty(spec.shape, dtype=getattr(torch, spec.dtype), device=device)


@dataclass(frozen=True)
class Buffer:
    """A named tensor that exists when the schedule runs."""

    name: str
    spec: TensorSpec


type Buffers = dict[str, Buffer]


@dataclass(frozen=True)
class Stage:
    """A function with its settings fixed, called with a flat list of tensors."""

    function: Callable[..., Weights]
    arguments: tuple[Any, ...]  # nested as the function takes them; a TensorSpec for each tensor
    outputs: tuple[TensorSpec, ...]
    replaces: tuple[tuple[int, int], ...] = ()  # an input, and the output that may share its memory

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        leaves = pytree.tree_leaves(self.arguments)
        return tuple(leaf for leaf in leaves if isinstance(leaf, TensorSpec))

    def __call__(self, *tensors: Tensor) -> list[Tensor]:
        remaining = iter(tensors)
        arguments = pytree.tree_map_only(TensorSpec, lambda _: next(remaining), self.arguments)
        return [output.contiguous() for output in self.function(*arguments).values()]


class _Reads(TorchDispatchMode):
    """Records which tensors a function reads."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.seen: set[Tensor] = set()

    def note(self, arguments: Any) -> None:
        self.seen.update(leaf for leaf in pytree.tree_leaves(arguments) if isinstance(leaf, Tensor))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.note((args, kwargs))
        return func(*args, **(kwargs or {}))


class Graph:
    """The stages and schedules of a network. Stages are traced on meta tensors."""

    def __init__(self, read_shape: Read, target: Target) -> None:
        self._read_shape, self.target = read_shape, target
        self._makers: dict[str, Callable[[Read], Weights]] = {}
        self._weight_names: set[str] = set()
        self.stages: dict[str, Stage] = {}
        self.schedules: dict[str, list[Call]] = {}

    def weights(self, group: str, make: Callable[[Read], Weights]) -> Buffers:
        """Declares weights that are made together, from the checkpoint, and share a file."""
        self._makers[group] = make
        shapes = make(self._read_shape)
        buffers = {key: Buffer(f"{group}.{key}", spec_of(value)) for key, value in shapes.items()}
        self._weight_names.update(buffer.name for buffer in buffers.values())
        return buffers

    def is_weight(self, name: str) -> bool:
        return name in self._weight_names

    def call(
        self,
        schedule: str,
        function: Callable[..., Weights],
        *arguments: Any,
        name: Callable[[str], str] = str,
    ) -> Buffers:
        """Appends a call. `name` turns the keys of the function's result into buffer names."""
        buffers = [leaf for leaf in pytree.tree_leaves(arguments) if isinstance(leaf, Buffer)]
        tensors = {buffer: empty(buffer.spec, "meta") for buffer in buffers}
        shaped = pytree.tree_map_only(Buffer, tensors.__getitem__, arguments)
        reads = _Reads()
        with kernels_for(self.target, reads.note), reads:
            results = function(*shaped)

        # A program takes only what it reads.
        used = [buffer for buffer in buffers if tensors[buffer] in reads.seen]
        specs = pytree.tree_map_only(Buffer, lambda b: b.spec if b in used else None, arguments)
        outputs = {key: Buffer(name(key), spec_of(value)) for key, value in results.items()}
        stage = Stage(function, specs, tuple(output.spec for output in outputs.values()))
        self.schedules.setdefault(schedule, []).append(
            Call(
                program=self._name_of(stage),
                inputs=tuple(buffer.name for buffer in used),
                outputs=tuple(output.name for output in outputs.values()),
            )
        )
        return outputs

    def _name_of(self, stage: Stage) -> str:
        siblings = {name: s for name, s in self.stages.items() if s.function is stage.function}
        new_name = f"{stage.function.__name__}.{len(siblings)}"
        name = next((name for name, known in siblings.items() if known == stage), new_name)
        self.stages[name] = stage
        return name

    def weight_groups(self) -> Iterator[tuple[str, Callable[[Read], Weights]]]:
        """Each weight group that a schedule reads, with a function that makes its used tensors."""
        calls = [call for schedule in self.schedules.values() for call in schedule]
        used = {name for call in calls for name in call.inputs}
        for group in self._makers:

            def make(read: Read, group: str = group) -> Weights:
                named = {f"{group}.{key}": t for key, t in self._makers[group](read).items()}
                return {name: tensor for name, tensor in named.items() if name in used}

            if make(self._read_shape):
                yield group, make
