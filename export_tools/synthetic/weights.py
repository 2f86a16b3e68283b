"""Random weights that behave enough like trained ones to test and to time with.

Plain random weights fail in two ways. Every token drifts onto one common direction, so the routers
send all of them to a few experts and a timing reads a fraction of the weights. And the sampler's
noise is never removed, so a third of the actions are clipped and the rotations are degenerate.
"""

import math
import re
from typing import Any

import torch
from lerobot.policies.praxis.praxis_core.checkpoint import expected_dtype
from lerobot.policies.praxis.praxis_core.sampler import window_time_grid
from lerobot.policies.praxis.praxis_core.vae import LATENT_MEAN, LATENT_STD
from torch import Tensor

from export_tools.synthetic.random import normal

# (mean, deviation) of vectors and tables, by the end of the name. The first match counts.
# Biases are small, because a term added to every token makes all tokens point the same way.
VECTORS = {
    r"^vae\..*bias": (0.0, 0.003),
    r"^action_expert\..*bias": (0.0, 0.1),
    r"expert_bias": (0.0, 0.002),
    r"bias": (0.0, 0.01),
    r"[qk]_norm\.weight": (0.4, 0.1),  # sharp attention; a flat one averages all tokens into one
    r"(gamma|tap_norm_scale)": (1.0, 0.05),
    r"(ln_in|ln_out|TextEncodingTensor\.proj\.3|proj\.0)\.weight": (0.0, 0.1),
    r"(registers|freqs|phases|future_tokens|proprio_token|chunk_embed\.weight)": (0.0, 1.0),
}
# Output deviation of a matrix for an input of deviation 1, where that is not 1.
GAINS = {
    r"t_proj\.VideoTensor\.weight": 0.15,
    r"modulators\.\d+\.weight": 0.15,
    r"(out_proj\.weight|ffn\.1\.weight|down_weight|shared\.down)": 0.5,
    r"adaln_\w+\.proj\.weight": 0.5,
}
INPUT_FIRST = r"(gate_up_weight|down_weight|shared\.gate_up|shared\.down)$"  # (..., in, out)
READS_SCALED_NORM = r"(in_proj\.\w+|gate_proj\.weight|router\.weight|[ab]_weight|gate_up\w*)$"

ACTION_OFFSET = 3.0  # RMS of a constant in the action tokens; it makes the last norm near linear
SILU_INPUT = 1 / 32  # small enough that silu(x) is x / 2

# Trained tokens reach about 1,000, and the experts' hidden values about 5,500.
OUTLIER_CHANNELS = [5, 38]
MASSIVE = 1000.0
HIDDEN_GAIN = 28.0


class SyntheticWeights:
    """Generates any tensor of a synthetic checkpoint from the seed and the tensor's name."""

    def __init__(self, model_config: dict[str, Any], steps: int, time_shift: float) -> None:
        self._config = model_config
        self._recipe = model_config["source"]["synthetic"]
        self._last_step = window_time_grid(steps, time_shift)[-2]

    def tensor(self, name: str, shape: tuple[int, ...], device: str | torch.device) -> Tensor:
        dtype = expected_dtype(self._config, name)
        if name.endswith(".s"):
            return torch.tensor(_depth(name) ** -0.5, dtype=dtype, device=device)
        key = f"{self._recipe['seed']}/{name}"
        mean, deviation = _distribution(name, shape)
        if name.startswith("backbone."):  # 98% of the values; generated on the device
            return self._with_outliers(name, normal(key, shape, deviation, mean, dtype, device))
        values = normal(key, shape, deviation, mean)
        if name.startswith("vae."):
            values = _adjust_vae(name, values).half()
        else:
            values = self._adjust_action_expert(name.removeprefix("action_expert."), values)
        return values.to(dtype).to(device)

    def row(
        self, name: str, shape: tuple[int, ...], index: int, device: str | torch.device
    ) -> Tensor:
        """`tensor(...)[index]` of one of the backbone's tensors."""
        (mean, deviation), dtype = _distribution(name, shape), expected_dtype(self._config, name)
        key, first = f"{self._recipe['seed']}/{name}", index * math.prod(shape[1:])
        values = normal(key, shape[1:], deviation, mean, dtype, device, first)
        return self._with_outliers(name, values)

    def _with_outliers(self, name: str, values: Tensor) -> Tensor:
        """Changes one of the backbone's tensors in place, or one expert's part of it."""
        if not self._recipe.get("outliers"):
            return values
        if name.endswith(".registers"):  # tokens far larger than all others
            values[..., OUTLIER_CHANNELS] = MASSIVE
        elif name.endswith("input_projections.VideoTensor.proj.weight"):  # in every token
            values[OUTLIER_CHANNELS] *= len(values) ** 0.5 / 2
        elif name.endswith("routed.gate_up_weight"):  # the first hidden unit's gate and value
            values[..., :: values.shape[-1] // 2] *= HIDDEN_GAIN
        elif name.endswith("routed.down_weight"):
            values[..., 0, :] *= 6 / HIDDEN_GAIN**2
        return values

    def _adjust_action_expert(self, name: str, values: Tensor) -> Tensor:
        """Makes the expert a denoiser: velocity = (noisy actions - target) / last step.

        The first channels carry the noisy actions from the input to the head. What the blocks add
        to those channels is the target, so it depends on everything that the blocks read.
        """
        expert = self._config["action_expert"]
        carried, spread = expert["action_patch_dim"], self._recipe["action_spread"]
        diagonal = torch.arange(carried)
        speed = min(1 / self._last_step, 2.0)
        if re.search(r"(to_out|mlp_out)\.", name):
            values *= expert["num_layers"] ** -0.5
            values[:carried] *= spread * (3.0 if "to_out" in name else 0.5)
        elif match := re.fullmatch(r"action_encoder\.w(\d)\.(weight|bias)", name):
            scale = {"1": 1.0, "2": SILU_INPUT, "3": 2 / SILU_INPUT}[match[1]]
            values[:carried] *= 0.1 * spread * min(scale, 1.0)
            if match[2] == "weight":
                values[diagonal, diagonal] += scale
            elif match[1] == "3":
                offset = values[carried:] - values[carried:].mean()
                values[carried:] = offset * ACTION_OFFSET * len(values) ** 0.5 / offset.norm()
        elif name == "head.weight":
            values *= 0.1 * spread
            values[diagonal, diagonal] += speed * math.sqrt(ACTION_OFFSET**2 + 1.0)
        elif name == "head.bias":
            values = 0.1 * spread * values - speed * self._resting_row().repeat(4)
        return values

    def _resting_row(self) -> Tensor:
        """The normalised action at the centre of every range, with no rotation."""
        width = self._config["action_space"]["dim"]
        if self._config["embodiment"] == "so101":
            return torch.zeros(width)
        return torch.tensor([0.0, 0, 0, 1, 0, 0, 0, 1, 0, 0]).repeat(width // 10)


def _distribution(name: str, shape: tuple[int, ...]) -> tuple[float, float]:
    is_matrix = len(shape) > 1 and name.endswith("weight") and "chunk_embed" not in name
    if not (is_matrix or re.search(INPUT_FIRST, name)):
        return next(value for pattern, value in VECTORS.items() if re.search(pattern + "$", name))
    inputs = shape[-2] if re.search(INPUT_FIRST, name) else math.prod(shape[1:])
    gain = next((value for pattern, value in GAINS.items() if re.search(pattern + "$", name)), 1.0)
    if re.search(READS_SCALED_NORM, name):
        gain *= math.sqrt(_depth(name))  # a block divides its normed input by this
    return 0.0, gain / math.sqrt(inputs)


def _depth(name: str) -> int:
    return int(name.partition(".blocks.")[2].partition(".")[0]) + 1


def _adjust_vae(name: str, values: Tensor) -> Tensor:
    """Makes the latents of real frames centred and varied, as a trained VAE's are."""
    if name == "vae.conv1.bias":
        values[: len(LATENT_MEAN)] += torch.tensor(LATENT_MEAN)
    elif name == "vae.conv1.weight":
        values[: len(LATENT_STD)] *= 2 * torch.tensor(LATENT_STD).view(-1, 1, 1, 1, 1)
    elif name == "vae.encoder.conv1.weight":
        values -= values.mean(dim=(3, 4), keepdim=True)  # edges, not the scene's overall colour
        values *= 8
    elif name.endswith("weight"):
        values -= values.mean(dim=1, keepdim=True)  # cancels the positive mean of SiLU's output
        if name == "vae.encoder.head.2.weight":
            values -= values.mean(dim=(3, 4), keepdim=True)
    return values
