"""Runs the schedules in PyTorch, with nothing compiled.

Use it to find out whether a fault is in a schedule or a backend, or to try a kernel.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from export_tools.checkpoint import Checkpoint
from export_tools.common.arrays import to_numpy, to_torch
from export_tools.kernels.launch import kernels_for
from export_tools.model import text
from export_tools.model.graph import Graph
from export_tools.model.schedules import trace
from export_tools.targets.target import Target
from praxis_ros.bundle.chips import Chip
from praxis_ros.policy.canvas import Canvas
from praxis_ros.policy.player import Player
from praxis_ros.runtime.interpreter import Interpreter
from praxis_ros.runtime.network import Network


class EagerRunner:
    """For a target with a chip it runs the Triton kernels, otherwise their plain definitions."""

    def __init__(self, graph: Graph, device: str) -> None:
        self._graph, self._device = graph, device

    def call(self, program: str, inputs: Sequence[Tensor]) -> list[Tensor]:
        with kernels_for(self._graph.target):
            return self._graph.stages[program](*inputs)

    def keep(self, result: Tensor) -> Tensor:
        return result

    def upload(self, array: NDArray[Any]) -> Tensor:
        return to_torch(array).to(self._device)

    def download(self, array: Tensor) -> NDArray[Any]:
        return to_numpy(array)

    def stack(self, arrays: Sequence[Tensor]) -> Tensor:
        return torch.stack(list(arrays))


def eager_player(
    checkpoint: Checkpoint,
    task: str,
    *,
    dtype: torch.dtype = torch.float32,
    device: str = "cpu",
    chip: Chip | None = None,
    text_tokens: int = 64,
    quantize: str | None = None,
    dense: str | None = None,
) -> Player:
    """A checkpoint behind the same `reset`, `observe` and `predict` as a bundle."""
    target = replace(Target.of(chip, quantize).with_dense(dense), dtype=dtype)
    graph = trace(checkpoint, target, text_tokens)
    weights = {
        name: tensor.to(device).contiguous()
        for _, make in graph.weight_groups()
        for name, tensor in make(lambda name: checkpoint.tensor(name, device)).items()
    }
    runner = EagerRunner(graph, device)
    network = Network(Interpreter(runner, graph.schedules, weights))
    encoded, blank = checkpoint.encode_text([task, checkpoint.blank_caption])
    projection = text.projection_weights(checkpoint.tensor, blank, dtype)
    tensors = text.task_tensors(projection, encoded, text_tokens)
    network.set_task({name: to_numpy(tensor) for name, tensor in tensors.items()})
    canvas = Canvas(checkpoint.settings)
    return Player(
        checkpoint.settings, network, lambda frames: runner.upload(canvas.compose(frames))
    )
