"""The VAE's encoder, trained to regress the cubes' poses in its latents.

To train in minutes it uses only the newest tap in time of each convolution, and leaves out the
first level's residual blocks. A latent frame then depends on its own four frames alone, so each
is computed once for all the windows that hold it. `tensors` gives the whole, ordinary encoder.
"""

from collections.abc import Mapping

import torch
from lerobot.policies.praxis.praxis_core.vae import LATENT_MEAN, LATENT_STD
from torch import Tensor
from torch.nn import functional

from training.demonstrations import FEATURES
from training.layers import Parameters, rms_norm

WIDTHS = (16, 32, 64, 64)  # of the levels
CHANNELS = 16  # of the latent's 48 that are used: a mark, the features, and zeros
TOKENS = (2, 8)
MARKED = slice(5, 7)  # the columns of tokens that hold the features: the middle of the wrist view


class Vision(Parameters):
    def __init__(self, device: str) -> None:
        super().__init__(device)
        self.add_layer("conv1", WIDTHS[0], 12, 3, 3, gain=2.0, bias=True)
        for level, width in enumerate(WIDTHS):
            if level:
                self._add_block(_level(level, 0), WIDTHS[level - 1], width)
                self._add_block(_level(level, 1), width, width)
            if level < 3:
                self.add_layer(f"{_level(level, 2)}.resample.1", width, width, 3, 3, bias=True)
        self._add_block("middle.0", width, width)
        self._add_block("middle.2", width, width)
        for name in ("middle.1.norm", "head.0"):
            self.add(f"{name}.gamma", torch.ones(width))
        self.add_layer("middle.1.to_qkv", 3 * width, width, bias=True)
        self.add_layer("middle.1.proj", width, width, gain=0.3, bias=True)
        self.add_layer("head.2", CHANNELS, width, 3, 3, gain=0.1, bias=True, hidden=False)

    def encode(self, clips: Tensor, whole: Tensor) -> Tensor:
        """uint8 (n, 4, height, width, 3) to (n, *TOKENS, CHANNELS): a token's mean latent pixel.

        Where `whole` is false, the last frame stands alone, as the first frame of a window does.
        """
        count, _, height, width, _ = clips.shape
        patches = clips.view(-1, height // 2, 2, width // 2, 2, 3).permute(0, 1, 3, 5, 4, 2)
        pixels = (patches.flatten(3).float() / 127.5 - 1).to(self.dtype).permute(0, 3, 1, 2)
        x = self._convolve("conv1", pixels)
        x = self._shrink(0, x) + functional.avg_pool2d(x, 2)
        for level in (1, 2):  # each halves the time; only its shortcut reads the earlier frame
            pairs = torch.unflatten(x.permute(0, 2, 3, 1), 0, (-1, 2))
            later = pairs[:, 1].contiguous().permute(0, 3, 1, 2)
            pooled = functional.avg_pool2d(x, 2).permute(0, 2, 3, 1)
            pooled = torch.unflatten(pooled, 0, (count, -1, 2))
            earlier = pooled[:, :, 0] * whole.view(-1, 1, 1, 1, 1)
            shortcut = torch.stack([earlier, pooled[:, :, 1]], dim=-1).flatten(-2).flatten(0, 1)
            x = self._shrink(level, self._blocks(level, later)) + shortcut.permute(0, 3, 1, 2)
        x = self._block("middle.0", x + self._blocks(3, x))
        rows = self._norm("middle.1.norm", x).flatten(2).transpose(1, 2)
        queries, keys, values = self.linear("middle.1.to_qkv", rows).chunk(3, dim=-1)
        attended = (queries @ keys.mT * WIDTHS[-1] ** -0.5).softmax(-1) @ values
        x = x + self.linear("middle.1.proj", attended).mT.reshape(x.shape)
        x = self._block("middle.2", x)
        latent = self._convolve("head.2", functional.silu(self._norm("head.0", x)))
        return functional.avg_pool2d(latent.float(), 2).permute(0, 2, 3, 1)

    def loss(self, clips: Tensor, whole: Tensor, features: Tensor) -> Tensor:
        tokens = self.encode(clips, whole)
        wanted, weights = torch.zeros_like(tokens), torch.full_like(tokens, 0.03)
        wanted[:, :, MARKED, 0] = 1
        wanted[:, :, MARKED, 1 : 1 + FEATURES] = features[:, None, None]
        weights[:, :, MARKED] = 1
        errors = functional.smooth_l1_loss(tokens, wanted, reduction="none", beta=0.03)
        return (errors * weights).sum() / weights.sum()

    def tensors(self, shapes: Mapping[str, torch.Size]) -> dict[str, Tensor]:
        """Every tensor of `shapes` that the encoder reads, under the names of `vae.pth`."""
        trained, tensors = self.detached(), {}
        for name, shape in shapes.items():
            if not name.startswith("encoder."):
                continue
            tensor = tensors[name] = torch.full(shape, float(name.endswith("gamma")))
            newest = tensor[:, :, -1] if tensor.ndim == 5 else tensor
            if (values := trained.get(name.removeprefix("encoder."))) is not None:
                newest[: len(values)] = values.view(len(values), *newest.shape[1:])
            elif name.endswith("residual.2.bias"):
                tensor += 1  # unread, but LeRobot's float16 norm turns a pixel of zeros into NaN
            elif name.endswith("time_conv.weight"):
                newest[..., 0, 0] = torch.eye(len(tensor))
        # This undoes the standardisation that follows it.
        mean, deviation = (torch.tensor(values * 2) for values in (LATENT_MEAN, LATENT_STD))
        return tensors | {
            "conv1.weight": deviation.diag()[..., None, None, None],
            "conv1.bias": mean,
        }

    def _add_block(self, name: str, inputs: int, outputs: int) -> None:
        self.add(f"{name}.residual.0.gamma", torch.ones(inputs))
        self.add_layer(f"{name}.residual.2", outputs, inputs, 3, 3, gain=1.6, bias=True)
        self.add(f"{name}.residual.3.gamma", torch.ones(outputs))
        self.add_layer(f"{name}.residual.6", outputs, outputs, 3, 3, gain=0.6, bias=True)
        if inputs != outputs:
            self.add_layer(f"{name}.shortcut", outputs, inputs, 1, 1, bias=True)

    def _convolve(self, name: str, x: Tensor, stride: int = 1) -> Tensor:
        weight = self[f"{name}.weight"].to(x.dtype, memory_format=torch.channels_last)
        padding = weight.shape[-1] // 2 if stride == 1 else 0
        return functional.conv2d(x, weight, self[f"{name}.bias"].to(x.dtype), stride, padding)

    def _shrink(self, level: int, x: Tensor) -> Tensor:
        return self._convolve(f"{_level(level, 2)}.resample.1", functional.pad(x, (0, 1, 0, 1)), 2)

    def _norm(self, name: str, x: Tensor) -> Tensor:
        normed = rms_norm(x.permute(0, 2, 3, 1)) * self[f"{name}.gamma"].to(x.dtype)
        return normed.permute(0, 3, 1, 2)

    def _block(self, name: str, x: Tensor) -> Tensor:
        shortcut = self._convolve(f"{name}.shortcut", x) if f"{name}.shortcut.bias" in self else x
        for norm, convolution in ((0, 2), (3, 6)):
            x = functional.silu(self._norm(f"{name}.residual.{norm}", x))
            x = self._convolve(f"{name}.residual.{convolution}", x)
        return x + shortcut

    def _blocks(self, level: int, x: Tensor) -> Tensor:
        return self._block(_level(level, 1), self._block(_level(level, 0), x))


def _level(level: int, part: int) -> str:
    return f"downsamples.{level}.downsamples.{part}"
