"""A stage goes through ExecuTorch's CUDA backend, for a GPU that is not there."""

import os
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from export_tools.kernels.heads import Heads, project_heads
from export_tools.kernels.launch import kernels_for
from export_tools.targets.backends import EXECUTORCH_CUDA
from export_tools.targets.target import Target
from praxis_ros.bundle.chips import TARGETS

TOOLKIT = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))
COMPILE_DECODER = """
import sys
from dataclasses import replace
from pathlib import Path
from export_tools.backends.executorch_cuda import program
from export_tools.checkpoint import Checkpoint
from praxis_ros.bundle.chips import Chip
from export_tools.targets.backends import EXECUTORCH_CUDA
from export_tools.targets.target import Target
from export_tools.model.schedules import trace
from support.absent_gpu import pretend_torch

chip = Chip(90, 132)
target = replace(Target.of(chip), backend=EXECUTORCH_CUDA)
stage = trace(Checkpoint.open(sys.argv[1]), target, 64).stages["step_video.0"]
pretend_torch(chip.capability)
program.compile_stage(stage, Path(sys.argv[2]), target)
"""


@pytest.mark.skipif(not (TOOLKIT / "include/cuda.h").exists(), reason="no CUDA toolkit")
@pytest.mark.slow
def test_the_decoder_compiles_to_our_kernels_without_copying_weights(tiny_checkpoint, tmp_path):
    # The linker wants a driver library; the program is never loaded.
    stub = ["gcc", "-shared", "-xc", "/dev/null", "-o", tmp_path / "libcuda.so"]
    subprocess.run(stub, check=True)
    environment = os.environ | {
        "CUDA_HOME": str(TOOLKIT),
        "TRITON_INTERPRET": "0",
        "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "inductor"),
        "LIBRARY_PATH": str(tmp_path),
        "PYTHONPATH": str(Path(__file__).parents[1]),
    }
    command = [sys.executable, "-c", COMPILE_DECODER, tiny_checkpoint, tmp_path]
    subprocess.run(command, env=environment, check=True)

    assert b"CudaBackend" in (tmp_path / "program.pte").read_bytes()
    (wrapper,) = (tmp_path / "inductor").rglob("*.wrapper.cpp")
    source = wrapper.read_text()
    assert "blockSizeInt[0] = 128 / elemSize" in source
    body = source[source.index("::run_impl(") :]
    ours = set(re.findall(r"call_(\w+?)_kernel_\d+\(", body))
    assert ours == {
        "matmul",
        "norm",
        "heads",
        "attention",
        "route",
        "place",
        "expert_inputs",
        "gate_add",
    }
    # In and out of the tower, the dense block's add, and the router's counters. A kernel that
    # Inductor believed to write to its inputs would add a copy of each.
    assert len(re.findall(r"call_triton_\w+\(", body)) <= 6


def test_the_heads_kernel_gets_a_tensor_of_its_own_for_each_result():
    """It may write all three. Inductor would copy a shared one, and read back the wrong copy."""
    x, weight, angles, scale = (torch.empty(s) for s in ((8, 64), (64, 64), (8, 32), (32,)))
    calls, target = [], replace(Target.of(TARGETS["h100"]), backend=EXECUTORCH_CUDA)
    with kernels_for(target, calls.append):
        project_heads(x, weight, angles, Heads(0, 1, scale, scale, 1e-6), x.dtype)
    (call,) = calls
    assert len({call.arguments[name].data_ptr() for name in ("out", "keys_values", "gates")}) == 3
