"""The VAE's input: uint8 frames as patches of 2 x 2 pixels, scaled to [-1, 1]."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from export_tools.kernels.launch import ceil_div, launch, with_kernel

CHANNELS = 16  # 2 x 2 pixels of RGB, padded for tensor cores
PATCHES_PER_PROGRAM = 128


@triton.jit
def pixels_kernel(
    frames: tl.tensor,
    out: tl.tensor,
    PATCHES: tl.constexpr,
    ACROSS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    patches = tl.program_id(0) * STEP + tl.arange(0, STEP)[:, None]
    channels = tl.arange(0, 16)[None, :]
    lines = patches // ACROSS * 2 + channels // 6
    used = (patches < PATCHES) & (channels < 12)
    levels = tl.load(frames + (lines * ACROSS + patches % ACROSS) * 6 + channels % 6, used, 0)
    values = tl.div_rn(levels.to(tl.float32), 255.0) * 2 - 1
    tl.store(out + patches * 16 + channels, tl.where(used, values, 0.0), patches < PATCHES)


def patches(x: Tensor) -> Tensor:
    """Moves each 2 x 2 patch into the channels, pixel by pixel."""
    frames, height, width, channels = x.shape
    rows = x.view(frames * height // 2, 2, width // 2, 2 * channels).transpose(1, 2)
    return rows.reshape(frames, height // 2, width // 2, 4 * channels)


def _pixels_with_kernel(frames: Tensor, dtype: torch.dtype) -> Tensor:
    count, height, width, _ = frames.shape
    out = frames.new_empty(count, height // 2, width // 2, CHANNELS, dtype=dtype)
    sizes = {"PATCHES": out.numel() // CHANNELS, "ACROSS": width // 2, "STEP": PATCHES_PER_PROGRAM}
    grid = (ceil_div(sizes["PATCHES"], PATCHES_PER_PROGRAM),)
    launch(pixels_kernel, grid, 4, 1, frames=frames, out=out, **sizes)
    return out


@with_kernel(_pixels_with_kernel)
def pixel_patches(frames: Tensor, dtype: torch.dtype) -> Tensor:
    """`frames` is uint8 RGB, (frames, height, width, 3)."""
    values = (patches(frames).float() / 255 * 2 - 1).to(dtype)
    return functional.pad(values, (0, CHANNELS - values.shape[-1]))
