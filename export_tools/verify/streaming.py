"""Lets LeRobot run in little memory, and on a processor without 16-bit arithmetic.

The routed experts are 94% of the weights. They stay in the checkpoint, and each is read when its
block multiplies by it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import batched, pairwise
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from export_tools.checkpoint import Checkpoint
from export_tools.cores import core_count, on_all_cores
from export_tools.quantize import is_routed

type Rounding = Callable[[str, Tensor], Tensor]  # of a checkpoint's tensor, given its name

EXPERTS_AT_ONCE = 32  # at most; at full size each takes 16 MB, and 31 more in float32


@dataclass
class StreamedWeights:
    """Up to `spare_bytes` of the experts stay on the device, once they have been read."""

    checkpoint: Checkpoint
    device: str
    spare_bytes: int
    rounding: Rounding = lambda _, tensor: tensor
    _held: dict[tuple[str, int], Tensor] = field(default_factory=dict, init=False)

    def tensors(self) -> dict[str, "Tensor | ExpertBank"]:
        """As `Reference` takes them. With no room to spare, the blocks wait in host memory."""
        home, source = self.device if self.spare_bytes > 0 else "cpu", self.checkpoint
        return {
            name: ExpertBank(self, name, source.shape(name))
            if is_routed(name)
            else self.rounding(name, source.tensor(name, home))
            for name in source.names
        }

    def experts(self, name: str, indices: Sequence[int]) -> list[Tensor]:
        missing = [index for index in indices if (name, index) not in self._held]
        stored = on_all_cores(lambda i: self.checkpoint.expert(name, i, self.device), missing)
        fresh = {i: self.rounding(name, x[None])[0] for i, x in zip(missing, stored, strict=True)}
        for index, matrix in fresh.items():
            if matrix.nbytes <= self.spare_bytes:
                self._held[name, index] = matrix
                self.spare_bytes -= matrix.nbytes
        return [fresh[i] if i in fresh else self._held[name, i] for i in indices]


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
        return bank._multiply(rows, ends.tolist())

    def _multiply(self, rows: Tensor, ends: list[int]) -> Tensor:
        """`rows` are sorted by expert, and each expert's stop at its entry of `ends`."""
        spans = {i: slice(*span) for i, span in enumerate(pairwise([0, *ends])) if len({*span}) > 1}
        out = rows.new_empty(len(rows), self.shape[2])
        wide = torch.float32 if rows.is_cpu else rows.dtype

        @torch.inference_mode()  # LeRobot's own holds only in its thread
        def multiply(indices: Sequence[int]) -> None:
            for i, matrix in zip(indices, self.weights.experts(self.name, indices), strict=True):
                out[spans[i]] = rows[spans[i]].to(wide) @ matrix.to(wide)

        if not rows.is_cpu:  # the cores only read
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


class WideProducts(TorchDispatchMode):  # type: ignore[no-untyped-call]
    """Sums 16-bit products in float32 and rounds the result once, as a tensor core does.

    Most processors have no 16-bit products, and PyTorch's stand-ins would take hours.
    """

    NARROW = (torch.bfloat16, torch.float16)
    PRODUCTS = (
        *("mm", "addmm", "bmm", "baddbmm", "matmul", "linear", "convolution", "conv2d", "conv3d"),
        *("scaled_dot_product_attention", "_scaled_dot_product_flash_attention_for_cpu"),
    )

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__
        if name in ("norm", "linalg_vector_norm") and args[0].dtype == torch.float16:
            # As under a GPU's autocast. In float16 the VAE's epsilon is 0, and zeros become NaN.
            return func(args[0].float(), *args[1:], **(kwargs or {}))
        if name not in self.PRODUCTS or args[0].dtype not in self.NARROW:
            return func(*args, **(kwargs or {}))
        wide_args, wide_kwargs = pytree.tree_map_only(
            Tensor, lambda x: x.float() if x.dtype in self.NARROW else x, (args, kwargs or {})
        )
        result = func(*wide_args, **wide_kwargs)
        if isinstance(result, Tensor):
            return result.to(args[0].dtype)
        return result[0].to(args[0].dtype), *result[1:]  # attention's, with its float32 sums
