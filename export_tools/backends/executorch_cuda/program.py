"""Compiles a stage's kernels for ExecuTorch's CUDA backend. Needs the GPU and nvcc."""

from pathlib import Path
from typing import Any

import torch
from executorch.backends.cuda import cuda_backend
from executorch.backends.cuda.cuda_partitioner import CudaPartitioner
from executorch.exir import EdgeCompileConfig, ExecutorchBackendConfig, to_edge_transform_and_lower
from executorch.exir.backend.compile_spec_schema import CompileSpec
from executorch.exir.passes import MemoryPlanningPass
from executorch.exir.passes.propagate_device_config import PropagateDeviceConfig
from torch import Tensor
from torch._inductor.codegen.cuda.device_op_overrides import CUDADeviceOpOverrides
from torch._inductor.codegen.wrapper import PythonWrapperCodegen
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch._subclasses.fake_tensor import FakeTensorMode

from export_tools.kernels.launch import add_to_graph, kernels_for
from export_tools.model.graph import Stage, empty
from export_tools.targets.target import Target

SWITCHED_OFF = (
    "max_autotune",  # all heavy work is in our kernels, with fixed tiles
    "cuda_graph_autotune_timing",
    "cuda_include_ptx",  # a bundle is for one kind of GPU
    "triton_kernel_mode",  # ExecuTorch's own kernels
)


def _compile_without_trial_runs(wrapper: Any) -> None:
    """Replaces the step in which Inductor launches each kernel on random tensors.

    Every kernel has one configuration, so there is nothing to time. The trial would allocate
    gigabytes in each compiler, and fails on a descriptor of a view.
    """
    definitions: dict[str, Any] = {}
    exec(wrapper.kernel_autotune_defs.getvalue(), definitions)
    for kernel in definitions.values():
        if isinstance(kernel, CachingAutotuner):
            kernel.precompile()
            kernel.save_gpu_kernel(0, kernel.launchers[0])  # type: ignore[no-untyped-call]


def _split_wide_blocks() -> None:
    """Triton copies a block over 128 bytes wide in strips. Inductor's descriptors do not."""
    source = CUDADeviceOpOverrides().tma_descriptor_helpers()
    line = "uint32_t contigDimSizeInByte = elemSize * blockSizeInt[0];"
    assert line in source, "Inductor's TMA helper has changed"
    source = source.replace(
        line, line + " if (contigDimSizeInByte > 128) blockSizeInt[0] = 128 / elemSize;"
    )
    CUDADeviceOpOverrides.tma_descriptor_helpers = lambda self: source  # type: ignore[method-assign]


def compile_stage(stage: Stage, folder: Path, target: Target) -> None:
    """Call once in a process: it registers an operator and patches Inductor."""

    # To ExecuTorch's passes the stage is one operator; Inductor traces into it.
    @torch.library.triton_op("praxis::stage", mutates_args=())
    def run_stage(tensors: list[Tensor]) -> list[Tensor]:
        with kernels_for(target, add_to_graph):
            return stage(*tensors)

    def shapes_only(tensors: list[Tensor]) -> list[Tensor]:
        return [empty(spec, "cuda") for spec in stage.outputs]

    run_stage.register_fake(shapes_only)

    class StageModule(torch.nn.Module):
        def forward(self, *tensors: Tensor) -> list[Tensor]:
            return list(run_stage(list(tensors)))

    with FakeTensorMode():  # real weights would not fit once for each parallel compiler
        inputs = tuple(empty(spec, "cuda") for spec in stage.inputs)
    specs = [cuda_backend.CudaBackend.generate_method_name_compile_spec("forward")]
    specs += [CompileSpec(switch, b"OFF") for switch in SWITCHED_OFF]
    _split_wide_blocks()
    PythonWrapperCodegen.generate_and_run_autotune_block = _compile_without_trial_runs  # type: ignore[method-assign]
    with torch._inductor.config.patch(
        {
            "compile_threads": 1,
            "reorder_for_peak_memory": False,
            "reorder_for_locality": False,
            "triton.autotune_pointwise": False,
            "deterministic": True,
            "triton.autotune_at_compile_time": True,
        }
    ):
        edge = to_edge_transform_and_lower(
            torch.export.export(StageModule(), inputs),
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
