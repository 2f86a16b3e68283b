"""Lets LeRobot run in little memory.

The routed experts are 94% of the weights. They stay in the checkpoint, and each is read when its
block multiplies by it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import batched, pairwise
from threading import Lock
from typing import Any

import torch
from torch import Tensor

from export_tools.checkpoint import Checkpoint
from export_tools.common.cores import core_count, on_all_cores
from export_tools.quantization.quantize import is_routed
from export_tools.verify.cpu_products import expert_product

type Rounding = Callable[[str, Tensor], Tensor]  # of a checkpoint's tensor, given its name
type RowRounding = Callable[[str, Tensor, Callable[[Tensor], Tensor]], Tensor]  # around a product

EXPERTS_AT_ONCE = 32  # at most; at full size each takes 16 MB, and 31 more in float32


@dataclass
class StreamedWeights:
    """Up to `spare_bytes` of the experts stay on the device, once they have been read."""

    checkpoint: Checkpoint
    device: str
    spare_bytes: int
    rounding: Rounding = lambda _, tensor: tensor
    row_rounding: RowRounding = lambda _, rows, product: product(rows)
    _cached: dict[tuple[str, int], Tensor] = field(default_factory=dict, init=False)
    _lock: Lock = field(default_factory=Lock, init=False)  # every core calls `experts`

    def tensors(self) -> dict[str, "Tensor | ExpertBank"]:
        """For `LeRobotPolicy`. Without spare bytes, the blocks are kept in host memory."""
        home, source = self.device if self.spare_bytes > 0 else "cpu", self.checkpoint
        return {
            name: ExpertBank(self, name, source.shape(name))
            if is_routed(name)
            else self.rounding(name, source.tensor(name, home))
            for name in source.names
        }

    def experts(self, name: str, indices: Sequence[int]) -> list[Tensor]:
        missing = [index for index in indices if (name, index) not in self._cached]
        stored = on_all_cores(lambda i: self.checkpoint.expert(name, i, self.device), missing)
        fresh = {i: self.rounding(name, x[None])[0] for i, x in zip(missing, stored, strict=True)}
        with self._lock:
            for index, matrix in fresh.items():
                if matrix.nbytes <= self.spare_bytes:
                    self._cached[name, index] = matrix
                    self.spare_bytes -= matrix.nbytes
        return [fresh[i] if i in fresh else self._cached[name, i] for i in indices]


@dataclass(frozen=True)
class ExpertBank:
    """Stands in for one (experts, inputs, outputs) tensor in LeRobot's grouped product."""

    weights: StreamedWeights
    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype = torch.float32
    requires_grad = False

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not torch._grouped_mm:
            return NotImplemented
        rows, bank, ends = args
        return bank.weights.row_rounding(bank.name, rows, partial(bank._multiply, ends.tolist()))

    def _multiply(self, ends: list[int], rows: Tensor) -> Tensor:
        """`rows` are sorted by expert, and `ends` gives the end of each expert's rows."""
        spans = {i: slice(*span) for i, span in enumerate(pairwise([0, *ends])) if len({*span}) > 1}
        out = rows.new_empty(len(rows), self.shape[2])
        product = expert_product if rows.is_cpu else torch.matmul

        @torch.inference_mode()  # LeRobot's applies only to its own thread
        def multiply(indices: Sequence[int]) -> None:
            for i, matrix in zip(indices, self.weights.experts(self.name, indices), strict=True):
                out[spans[i]] = product(rows[spans[i]], matrix.to(rows.dtype))

        if not rows.is_cpu:  # the threads only read the weights
            list(map(multiply, batched(spans, min(core_count(), EXPERTS_AT_ONCE))))
            return out
        # An expert has too few rows to share among cores, so each core takes whole experts.
        busiest_first = sorted(spans, key=lambda i: spans[i].start - spans[i].stop)
        threads = torch.get_num_threads()
        torch.set_num_threads(1)
        try:
            on_all_cores(multiply, list(batched(busiest_first, 1)), EXPERTS_AT_ONCE)
        finally:
            torch.set_num_threads(threads)
        return out
