"""Lays an `Actor` out as a flow model whose last sampler step lands on its chunk, from any noise.

The encoder multiplies the noisy video by zero. The action expert carries the noisy actions past
its blocks in channels of their own, and its head subtracts them again.
"""

import torch
from torch import Tensor

from export_tools.checkpoint import Checkpoint
from export_tools.model.sizes import PATCH
from training.actor import (
    ACTION_WIDTH,
    ACTIONS,
    BLOCKS,
    ENCODER,
    EXPERT,
    EXPERTS,
    FREE,
    HEAD_GAIN,
    LAYERS,
    VIDEO,
    WIDTH,
)

type Tensors = dict[str, Tensor]

ZEROS, ANCHORS = ACTIONS, ACTIONS + 2  # the first of two channels each, after those of the noise
NOISE_GAIN = 1 / 16  # too small to change a block's norms
ANCHOR = 1024.0  # so large that the last norm divides by a constant
SILU_INPUT = 2.0**-13  # so small that silu(x) is x / 2


def flow_model(trained: Tensors, base: Checkpoint) -> Tensors:
    """The encoder tower and the action expert, with the names and shapes that `base` has."""
    names = [name for name in base.names if name.startswith((ENCODER, EXPERT))]
    tensors = {name: torch.zeros(base.shape(name)) for name in names}
    for name in (trained.keys() & names) - {f"{VIDEO}.weight"}:
        tensors[name][tuple(slice(-size, None) for size in trained[name].shape)] = trained[name]
    by_pixel = trained[f"{VIDEO}.weight"].repeat_interleave(PATCH, dim=1) / PATCH
    tensors[f"{VIDEO}.weight"][:, : by_pixel.shape[1]] = by_pixel
    for index in range(BLOCKS):
        _lay_out_block(tensors, trained, base, f"{ENCODER}.core.blocks.{index}")
    tensors[f"{EXPERT}.tap_norm_scale"] += 1
    tensors[f"{EXPERT}.future_chunk_embed.weight"][:2, -FREE:] = trained["depths"]
    for name in names:
        if ".adaln_" in name and name.endswith("bias"):  # the norms of training saw FREE channels
            tensors[name] += (FREE / ACTION_WIDTH) ** 0.5 - 1

    sampler = base.settings.sampler
    last_time = sampler.time_shift / (sampler.steps + sampler.time_shift - 1)
    _ignore_video(tensors, trained, last_time)
    _cancel_noise(tensors, last_time)
    return tensors


def _lay_out_block(tensors: Tensors, trained: Tensors, base: Checkpoint, block: str) -> None:
    factor = tensors[f"{block}.s"] = base.tensor(f"{block}.s").float()  # of both norms
    for norm in ("ln_in", "ln_out"):
        tensors[f"{block}.{norm}.weight"] += 1 / factor - 1
    if f"{block}.up" in trained:
        up = trained[f"{block}.up"].view(2, EXPERTS + 1, -1, WIDTH).permute(1, 3, 0, 2).flatten(2)
        down = trained[f"{block}.down"].T.reshape(EXPERTS + 1, -1, WIDTH)
        for name, stack in (("gate_up", up), ("down", down)):
            tensors[f"{block}.ffn.routed.{name}_weight"] = stack[:-1]
            tensors[f"{block}.ffn.shared.{name}"] = stack[-1]


def _ignore_video(tensors: Tensors, trained: Tensors, last_time: float) -> None:
    """One feature of the flow time is 1/2 for the history, at 0, and -1/2 at the last step."""
    tensors[f"{ENCODER}.t_embedding.freqs"][0, 0] = 0.5 / last_time
    history = torch.cat([trained["history_shift"], torch.zeros(WIDTH)])  # shifts, then stretches
    chunk = torch.cat([trained["chunk_shift"], -torch.ones(WIDTH)])
    tensors[f"{ENCODER}.t_proj.VideoTensor.weight"][:, 0] = history - chunk
    tensors[f"{ENCODER}.t_proj.VideoTensor.bias"] = (history + chunk) / 2


def _cancel_noise(tensors: Tensors, last_time: float) -> None:
    """Makes the velocity (noisy actions - chunk) / last_time."""
    noise = torch.arange(ACTIONS)
    first, second, third = (tensors[f"{EXPERT}.action_encoder.w{n}.weight"] for n in (1, 2, 3))
    rounded = (
        torch.tensor(1 / last_time).bfloat16().item()
    )  # the file's type; a second row corrects it
    first[noise, noise], first[ACTIONS + noise, noise] = rounded, 1 / last_time - rounded
    second[noise, noise] = second[noise, ACTIONS + noise] = SILU_INPUT
    third[noise, noise] = 2 * NOISE_GAIN / SILU_INPUT
    last_bias = tensors[f"{EXPERT}.blocks.{LAYERS - 1}.mlp_out.bias"]
    last_bias[ANCHORS : ANCHORS + 2] = torch.tensor([ANCHOR, -ANCHOR])
    divisor = ANCHOR * (2 / ACTION_WIDTH) ** 0.5
    head = tensors[f"{EXPERT}.head.weight"]
    head *= -HEAD_GAIN * divisor / last_time
    tensors[f"{EXPERT}.head.bias"] *= -HEAD_GAIN / last_time
    head[noise, noise] = divisor / NOISE_GAIN
    # The last norm also subtracts the mean, which has no effect if each rounded row sums to zero.
    head[:, ZEROS] = -head[noise, noise]
    head[:, ZEROS + 1] = -head.bfloat16().float().sum(dim=1)
