"""Runs LeRobot's stages one at a time, for `praxis_ros.checks.stages` to compare a bundle with.

It runs twice: in float32 for the expected effects, and rounding as the bundle does for the limits.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch
from lerobot.policies.praxis.praxis_core import layers
from lerobot.policies.praxis.praxis_core.action_expert import rms_norm
from lerobot.policies.praxis.praxis_core.backbone import unpatch
from lerobot.policies.praxis.praxis_core.sampler import guidance_combine, window_time_grid
from msgspec.structs import replace
from torch import Tensor

from export_tools.common.arrays import to_numpy
from export_tools.model.video import to_tokens
from export_tools.verify.episodes import open_episode
from export_tools.verify.reference import LeRobotPolicy
from praxis_ros.bundle.manifest import CheckedStage, Manifest, StageChecks, StageGroup
from praxis_ros.checks.stages import DECODING, INPUTS, Values, stage_error
from praxis_ros.errors import PraxisError
from praxis_ros.policy.playback import play
from praxis_ros.runtime import network

# A limit is this multiple of the error of LeRobot when it rounds as the bundle does, plus a margin
# for another order of sums. Two swapped experts give twice NVFP4's error.
ROUNDING_FACTOR = 1.5
MARGINS = {"float32": 1e-3, "bfloat16": 0.02}
SAMPLES = 32  # values of each token that are compared
SET_TOKENS = 32  # neighbours that make a set, where no router does
FEWEST_TOKENS = 4  # of an expert; fewer have no stable median
VAE = "the camera views and the VAE"
# With zeros in these weights of a block, that part adds nothing. By LeRobot's name for the part.
PARTS = {
    "modulator": ("modulation", "modulator", "modulator_bias"),
    "mha": ("attention", "attention_scale", "attention_bias"),
    "ffn": ("feed-forward", "feed_scale"),
}
LAYER_WEIGHTS = ("attention_out", "down", "down_bias")  # likewise, of the action expert

type Result = tuple[str, tuple[str, ...], Tensor]  # a stage's name, weights and (tokens, width)


@dataclass
class StageRun:
    """`tensors` are those of the self-test's file. A later run reads its inputs from the first."""

    tensors: dict[str, Values] = field(default_factory=dict)
    effects: dict[str, Values] = field(default_factory=dict)
    groups: list[StageGroup] = field(default_factory=list)
    latents: Tensor | None = None


class _Window(NamedTuple):
    """The inputs of the first sampler step."""

    texts: list[Tensor]
    latents: Tensor
    states: Tensor
    video: Tensor
    actions: Tensor


@torch.inference_mode()
def run_stages(policy: LeRobotPolicy, manifest: Manifest, first: StageRun | None) -> StageRun:
    return _Runner(policy, manifest, first).run


def stage_checks(
    manifest: Manifest, exact: StageRun, rounded: StageRun, accept_losses: bool = False
) -> StageChecks:
    """Refuses a stage whose limit would let it be left out, unless its loss is accepted."""

    def limited(
        name: str, weights: tuple[str, ...] = (), base: CheckedStage | None = None
    ) -> CheckedStage:
        sets, floor = exact.tensors[f"{name}/sets"], exact.effects[base.name] if base else None
        error = stage_error(rounded.effects[name], exact.effects[name], sets, floor)
        limit = ROUNDING_FACTOR * error + MARGINS[manifest.dtype]
        if not math.isfinite(error):
            raise PraxisError(f"LeRobot's result for {name} is not finite. Check the checkpoint.")
        if limit >= 1 and not accept_losses:
            raise PraxisError(
                f"in {manifest.precision}, {name} loses {error:.0%} of its effect. Choose a wider "
                "format, or accept the loss by giving the actions a --tolerance."
            )
        return CheckedStage(name=name, weights=weights, rounding_error=error, limit=limit)

    groups = []
    for group in exact.groups:
        base, *others = group.stages
        stages = (limited(base.name), *(limited(x.name, x.weights, base) for x in others))
        groups.append(replace(group, stages=stages))
    decoding = CheckedStage(
        name="the normalisation of states and actions", limit=MARGINS["float32"]
    )
    return StageChecks(
        views=manifest.policy.views, vae=limited(VAE), groups=tuple(groups), decoding=decoding
    )


class _Runner:
    def __init__(self, policy: LeRobotPolicy, manifest: Manifest, first: StageRun | None) -> None:
        self._model, self._manifest = policy.policy.model, manifest
        self.run = StageRun(dict(first.tensors) if first else {})
        self._depth, sampler = manifest.policy.max_context_chunks, manifest.policy.sampler
        self._time, following, *_ = window_time_grid(sampler.steps, sampler.time_shift)
        self._interval: float = following - self._time
        self._window = window = self._observe(policy)
        self._add(VAE, to_numpy(to_tokens(window.latents[0].float().cpu().contiguous())))
        self.run.latents = window.latents.cpu()
        if first and first.latents is not None:  # no stage inherits the VAE's rounding
            self._window = window._replace(latents=first.latents.to(window.video))
        for tower in (self._model.backbone.encoder, self._model.backbone.decoder):
            # The bundle's time features are computed in float32.
            embed, dtype = tower.t_embedding.forward, self._model.dtype
            tower.t_embedding.forward = lambda t, f=embed, dtype=dtype: f(t.float()).to(dtype)
        self._measure(sampler.steps > 1, sampler.action_guidance)

    def _observe(self, policy: LeRobotPolicy) -> _Window:
        """Plays LeRobot up to a full history, with seeded tokens in place of its sampler's."""
        settings, random = self._manifest.policy, torch.Generator().manual_seed(0)
        frames, width = network.LATENTS_PER_CHUNK, self._model.action_expert.action_patch_dim
        tokens, given = torch.randn(frames, width, generator=random) / 2, {}

        def sample(**arguments: Any) -> tuple[None, Tensor]:
            given.update(arguments)
            return None, tokens[None].to(self._model.device)

        episode = open_episode(settings)
        with mock.patch.object(self._model, "sample_window_joint", sample):
            *history, decoded = play(policy, episode, self._depth + 1)
        latents = torch.cat(given["cleans"] or [given["anchor"]], dim=2)
        states = given["proprio_all"].view(1, self._depth + 1, -1).float()
        count = (self._depth + 1) * frames
        video = torch.randn(*latents.shape[:2], count, *latents.shape[3:], generator=random)
        actions = torch.randn(count, width, generator=random)

        inputs = {network.VIDEO_NOISE: video[0, :, -frames:], network.STATE: states[0, -1]}
        inputs[network.ACTION_NOISE] = actions[-frames:]
        for index, frame in enumerate(torch.split(latents[0], 1, dim=1)):
            dtype = torch.float32 if self._manifest.dtype == "float32" else torch.float16
            inputs[f"{network.LATENT_PREFIX}{index}"] = to_tokens(frame.contiguous()).to(dtype)
        stored = {f"{INPUTS}/{name}": to_numpy(x.cpu().contiguous()) for name, x in inputs.items()}
        stored[f"{DECODING}/state"] = episode[sum(map(len, history))].state
        stored |= {f"{DECODING}/tokens": tokens.numpy(), f"{DECODING}/actions": decoded}
        self.run.tensors = stored | self.run.tensors

        like, device = self._model.backbone.encoder.registers, self._model.device
        texts = [x.to(like) for x in (given["text"], given["text_uncond"]) if x is not None]
        self._noise = video[0, :, -frames:], actions[-frames:]
        return _Window(
            texts, latents.to(like), states.to(device), video.to(like), actions.to(device)
        )

    def _measure(self, decodes: bool, guidance: float) -> None:
        model, window, frames = self._model, self._window, network.LATENTS_PER_CHUNK
        encoder, decoder, expert = (
            model.backbone.encoder,
            model.backbone.decoder,
            model.action_expert,
        )
        times = window.video.new_full((1, self._depth + 1), self._time)
        anchor, clean = window.latents[:, :, :1], window.latents if self._depth else None
        plan, finish = network.plan_schedule(self._depth), network.finish_schedule(self._depth)

        def encode(text: Tensor) -> Any:
            return encoder.forward_chunk_causal(text, anchor, clean, window.video, times)

        with _only(encoder.core):
            bases = [encode(text) for text in window.texts[: 1 if guidance == 1 else 2]]
        condition, taps = bases[0]
        count, stop = frames * taps.tokens_per_frame, sum(taps.noised_span)
        chunk, inner = slice(stop - count, stop), expert.blocks[0].to_q.out_features

        def encoded() -> Tensor:
            condition, taps = encode(window.texts[0])
            if decodes:
                rows: Tensor = condition[0, -frames:].flatten(0, 2)
                return rows
            # With one step, only the action expert reads the encoder: take the last tap's values.
            normed = rms_norm(taps.taps[-1][0, chunk]) * expert.tap_norm_scale
            rows = expert.blocks[-2].to_kv(expert.tap_proj(normed.to(condition.dtype)))
            return rows[:, inner:]

        def in_context(x: Tensor) -> Tensor:
            return x[-1].chunk(len(bases))[0][-count:, inner:]

        def pixels(video: Tensor) -> Tensor:
            rows: Tensor = unpatch(video[None].contiguous(), (2, 2))[0].flatten(1).T
            return rows

        def decoded() -> Tensor:
            velocity = decoder.forward_chunk_causal(window.video, condition, times)
            return self._interval * pixels(velocity[0, :, -frames:].float())

        def acted() -> Tensor:
            inputs = (window.actions, window.states, self._time, self._depth + 1)
            both = [model._action_velocity(taps, *inputs)[-frames:] for _, taps in bases]
            velocity: Tensor = guidance_combine(both[0], both[-1], guidance)
            return self._interval * velocity

        results = self._tower("encoder", encoder.core, encoded, chunk)
        if decodes:
            self._group(plan, 0, "condition", lambda x: x[:count], None, results)
            results = self._tower("decoder", decoder.core, decoded, slice(-4 * count, None))
            self._group(plan, 1, "video", pixels, self._noise[0], results)
        else:
            self._group(plan, 0, "context", in_context, None, results)
        self._group(finish, 0, "actions", lambda x: x, self._noise[1], _layers(expert, acted))

    def _tower(
        self, tower: str, core: Any, run: Callable[[], Tensor], chunk: slice
    ) -> Iterator[Result]:
        """`chunk` is the tokens of the tower's sequence that `run` returns."""
        with _only(core):
            yield f"the {tower}'s input and output layers", (), run()
        for index in range(len(core.blocks)):
            for part, module in _parts(core, index).items():
                title, *keys = PARTS[part]
                name = f"{tower} block {index}'s {title}"
                weights = tuple(f"{tower}.{index}.{key}" for key in keys)
                with _only(core, index, part):
                    if not isinstance(module, layers.MoEFeedForward):
                        yield name, weights, run()
                        continue
                    result, scores = self._routed(name, module, run, chunk)
                    yield name, weights, result
                    if len(self.run.tensors[f"{name}/sets"]) == module.num_experts:
                        continue
                    name = f"{name}, with evenly used experts"
                    bias = self.run.tensors.setdefault(
                        f"{name}/{tower}.{index}.router_bias", _even_bias(scores, module.top_k)
                    )
                    even = torch.tensor(bias, device=self._model.device)
                    with mock.patch.object(module, "expert_bias", even):
                        yield name, weights, self._routed(name, module, run, chunk)[0]

    def _routed(
        self, name: str, layer: Any, run: Callable[[], Tensor], chunk: slice
    ) -> tuple[Tensor, Tensor]:
        """Also the router's scores. Each expert gets a set of tokens that are far from a tie."""
        logits: list[Tensor] = []
        with mock.patch.object(layer, "routing_hook", lambda _, x, __: logits.append(x[chunk])):
            result = run()
        scores = logits[0].sigmoid().cpu()
        best, experts = (scores + layer.expert_bias.cpu()).topk(layer.top_k + 1)
        margins = best[:, -2] - best[:, -1]
        clear = margins >= margins.median()
        sets = (
            torch.zeros_like(scores, dtype=torch.bool).scatter(1, experts[:, :-1], True).T & clear
        )
        sets = sets[sets.sum(1) >= FEWEST_TOKENS]
        self.run.tensors.setdefault(f"{name}/sets", (sets if len(sets) else clear[None]).numpy())
        return result, scores

    def _group(
        self,
        schedule: str,
        index: int,
        key: str,
        rows: Callable[[Tensor], Tensor],
        noise: Tensor | None,
        results: Iterator[Result],
    ) -> None:
        """`rows` finds the tokens of the `results` in the output `key` of the bundle's call."""
        call = self._manifest.schedules[schedule][index]
        specs = zip(call.outputs, self._manifest.programs[call.program].outputs, strict=True)
        output, spec = next(pair for pair in specs if pair[0].endswith(key))
        places = rows(torch.arange(math.prod(spec.shape), dtype=torch.int32).view(spec.shape))
        random = torch.Generator().manual_seed(0)
        columns = torch.rand(places.shape, generator=random).argsort(1)[:, :SAMPLES]
        start = torch.zeros(places.shape) if noise is None else rows(noise)
        for kind, table in (("places", places), ("noise", start)):
            self.run.tensors[f"{output}/{kind}"] = table.gather(1, columns).numpy()
        stages, base = [], None
        for name, weights, result in results:
            values = result.float().cpu().gather(1, columns).numpy()
            self._add(name, values if base is None else values - base)
            base = values if base is None else base
            stages.append(CheckedStage(name=name, weights=weights, limit=0.0))
        group = StageGroup(schedule=schedule, call=index, output=output, stages=tuple(stages))
        self.run.groups.append(group)

    def _add(self, name: str, effect: Values) -> None:
        self.run.effects[name], count = effect, max(1, len(effect) // SET_TOKENS)
        neighbours = np.arange(len(effect)) * count // len(effect) == np.arange(count)[:, None]
        self.run.tensors.setdefault(f"{name}/effect", effect)
        self.run.tensors.setdefault(f"{name}/sets", neighbours)


def _layers(expert: Any, run: Callable[[], Tensor]) -> Iterator[Result]:
    for kept in (None, *range(len(expert.blocks))):
        with ExitStack() as stack:
            for block in (x for index, x in enumerate(expert.blocks) if index != kept):
                stack.enter_context(mock.patch.object(block, "forward", lambda x, *_, **__: x))
            if kept is None:
                yield "the action expert's input and output layers", (), run()
            else:
                weights = tuple(f"expert.{kept}.{key}" for key in LAYER_WEIGHTS)
                yield f"the action expert's layer {kept}", weights, run()


def _parts(core: Any, index: int) -> dict[str, Any]:
    modulator = {"modulator": core.modulators[index]} if core.modulators else {}
    return modulator | {"mha": core.blocks[index].mha, "ffn": core.blocks[index].ffn}


@contextmanager
def _only(core: Any, index: int | None = None, part: str | None = None) -> Iterator[None]:
    """Within this block, a tower's other blocks and the block's other parts add nothing."""
    forward = core.block_forward

    def one_block(i: int, x: Tensor, *others: Any) -> Any:
        return forward(i, x, *others) if i == index else x

    def zeros(widths: int, x: Tensor, *_: Any) -> Tensor:
        return x.new_zeros(*x.shape[:-1], widths * x.shape[-1])

    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(core, "block_forward", one_block))
        for name, module in ({} if index is None else _parts(core, index)).items():
            if name != part:  # a modulator gives shifts and scales
                silent = partial(zeros, 2 if name == "modulator" else 1)
                stack.enter_context(mock.patch.object(module, "forward", silent))
        yield


def _even_bias(scores: Tensor, chosen: int) -> Values:
    """A router's bias under which these tokens reach every expert."""
    bias = -scores.mean(0)
    for step in np.geomspace(0.05, 1e-4, 200):
        loads = (scores + bias).topk(chosen).indices.flatten().bincount(minlength=len(bias))
        bias += step * (loads.float().mean() - loads).sign()
    return to_numpy(bias)
