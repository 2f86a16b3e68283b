"""Adds the tokenizer and the text encoder to a bundle that is being written."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from executorch.exir.passes import MemoryPlanningPass
from lerobot.policies.praxis.praxis_core.text_encoder import TextEncoder
from msgspec.structs import replace
from tokenizers import Tokenizer
from torch import Tensor

from export_tools.backends.cpu.program import compile_function
from export_tools.checkpoint.text import encode
from export_tools.common.arrays import to_numpy, to_torch
from export_tools.free_text import qwen
from export_tools.model.text import LAYERS, task_tensors
from export_tools.pipeline.tasks import project_task
from praxis_ros.bundle.folder import Bundle
from praxis_ros.bundle.manifest import FORMAT_VERSION, FreeText, Manifest, TextStep
from praxis_ros.bundle.weights import read_tensors
from praxis_ros.bundle.writer import BundleWriter
from praxis_ros.checks.free_text import check_text_encoder, relative_difference
from praxis_ros.errors import PraxisError

type LayerFunction = Callable[[Tensor, Mapping[str, Tensor]], Tensor]

TOKENIZER_FILE = "text/tokenizer.json"
REFERENCE_FILE = "text/reference.safetensors"
EMBEDDING_ROWS = 4096  # a sentence reads and hashes only the files that its tokens are in


def language_model(encoder: TextEncoder) -> Any:
    """Refuses an architecture that `qwen` does not implement."""
    model = getattr(encoder.model, "language_model", encoder.model)
    if model.config.model_type != "qwen3_5_text" or model.config.hidden_act != "silu":
        raise PraxisError(
            f"--free-text needs a Qwen3.5 text encoder, and this is {model.config.model_type}. "
            "Leave it out, and add tasks with `praxis add-task`."
        )
    return model


def add_free_text(writer: BundleWriter, manifest: Manifest, encoder: TextEncoder) -> Manifest:
    """The manifest with `free_text`, once the programs have reproduced its first task."""
    manifest = write_encoder(writer, manifest, encoder)
    with writer.preview(manifest) as folder:
        check_text_encoder(Bundle.open(folder))
    return manifest


def write_encoder(writer: BundleWriter, manifest: Manifest, encoder: TextEncoder) -> Manifest:
    model, tokens = language_model(encoder), manifest.max_task_tokens
    _write_tokenizer(writer, encoder)
    embedding_files = []
    for number, part in enumerate(model.embed_tokens.weight.split(EMBEDDING_ROWS)):
        embedding_files.append(f"text/embedding.{number}.safetensors")
        _write(writer, embedding_files[-1], {"embedding": part})

    states, steps = torch.zeros(tokens, model.config.hidden_size), list[TextStep]()

    def add_step(name: str, step: LayerFunction, file: str, weights: Mapping[str, Tensor]) -> None:
        program = f"text/{name}.pte"
        if all(earlier.program_file != program for earlier in steps):
            writer.path(program).write_bytes(compile_step(step, states, weights))
        steps.append(TextStep(program_file=program, weight_file=file, weights=tuple(weights)))

    # `hidden_states` begins with the embedding, so its entry n has passed n layers.
    depth = encoder.hidden_layer % (len(model.layers) + 1)
    for number, kind in enumerate(model.config.layer_types[:depth]):
        weights = model.layers[number].state_dict()
        weights = {name: tensor.cpu() for name, tensor in weights.items()}
        weights |= qwen.tables(kind, model.rotary_emb, tokens)
        _write(writer, file := f"text/layer.{number}.safetensors", weights)
        add_step(kind, partial(qwen.layer, model.config), file, weights)
    projection = read_tensors(writer.folder / manifest.text_projection_file)
    weights = {name: to_torch(projection[name]) for name in LAYERS}
    add_step("projection", project, manifest.text_projection_file, weights)

    rounding_error = _write_reference(writer, manifest, encoder)
    free_text = FreeText(
        tokenizer_file=TOKENIZER_FILE,
        embedding_files=tuple(embedding_files),
        embedding_rows=EMBEDDING_ROWS,
        steps=tuple(steps),
        reference_file=REFERENCE_FILE,
        rounding_error=rounding_error,
    )
    return replace(manifest, format_version=FORMAT_VERSION, free_text=free_text)


def _write(writer: BundleWriter, file: str, tensors: Mapping[str, Tensor]) -> None:
    writer.write_tensors(file, {name: to_numpy(tensor) for name, tensor in tensors.items()})


def _write_reference(writer: BundleWriter, manifest: Manifest, encoder: TextEncoder) -> float:
    """Writes the first task's float32 encoding, and returns the stored one's relative error.

    Only one layer at a time is upcast, to save memory.
    """
    model, task, narrow = language_model(encoder), manifest.tasks[0], list[Tensor]()

    def widen(layer: torch.nn.Module, *_: object) -> None:
        narrow[:] = [weight.data for weight in layer.parameters()]
        layer.float()

    def restore(layer: torch.nn.Module, *_: object) -> None:
        for weight, data in zip(layer.parameters(), narrow, strict=True):
            weight.data = data

    with ExitStack() as hooks:
        hooks.enter_context(model.embed_tokens.register_forward_hook(lambda *call: call[2].float()))
        for layer in model.layers:
            hooks.enter_context(layer.register_forward_pre_hook(widen))
            hooks.enter_context(layer.register_forward_hook(restore))
        states = encode(encoder, task.text)
    projection = writer.folder / manifest.text_projection_file
    rows = project_task(projection, task.text, states, manifest.max_task_tokens).tensors["text"]
    writer.write_tensors(REFERENCE_FILE, {"rows": rows[0, -task.tokens :]})
    stored = read_tensors(writer.folder / task.file)["text"]
    return relative_difference(stored[0], rows[0])


def _write_tokenizer(writer: BundleWriter, encoder: TextEncoder) -> None:
    """Writes it as transformers configured it, which may differ from the checkpoint's file."""
    wrapped = getattr(encoder.processor, "tokenizer", encoder.processor)
    tokenizer = Tokenizer.from_str(wrapped.backend_tokenizer.to_str())
    tokenizer.no_padding()
    tokenizer.no_truncation()
    tokenizer.save(str(writer.path(TOKENIZER_FILE)), pretty=False)


def project(states: Tensor, weights: Mapping[str, Tensor]) -> Tensor:
    return task_tensors({**weights, "blank_caption": states[:1]}, states, len(states))["text"][0]


def compile_step(step: LayerFunction, states: Tensor, weights: Mapping[str, Tensor]) -> bytes:
    def run(states: Tensor, *tensors: Tensor) -> Tensor:
        return step(states, dict(zip(weights, tensors, strict=True))).contiguous()

    inputs = (states, *(torch.empty(tensor.shape) for tensor in weights.values()))
    in_place = MemoryPlanningPass(alloc_graph_input=False)  # or every weight would be copied
    return compile_function(run, inputs, memory_planning_pass=in_place)
