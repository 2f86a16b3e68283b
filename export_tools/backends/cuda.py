"""Compiles a stage's kernels for ExecuTorch's CUDA backend. Needs the GPU and nvcc."""

import contextlib
from pathlib import Path

import torch
from executorch.backends.cuda import cuda_backend
from executorch.backends.cuda.cuda_partitioner import CudaPartitioner
from executorch.exir import EdgeCompileConfig, ExecutorchBackendConfig, to_edge_transform_and_lower
from executorch.exir.backend.compile_spec_schema import CompileSpec
from executorch.exir.passes import MemoryPlanningPass
from executorch.exir.passes.propagate_device_config import PropagateDeviceConfig
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode

from export_tools.kernels.launch import Chip, add_to_graph, kernels_for
from export_tools.model.graph import Stage, empty

SWITCHED_OFF = (
    "max_autotune",  # all heavy work is in our kernels, with fixed tiles
    "cuda_graph_autotune_timing",
    "cuda_include_ptx",  # a bundle is for one kind of GPU
    "triton_kernel_mode",  # ExecuTorch's own kernels
)


def compile_stage(stage: Stage, folder: Path, chip: Chip) -> None:
    """Call once in a process: it registers an operator."""

    # To ExecuTorch's passes the stage is one operator; Inductor opens it up.
    @torch.library.triton_op("praxis::stage", mutates_args=())
    def run_stage(tensors: list[Tensor]) -> list[Tensor]:
        with kernels_for(chip, add_to_graph):
            return stage(*tensors)

    def shapes_only(tensors: list[Tensor]) -> list[Tensor]:
        return [empty(spec, "cuda") for spec in stage.outputs]

    run_stage.register_fake(shapes_only)

    class Module(torch.nn.Module):
        def forward(self, *tensors: Tensor) -> list[Tensor]:
            return list(run_stage(list(tensors)))

    with FakeTensorMode():  # a tower's weights would not fit beside the other compilers'
        inputs = tuple(empty(spec, "cuda") for spec in stage.inputs)
    specs = [cuda_backend.CudaBackend.generate_method_name_compile_spec("forward")]
    specs += [CompileSpec(switch, b"OFF") for switch in SWITCHED_OFF]
    if torch.__version__ < "2.15":  # these two reach into newer Inductor
        cuda_backend.triton_mutation_cache.enabled = contextlib.nullcontext
        cuda_backend._pass_float_scalars_to_triton_as_floats = contextlib.nullcontext
    with torch._inductor.config.patch(
        {"compile_threads": 1, "triton.autotune_pointwise": False, "deterministic": True}
    ):
        edge = to_edge_transform_and_lower(
            torch.export.export(Module(), inputs),
            partitioner=[CudaPartitioner(specs)],
            compile_config=EdgeCompileConfig(_check_ir_validity=False, _skip_dim_order=True),
        )
    program = edge.to_executorch(
        ExecutorchBackendConfig(
            propagate_device_config=PropagateDeviceConfig(
                skip_h2d_for_method_inputs=True, skip_d2h_for_method_outputs=True
            ),
            enable_non_cpu_memory_planning=True,
            memory_planning_pass=MemoryPlanningPass(
                alloc_graph_input=False, alloc_graph_output=False
            ),
        )
    )
    with (folder / "program.pte").open("wb") as file:
        program.write_to_file(file)
    program.write_tensor_data_to_file(str(folder))
