"""Makes LeRobot round its activations as a quantized bundle does, and measures what layers lose."""

from collections.abc import Callable
from typing import Any

import torch
from lerobot.policies.praxis.praxis_core import layers, vae
from torch import Tensor, nn
from torch.nn import functional

from export_tools.common.options import Format
from export_tools.kernels import mxfp8, nvfp4
from export_tools.kernels.fp8 import LARGEST
from export_tools.kernels.quantized import scale_for
from export_tools.model.block import HEADROOM, result_bounds
from export_tools.model.vae import code_scale
from export_tools.quantization.quantize import format_of
from export_tools.targets.target import Target
from export_tools.verify.reference import LeRobotPolicy
from praxis_ros.errors import PraxisError

MAX_LOSS = 0.1  # of a product; E4M3's normal numbers lose 0.027


def round_expert_rows(
    name: str, rows: Tensor, product: Callable[[Tensor], Tensor], target: Target
) -> Tensor:
    """`product(rows)` for the routed experts' tensor of this name."""
    stored, is_down = format_of(name, target), name.endswith("down_weight")
    if stored != Format.NVFP4:
        return product(_round_fp8(rows) if stored else rows)
    results = product(nvfp4.round_rows(rows, binary=is_down).to(rows.dtype))
    return mxfp8.round_blocks(results).to(rows.dtype) if is_down and target.dense else results


class DenseRounding:
    """Hooks every layer whose input `--dense fp8` rounds. `losses` holds each one's largest."""

    def __init__(self, policy: LeRobotPolicy, target: Target) -> None:
        self.losses: dict[str, float] = {}
        for name, block in policy.blocks():
            self._hook_block(name, block, target)
        for index, layer in enumerate(policy.policy.model.backbone.decoder.core.modulators):
            self._hook(f"decoder block {index}'s modulator", layer, layer.weight)
        autoencoder = policy.policy.vae
        if type(autoencoder) is vae.Autoencoder:
            autoencoder.encode = autoencoder.encode_eager  # the fused one calls no module
        for name, module in autoencoder.encoder.named_modules():
            for first, last in ((0, 2), (3, 6)) if isinstance(module, vae.ResidualBlock) else ():
                norm, layer = module.residual[first], module.residual[last]
                scale = code_scale(norm.gamma.float().flatten())
                self._hook(f"the VAE's {name}.residual.{last}", layer, layer.weight, scale, dim=1)

    def require_small_losses(self) -> str:
        """Returns a sentence on the largest."""
        name = max(self.losses, key=self.losses.__getitem__)
        if self.losses[name] > MAX_LOSS:
            raise PraxisError(
                f"in FP8, the input of {name} loses {self.losses[name]:.0%} of its product, and "
                f"the limit is {MAX_LOSS:.0%}. Leave out --dense for this checkpoint."
            )
        return f"Of the inputs in FP8, that of {name} loses most: {self.losses[name]:.1%}."

    def _hook_block(self, name: str, block: Any, target: Target) -> None:
        mha, ffn = block.mha, block.ffn
        norm_scale = (1 + block.ln_in.weight.float()) * float(block.s)
        _, bounds = result_bounds(mha.in_proj.v_weight, norm_scale, mha.head_dim)
        self._hook(f"{name}'s attention", mha, mha.in_proj.v_weight)
        fixed = bounds * HEADROOM / LARGEST
        self._hook(f"{name}'s attention output", mha.out_proj, mha.out_proj.weight, fixed)
        if not isinstance(ffn, layers.MoEFeedForward):
            self._hook(f"{name}'s up projection", ffn[0], ffn[0].linear.b_weight)
            self._hook(f"{name}'s down projection", ffn[1], ffn[1].weight)
        elif target.experts:
            shared = ffn.shared

            def forward(x: Tensor) -> Tensor:
                gates, values = (_round_fp8(x) @ shared.gate_up).chunk(2, dim=-1)
                product: Tensor = _round_fp8(functional.silu(gates) * values) @ shared.down
                return product

            shared.forward = forward

    def _hook(
        self,
        name: str,
        layer: nn.Module,
        weight: Tensor,
        scale: Tensor | None = None,
        dim: int = -1,
    ) -> None:
        """`dim` is the input's channels. Without a fixed `scale`, each token has its own."""
        # Each channel counts as its weights do, so that a large one cannot hide the others' loss.
        importance = weight.float().transpose(0, 1).flatten(1).norm(dim=1)

        def round_input(_: nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
            x, *others = arguments
            exact, weights = x.movedim(dim, -1), importance.to(x.device)
            rounded = _round_fp8(exact, scale)
            lost, size = ((y * weights).norm(dim=-1) for y in (rounded - exact, exact))
            loss = float((lost / size.clamp(min=1e-30)).mean())
            self.losses[name] = max(loss, self.losses.get(name, 0.0))
            if dim == 1 and others[0] is not None:  # a causal convolution's earlier frames
                others[0] = _round_fp8(others[0], scale)
            return rounded.movedim(-1, dim), *others

        layer.register_forward_pre_hook(round_input)


def _round_fp8(x: Tensor, scale: Tensor | None = None) -> Tensor:
    scale = scale_for(x, LARGEST, (-1,)) if scale is None else scale.to(x.device)
    codes = (x.float() / scale).clamp(-LARGEST, LARGEST).to(torch.float8_e4m3fn)
    return (codes.float() * scale).to(x.dtype)
