"""The skip connection around a level of the VAE: average pooling that halves height and width."""

import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from export_tools.kernels.launch import ceil_div, launch, with_kernel

VALUES_PER_PROGRAM = 1024


@triton.jit
def _patch_means(
    corners: tl.tensor, inside: tl.tensor, LINE: tl.constexpr, PIXEL: tl.constexpr
) -> tl.tensor:
    left = tl.load(corners, inside, 0.0).to(tl.float32)
    left += tl.load(corners + LINE, inside, 0.0).to(tl.float32)
    right = tl.load(corners + PIXEL, inside, 0.0).to(tl.float32)
    right += tl.load(corners + PIXEL + LINE, inside, 0.0).to(tl.float32)
    return (left + right) * 0.25


@triton.jit
def pool_kernel(
    x: tl.tensor,
    out: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    PAIRED: tl.constexpr,
    MISSING: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    LINE: tl.constexpr = WIDTH * CHANNELS
    FRAME: tl.constexpr = HEIGHT * LINE
    MEANS: tl.constexpr = FRAME // 4
    frame = tl.program_id(1)
    means = tl.program_id(0) * STEP + tl.arange(0, STEP)
    line, within = means // (LINE // 2), means % (LINE // 2)
    corners = x + 2 * line * LINE + within // CHANNELS * CHANNELS + within
    if PAIRED:
        corners += (2 * frame - MISSING) * FRAME
        present = tl.where(frame < MISSING, 0, MEANS)
        earlier = _patch_means(corners, means < present, LINE, CHANNELS)
        later = _patch_means(corners + FRAME, means < MEANS, LINE, CHANNELS)
        pairs = tl.program_id(0) * 2 * STEP + tl.arange(0, 2 * STEP)
        tl.store(out + frame * 2 * MEANS + pairs, tl.interleave(earlier, later), pairs < 2 * MEANS)
    else:
        values = _patch_means(corners + frame * FRAME, means < MEANS, LINE, CHANNELS)
        tl.store(out + frame * MEANS + means, values, means < MEANS)


def _pool_with_kernel(x: Tensor, halve_time: bool) -> Tensor:
    frames, height, width, channels = x.shape
    together = 2 if halve_time else 1
    out = x.new_empty(ceil_div(frames, together), height // 2, width // 2, together * channels)
    launch(
        pool_kernel,
        (ceil_div(height * width * channels // 4, VALUES_PER_PROGRAM), len(out)),
        warps=4,
        stages=1,
        x=x,
        out=out,
        HEIGHT=height,
        WIDTH=width,
        CHANNELS=channels,
        PAIRED=halve_time,
        MISSING=frames % together,
        STEP=VALUES_PER_PROGRAM,
    )
    return out


@with_kernel(_pool_with_kernel)
def pool(x: Tensor, halve_time: bool) -> Tensor:
    """The mean of each 2 x 2 patch of (frames, height, width, channels).

    With `halve_time`, each pair of frames then becomes one, as alternating channels. A frame of
    zeros comes before an odd number of frames.
    """
    frames, height, width, channels = x.shape
    rows = x.view(-1, 2, width * channels).float()
    pairs = (rows[:, 0] + rows[:, 1]).view(-1, 2, channels)
    x = ((pairs[:, 0] + pairs[:, 1]) / 4).to(x.dtype).view(frames, -1)
    if halve_time:
        x = functional.pad(x, (0, 0, frames % 2, 0)).view(-1, 2, x.shape[1]).transpose(1, 2)
    return x.reshape(len(x), height // 2, width // 2, -1)
