"""The encoder of the Wan2.2 video autoencoder, channels last.

It is causal: the first frame gives one latent frame, and so does each group of four after it. A
clip can go through whole, or a group at a time with the frames that the next group needs carried
over. Both give the same latents.
"""

import torch
from torch import Tensor
from torch.nn import functional

from export_tools.kernels.convolution import convolve
from export_tools.kernels.frame_attention import frame_attention
from export_tools.kernels.norm import norm
from export_tools.kernels.pooling import pool
from export_tools.model.sizes import Read, Weights

LEVELS = 4
HALVES_TIME = (1, 2)  # levels; all but the last halve height and width
INPUT_CHANNELS = 16  # 2 x 2 pixels of RGB, padded for tensor cores
EPSILON = 1e-26  # only keeps an all-zero pixel finite
FULL_SIZE_FRAMES = 7  # in the first level at once; a whole clip there would set the peak memory


def encode_frames(
    weights: Weights, frames: Tensor, carried: Weights | None, carry: bool
) -> Weights:
    """Encodes uint8 RGB (frames, height, width, 3) to `latent.0`, `latent.1`, ... as tokens.

    `carried` is None at the start of a clip. With `carry`, the result also holds the next one.
    """
    network = _Pass(weights, carried)
    halved = []
    for start in range(0, len(frames), FULL_SIZE_FRAMES):
        stop = start + FULL_SIZE_FRAMES
        network.carry = carry or stop < len(frames)
        pixels = (_patches(frames[start:stop]).float() / 255 * 2 - 1).to(weights["conv1"].dtype)
        pixels = functional.pad(pixels, (0, INPUT_CHANNELS - pixels.shape[-1]))
        halved.append(network.level(0, network.causal("conv1", pixels)))
    x = torch.cat(halved) if len(halved) > 1 else halved[0]
    for level in range(1, LEVELS):
        x = network.level(level, x)
    x = network.residual_block("middle.0", x)
    attended = frame_attention(network.single("middle.1.to_qkv", network.norm("middle.1.norm", x)))
    x = network.residual_block("middle.2", network.single("middle.1.proj", attended, residual=x))
    latents = _patches(network.causal("head.2", network.norm("head.0", x, silu=True)))
    tokens = {f"latent.{index}": frame.flatten(0, 1).clone() for index, frame in enumerate(latents)}
    return tokens | network.past if carry else tokens


def _patches(x: Tensor) -> Tensor:
    """Moves each 2 x 2 patch into the channels, pixel by pixel."""
    frames, height, width, channels = x.shape
    rows = x.view(frames * height // 2, 2, width // 2, 2 * channels).transpose(1, 2)
    return rows.reshape(frames, height // 2, width // 2, 4 * channels)


class _Pass:
    """The layers, for one call of `encode_frames`."""

    def __init__(self, weights: Weights, carried: Weights | None) -> None:
        self.weights = weights
        self.past = dict(carried or {})  # for each layer, the last frames that it has read
        self.carry = False  # whether more frames follow, so that `past` is kept up

    def norm(self, name: str, x: Tensor, silu: bool = False) -> Tensor:
        return norm(x, self.weights[name], EPSILON, silu=silu)

    def single(
        self, name: str, x: Tensor, stride: int = 1, residual: Tensor | None = None
    ) -> Tensor:
        """A convolution within each frame."""
        weight, bias = self.weights[name], self.weights[f"{name}.bias"]
        return convolve(x, weight, bias, stride=stride, residual=residual)

    def causal(self, name: str, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """A convolution over each frame and the two before it."""
        weight, bias = self.weights[name], self.weights[f"{name}.bias"]
        missing = 0 if name in self.past else 2
        return convolve(
            self._with_past(name, x, 2), weight, bias, missing=missing, residual=residual
        )

    def _with_past(self, name: str, x: Tensor, frames: int) -> Tensor:
        if name in self.past:
            x = torch.cat([self.past[name], x])
        if self.carry:
            last = x[-frames:]
            zeros = x.new_zeros(frames - len(last), *x.shape[1:])
            self.past[name] = torch.cat([zeros, last]) if len(zeros) else last.clone()
        return x

    def residual_block(self, name: str, x: Tensor) -> Tensor:
        shortcut = f"{name}.shortcut"
        skipped = self.single(shortcut, x) if shortcut in self.weights else x
        x = self.causal(f"{name}.residual.2", self.norm(f"{name}.residual.0", x, silu=True))
        x = self.norm(f"{name}.residual.3", x, silu=True)
        return self.causal(f"{name}.residual.6", x, residual=skipped)

    def level(self, level: int, x: Tensor) -> Tensor:
        name = f"downsamples.{level}.downsamples"
        last = level == LEVELS - 1
        skipped = x if last else pool(x, halve_time=level in HALVES_TIME)
        x = self.residual_block(f"{name}.1", self.residual_block(f"{name}.0", x))
        if last:
            return x + skipped
        if level not in HALVES_TIME:
            return self.single(f"{name}.2.resample.1", x, stride=2, residual=skipped)
        x = self.single(f"{name}.2.resample.1", x, stride=2)
        return self._halve_time(f"{name}.2.time_conv", x) + skipped

    def _halve_time(self, name: str, x: Tensor) -> Tensor:
        """A clip's first frame passes unchanged; each pair after it becomes one frame."""
        starts_clip = name not in self.past
        x = self._with_past(name, x, 1)
        if len(x) == 1:
            return x
        pairs = convolve(x, self.weights[name], self.weights[f"{name}.bias"], time_stride=2)
        return torch.cat([x[:1], pairs]) if starts_clip else pairs


def vae_weights(read: Read, dtype: torch.dtype) -> Weights:
    """Convolutions as (outputs, frames, height, width, inputs), under the checkpoint's names."""
    convolutions = ["conv1", "middle.1.to_qkv", "middle.1.proj", "head.2"]
    norms = ["middle.1.norm", "head.0"]
    blocks = ["middle.0", "middle.2"]
    for level in range(LEVELS):
        name = f"downsamples.{level}.downsamples"
        blocks += [f"{name}.0", f"{name}.1"]
        if level < LEVELS - 1:
            convolutions.append(f"{name}.2.resample.1")
        if level in HALVES_TIME:
            convolutions += [f"{name}.0.shortcut", f"{name}.2.time_conv"]
    convolutions += [f"{block}.residual.{index}" for block in blocks for index in (2, 6)]
    norms += [f"{block}.residual.{index}" for block in blocks for index in (0, 3)]

    weights = {name: read(f"vae.encoder.{name}.gamma").float().flatten() for name in norms}
    for name in convolutions:
        kernel = read(f"vae.encoder.{name}.weight").float()
        bias = read(f"vae.encoder.{name}.bias").float()
        kernel = (kernel if kernel.ndim == 5 else kernel[:, :, None]).movedim(1, -1)
        if name == "conv1":  # stored by colour, column, row
            kernel = kernel.reshape(*kernel.shape[:-1], 3, 2, 2).transpose(-1, -3).flatten(-3)
            kernel = functional.pad(kernel, (0, INPUT_CHANNELS - kernel.shape[-1]))
        elif name == "head.2":
            kernel, bias = _fold_latent_head(read, kernel, bias)
        weights[name], weights[f"{name}.bias"] = kernel.to(dtype), bias
    return weights


def _fold_latent_head(read: Read, kernel: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    """Folds the projection to the latent's mean, and its standardisation, into the last layer."""
    # The statistics are not in the weights file. Compilers import this module and skip LeRobot.
    from lerobot.policies.praxis.praxis_core.vae import LATENT_MEAN, LATENT_STD

    mean, deviation = (bias.new_tensor(values) for values in (LATENT_MEAN, LATENT_STD))
    projection = read("vae.conv1.weight").float().flatten(1)[: len(mean)] / deviation[:, None]
    offset = (read("vae.conv1.bias").float()[: len(mean)] - mean) / deviation
    folded = (projection @ kernel.flatten(1)).view(len(mean), *kernel.shape[1:])
    return folded, projection @ bias + offset
