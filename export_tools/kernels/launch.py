"""Choosing between an operation's plain definition and its kernel, and launching kernels."""

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple, cast

import torch
import triton
from torch import Tensor
from torch._higher_order_ops import triton_kernel_wrap
from torch._inductor.codegen.common import TMADescriptorArg
from triton.tools.tensor_descriptor import TensorDescriptor

from export_tools.kernels.by_pointer import by_pointer
from export_tools.kernels.cuda import CudaKernel
from export_tools.targets.target import Target
from praxis_ros.bundle.chips import Chip

# ExecuTorch has no 8-bit float, so FP8 tensors are uint8. But Triton feeds a block directly to the
# tensor cores only if its descriptor's type is FP8. So a uint8 `Blocks` argument whose name has
# this prefix is given that type.
FACTOR_PREFIX = "factor_"
FIRST_WITH_TMA = 90


class Blocks(NamedTuple):
    """A kernel argument that is read or written in blocks by the tensor memory accelerator (TMA).

    Reads outside the tensor give zeros and writes outside it are dropped.
    """

    tensor: Tensor
    shape: tuple[int, ...]


class KernelCall(NamedTuple):
    kernel: Any
    grid: tuple[int, ...]
    warps: int
    stages: int
    arguments: dict[str, Any]
    capability: int  # of the chip whose instructions it may use

    def for_target_chip(self) -> "KernelCall":
        blocks = {name: v for name, v in self.arguments.items() if isinstance(v, Blocks)}
        if self.capability >= FIRST_WITH_TMA or not blocks:
            return self
        described = tuple(
            (name, tuple(tensor.shape), tensor.stride(), shape)
            for name, (tensor, shape) in blocks.items()
        )
        pointers = {name: value.tensor for name, value in blocks.items()}
        return self._replace(
            kernel=by_pointer(self.kernel, described), arguments=self.arguments | pointers
        )


def run_now(call: KernelCall) -> None:
    """Runs the kernel on the GPU, or under `TRITON_INTERPRET=1` on the CPU."""
    call = call.for_target_chip()
    if isinstance(call.kernel, CudaKernel):
        call.kernel.run_now(call.grid[0], call.warps, call.stages, call.arguments)
    else:
        call.kernel[call.grid](**_triton_arguments(call))


def compile_only(call: KernelCall) -> Any:
    """Triton's compiled kernel for this launch. The tensors need no memory."""
    call = call.for_target_chip()
    if isinstance(call.kernel, CudaKernel):
        return call.kernel.compile(call.kernel.macros(call.arguments), call.warps, call.stages)
    return call.kernel.run(grid=call.grid, warmup=True, **_triton_arguments(call))


def triton_argument(name: str, value: Any) -> Any:
    if not isinstance(value, Blocks):
        return value
    tensor = value.tensor
    if name.startswith(FACTOR_PREFIX) and tensor.dtype == torch.uint8:
        tensor = tensor.view(torch.float8_e4m3fn)
    return TensorDescriptor.from_tensor(tensor, list(value.shape))


def _triton_arguments(call: KernelCall) -> dict[str, Any]:
    arguments = {name: triton_argument(name, value) for name, value in call.arguments.items()}
    return arguments | {"num_warps": call.warps, "num_stages": call.stages}


def add_to_graph(call: KernelCall) -> None:
    """Records the launch in the graph that PyTorch is tracing.

    This is `torch.library.wrap_triton`, which cannot pass descriptors made on the host.
    """
    _patch_inductor_for_fp8_descriptors()
    call = call.for_target_chip()
    table = triton_kernel_wrap.kernel_side_table
    blocks = {name: value for name, value in call.arguments.items() if isinstance(value, Blocks)}
    triton_kernel_wrap.triton_kernel_wrapper_mutation(
        kernel_idx=table.add_kernel(_pinned(call.kernel, call.warps, call.stages)),
        constant_args_idx=table.add_constant_args({}),
        grid=[(*call.grid, 1, 1)[:3]],
        tma_descriptor_metadata={
            name: triton_kernel_wrap.create_tma_stable_metadata(list(value.shape))
            for name, value in blocks.items()
        },
        kwargs=call.arguments | {name: value.tensor for name, value in blocks.items()},
    )


@functools.cache
def _patch_inductor_for_fp8_descriptors() -> None:
    """Changes only the kernel's signature: a TMA descriptor depends on the element's size alone."""
    initialize = TMADescriptorArg.__init__

    def typed(self: TMADescriptorArg, *args: Any, **kwargs: Any) -> None:
        initialize(self, *args, **kwargs)
        if self.name.startswith(FACTOR_PREFIX) and self.dtype == torch.uint8:
            self.dtype = torch.float8_e4m3fn

    TMADescriptorArg.__init__ = typed  # type: ignore[method-assign]


@functools.cache
def _pinned(kernel: Any, warps: int, stages: int) -> Any:
    # Inductor takes launch options only from an autotuner. With one config it does no tuning.
    return triton.autotune([triton.Config({}, num_warps=warps, num_stages=stages)], key=[])(kernel)


type Launcher = Callable[[KernelCall], None]

_active: ContextVar[tuple[Target, Launcher] | None] = ContextVar("kernels", default=None)


@contextmanager
def kernels_for(target: Target, launcher: Launcher = run_now) -> Iterator[None]:
    """Within this block, operations hand their kernels to `launcher`, if the target has a chip."""
    token = _active.set((target, launcher) if target.chip else None)
    try:
        yield
    finally:
        _active.reset(token)


def _require_active() -> tuple[Target, Launcher]:
    active = _active.get()
    assert active is not None, "kernels are launched inside kernels_for()"
    return active


def current_target() -> Target:
    return _require_active()[0]


def current_chip() -> Chip:
    return cast(Chip, current_target().chip)


def launch(kernel: Any, grid: tuple[int, ...], warps: int, stages: int, **arguments: Any) -> None:
    capability = current_chip().capability
    _require_active()[1](KernelCall(kernel, grid, warps, stages, arguments, capability))


type Substitutes = Mapping[Callable[..., Any], Callable[..., Any]]

_substitutes: ContextVar[Substitutes | None] = ContextVar("substitutes", default=None)


@contextmanager
def substituted(substitutes: Substitutes) -> Iterator[None]:
    """Within this block, each of these operations calls the function given for it instead."""
    token = _substitutes.set(substitutes)
    try:
        yield
    finally:
        _substitutes.reset(token)


# Called instead of an operation's kernel function, with (operation, that function, args, kwargs).
type Observer = Callable[[Any, Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]

_observer: ContextVar[Observer | None] = ContextVar("observer", default=None)


@contextmanager
def observed(observer: Observer) -> Iterator[None]:
    """Within this block, operations call `observer`, which must call their kernel function."""
    token = _observer.set(observer)
    try:
        yield
    finally:
        _observer.reset(token)


def with_kernel[**P, R](fast: Callable[P, R]) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Decorates a plain definition. Inside `kernels_for`, calling it runs `fast` instead."""

    def decorate(plain: Callable[P, R]) -> Callable[P, R]:
        @functools.wraps(plain)
        def operation(*args: P.args, **kwargs: P.kwargs) -> R:
            usual = plain if _active.get() is None else fast
            chosen: Callable[P, R] = (_substitutes.get() or {}).get(operation, usual)
            if chosen is fast and (observer := _observer.get()):
                return cast(R, observer(operation, fast, args, kwargs))
            return chosen(*args, **kwargs)

        return operation

    return decorate


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def power_of_two(count: int) -> int:
    """The smallest block that holds `count` values and that tensor cores accept."""
    return max(16, 1 << (count - 1).bit_length())
