"""Encodes tasks for a bundle, and adds them to a finished one."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from torch import Tensor

from export_tools.checkpoint import hub, text
from export_tools.common.arrays import to_numpy, to_torch
from export_tools.model.text import task_tensors
from praxis_ros.bundle import writer
from praxis_ros.bundle.folder import Bundle
from praxis_ros.bundle.weights import read_tensors
from praxis_ros.bundle.writer import EncodedTask
from praxis_ros.errors import PraxisError

# Two runs of one text encoder differ by bfloat16 rounding; two encoders differ by about 1.
SAME_ENCODER_DIFFERENCE = 0.1


def project_task(projection_file: Path, task: str, states: Tensor, max_tokens: int) -> EncodedTask:
    """`states` are the text encoder's output for `task`."""
    projection = {name: to_torch(array) for name, array in read_tensors(projection_file).items()}
    tensors = task_tensors(projection, states, max_tokens)
    return EncodedTask(task, len(states), {name: to_numpy(t) for name, t in tensors.items()})


def add_tasks(bundle: Bundle, tasks: Sequence[str], text_encoder: str | None = None) -> Bundle:
    """Add all of the tasks or none. `text_encoder` overrides the manifest's path."""
    manifest = bundle.manifest
    try:
        source = hub.fetch_folder(text_encoder or manifest.origin.text_encoder, "the text encoder")
    except PraxisError as error:
        raise PraxisError(f"{error} Give its new location with --text-encoder.") from error
    encoder = text.load_text_encoder(source, manifest.origin.text_padding)

    def project(task: str) -> EncodedTask:
        states = text.encode(encoder, task)
        if len(states) > manifest.max_task_tokens:
            raise PraxisError(
                f"the task {task!r} has {len(states)} tokens, and this bundle takes "
                f"{manifest.max_task_tokens}. Shorten it, or export again with --max-task-tokens."
            )
        projection = bundle.path / manifest.text_projection_file
        return project_task(projection, task, states, manifest.max_task_tokens)

    # Another encoder would silently give meaningless tasks, so reproduce a stored task first.
    known = bundle.task()
    try:
        fresh = project(known.text).tensors["text"].astype(np.float32)
        stored = read_tensors(bundle.path / known.file)["text"].astype(np.float32)
        is_same = np.linalg.norm(fresh - stored) <= SAME_ENCODER_DIFFERENCE * np.linalg.norm(stored)
    except (PraxisError, RuntimeError):  # more tokens, or another width
        is_same = np.False_
    if not is_same:
        raise PraxisError(
            f"the text encoder in {source} does not reproduce the bundle's task {known.text!r}. "
            "Give the one that the bundle was exported with, in --text-encoder."
        )
    return writer.add_tasks(bundle.path, [project(task) for task in tasks])
