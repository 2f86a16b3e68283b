"""The encoder tower and the action expert, batched, trained to regress the expert's chunk.

It takes no noise and has no sampler or decoder: `as_flow_model.py` turns it into a checkpoint.
"""

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from export_tools.checkpoint import Checkpoint
from export_tools.model.action_expert import positions
from export_tools.model.sizes import Sizes, rotary_angles, window_positions
from praxis_ros.sim.scene import TASKS
from training.demonstrations import FEATURES, FEATURES_PER_CUBE
from training.layers import Parameters, rms_norm
from training.vision import CHANNELS

ENCODER, EXPERT = "backbone.encoder", "action_expert"
TEXT, VIDEO = (f"{ENCODER}.input_projections.{n}Tensor.proj" for n in ("TextEncoding", "Video"))
TEXT_TOKENS = 28  # with padding; it makes the window's length a multiple of 16
WIDTH, BLOCKS, EXPERTS, TAPS = 64, 3, 8, (0, 2)
ACTION_WIDTH, LAYERS, FUTURE, ACTIONS = 128, 4, 8, 40
HINTS = FEATURES_PER_CUBE + len(TASKS) + FEATURES

FREE = 80  # only this many of the action expert's last channels are trained
HEAD_GAIN = 1 / 8  # slows the learning of the last layer, whose input has no norm


class Actor(Parameters):
    def __init__(self, checkpoint: Checkpoint, device: str) -> None:
        super().__init__(device)
        self._checkpoint, settings = checkpoint, checkpoint.settings
        canvas = (settings.tile_height, len(settings.views) * settings.tile_width)
        self._sizes = Sizes.from_config(checkpoint.model_config, canvas, TEXT_TOKENS, self.dtype)
        self._add_encoder()
        self._add_expert()
        self._make_tables()

    def act(
        self, latents: Tensor, depth: Tensor, task: Tensor, state: Tensor
    ) -> tuple[Tensor, Tensor]:
        """(n, 6, 16, CHANNELS) latents to (n, 24, 10) rows, and each tap's auxiliary outputs.

        Where `depth` is 0, only the first latent frame is read.
        """
        mask, count = self._masks[depth, task], len(task)
        states = self._states + 0.02 * torch.randn_like(self._states) * torch.is_grad_enabled()
        text = self.linear(f"{TEXT}.2", functional.gelu(self.linear(f"{TEXT}.0", states)))
        text = (rms_norm(text) * (1 + self[f"{TEXT}.3.weight"])).flatten(1)
        chosen = (task[:, None] == torch.arange(len(TASKS), device=task.device)).float()
        frames = self.linear(VIDEO, latents.float())
        parts = [
            (chosen @ text).view(count, -1, WIDTH),
            self[f"{ENCODER}.registers"].expand(count, -1, -1),
            frames[:, 0],
            frames.flatten(1, 2) + self["history_shift"],
            self["chunk_shift"].expand(count, self._sizes.chunk_tokens, -1),
        ]
        x, lead = torch.cat(parts, dim=1).to(self.dtype), self._sizes.global_tokens
        globals_ = self.linear(f"{EXPERT}.text_proj.weight", x[:, :lead])
        sources, hints, angles = [], [], self._window_angles[depth]
        for index in range(BLOCKS):
            x = self._block(f"{ENCODER}.core.blocks.{index}", x, angles, mask)
            if index in TAPS:
                normed = rms_norm(x[:, lead:])
                source = self.linear(f"{EXPERT}.tap_proj.weight", normed)
                sources.append(torch.cat([globals_, source], dim=1))
                hints.append(self.linear(f"hints.{index}", normed[:, -self._sizes.chunk_tokens :]))
        return self._expert(sources, depth, state, mask[:, :, -1:]), torch.stack(hints).float()

    def loss(
        self, inputs: tuple[Tensor, ...], chunk: Tensor, features: Tensor, auxiliary_weight: Tensor
    ) -> Tensor:
        """With an auxiliary loss on the named cube's pose. Without it, the task is ignored."""
        depth, task = inputs[1:3]
        rows, hints = self.act(*inputs)
        wanted = chunk.gather(1, self._slots[depth][..., None].expand_as(chunk))
        errors = functional.smooth_l1_loss(rows, wanted, reduction="none", beta=0.01)
        chosen = (task[:, None] == torch.arange(len(TASKS), device=task.device)).float()
        named = (torch.unflatten(features[:, :-1], 1, (len(TASKS), -1)) * chosen[..., None]).sum(1)
        targets = torch.cat([named, chosen, features], dim=1)[:, None].expand_as(hints)
        hint_errors = functional.smooth_l1_loss(hints, targets, reduction="none", beta=0.05)
        return (errors * self._row_weights).mean() + auxiliary_weight * (
            hint_errors * self._hint_weights
        ).mean()

    def _add_encoder(self) -> None:
        self.add_layer(f"{TEXT}.0", 4 * WIDTH, WIDTH, bias=True)
        self.add_layer(f"{TEXT}.2", WIDTH, 4 * WIDTH, bias=True)
        self.add(f"{TEXT}.3.weight", torch.zeros(WIDTH))
        self.add_layer(VIDEO, WIDTH, CHANNELS, bias=True, hidden=False)
        self.add(f"{ENCODER}.registers", torch.randn(1, self._sizes.registers, WIDTH))
        for name in ("history_shift", "chunk_shift"):
            self.add(name, torch.randn(WIDTH))
        for index in range(BLOCKS):
            block = f"{ENCODER}.core.blocks.{index}"
            for name, outputs in (("q", WIDTH), ("k", WIDTH // 2), ("v", WIDTH // 2)):
                self.add_layer(f"{block}.mha.in_proj.{name}_weight", outputs, WIDTH)
            for name in "qk":
                self.add(f"{block}.mha.{name}_norm.weight", torch.full((WIDTH // 2,), 0.3))
            self.add_layer(f"{block}.mha.gate_proj.weight", 2, WIDTH, gain=0.1, hidden=False)
            self.add_layer(f"{block}.mha.out_proj", WIDTH, WIDTH, bias=True)
            if index == 0:
                for name in "ab":
                    self.add_layer(f"{block}.ffn.0.linear.{name}_weight", 2 * WIDTH, WIDTH)
                self.add_layer(f"{block}.ffn.1.weight", WIDTH, 2 * WIDTH, gain=0.5)
            else:  # all the experts side by side, the shared one last
                self.add_layer(f"{block}.ffn.router.weight", EXPERTS, WIDTH, hidden=False)
                self.add_layer(f"{block}.up", (EXPERTS + 1) * WIDTH, WIDTH)
                self.add_layer(f"{block}.down", WIDTH, (EXPERTS + 1) * WIDTH // 2)
            if index in TAPS:
                self.add_layer(f"hints.{index}", HINTS, WIDTH, gain=0.3, bias=True, hidden=False)

    def _add_expert(self) -> None:
        for name in ("tap_proj", "text_proj"):
            self.add_layer(f"{EXPERT}.{name}.weight", ACTION_WIDTH, WIDTH)
        self.add_layer(f"{EXPERT}.embed_proprio.weight", FREE, 10, hidden=False)
        self.add(f"{EXPERT}.proprio_token", torch.randn(1, FREE))
        self.add(f"{EXPERT}.future_tokens", torch.randn(FUTURE, FREE))
        self.add("depths", 0.5 * torch.randn(2, FREE))
        self.add(f"{EXPERT}.action_encoder.w3.bias", torch.randn(FREE))
        for index in range(LAYERS):
            layer = f"{EXPERT}.blocks.{index}"
            self.add_layer(f"{layer}.to_q.weight", ACTION_WIDTH, FREE)
            inputs = FREE if index % 2 else ACTION_WIDTH
            self.add_layer(f"{layer}.to_kv.weight", 2 * ACTION_WIDTH, inputs)
            self.add_layer(f"{layer}.to_out.weight", FREE, ACTION_WIDTH)
            self.add_layer(f"{layer}.mlp_in", 8 * ACTION_WIDTH, FREE, bias=True)
            self.add_layer(f"{layer}.mlp_out", FREE, 4 * ACTION_WIDTH, gain=0.5, bias=True)
        self.add_layer(f"{EXPERT}.head", ACTIONS, FREE, gain=0.3, bias=True, hidden=False)

    def _make_tables(self) -> None:
        """By depth. A cold start has the window of a later chunk, with its history masked."""
        sizes, config, device = self._sizes, self._checkpoint.model_config, self.device
        lead, chunk = sizes.global_tokens, sizes.chunk_tokens
        cold, warm = (window_positions(sizes, depth) for depth in (0, 1))
        window = [torch.cat([cold, cold[-chunk:]]), warm]
        actions = [positions(sizes, depth, FUTURE) for depth in (0, 1)]

        def angles(places: list[Tensor], width: int, part: str) -> Tensor:
            tables = [rotary_angles(each, width, config[part]["rope"]) for each in places]
            return torch.stack(tables)[:, None].to(device, self.dtype)

        self._window_angles = angles(window, sizes.head_width, "backbone")
        self._context_angles = angles(window, sizes.action_head_width, EXPERT)
        self._action_angles = angles(actions, sizes.action_head_width, EXPERT)

        texts = self._checkpoint.encode_text(TASKS)
        paddings = [TEXT_TOKENS - len(text) for text in texts]
        padded = [functional.pad(t.flip(0), (0, 0, TEXT_TOKENS - len(t), 0)) for t in texts]
        self._states = torch.stack(padded).float().to(device)
        token = torch.arange(len(warm))
        part = (token >= lead).int() + (token >= lead + chunk)
        reads = (part <= part[:, None]) & (token >= torch.tensor(paddings).view(-1, 1, 1, 1))
        reads = torch.stack([reads & (part != 1), reads])
        self._masks = torch.where(reads, 0.0, -1e4).to(device, self.dtype)

        # A cold chunk's first token stands for one tick.
        self._slots = torch.stack([(torch.arange(24) - 3).clamp(min=0), torch.arange(24)]).to(
            device
        )
        self._row_weights = torch.tensor([3.0] * 3 + [0.8] * 6 + [0.4], device=device)
        self._hint_weights = torch.tensor(
            [2.0] * FEATURES_PER_CUBE + [0.4] * (HINTS - FEATURES_PER_CUBE)
        )
        self._hint_weights = self._hint_weights.to(device)

    def _block(self, name: str, x: Tensor, angles: Tensor, mask: Tensor) -> Tensor:
        normed = rms_norm(x)
        queries, keys, values = (
            _heads(self.linear(f"{name}.mha.in_proj.{part}_weight", normed), WIDTH // 2)
            for part in "qkv"
        )
        queries, keys = (
            _rotary(heads, angles) * (1 + self[f"{name}.mha.{part}_norm.weight"]).to(x.dtype)
            for part, heads in (("q", queries), ("k", keys))
        )
        attended = _attend(queries, keys.repeat(1, 2, 1, 1), values.repeat(1, 2, 1, 1), mask)
        gates = self.linear(f"{name}.mha.gate_proj.weight", normed).sigmoid()
        x = x + self.linear(f"{name}.mha.out_proj", (attended * gates[..., None]).flatten(2))
        normed = rms_norm(x)
        if f"{name}.up" not in self:
            gate, value = (self.linear(f"{name}.ffn.0.linear.{p}_weight", normed) for p in "ab")
            return x + self.linear(f"{name}.ffn.1.weight", functional.silu(gate) * value)
        scores = self.linear(f"{name}.ffn.router.weight", normed).float().sigmoid()
        others = scores.detach().masked_fill(scores == scores.amax(-1, keepdim=True), 0)
        scores = scores * (scores >= others.amax(-1, keepdim=True))  # the best two
        gates = self._sizes.expert_gain * scores / scores.sum(-1, keepdim=True)
        gates = functional.pad(gates, (0, 1), value=1.0).to(x.dtype)
        gate, value = (
            functional.linear(normed, w) for w in self[f"{name}.up"].to(x.dtype).chunk(2)
        )
        hidden = (
            torch.unflatten(functional.silu(gate) * value, 2, (EXPERTS + 1, -1)) * gates[..., None]
        )
        return x + self.linear(f"{name}.down", hidden.flatten(2))

    def _expert(self, sources: list[Tensor], depth: Tensor, state: Tensor, mask: Tensor) -> Tensor:
        count, frames, width = len(state), self._sizes.chunk_frames, self._sizes.action_head_width
        pose = self.linear(f"{EXPERT}.embed_proprio.weight", state[:, None])
        cold, warm = self["depths"]
        parts = [
            pose + self[f"{EXPERT}.proprio_token"],
            self[f"{EXPERT}.future_tokens"] + cold + depth.view(-1, 1, 1) * (warm - cold),
            self[f"{EXPERT}.action_encoder.w3.bias"].expand(count, frames, -1),
        ]
        x, angles = torch.cat(parts, dim=1), self._action_angles[depth]
        for index in range(LAYERS):
            name, normed = f"{EXPERT}.blocks.{index}", rms_norm(x)
            queries = _rotary(_heads(self.linear(f"{name}.to_q.weight", normed), width), angles)
            source = normed if index % 2 else sources[index // 2]
            keys, values = _heads(self.linear(f"{name}.to_kv.weight", source), width).chunk(2, 1)
            if index % 2:
                attended = _attend(queries, _rotary(keys, angles), values, None)
            else:
                keys = _rotary(keys, self._context_angles[depth])
                attended = _attend(queries.to(self.dtype), keys, values, mask).float()
            x = x + self.linear(f"{name}.to_out.weight", attended.flatten(2))
            gate, value = self.linear(f"{name}.mlp_in", rms_norm(x)).chunk(2, dim=-1)
            x = x + self.linear(
                f"{name}.mlp_out", functional.gelu(gate, approximate="tanh") * value
            )
        return (HEAD_GAIN * self.linear(f"{EXPERT}.head", x[:, -frames:])).view(count, -1, 10)


def _heads(x: Tensor, width: int) -> Tensor:
    return torch.unflatten(x, 2, (-1, width)).transpose(1, 2)


def _rotary(heads: Tensor, angles: Tensor) -> Tensor:
    (low, high), (cos, sin) = heads.chunk(2, dim=-1), angles.chunk(2, dim=-1)
    return rms_norm(torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1))


def _attend(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None) -> Tensor:
    if queries.shape[2] < 16:  # the fused kernels would pad so few queries to a whole tile
        scores: Tensor = queries @ keys.mT * queries.shape[-1] ** -0.5
        return ((scores if mask is None else scores + mask).softmax(-1) @ values).transpose(1, 2)
    with sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]):
        return functional.scaled_dot_product_attention(queries, keys, values, mask).transpose(1, 2)
