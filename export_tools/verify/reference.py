"""LeRobot's policy and processors, with the interface of `praxis_ros.Policy`.

In bfloat16 it is stock LeRobot. In float32 it differs in one place: LeRobot runs its VAE under
float16 autocast and rounds the latents to bfloat16 whatever the policy's dtype, which alone moves
the actions by more than a float32 bundle may be off. Here the same VAE modules run in float32.
"""

import copy
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import torch
from lerobot.policies.praxis.modeling_praxis import PraxisPolicy
from lerobot.policies.praxis.praxis_core import layers, so101, vae
from lerobot.policies.praxis.processor_praxis import make_praxis_pre_post_processors
from torch import Tensor, nn

from export_tools.checkpoint import Checkpoint
from export_tools.verify.streaming import ExpertBank
from praxis_ros.policy.playback import Rows
from praxis_ros.policy.resize import Image

type Weights = Mapping[str, Tensor | ExpertBank]
Precision = Literal["float32", "bfloat16"]


def load_weights(checkpoint: Checkpoint, device: str) -> dict[str, Tensor]:
    """Every tensor as stored. Several `LeRobotPolicy` objects can share them."""
    return {name: checkpoint.tensor(name, device) for name in checkpoint.names}


class LeRobotPolicy:
    """`reset`, `observe` and `predict` in the rig's SI values.

    The transformer blocks keep their weights' dtype and device, and each block is moved to
    `device` and upcast only while it runs (`streamed`). That is exact.
    `compiled` selects LeRobot's default attention on a GPU, which takes a minute to compile;
    otherwise attention goes through a dense mask.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        task: str,
        precision: Precision = "float32",
        device: str = "cpu",
        *,
        weights: Weights | None = None,
        streamed: bool = True,
        compiled: bool = False,
    ) -> None:
        config = copy.deepcopy(checkpoint.config)
        config.device, config.dtype = device, getattr(torch, precision)
        config.attention_backend = "auto" if compiled else "eager"
        config.precompute_context = config.return_prediction = False
        config.text_encoder_id = str(checkpoint.text_encoder_folder)
        weights = load_weights(checkpoint, device) if weights is None else weights
        with torch.device("meta"):
            self.policy = PraxisPolicy(config)
        _assign_model(self.policy.model, weights, config.dtype, device, streamed)
        self.policy._frozen.vae = _autoencoder(weights, checkpoint.vae_width, precision, device)
        self.policy.text_encoder = checkpoint.text_encoder
        self._preprocess, self._postprocess = make_praxis_pre_post_processors(config)

        self._task = task
        self._cameras = dict(zip(checkpoint.settings.views, config.image_keys, strict=True))
        self._compiled = compiled and device != "cpu"
        self._default_seed = checkpoint.settings.seed
        is_so101 = config.embodiment == "so101"  # LeRobot takes it in degrees and 0 to 100
        self._grip = so101.GripRange(config.grip_closed, config.grip_open) if is_so101 else None
        self.reset()

    def blocks(self) -> Iterator[tuple[str, nn.Module]]:
        return _blocks(self.policy.model)

    def set_task(self, text: str) -> None:
        self._task = text

    def reset(self, seed: int | None = None) -> None:
        self.policy.reset()
        self._seed = self._default_seed if seed is None else seed
        self._chunk = 0
        self._pending: list[dict[str, Any]] = []

    def observe(self, frames: Mapping[str, Image], state: Rows) -> None:
        values = state if self._grip is None else so101.model_to_lerobot(state, self._grip)
        observation: dict[str, Any] = {
            key: torch.from_numpy(np.ascontiguousarray(frames[view])).permute(2, 0, 1)
            for view, key in self._cameras.items()
        }
        observation["observation.state"] = torch.tensor(values, dtype=torch.float32)
        self._pending.append(self._preprocess(observation | {"task": self._task}))

    def predict(self, seed: int | None = None) -> Rows:
        batch = dict(self._pending[-1])
        for key in (*self._cameras.values(), "observation.state"):
            batch[key] = torch.stack([tick[key] for tick in self._pending], dim=1)
        self._pending.clear()

        # LeRobot draws from a session's seed plus the chunk's number.
        base_seed = self._seed if seed is None else seed - self._chunk
        self.policy.config.seed = base_seed
        for session in self.policy.sessions():
            session.seed = base_seed
        self._chunk += 1

        layers.set_flex_attention_compiled(self._compiled)  # one switch for the whole process
        if not self._compiled:
            layers._compiled_flex_attention = _dense_attention
        padded = self.policy.predict_action_chunk(batch)[0]
        (session,) = self.policy.sessions()
        rows, session.chunk_rows = session.chunk_rows, None  # None: keep every tick that follows
        actions = self._postprocess(padded[:rows]).numpy()
        if self._grip is not None:
            actions = so101.lerobot_to_model(actions, self._grip)
        return np.asarray(actions, np.float32)


def _dense_attention(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
    """LeRobot's dense attention with the shared key and value heads repeated.

    With shared heads and a mask, PyTorch on a GPU stores every score: 20 GB at full size.
    """
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    attended: Tensor = layers._dense_flex_attention(q, k, v, **(options | {"enable_gqa": False}))
    return attended


def _blocks(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    for name, module in model.named_modules():
        if isinstance(module, layers.TransformerBlock):
            yield name.removeprefix("backbone.").replace(".core.blocks.", " block "), module


def _assign_model(
    model: nn.Module, weights: Weights, dtype: torch.dtype, device: str, streamed: bool
) -> None:
    model.requires_grad_(False)
    for name, bank in weights.items():
        if isinstance(bank, ExpertBank):
            owner, _, attribute = name.rpartition(".")
            delattr(model.get_submodule(owner), attribute)
            vars(model.get_submodule(owner))[attribute] = replace(bank, dtype=dtype)
    model.load_state_dict({name: weights[name] for name in model.state_dict()}, assign=True)
    deferred: set[int] = set()
    for _, block in _blocks(model) if streamed else ():
        _fetch_while_running(block, dtype, device)
        deferred.update(id(parameter) for parameter in block.parameters())
    for parameter in model.parameters():
        if id(parameter) not in deferred:
            parameter.data = parameter.data.to(device, dtype)
    for module in model.modules():  # buffers keep their stored dtype, as in LeRobot's loader
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, buffer.to(device))


def _fetch_while_running(block: nn.Module, dtype: torch.dtype, device: str) -> None:
    stored = [(parameter, parameter.data) for parameter in block.parameters()]

    def fetch(*_: object) -> None:
        for parameter, data in stored:
            parameter.data = data.to(device).to(dtype)

    def release(*_: object) -> None:
        for parameter, data in stored:
            parameter.data = data

    block.register_forward_pre_hook(fetch)
    block.register_forward_hook(release)


def _autoencoder(
    weights: Mapping[str, Any], width: int, precision: Precision, device: str
) -> vae.Autoencoder:
    # The fused norm kernel has a block size for each published width; a narrow VAE needs its own.
    blocks = dict.fromkeys((width, 2 * width, 4 * width), 64) | vae.K.DEFAULT_NORM_BLOCK_C
    with torch.device("meta"):
        model = (Float32Autoencoder if precision == "float32" else vae.Autoencoder)(blocks)
        model.encoder = vae.Encoder(width)
    del model.decoder, model.conv2  # they only draw predicted frames
    dtype = getattr(torch, precision)
    tensors = {name: weights[f"vae.{name}"].to(device, dtype) for name in model.state_dict()}
    model.load_state_dict(tensors, assign=True)
    model.latent_mean = torch.tensor(vae.LATENT_MEAN).to(device)
    model.latent_inv_std = (1 / torch.tensor(vae.LATENT_STD)).to(device)
    return model.eval().requires_grad_(False)


class Float32Autoencoder(vae.Autoencoder):  # type: ignore[misc]
    def encode(self, frames: Tensor) -> Tensor:
        """(1, 3, 1 + 4k, H, W) in 0..255 to (1, 192, 1 + k, H / 32, W / 32)."""
        pixels = vae.patchify(self._to_unit(frames))
        caches = vae.Caches(vae.count_causal_convs(self.encoder))
        groups = []
        allowed = torch.backends.cudnn.allow_tf32  # LeRobot turns it on around every chunk
        torch.backends.cudnn.allow_tf32 = False
        try:
            for group in pixels.split([1] + [4] * (pixels.shape[2] // 4), dim=2):
                caches.index = 0
                groups.append(self.conv1(self.encoder(group, caches))[:, : vae.Z_DIM])
        finally:
            torch.backends.cudnn.allow_tf32 = allowed
        mean, inverse_deviation = (values.view(-1, 1, 1, 1) for values in self.scale)
        latents: Tensor = vae.to_policy_latent((torch.cat(groups, 2) - mean) * inverse_deviation)
        return latents
