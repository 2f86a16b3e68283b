"""A chunk from frames to actions: the sampler's loop, unrolled into schedules.

`praxis_ros.runtime.network` runs them, and names their inputs and outputs.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch

from export_tools.checkpoint import Checkpoint
from export_tools.model import action_expert, decoder, encoder, vae
from export_tools.model.block import block_weights
from export_tools.model.encoder import Branches
from export_tools.model.graph import Buffer, Buffers, Graph
from export_tools.model.sizes import (
    PIXELS_PER_TOKEN,
    Read,
    Sizes,
    Weights,
    rotary_angles,
    window_positions,
)
from export_tools.model.video import embedding_weights
from export_tools.targets.target import Target
from praxis_ros.bundle.manifest import DType, PolicySettings, Sampler, TensorSpec
from praxis_ros.runtime import network

type Config = Mapping[str, Any]


def trace(checkpoint: Checkpoint, target: Target, text_tokens: int) -> Graph:
    """The checkpoint's schedules: for the target's kernels, or for the plain definitions."""
    config, settings = checkpoint.model_config, checkpoint.settings
    canvas = (settings.tile_height, len(settings.views) * settings.tile_width)
    sizes = Sizes.from_config(config, canvas, text_tokens, target.dtype)
    graph = Graph(lambda name: torch.empty(checkpoint.shape(name), device="meta"), target)
    latents = _schedule_vae(graph, sizes, settings.max_context_chunks, clips=bool(target.chip))
    _schedule_sampler(graph, sizes, config, settings, latents)
    return graph


def _schedule_sampler(
    graph: Graph, sizes: Sizes, config: Config, settings: PolicySettings, latents: list[Buffer]
) -> None:
    sampler = settings.sampler

    def tower(name: str) -> list[Buffers]:
        shape = config["backbone"][name]
        formats: Any = {"quantize": graph.target.experts, "dense_format": graph.target.dense}
        make = partial(block_weights, sizes=sizes, tower=name, **formats)
        return [
            graph.weights(
                f"{name}.{index}",
                partial(make, index=index, dense=index < len(shape["dense_blocks"])),
            )
            for index in range(shape["depth"])
        ]

    encoder_weights: Any = encoder.Encoder._make(
        [
            graph.weights("encoder", partial(encoder.read_io_weights, sizes=sizes)),
            tower("encoder"),
            graph.weights("taps", partial(action_expert.tap_weights, sizes=sizes)),
        ]
    )
    decoder_weights = (
        graph.weights("decoder", partial(decoder.read_io_weights, sizes=sizes)),
        tower("decoder"),
    )
    expert_weights = (
        graph.weights("expert", partial(action_expert.read_io_weights, sizes=sizes)),
        [
            graph.weights(f"expert.{i}", partial(action_expert.layer_weights, sizes=sizes, index=i))
            for i in range(config["action_expert"]["num_layers"])
        ],
    )
    make_step = partial(_step_weights, sizes=sizes, config=config, sampler=sampler)
    steps = [graph.weights(f"step.{i}", partial(make_step, step=i)) for i in range(sampler.steps)]
    text_dtype = encoder_weights.io_weights["registers"].spec.dtype
    task = {
        "text": _input(network.TASK_TEXT, text_dtype, 2, sizes.text_tokens, sizes.width),
        "padding": _input(network.TASK_PADDING, "int32", 2),
    }
    video_shape = (
        latents[0].spec.shape[1],
        sizes.chunk_frames,
        sizes.frame_rows,
        sizes.frame_columns,
    )
    action_width = config["action_expert"]["action_patch_dim"]
    state = _input(network.STATE, "float32", config["action_expert"]["proprio_patch_dim"])

    for depth in range(settings.max_context_chunks + 1):
        make_tables = partial(_tables, sizes=sizes, config=config, sampler=sampler, depth=depth)
        tables = graph.weights(f"depth.{depth}", make_tables)
        plan, finish = network.plan_schedule(depth), network.finish_schedule(depth)
        video = _input(network.VIDEO_NOISE, "float32", *video_shape)
        actions = _input(network.ACTION_NOISE, "float32", sizes.chunk_frames, action_width)
        history: Any = latents[: max(1, depth * sizes.chunk_frames)]

        for index, step in enumerate(steps):
            branches = _branches(sampler, index)
            encoded = graph.call(
                plan,
                encoder.encode_chunk if index else encoder.encode_window,
                *(sizes, branches, encoder_weights, tables, step),
                *(task, history, video),
                name=f"encoded.{index}.{{}}".format,
            )
            if index == 0:
                history = encoded
            if branches.decoder:
                video = graph.call(
                    plan,
                    decoder.step_video,
                    *(sizes, sampler.video_guidance, *decoder_weights, tables, step),
                    *(encoded["condition"], video),
                )["video"]
            actions = graph.call(
                finish,
                action_expert.step_actions,
                *(sizes, sampler.action_guidance, *expert_weights, tables, step),
                *(task["padding"], encoded["context"], state, actions),
            )[network.ACTIONS]


def _schedule_vae(graph: Graph, sizes: Sizes, max_depth: int, clips: bool) -> list[Buffer]:
    """Schedules the history in groups of frames. With `clips` also whole, which fills a GPU.

    Returns the latent frames.
    """
    dtype = torch.float32 if sizes.dtype == torch.float32 else torch.float16  # as LeRobot's VAE
    weights = graph.weights("vae", partial(vae.vae_weights, dtype=dtype, dense=graph.target.dense))

    def frames(count: int) -> Buffer:
        canvas = (sizes.frame_rows * PIXELS_PER_TOKEN, sizes.frame_columns * PIXELS_PER_TOKEN)
        return _input(network.FRAMES, "uint8", count, *canvas, 3)

    for depth in range(1, max_depth + 1) if clips else ():
        clip = frames(network.history_ticks(depth))
        graph.call(network.clip_schedule(depth), vae.encode_frames, weights, clip, None, False)

    latents: list[Buffer] = []
    carried = None
    for group in range(max(1, max_depth * sizes.chunk_frames)):
        carried = graph.call(
            network.group_schedule(group),
            vae.encode_frames,
            *(weights, frames(network.TICKS_PER_LATENT if group else 1), carried, max_depth > 0),
            name=partial(_group_buffer, group),
        )
        latents.append(carried.pop("latent.0"))
    return latents


def _group_buffer(group: int, key: str) -> str:
    return f"{network.LATENT_PREFIX}{group}" if key == "latent.0" else f"carried.{key}"


def _input(name: str, dtype: DType, *shape: int) -> Buffer:
    return Buffer(name, TensorSpec(dtype=dtype, shape=shape))


def _branches(sampler: Sampler, step: int) -> Branches:
    """The blank caption runs only where guidance needs it. The last step skips the decoder."""
    actions = 1 if sampler.action_guidance == 1 else 2
    video = 0 if step == sampler.steps - 1 else 1 if sampler.video_guidance == 1 else 2
    later = max(_branches(sampler, 1)) if step == 0 and sampler.steps > 1 else 0
    return Branches(actions, video, later)


def _step_weights(read: Read, sizes: Sizes, config: Config, sampler: Sampler, step: int) -> Weights:
    def time_at(index: int) -> float:
        uniform = 1 - index / sampler.steps
        return sampler.time_shift * uniform / (1 + (sampler.time_shift - 1) * uniform)

    time = time_at(step)
    return {
        "interval": torch.tensor([time_at(step + 1) - time]),
        **embedding_weights(read, sizes, "encoder", "encoder", time),
        **embedding_weights(read, sizes, "decoder", "decoder", time),
    } | action_expert.time_weights(read, config["action_expert"]["num_layers"], time)


def _tables(read: Read, sizes: Sizes, config: Config, sampler: Sampler, depth: int) -> Weights:
    """The tensors that depend only on the history's length."""
    trunk = partial(rotary_angles, head_width=sizes.head_width, rope=config["backbone"]["rope"])
    expert = partial(
        rotary_angles, head_width=sizes.action_head_width, rope=config["action_expert"]["rope"]
    )
    window, future = window_positions(sizes, depth), action_expert.future_tokens(read, depth)
    return {
        "encoder_angles": trunk(window),
        "decoder_angles": trunk(decoder.positions(sizes, depth)),
        "condition_rows": decoder.condition_rows(sizes, max(1, _branches(sampler, 0).decoder)),
        "context_angles": expert(window),
        "action_angles": expert(action_expert.positions(sizes, depth, len(future))),
        "future_tokens": future,
    }
