"""The encoder of the Wan2.2 video autoencoder, channels last.

It is causal: the first frame gives one latent frame, and so does each group of four after it. A
clip can be encoded whole, or one group at a time. Then each layer's last input frames are `carried`
to the next call. Both give the same latents.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional

from export_tools.common.options import Format
from export_tools.kernels.convolution import Layer, causal_layer, convolve
from export_tools.kernels.fp8 import LARGEST, Factor, Fp8, stored
from export_tools.kernels.frame_attention import frame_attention
from export_tools.kernels.norm import Activation, activate, norm
from export_tools.kernels.pixels import CHANNELS, patches, pixel_patches
from export_tools.kernels.pooling import pool
from export_tools.model.sizes import Read, Weights
from export_tools.quantization.quantize import dense_weights, matrix

LEVELS = 4
HALVES_TIME = (1, 2)  # levels; all but the last halve height and width
EPSILON = 1e-26  # only keeps an all-zero pixel finite
FULL_SIZE_FRAMES = 7  # frames at once in the first level, to limit the peak memory


def encode_frames(
    weights: Weights, frames: Tensor, carried: Weights | None, carry: bool
) -> Weights:
    """Encodes uint8 RGB (frames, height, width, 3) to `latent.0`, `latent.1`, ... as tokens.

    `carried` is None at the start of a clip. With `carry`, the result also holds the tensors to
    pass as `carried` to the next call.
    """
    network = _Pass(weights, carried)
    halved = []
    for start in range(0, len(frames), FULL_SIZE_FRAMES):
        stop = start + FULL_SIZE_FRAMES
        network.carry = carry or stop < len(frames)
        pixels = pixel_patches(frames[start:stop], weights["conv1"].dtype)
        first = network.causal("conv1", pixels, following=f"{_blocks(0)}.0.residual.0")
        halved.append(network.level(0, first))
    x = torch.cat(halved) if len(halved) > 1 else halved[0]
    for level in range(1, LEVELS):
        x = network.level(level, Layer(x, None))
    x = _sums(network.residual_block("middle.0", Layer(x, None)))
    normed = norm(x, weights["middle.1.norm"], EPSILON)
    attended = frame_attention(network.single("middle.1.to_qkv", normed))
    x = network.single("middle.1.proj", attended, residual=x)
    last = network.residual_block("middle.2", Layer(x, None), following="head.0")
    latents = patches(_sums(network.causal("head.2", last.activated)))
    tokens = {f"latent.{index}": frame.flatten(0, 1).clone() for index, frame in enumerate(latents)}
    return tokens | network.past if carry else tokens


def _blocks(level: int) -> str:
    return f"downsamples.{level}.downsamples"


def _sums(layer: Layer) -> Tensor:
    assert layer.sums is not None
    return layer.sums


class _Pass:
    """The layers, for one call of `encode_frames`."""

    def __init__(self, weights: Weights, carried: Weights | None) -> None:
        self.weights = weights
        self.past = dict(carried or {})  # for each layer, the last frames that it has read
        self.carry = False  # whether more frames follow, so that `past` must be updated

    def activation(self, name: str) -> Activation:
        return Activation(self.weights[name], EPSILON, self.weights.get(f"{name}.code_scale"))

    def single(
        self, name: str, x: Tensor, stride: int = 1, residual: Tensor | None = None
    ) -> Tensor:
        """A convolution within each frame."""
        weight, bias = self.weights[name], self.weights[f"{name}.bias"]
        return convolve(x, weight, bias, stride=stride, residual=residual)

    def causal(
        self,
        name: str,
        x: Factor | None,
        residual: Tensor | None = None,
        following: str | None = None,
        keep: bool = True,
    ) -> Layer:
        """A convolution over each frame and the two before it, and the `following` activation."""
        assert x is not None
        past = self.past.get(name)
        layer = causal_layer(
            x,
            matrix(self.weights, name),
            self.weights[f"{name}.bias"],
            self.weights["conv1"].dtype,
            past=Fp8(past, x.scale) if isinstance(x, Fp8) and past is not None else past,
            residual=residual,
            following=self.activation(following) if following else None,
            keep=keep,
        )
        self._save_past(name, stored(x), 2)  # after the layer, so it can reuse the old memory
        return layer

    def _save_past(self, name: str, x: Tensor, frames: int) -> None:
        if not self.carry:
            return
        if len(x) >= frames:
            self.past[name] = x[-frames:].clone()
        else:
            earlier = self.past[name][len(x) :] if name in self.past else x.new_zeros(x.shape)
            self.past[name] = torch.cat([earlier, x])

    def residual_block(self, name: str, before: Layer, following: str | None = None) -> Layer:
        x, activated, shortcut = _sums(before), before.activated, f"{name}.shortcut"
        skipped = self.single(shortcut, x) if shortcut in self.weights else x
        if activated is None:
            activated = activate(x, self.activation(f"{name}.residual.0"))
        inner = self.causal(f"{name}.residual.2", activated, None, f"{name}.residual.3", keep=False)
        return self.causal(f"{name}.residual.6", inner.activated, skipped, following)

    def level(self, level: int, before: Layer) -> Tensor:
        name, last, x = _blocks(level), level == LEVELS - 1, _sums(before)
        skipped = x if last else pool(x, halve_time=level in HALVES_TIME)
        middle = self.residual_block(f"{name}.0", before, f"{name}.1.residual.0")
        x = _sums(self.residual_block(f"{name}.1", middle))
        if last:
            return x + skipped
        if level not in HALVES_TIME:
            return self.single(f"{name}.2.resample.1", x, stride=2, residual=skipped)
        x = self.single(f"{name}.2.resample.1", x, stride=2)
        return self._halve_time(f"{name}.2.time_conv", x) + skipped

    def _halve_time(self, name: str, x: Tensor) -> Tensor:
        """A clip's first frame passes unchanged; each pair after it becomes one frame."""
        starts_clip = name not in self.past
        x = x if starts_clip else torch.cat([self.past[name], x])
        self._save_past(name, x, 1)
        if len(x) == 1:
            return x
        pairs = convolve(x, self.weights[name], self.weights[f"{name}.bias"], time_stride=2)
        return torch.cat([x[:1], pairs]) if starts_clip else pairs


def vae_weights(read: Read, dtype: torch.dtype, dense: Format | None = None) -> Weights:
    """Convolutions as (outputs, frames, height, width, inputs), under the checkpoint's names.

    The residual blocks' convolutions, which are nearly all the work, take the `dense` format.
    """
    convolutions = ["conv1", "middle.1.to_qkv", "middle.1.proj", "head.2"]
    norms = ["middle.1.norm", "head.0"]
    blocks = ["middle.0", "middle.2"]
    for level in range(LEVELS):
        name = _blocks(level)
        blocks += [f"{name}.0", f"{name}.1"]
        if level < LEVELS - 1:
            convolutions.append(f"{name}.2.resample.1")
        if level in HALVES_TIME:
            convolutions += [f"{name}.0.shortcut", f"{name}.2.time_conv"]
    convolutions += [f"{block}.residual.{index}" for block in blocks for index in (2, 6)]
    norms += [f"{block}.residual.{index}" for block in blocks for index in (0, 3)]

    weights = {name: read(f"vae.encoder.{name}.gamma").float().flatten() for name in norms}
    for name in (name for name in norms if dense and ".residual." in name):
        weights[f"{name}.code_scale"] = code_scale(weights[name])
    for name in convolutions:
        kernel = read(f"vae.encoder.{name}.weight").float()
        bias = read(f"vae.encoder.{name}.bias").float()
        kernel = (kernel if kernel.ndim == 5 else kernel[:, :, None]).movedim(1, -1)
        if name == "conv1":  # stored by colour, column, row
            kernel = kernel.reshape(*kernel.shape[:-1], 3, 2, 2).transpose(-1, -3).flatten(-3)
            kernel = functional.pad(kernel, (0, CHANNELS - kernel.shape[-1]))
        elif name == "head.2":
            kernel, bias = _fold_latent_head(read, kernel, bias)
        weights |= dense_weights(name, kernel, dtype, dense if ".residual." in name else None)
        weights[f"{name}.bias"] = bias
    return weights


def code_scale(norm_scale: Tensor) -> Tensor:
    """A normed value's magnitude is at most sqrt(width), and SiLU does not increase it."""
    peak = norm_scale.abs().amax(0, keepdim=True) * math.sqrt(len(norm_scale))
    return peak.clamp(min=1e-12) / LARGEST


def _fold_latent_head(read: Read, kernel: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    """Folds the projection to the latent's mean, and its standardisation, into the last layer."""
    # The statistics are not in the weights file. Imported late, so that compiler processes can
    # import this module without LeRobot.
    from lerobot.policies.praxis.praxis_core.vae import LATENT_MEAN, LATENT_STD

    mean, deviation = (bias.new_tensor(values) for values in (LATENT_MEAN, LATENT_STD))
    projection = read("vae.conv1.weight").float().flatten(1)[: len(mean)] / deviation[:, None]
    offset = (read("vae.conv1.bias").float()[: len(mean)] - mean) / deviation
    folded = (projection @ kernel.flatten(1)).view(len(mean), *kernel.shape[1:])
    return folded, projection @ bias + offset
