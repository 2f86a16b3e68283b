"""Compiles a stage's plain definition for ExecuTorch, with XNNPACK where it can be used."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import EdgeCompileConfig, ExecutorchBackendConfig, to_edge_transform_and_lower
from torch import Tensor

from export_tools.model.graph import Stage, empty
from export_tools.targets.target import Target


def compile_function(
    function: Callable[..., Any], inputs: tuple[Tensor, ...], **config: Any
) -> bytes:
    """A `.pte` file's content. `config` holds fields of `ExecutorchBackendConfig`."""

    class FunctionModule(torch.nn.Module):
        def forward(self, *tensors: Tensor) -> Any:
            return function(*tensors)

    edge = to_edge_transform_and_lower(
        torch.export.export(FunctionModule(), inputs),
        partitioner=[XnnpackPartitioner()],
        compile_config=EdgeCompileConfig(_check_ir_validity=False, _skip_dim_order=True),
    )
    return bytes(edge.to_executorch(ExecutorchBackendConfig(**config)).buffer)


def compile_stage(stage: Stage, folder: Path, target: Target) -> None:
    inputs = tuple(empty(spec, "cpu") for spec in stage.inputs)
    (folder / "program.pte").write_bytes(compile_function(stage, inputs))
