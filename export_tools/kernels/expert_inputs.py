"""Norms a mixture's input and packs it in each format that its products need, in one pass."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from export_tools.kernels.fp8 import Fp8, store_fp8_rows
from export_tools.kernels.launch import launch
from export_tools.kernels.norm import Norm, normalized, whole_rows
from export_tools.kernels.nvfp4 import Nvfp4, store_nvfp4_rows


class ExpertInputs(NamedTuple):
    rows: Tensor
    fp8: Fp8 | None
    nvfp4: Nvfp4 | None


@triton.jit
def expert_inputs_kernel(
    x: tl.tensor,
    scale: tl.tensor,
    normed: tl.tensor,
    fp8_codes: tl.tensor,
    fp8_scales: tl.tensor,
    nvfp4_codes: tl.tensor,
    nvfp4_block_scales: tl.tensor,
    nvfp4_scales: tl.tensor,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_WIDTH: tl.constexpr,
    EPSILON: tl.constexpr,
    NORM: tl.constexpr,
    FP8: tl.constexpr,
    NVFP4: tl.constexpr,
) -> None:
    rows = tl.program_id(0) * TILE_ROWS + tl.arange(0, TILE_ROWS)[:, None]
    columns = tl.arange(0, TILE_WIDTH)[None, :]
    present = rows < ROWS
    stored = tl.load(x + rows * WIDTH + columns, present & (columns < WIDTH), 0.0)
    if NORM:
        stored = normalized(stored, scale, WIDTH, EPSILON).to(stored.dtype)
        tl.store(normed + rows * WIDTH + columns, stored, present & (columns < WIDTH))
    if FP8:
        store_fp8_rows(stored, fp8_codes, fp8_scales, rows, present, WIDTH)
    if NVFP4:
        store_nvfp4_rows(
            stored, nvfp4_codes, nvfp4_block_scales, nvfp4_scales, rows, present, WIDTH
        )


def expert_inputs(x: Tensor, norm: Norm | None, fp8: bool, nvfp4: bool) -> ExpertInputs:
    out = ExpertInputs(
        x.new_empty(x.shape) if norm else x,
        Fp8.empty(x, *x.shape) if fp8 else None,
        Nvfp4.empty(x, *x.shape) if nvfp4 else None,
    )
    if norm or fp8 or nvfp4:
        names = ("fp8_codes", "fp8_scales", "nvfp4_codes", "nvfp4_block_scales", "nvfp4_scales")
        packed = (*(out.fp8 or (x, x)), *(out.nvfp4 or (x, x, x)))
        grid, sizes = whole_rows(x)
        launch(
            expert_inputs_kernel,
            grid,
            warps=4,
            stages=1,
            x=x,
            scale=norm.scale if norm else x,
            normed=out.rows,
            **dict(zip(names, packed, strict=True)),
            EPSILON=norm.epsilon if norm else 0.0,
            NORM=norm is not None,
            FP8=fp8,
            NVFP4=nvfp4,
            **sizes,
        )
    return out
