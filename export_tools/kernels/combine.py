"""The gated sum of a mixture's results into the residual, with the next block's norm."""

from collections.abc import Callable, Sequence

import triton
import triton.language as tl
from torch import Tensor

from export_tools.kernels.fp8 import Factor
from export_tools.kernels.launch import launch, power_of_two, with_kernel
from export_tools.kernels.mxfp8 import Mxfp8, load_mxfp8
from export_tools.kernels.norm import Norm, store_block_input

type Product = Callable[[], Tensor | Mxfp8]


@triton.jit
def gate_add_kernel(
    residual: tl.tensor,
    results: tl.tensor,
    exponents: tl.tensor,
    shared_results: tl.tensor,
    rows: tl.tensor,
    gates: tl.tensor,
    table: tl.tensor,
    table_rows: tl.tensor,
    scale: tl.tensor,
    out: tl.tensor,
    normed: tl.tensor,
    normed_scales: tl.tensor,
    WIDTH: tl.constexpr,
    PART: tl.constexpr,
    PARTS: tl.constexpr,
    CHOSEN: tl.constexpr,
    GAIN: tl.constexpr,
    SEPARATE_SHARED: tl.constexpr,
    MXFP8: tl.constexpr,
    TILE_WIDTH: tl.constexpr,
    NORM: tl.constexpr,
    EPSILON: tl.constexpr,
    MODULATE: tl.constexpr,
    PACKED: tl.constexpr,
) -> None:
    # `results` holds one part of the columns. The norm reads the earlier parts back from `out`.
    SPAN: tl.constexpr = WIDTH // PARTS
    token = tl.program_id(0)
    columns = tl.arange(0, TILE_WIDTH)[None, :] + (0 if NORM else PART * SPAN)
    within = columns - PART * SPAN
    inside = (within >= 0) & (within < SPAN)
    routed = tl.zeros((1, TILE_WIDTH), tl.float32)
    for lane in tl.static_range(4):
        lane_sum = tl.zeros((1, TILE_WIDTH), tl.float32)
        for slot in tl.static_range(lane, CHOSEN, 4):
            row = tl.load(rows + token * CHOSEN + slot)
            gate = tl.load(gates + token * CHOSEN + slot).to(tl.float32) * GAIN
            if MXFP8:
                result = load_mxfp8(results, exponents, row, WIDTH, TILE_WIDTH)
            else:
                result = tl.load(results + row * SPAN + within, inside, 0.0).to(tl.float32)
            # Exact for 16-bit values and a gain such as 2.5, so a fused add gives the same bits.
            lane_sum += result * gate
        routed += lane_sum
    elements = token * WIDTH + columns
    shared_elements = elements if SEPARATE_SHARED else token * SPAN + within
    shared = tl.load(shared_results + shared_elements, inside, 0)
    branch = (routed.to(shared.dtype).to(tl.float32) + shared.to(tl.float32)).to(shared.dtype)
    total = tl.load(residual + elements, inside, 0.0).to(tl.float32) + branch.to(tl.float32)
    stored = total.to(shared.dtype)
    if NORM:
        if PART > 0:
            stored = tl.where(inside, stored, tl.load(out + elements, within < 0, 0.0))
        tokens = token + tl.zeros((1, 1), tl.int32)
        store_block_input(
            stored,
            tokens,
            tokens >= 0,
            table,
            table_rows,
            scale,
            out,
            normed,
            normed_scales,
            WIDTH,
            EPSILON,
            MODULATE,
            PACKED,
            True,
        )
    else:
        tl.store(out + elements, stored, inside)


def combine(
    residual: Tensor,
    products: Sequence[Product],
    rows: Tensor,
    gates: Tensor,
    gain: float,
    shared: Tensor | None = None,
    following: Norm | None = None,
) -> tuple[Tensor, Factor | None]:
    """`gate_add`, then `enter_block`. Each of `products` computes the next part of the columns."""
    (tokens, width), out = residual.shape, residual.new_empty(residual.shape)
    normed = None
    for number, product in enumerate(products):
        result = product()
        results, exponents = result if isinstance(result, Mxfp8) else (result, result)
        norm = following if number == len(products) - 1 else None
        normed = norm.result_like(residual) if norm else None
        span = power_of_two(width if norm else results.shape[1])
        launch(
            gate_add_kernel,
            (tokens,),
            warps=8 if span > 2048 else 4,
            stages=1,
            residual=residual,
            results=results,
            exponents=exponents,
            shared_results=results if shared is None else shared,
            rows=rows,
            gates=gates,
            out=out,
            WIDTH=width,
            PART=number,
            PARTS=len(products),
            CHOSEN=rows.shape[1],
            GAIN=gain,
            SEPARATE_SHARED=shared is not None,
            MXFP8=isinstance(result, Mxfp8),
            TILE_WIDTH=span,
            NORM=norm is not None,
            **(norm or Norm(gates, 0.0)).arguments(gates if normed is None else normed),
        )
        del result, results, exponents  # free this part before the next is allocated
    return out, normed


def _gate_add_with_kernel(
    residual: Tensor,
    results: Tensor,
    rows: Tensor,
    gates: Tensor,
    gain: float,
    shared: Tensor | None = None,
) -> Tensor:
    return combine(residual, [lambda: results], rows, gates, gain, shared)[0]


@with_kernel(_gate_add_with_kernel)
def gate_add(
    residual: Tensor,
    results: Tensor,
    rows: Tensor,
    gates: Tensor,
    gain: float,
    shared: Tensor | None = None,
) -> Tensor:
    """The residual, plus the shared expert, plus `gain` times the gated sum of the chosen experts.

    `rows` indexes each token's rows of `results`. The shared expert's results are `shared`, or else
    the first rows of `results`. As in LeRobot, the sum runs in four interleaved parts and is
    rounded three times.
    """
    picked = results.index_select(0, rows.flatten().long()).view(*rows.shape, -1)
    terms = (picked.float() * (gates.float() * gain)[..., None]).unbind(1)
    parts = [sum(terms[lane + 4 :: 4], terms[lane]) for lane in range(min(4, len(terms)))]
    routed = sum(parts[1:], parts[0]).to(residual.dtype)
    return residual + (routed + (results[: len(residual)] if shared is None else shared))
