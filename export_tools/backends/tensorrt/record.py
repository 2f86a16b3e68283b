"""Traces a stage's plain definition on meta tensors, as a list of ATen operator calls."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from export_tools.kernels.convolution import convolve
from export_tools.kernels.experts import mix_experts
from export_tools.kernels.launch import Substitutes, substituted
from export_tools.model.graph import Stage, empty

aten = torch.ops.aten

PRODUCTS = (aten.mm.default, aten.matmul.default)
SIXTEEN_BITS = (torch.bfloat16, torch.float16)
REARRANGES = (aten.clone.default, aten._unsafe_view.default)  # besides the views


@dataclass(frozen=True, eq=False)
class Value:
    dtype: torch.dtype
    shape: tuple[int, ...]


class OperatorCall(NamedTuple):
    operator: Any  # of ATen, or `mix_experts`
    args: tuple[Any, ...]  # with a Value for each tensor
    kwargs: dict[str, Any]
    results: tuple[Value, ...]

    @property
    def reads(self) -> list[Value]:
        leaves = pytree.tree_leaves((self.args, self.kwargs))
        return [leaf for leaf in leaves if isinstance(leaf, Value)]


class OperatorTrace(NamedTuple):
    inputs: list[Value]
    steps: list[OperatorCall]
    outputs: list[Value]


def record(stage: Stage) -> OperatorTrace:
    """Only the steps that an output depends on. The last ones copy the outputs."""
    tensors = [empty(spec, "meta") for spec in stage.inputs]
    tracer = _OperatorTracer()
    inputs = [tracer.declare(tensor) for tensor in tensors]
    substitutes: Substitutes = {mix_experts: tracer.mix_experts, convolve: _convolve}
    # Inference mode keeps `matmul` whole. TensorRT fuses attention only with four-axis products.
    with torch.inference_mode(), substituted(substitutes), tracer:
        outputs = [tracer.values[result.clone()] for result in stage(*tensors)]
    needed, steps = set(outputs), []
    for step in reversed(tracer.steps):
        if needed.intersection(step.results):
            needed.update(step.reads)
            steps.append(step)
    return OperatorTrace(inputs, steps[::-1], outputs)


class _OperatorTracer(TorchDispatchMode):
    """Plain definitions multiply in float32 to mimic a tensor core's sum. TensorRT would really
    use float32, so a product with an upcast 16-bit factor is traced as a 16-bit product.
    """

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.steps: list[OperatorCall] = []
        self.values: dict[Tensor, Value] = {}
        self._originals: dict[Tensor, Tensor] = {}  # float32 -> the same numbers in 16 bits

    def declare(self, tensor: Tensor) -> Value:
        self.values[tensor] = Value(tensor.dtype, tuple(tensor.shape))
        return self.values[tensor]

    def mix_experts(self, residual: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        """Traced as one step, because its plain definition runs every expert on every token."""
        result = torch.empty_like(residual)
        self._add_step(mix_experts, (residual, *args), kwargs, result)
        return result

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in PRODUCTS and (
            known := [self._originals[x] for x in args if x in self._originals]
        ):
            dtype = known[0].dtype
            factors = [
                self._originals[x] if x in self._originals else self._cast(x, dtype) for x in args
            ]
            return self._cast(self._call(func, tuple(factors), {}), torch.float32)

        if func not in PRODUCTS:
            with self:
                if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                    return result

        result = self._call(func, args, kwargs)
        if func is aten._to_copy.default:
            if args[0].dtype in SIXTEEN_BITS and result.dtype == torch.float32:
                self._originals[result] = args[0]
        elif (func.is_view or func in REARRANGES) and args[0] in self._originals:
            narrow = self._originals[args[0]]
            narrow_results = pytree.tree_map(
                lambda x: torch.empty_like(x, dtype=narrow.dtype), result
            )
            self._add_step(func, (narrow, *args[1:]), kwargs, narrow_results)
            self._originals.update(
                zip(*map(pytree.tree_leaves, (result, narrow_results)), strict=True)
            )
        return result

    def _cast(self, x: Tensor, dtype: torch.dtype) -> Any:
        return self._call(aten._to_copy.default, (x,), {"dtype": dtype})

    def _call(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        result = func(*args, **kwargs)
        self._add_step(func, args, kwargs, result)
        return result

    def _add_step(self, operator: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        args, kwargs = pytree.tree_map_only(Tensor, self.values.__getitem__, (args, kwargs))
        results = tuple(map(self.declare, pytree.tree_leaves(result)))
        self.steps.append(OperatorCall(operator, args, kwargs, results))


def _convolve(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    *,
    missing: int = 0,
    time_stride: int = 1,
    stride: int = 1,
    residual: Tensor | None = None,
) -> Tensor:
    """`convolve` as a convolution. Its plain definition gathers 27 copies of the clip."""
    around = weight.shape[2] // 2 if stride == 1 else 0
    after = weight.shape[2] - stride - 2 * around
    clip = x.movedim(-1, 0)[None]
    if missing or after:
        clip = functional.pad(clip, (0, after, 0, after, missing, 0))
    strides, padding = (time_stride, stride, stride), (0, around, around)
    y = functional.conv3d(clip, weight.movedim(-1, 1), None, strides, padding)[0].movedim(0, -1)
    y = y + bias
    return (y if residual is None else y + residual).to(x.dtype).contiguous()
