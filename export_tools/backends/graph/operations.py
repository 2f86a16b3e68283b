"""Describes a call of an operation by shapes, so that its plain definition can repeat it."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils import _pytree as pytree

from export_tools.kernels.strided import Operand, Operation
from praxis_ros.bundle.kernel_checks import reach


@dataclass(frozen=True)
class Slot:
    """A tensor argument: a view of one of the call's inputs. Several may view the same."""

    source: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int  # values

    @property
    def end(self) -> int:
        return self.offset + reach(self.shape, self.strides)


class Use(NamedTuple):
    """One call of an operation, without its data."""

    plain: Callable[..., Any]
    arguments: tuple[tuple[Any, ...], dict[str, Any]]  # with a `Slot` for each tensor
    results: tuple[Slot, ...]

    @property
    def key(self) -> str:
        """The same for all calls that compute the same function, in whatever tiles."""
        described = (self.plain.__module__, self.plain.__name__, self.arguments, self.results)
        return hashlib.sha256(repr(described).encode()).hexdigest()[:12]


def tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, Tensor)]


def results_in(answer: Any, arguments: Any) -> list[Tensor]:
    """The tensors in `answer`, except arguments returned unchanged, such as a fixed scale."""
    given = set(map(id, tensors_in(arguments)))
    return [tensor for tensor in tensors_in(answer) if id(tensor) not in given]


def describe(
    plain: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    results: Sequence[Tensor],
) -> tuple[Use, list[Tensor]]:
    """Also returns each input storage's view with the lowest offset."""
    firsts: dict[torch.UntypedStorage, Tensor] = {}
    for tensor in tensors_in((args, kwargs)):
        known = firsts.setdefault(tensor.untyped_storage(), tensor)
        if tensor.storage_offset() < known.storage_offset():
            firsts[tensor.untyped_storage()] = tensor

    def slot(tensor: Tensor) -> Slot:
        storage = tensor.untyped_storage()
        offset = int(tensor.storage_offset() - firsts[storage].storage_offset())
        source = list(firsts).index(storage)
        return Slot(source, tensor.dtype, tuple(tensor.shape), tensor.stride(), offset)

    outputs = tuple(Slot(0, x.dtype, tuple(x.shape), x.stride(), 0) for x in results)
    arguments = pytree.tree_map_only(Tensor, slot, (args, kwargs))
    return Use(plain, arguments, outputs), list(firsts.values())


def elementwise(
    shape: tuple[int, ...], dtype: torch.dtype, operation: Operation, *operands: Operand
) -> Tensor:
    """The plain definition of `strided.assign`."""
    first, *rest = (x.float() if isinstance(x, Tensor) else x for x in operands)
    values = torch.as_tensor(first)
    if operation != "copy":
        values = getattr(functional if operation == "silu" else torch, operation)(values, *rest)
    return values.to(dtype).expand(shape)


def row_sums(shape: tuple[int, ...], dtype: torch.dtype, x: Tensor, factor: float) -> Tensor:
    """The plain definition of `strided.sum_rows`."""
    return (x.float().sum(-1) * factor).to(dtype).view(shape)
