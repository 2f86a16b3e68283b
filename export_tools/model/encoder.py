"""The encoder tower: reads the task and the history, and feeds the decoder and the action expert.

The global and history tokens never attend to the chunk being denoised, so they go through the tower
once, at the first sampler step. Later steps read them from the KV cache.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from export_tools.kernels.attention import Pattern
from export_tools.kernels.fp8 import Factor, Fp8
from export_tools.kernels.linear import linear
from export_tools.kernels.norm import enter_block
from export_tools.model import action_expert
from export_tools.model.block import attend, continue_branches, feed_forward, input_norm
from export_tools.model.sizes import Read, Sizes, Weights
from export_tools.model.video import VIDEO, embed, embedding_weights, to_tokens


class Branches(NamedTuple):
    """Guidance branches that each consumer needs: 0, 1 (the task) or 2 (also the blank text)."""

    actions: int
    decoder: int
    later_steps: int = 0


class Encoder(NamedTuple):
    io_weights: Weights  # the embedding before the blocks and the projection after them
    blocks: list[Weights]
    taps: Weights  # the action expert's projections of the tapped blocks


def encode_window(
    sizes: Sizes,
    branches: Branches,
    encoder: Encoder,
    tables: Weights,
    step: Weights,
    task: Weights,
    latents: list[Tensor],
    video: Tensor,
) -> Weights:
    """The first step. `latents` are the history's frames, or the current frame on a cold start.

    Returns `context` for the action expert and, where they are needed, `condition` for the decoder
    and `keys_values` for later steps.
    """
    count, io_weights = max(branches), encoder.io_weights
    parts = [io_weights["registers"], embed(io_weights, "anchor", latents[0])]
    if len(latents) > 1:
        parts.append(embed(io_weights, "history", torch.cat(latents)))
    parts.append(embed(step, "encoder", to_tokens(video)))
    x = torch.cat([task["text"][:count], torch.cat(parts).expand(count, -1, -1)], dim=1)
    return _run_blocks(sizes, branches, encoder, tables, task["padding"], x, earlier=None)


def encode_chunk(
    sizes: Sizes,
    branches: Branches,
    encoder: Encoder,
    tables: Weights,
    step: Weights,
    task: Weights,
    window: Weights,
    video: Tensor,
) -> Weights:
    """A later step: the chunk being denoised alone. `window` is what `encode_window` returned."""
    x = embed(step, "encoder", to_tokens(video)).expand(max(branches), -1, -1).contiguous()
    return _run_blocks(sizes, branches, encoder, tables, task["padding"], x, window)


def _run_blocks(
    sizes: Sizes,
    branches: Branches,
    encoder: Encoder,
    tables: Weights,
    padding: Tensor,
    x: Tensor,
    earlier: Weights | None,
) -> Weights:
    count, length, width = x.shape
    for_actions, chunk = branches.actions, sizes.chunk_tokens
    lead = sizes.global_tokens if earlier is None else 0
    before_chunk = len(tables["encoder_angles"]) - chunk
    angles, context_angles = tables["encoder_angles"][-length:], tables["context_angles"][-length:]
    inputs = x[:for_actions, :lead].flatten(0, 1)
    globals_ = linear(inputs, encoder.taps["globals"]).view(for_actions, lead, -1) if lead else None

    def frames(rows: Tensor) -> Tensor:
        return rows.view(count, length, width)[:for_actions, lead:].flatten(0, 1)

    def needed_rows(rows: Tensor) -> Tensor:
        """After the last attention only the tapped frames and the decoder's chunks are read."""
        if branches.decoder <= for_actions:
            return frames(rows)
        return torch.cat([frames(rows), rows[-chunk:]])

    x = x.flatten(0, 1)
    tapped_rows = for_actions * (length - lead)
    kv_cache, contexts = [], {}
    normed: Factor | None = enter_block(x, input_norm(encoder.blocks[0]))[1]
    for index, weights in enumerate(encoder.blocks):
        attended, keys_values = attend(
            sizes,
            weights,
            normed,
            angles,
            Pattern(count, lead, chunk),
            padding,
            None if earlier is None else earlier["keys_values"][index, :count],
        )
        if branches.later_steps:
            window = keys_values.view(count, length, -1)[: branches.later_steps, :before_chunk]
            kv_cache.append(window.clone())  # a copy, so that the rest can be freed
        last = index == len(encoder.blocks) - 1
        if last and isinstance(attended, Fp8):
            x, attended = needed_rows(x), attended._replace(codes=needed_rows(attended.codes))
        elif last and isinstance(attended, Tensor):
            x, attended = needed_rows(x), needed_rows(attended)
        following = None if last else input_norm(encoder.blocks[index + 1])
        x, normed = feed_forward(sizes, weights, x, attended, following)

        if index in sizes.taps:
            tap = sizes.taps.index(index)
            tapped = x[:tapped_rows] if last else frames(x)
            context = action_expert.context(
                sizes, encoder.taps, tap, tapped, globals_, context_angles
            )
            if earlier is not None:
                window = earlier["context"][tap].view(for_actions, before_chunk + chunk, -1)
                context = continue_branches(window[:, :before_chunk], context)
            contexts[tap] = context

    results = {"context": torch.stack([contexts[tap] for tap in range(len(sizes.taps))])}
    if kv_cache:
        results["keys_values"] = torch.stack(kv_cache)
    if branches.decoder:
        chunks = [x[length - lead - chunk : length - lead], x[-chunk:]][: branches.decoder]
        condition = linear(
            torch.cat(chunks), encoder.io_weights["out"], encoder.io_weights["out_bias"]
        )
        # The decoder's registers are conditioned on a row of zeros.
        results["condition"] = torch.cat([condition, condition.new_zeros(1, width)])
    return results


def read_io_weights(read: Read, sizes: Sizes) -> Weights:
    """The registers, the history's input layers, and the output projection."""
    outputs = f"backbone.encoder.output_projections.{VIDEO}.proj"
    return {
        "registers": read("backbone.encoder.registers")[0].to(sizes.dtype),
        **embedding_weights(read, sizes, "anchor", "encoder"),
        **embedding_weights(read, sizes, "history", "encoder", 0.0),
        "out": read(f"{outputs}.weight").to(sizes.dtype),
        "out_bias": read(f"{outputs}.bias").float(),
    }
