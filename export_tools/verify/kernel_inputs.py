"""Seeded inputs for any operation, chosen from its arguments' types so that every term matters."""

import math
from collections.abc import Callable, Collection
from typing import Any, cast

import torch
from msgspec.structs import replace
from torch import Tensor
from torch.utils import _pytree as pytree

from export_tools.backends.graph.operations import Slot, Use, results_in
from export_tools.common.arrays import to_torch
from praxis_ros.bundle.kernel_checks import Seed, pattern
from praxis_ros.bundle.manifest import DType

PERIOD = 65521  # values; a prime, so that no two rows of a matrix are alike
SPREAD = 3.0  # a pattern from -3 to 3 has a root mean square of 1
WEIGHT_GAIN = 1.5  # of a product; with it, a mixture's experts outweigh the residual beside them
MAX_INDEX = 13  # integers name rows or count padding, and there are few of either


def is_packed(node: Any) -> bool:
    """Whether it is a quantized tensor: codes and scales that stand for `values()`."""
    return isinstance(node, tuple) and hasattr(node, "values") and hasattr(node, "scale")


class SeededInputs:
    """`weights` are the numbers of the inputs that are weights.

    `unpacked` caches dequantized stacks of matrices, for a next operation with the same ones.
    """

    def __init__(
        self, use: Use, weights: Collection[int], device: str, unpacked: dict[Any, Any]
    ) -> None:
        self.use, self.weights, self._device, self._unpacked = use, weights, device, unpacked
        leaves = pytree.tree_leaves_with_path(use.arguments)
        named = [(pytree.keystr(path), leaf) for path, leaf in leaves if isinstance(leaf, Slot)]
        self.slots = [slot for _, slot in named]
        firsts = {slot.source: (name, slot) for name, slot in reversed(named)}
        self.seeds = [self._seed(*firsts[source]) for source in sorted(firsts)]
        packs = list(filter(is_packed, pytree.tree_leaves(use.arguments, is_leaf=is_packed)))
        for packed in packs:
            self._set_scale(packed)
        for key in unpacked.keys() - set(map(self._key, packs)):
            del unpacked[key]

    def run(self, change: Callable[[Slot, Tensor], Tensor] = lambda _, x: x) -> list[Tensor]:
        """The plain definition's results. `change` may replace each tensor argument."""

        def make(node: Any) -> Any:
            if isinstance(node, Slot):
                return change(node, self.tensor(node))
            if is_packed(node) and node.scale.source in self.weights and len(node[0].shape) == 3:
                return self._unpacked_once(node)
            return node._make(map(make, node)) if is_packed(node) else node

        args, kwargs = pytree.tree_map(make, self.use.arguments, is_leaf=is_packed)
        return results_in(self.use.plain(*args, **kwargs), (args, kwargs))

    def tensor(self, slot: Slot) -> Tensor:
        period = to_torch(pattern(self.seeds[slot.source])).to(self._device)
        flat = period.repeat(math.ceil(slot.end / max(1, len(period))))
        return flat.as_strided(slot.shape, slot.strides, slot.offset)

    def _seed(self, name: str, slot: Slot) -> Seed:
        low, high = -SPREAD, SPREAD
        if slot.dtype == torch.uint8:
            low, high = (16.0 if "scale" in name else -448.0), 448.0
        elif not slot.dtype.is_floating_point:
            rows = (other.shape[0] for other in self.slots if len(other.shape) > 1)
            low, high = 0.0, min([MAX_INDEX, *rows])
        elif len(slot.shape) < 2 or name.endswith(".scale"):
            low, high = 0.5, 1.5
        elif slot.source in self.weights:
            low, high = (bound * WEIGHT_GAIN / math.sqrt(slot.shape[-1]) for bound in (low, high))
        return Seed(
            dtype=dtype_name(slot.dtype),
            count=max(other.end for other in self.slots if other.source == slot.source),
            period=PERIOD,
            low=low,
            high=high,
            salt=slot.source + 1,
        )

    def _set_scale(self, packed: Any) -> None:
        """Scales it so that its values are as large as an unquantized tensor's would be."""
        firsts = (Slot(s.source, s.dtype, (1, *s.shape[1:]), s.strides, s.offset) for s in packed)
        values = packed._make(map(self.tensor, firsts)).values()
        source = packed.scale.source
        wanted = (
            WEIGHT_GAIN / math.sqrt(values.shape[-1]) if packed[0].source in self.weights else 1.0
        )
        scales = self.tensor(packed.scale)  # the first may be far from a typical one
        factor = wanted / (values.square().mean().sqrt() * scales.mean() / scales[0].mean()).item()
        seed = self.seeds[source]
        self.seeds[source] = replace(seed, low=seed.low * factor, high=seed.high * factor)

    def _key(self, packed: Any) -> tuple[Any, ...]:
        return self._device, packed, *(self.seeds[slot.source] for slot in packed)

    def _unpacked_once(self, packed: Any) -> Any:
        """A stack of matrices. Unpacking them all at once would take several times the memory."""
        if (key := self._key(packed)) not in self._unpacked:
            fields = [self.tensor(slot) for slot in packed]
            count = len(fields[0])
            parts = (packed._make(x[i : i + 1] for x in fields).values() for i in range(count))
            first = next(parts)
            values = first.new_empty(count, *first.shape[1:])
            values[0] = first[0]
            for index, part in enumerate(parts, 1):
                values[index] = part[0]
            kind = type(type(packed).__name__, (type(packed),), {"values": lambda x: x.unpacked})
            self._unpacked[key] = kind(*fields)
            self._unpacked[key].unpacked = values
        return self._unpacked[key]


def dtype_name(dtype: torch.dtype) -> DType:
    return cast(DType, str(dtype).removeprefix("torch."))
