"""The demonstrations so far, on the training device, and batches drawn from them."""

import torch
from torch import Tensor

from praxis_ros.runtime.network import TICKS_PER_LATENT, history_ticks
from praxis_ros.sim.scene import TASKS
from training.demonstrations import Demonstration
from training.vision import CHANNELS, TOKENS, Vision

OTHER_TASK = 0.35  # the share of samples with a task drawn anew, so that the text must be read
COLD = 0.1  # the share of cold starts among the ticks that have a history


class Store:
    """Its tensors never move and drawing never waits for the host, so it fits in a CUDA graph."""

    def __init__(self, first: Demonstration, capacity: int, device: str) -> None:
        self._ticks = {
            name: torch.zeros(capacity, *x.shape[1:], dtype=torch.tensor(x[0]).dtype, device=device)
            for name, x in first._asdict().items()
        }
        # For each tick: its frame alone, and the group of frames that ends just before it.
        self._latents = torch.zeros(capacity, 2, TOKENS[0] * TOKENS[1], CHANNELS, device=device)
        self._device = device
        self.episodes = self.count = self.encoded = 0
        self._drawn_from = torch.ones((), device=device)
        self.add(first)

    def add(self, demonstration: Demonstration) -> None:
        """One that does not fit is dropped."""
        stop = self.count + len(demonstration.ages)
        if stop <= len(self._latents):
            for name, values in demonstration._asdict().items():
                self._ticks[name][self.count : stop] = torch.from_numpy(values)
            self.episodes, self.count = self.episodes + 1, stop
        self._drawn_from.fill_(self.encoded or self.count)

    @torch.no_grad()
    def encode(self, vision: Vision, block: int) -> None:
        """Encodes the new ticks, in whole blocks. From now on, only encoded ticks are drawn."""
        while self.encoded + block <= self.count:
            now = torch.arange(self.encoded, self.encoded + block, device=self._device)
            for column, whole in enumerate((now < 0, now >= 0)):
                self._latents[now, column] = vision.encode(*self._clips(now, whole)).flatten(1, 2)
            self.encoded += block
        self._drawn_from.fill_(self.encoded or self.count)

    def vision_batch(self, size: int) -> tuple[Tensor, Tensor, Tensor]:
        """The arguments of `Vision.loss`. The clip ends one tick before its target features."""
        now = self._draw(size)
        whole = (self._ticks["ages"][now] >= TICKS_PER_LATENT) & ~self._chance(size, 0.3)
        return *self._clips(now, whole), self._ticks["features"][now]

    def actor_batch(self, size: int) -> tuple[tuple[Tensor, ...], Tensor, Tensor]:
        """The first arguments of `Actor.loss`."""
        now = self._draw(size)
        depth = ((self._ticks["ages"][now] >= history_ticks(1)) & ~self._chance(size, COLD)).long()
        other = torch.randint(len(TASKS), (size,), device=self._device)
        task = torch.where(self._chance(size, OTHER_TASK), other, self._ticks["tasks"][now])
        inputs = self.window(now, depth), depth, task, self._ticks["states"][now]
        return inputs, self._ticks["chunks"][now, task], self._ticks["features"][now]

    def window(self, now: Tensor, depth: Tensor) -> Tensor:
        first = now - depth * history_ticks(1)
        ends = torch.arange(1, history_ticks(1) + 1, TICKS_PER_LATENT, device=self._device)[1:]
        groups = self._latents[first[:, None] + depth[:, None] * ends, 1]
        return torch.cat([self._latents[first, :1], groups], dim=1)

    def _clips(self, now: Tensor, whole: Tensor) -> tuple[Tensor, Tensor]:
        before = torch.arange(-TICKS_PER_LATENT, 0, device=self._device)
        return self._ticks["canvases"][(now[:, None] + before * whole[:, None]).clamp(min=0)], whole

    def _draw(self, size: int) -> Tensor:
        """Later ticks more often, since the earlier ones have been drawn for longer."""
        return (torch.rand(size, device=self._device) ** 0.7 * (self._drawn_from - 1)).long()

    def _chance(self, size: int, share: float) -> Tensor:
        return torch.rand(size, device=self._device) < share
