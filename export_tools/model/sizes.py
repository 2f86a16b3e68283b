"""The network's dimensions, and how the tokens of one window are laid out."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from praxis_ros.errors import PraxisError

type Weights = dict[str, Tensor]
type Read = Callable[[str], Tensor]  # a checkpoint's tensor, by name

PIXELS_PER_TOKEN = 32  # along each side: the VAE's 16, then patches of 2
PATCH = 4  # latent pixels in a token; the decoder has a token for each
ROW_STRIDE = 360  # rotary positions between the rows of a frame
FRAME_STRIDE = 129_600  # and between frames


@dataclass(frozen=True)
class Sizes:
    dtype: torch.dtype  # of the transformers' weights and activations
    width: int
    head_width: int
    key_heads: int
    chosen_experts: int
    expert_gain: float
    registers: int
    taps: tuple[int, ...]  # encoder blocks that the action expert reads
    action_heads: int
    action_head_width: int
    text_tokens: int  # with padding
    frame_rows: int  # tokens down one latent frame
    frame_columns: int
    chunk_frames: int  # latent frames in a chunk

    @classmethod
    def from_config(
        cls, config: Mapping[str, Any], canvas: tuple[int, int], text: int, dtype: torch.dtype
    ) -> Self:
        backbone, expert = config["backbone"], config["action_expert"]
        if expert["clean_only_conditioning"] or not expert["tap_norm"]:
            raise PraxisError(
                "this checkpoint's action expert sets clean_only_conditioning or turns tap_norm "
                "off, which no released Praxis-1 does. Export one with the released settings."
            )
        return cls(
            dtype=dtype,
            width=backbone["dim"],
            head_width=backbone["attention"]["head_dim"],
            key_heads=backbone["attention"]["num_kv_heads"],
            chosen_experts=backbone["moe"]["top_k_routed"],
            expert_gain=float(backbone["moe"]["routed_scaling_factor"]),
            registers=backbone["num_registers"],
            taps=tuple(backbone["encoder"]["tap_blocks"]),
            action_heads=expert["num_heads"],
            action_head_width=expert["head_dim"],
            text_tokens=text,
            frame_rows=canvas[0] // PIXELS_PER_TOKEN,
            frame_columns=canvas[1] // PIXELS_PER_TOKEN,
            chunk_frames=config["chunking"]["latents_per_chunk"],
        )

    @property
    def heads(self) -> int:
        return self.width // self.head_width

    @property
    def chunk_tokens(self) -> int:
        return self.chunk_frames * self.frame_rows * self.frame_columns

    @property
    def global_tokens(self) -> int:
        """Text, registers and the anchor frame: the tokens that every other token attends to."""
        return self.text_tokens + self.registers + self.frame_rows * self.frame_columns


def frame_positions(first: int, frames: int, rows: int, columns: int) -> Tensor:
    """Rotary positions of (frames, rows, columns) tokens, from frame number `first` on."""
    return (
        1
        + torch.arange(first, first + frames)[:, None, None] * FRAME_STRIDE
        + torch.arange(rows)[:, None] * ROW_STRIDE
        + torch.arange(columns)
    )


def window_positions(sizes: Sizes, depth: int) -> Tensor:
    """Rotary positions of the encoder's sequence, with `depth` chunks of history.

    The sequence is `text | registers | anchor | history chunks | chunk being denoised`. The text is
    reversed and left-padded. So no position depends on the task's length, and each token attends to
    one contiguous range of keys: from the end of the padding to the end of its own part.
    """
    grid = (sizes.frame_rows, sizes.frame_columns)
    return torch.cat(
        [
            FRAME_STRIDE + torch.arange(sizes.text_tokens, 0, -1),
            torch.zeros(sizes.registers, dtype=torch.int64),
            frame_positions(0, 1, *grid).flatten(),
            frame_positions(2, (depth + 1) * sizes.chunk_frames, *grid).flatten(),
        ]
    )


def rotary_angles(positions: Tensor, head_width: int, rope: Mapping[str, Any]) -> Tensor:
    """Cosines then sines, (positions, head_width).

    Positions reach millions. The frequencies are float32, as trained; the angles need float64.
    """
    rotated = rope["effective_dim"]
    frequencies = torch.zeros(head_width // 2)
    frequencies[: rotated // 2] = 1.0 / rope["base"] ** (torch.arange(0.0, rotated, 2) / rotated)
    angles = positions.double()[:, None] * frequencies.double()
    return torch.cat([angles.cos(), angles.sin()], dim=1).float()


def affine(read: Read, name: str, x: Tensor) -> Tensor:
    """The checkpoint's linear layer `name` applied in float32, for work that is done at export."""
    weight = read(f"{name}.weight").float()
    return x.to(weight.device) @ weight.T + read(f"{name}.bias").float()


def interleave(gates: Tensor, values: Tensor) -> Tensor:
    """Alternates the rows of two (..., rows, inputs) matrices, as gated linear layers read them."""
    return torch.stack([gates, values], dim=-2).flatten(-3, -2)


def guide(velocities: Tensor, scale: float) -> Tensor:
    """Combines (branches, ...) velocities: the task's first, then the blank caption's, if any."""
    if len(velocities) == 1:
        return velocities[0]
    return velocities[1] + scale * (velocities[0] - velocities[1])
