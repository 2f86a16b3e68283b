"""The small PyTorch operators between the kernels: copies, casts, arithmetic and sums.

Their plain definitions are PyTorch's own. Like those, they compute in float32 and round once.
"""

from typing import Literal

import triton
import triton.language as tl
from torch import Tensor

from export_tools.kernels.launch import ceil_div, launch
from export_tools.kernels.norm import whole_rows

type Operation = Literal["copy", "add", "sub", "mul", "div", "rsqrt", "silu"]
type Operand = Tensor | float

VALUES_PER_PROGRAM = 1024


@triton.jit
def _offsets(index: tl.tensor, SHAPE: tl.constexpr, STRIDES: tl.constexpr) -> tl.tensor:
    # The axes are innermost first.
    offsets = index % SHAPE[0] * STRIDES[0]
    for axis in tl.static_range(1, len(SHAPE)):
        index //= SHAPE[axis - 1]
        offsets += index % SHAPE[axis] * STRIDES[axis]
    return offsets


@triton.jit
def elementwise_kernel(
    first: tl.tensor,
    second: tl.tensor,
    out: tl.tensor,
    COUNT: tl.constexpr,
    SHAPE: tl.constexpr,
    FIRST_STRIDES: tl.constexpr,
    SECOND_STRIDES: tl.constexpr,
    OUT_STRIDES: tl.constexpr,
    NUMBER: tl.constexpr,
    OPERATION: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    # An operand without strides is `NUMBER`.
    index = tl.program_id(0) * STEP + tl.arange(0, STEP)
    inside = index < COUNT
    if FIRST_STRIDES is None:
        values = tl.full((STEP,), NUMBER, tl.float32)
    else:
        values = tl.load(first + _offsets(index, SHAPE, FIRST_STRIDES), inside)
    if OPERATION != "copy":
        values = values.to(tl.float32)
    if SECOND_STRIDES is None:
        other = tl.full((STEP,), NUMBER, tl.float32)
    else:
        other = tl.load(second + _offsets(index, SHAPE, SECOND_STRIDES), inside).to(tl.float32)

    if OPERATION == "add":
        values += other
    elif OPERATION == "sub":
        values -= other
    elif OPERATION == "mul":
        values *= other
    elif OPERATION == "div":
        values = tl.div_rn(values, other)
    elif OPERATION == "rsqrt":
        values = tl.rsqrt(values)
    elif OPERATION == "silu":
        values *= tl.sigmoid(values)
    tl.store(out + _offsets(index, SHAPE, OUT_STRIDES), values, inside)


def _fewest_axes(tensors: list[Tensor]) -> tuple[tuple[int, ...], list[tuple[int, ...]]]:
    """The common shape and each tensor's strides, innermost first, with contiguous axes merged."""
    sizes: list[int] = []
    strides: list[tuple[int, ...]] = []
    for axis in reversed(range(tensors[0].dim())):
        size, steps = tensors[0].shape[axis], tuple(tensor.stride(axis) for tensor in tensors)
        if sizes and steps == tuple(sizes[-1] * step for step in strides[-1]):
            sizes[-1] *= size
        elif size > 1:
            sizes.append(size)
            strides.append(steps)
    return tuple(sizes or [1]), list(zip(*strides or [(0,) * len(tensors)], strict=True))


def assign(out: Tensor, operation: Operation, first: Operand, second: Operand = 0.0) -> None:
    """Writes `operation(first, second)` to `out`. The tensors broadcast, and have any strides."""
    if not out.numel():
        return
    operands = {"FIRST_STRIDES": first, "SECOND_STRIDES": second, "OUT_STRIDES": out}
    tensors = {k: x.expand(out.shape) for k, x in operands.items() if isinstance(x, Tensor)}
    shape, strides = _fewest_axes(list(tensors.values()))
    launch(
        elementwise_kernel,
        (ceil_div(out.numel(), VALUES_PER_PROGRAM),),
        warps=4,
        stages=1,
        first=first if isinstance(first, Tensor) else out,
        second=second if isinstance(second, Tensor) else out,
        out=out,
        COUNT=out.numel(),
        SHAPE=shape,
        **dict.fromkeys(operands) | dict(zip(tensors, strides, strict=True)),
        NUMBER=next((float(x) for x in (first, second) if not isinstance(x, Tensor)), 0.0),
        OPERATION=operation,
        STEP=VALUES_PER_PROGRAM,
    )


@triton.jit
def sum_kernel(
    x: tl.tensor,
    out: tl.tensor,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    FACTOR: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_WIDTH: tl.constexpr,
) -> None:
    rows = tl.program_id(0) * TILE_ROWS + tl.arange(0, TILE_ROWS)
    columns = tl.arange(0, TILE_WIDTH)[None, :]
    inside = (rows[:, None] < ROWS) & (columns < WIDTH)
    values = tl.load(x + rows[:, None] * WIDTH + columns, inside, 0.0).to(tl.float32)
    tl.store(out + rows, tl.sum(values, 1) * FACTOR, rows < ROWS)


def sum_rows(out: Tensor, x: Tensor, factor: float) -> None:
    """Writes the sum over the last axis of `x`, times `factor`, to `out`."""
    assert x.is_contiguous() and out.is_contiguous()
    grid, sizes = whole_rows(x, VALUES_PER_PROGRAM)
    launch(sum_kernel, grid, 4, 1, x=x, out=out, FACTOR=factor, **sizes)
