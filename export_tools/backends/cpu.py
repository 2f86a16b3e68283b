"""Compiles a stage's plain definition for ExecuTorch, with XNNPACK where it can be used."""

from pathlib import Path

import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import EdgeCompileConfig, to_edge_transform_and_lower
from torch import Tensor

from export_tools.model.graph import Stage, empty
from export_tools.targets.target import Target


class _Module(torch.nn.Module):
    def __init__(self, stage: Stage) -> None:
        super().__init__()
        self.stage = stage

    def forward(self, *tensors: Tensor) -> list[Tensor]:
        return self.stage(*tensors)


def compile_stage(stage: Stage, folder: Path, target: Target) -> None:
    inputs = tuple(empty(spec, "cpu") for spec in stage.inputs)
    edge = to_edge_transform_and_lower(
        torch.export.export(_Module(stage), inputs),
        partitioner=[XnnpackPartitioner()],
        compile_config=EdgeCompileConfig(_check_ir_validity=False, _skip_dim_order=True),
    )
    with (folder / "program.pte").open("wb") as file:
        edge.to_executorch().write_to_file(file)
