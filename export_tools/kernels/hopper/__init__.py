"""Hand-written Hopper kernels for attention and the large products, in CUDA C++.

Each has a Triton equivalent, used for other chips, other runtimes and unsupported shapes. Triton's
block sizes must be powers of two, and all warps of its programs run the same code.
"""

from pathlib import Path

from export_tools.kernels.cuda import CudaKernel
from export_tools.kernels.launch import current_target
from export_tools.kernels.tiles import tile_for

FOLDER = Path(__file__).parent
SHARED_BYTES = 232_448  # the maximum for one block
LINE_BYTES = 128  # of a row in shared memory: one step of a product's loop


def is_target(work: str) -> bool:
    return current_target().backend.launch_lists and tile_for(work).handwritten


def _multiply(columns: int, from_registers: bool = False) -> str:
    """Generates a function for one `wgmma`, whose assembly must list each accumulator register."""
    count = columns // 2
    sums = ", ".join(f"%{index}" for index in range(count))
    bound = ", ".join(f'"+f"(d[{index}])' for index in range(count))
    if from_registers:
        kind, left = "const u32* a", '"r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3])'
        a, layouts = "{" + ", ".join(f"%{count + 2 + index}" for index in range(4)) + "}", '", 1"'
    else:
        kind, left, a, layouts = "u64 a", '"l"(a)', f"%{count + 2}", "UNTRANSPOSED"
    return (
        f"INLINE void multiply(float (&d)[{count}], {kind}, u64 b, int add) {{ asm volatile("
        f'"{{ .reg .pred p; setp.ne.b32 p, %{count + 1}, 0; '
        f'wgmma.mma_async.sync.aligned.m64n{columns}" FACTORS '
        f'" {{{sums}}}, {a}, %{count}, p, 1, 1" {layouts} "; }}" '
        f': {bound} : "l"(b), "r"(add), {left}); }}\n'
    )


def kernel(name: str, *parameters: str) -> CudaKernel:
    products = [*map(_multiply, range(16, 257, 16)), _multiply(128, from_registers=True)]
    prelude = (FOLDER / "common.cuh").read_text() + "".join(products)
    file = FOLDER / f"{name}.cu"
    return CudaKernel(f"hopper_{name}_kernel", file, prelude, parameters, "sm_90a", SHARED_BYTES)
