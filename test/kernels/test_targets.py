"""Every kernel compiles for every chip, fits it, and spills nothing hot. No GPU is needed."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support.absent_gpu import SHARED_MEMORY_BYTES

from export_tools import kernels
from export_tools.synthetic.writer import synthesize
from export_tools.targets.chips import DEFAULT_TILES
from export_tools.targets.target import Target
from praxis_ros.bundle.chips import TARGETS, Chip
from praxis_ros.errors import PraxisError

every_chip = pytest.mark.parametrize("capability", DEFAULT_TILES)
TENSOR_MEMORY_COLUMNS = 512
# Bytes that a kernel may spill because it was timed on its card with them. No others may spill.
TIMED_SPILLS = {90: {"hopper_convolution_kernel": 16, "route_kernel": 24}}
FP8_KERNELS = ("matmul", "heads", "convolution")
PRODUCTS = {  # for each kernel, the instructions that its products must include
    80: {"matmul": [r"mma\.sync.*bf16"], "nvfp4_matmul": [r"mma\.sync.*\.f16"]},
    90: {
        **{f"hopper_{name}": ["wgmma.*bf16", "wgmma.*e4m3"] for name in ("matmul", "experts")},
        "hopper_convolution": [r"wgmma.*n160.*\.f16", "wgmma.*n160.*e4m3"],
        "nvfp4_matmul": [r"wgmma.*\.f16"],
    },
    110: {
        **dict.fromkeys(FP8_KERNELS, ("tcgen05.*f16", "tcgen05.*f8f6f4")),
        "block_scaled": ["tcgen05.*mxf4nvf4.block_scale"],
    },
    121: {
        **dict.fromkeys(FP8_KERNELS, (r"mma\.sync.*f16", r"mma\.sync.*e4m3")),
        "block_scaled": [r"mma\.sync.*mxf4nvf4.block_scale"],
    },
}
PRODUCTS |= {100: PRODUCTS[110], 120: PRODUCTS[121]}
PRODUCTS[89] = PRODUCTS[80] | {name: PRODUCTS[121][name] for name in FP8_KERNELS}


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    """For each chip, its kernels at the published widths. Depth adds no new kernel."""
    depths = {"encoder_depth": 2, "encoder_dense": 1, "decoder_depth": 2, "action_layers": 2}
    checkpoint = synthesize(tmp_path_factory.mktemp("targets") / "full", "droid", "full", **depths)
    environment = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-m", "support.ahead_of_time", str(checkpoint)]
    results = json.loads(subprocess.check_output(command, env=environment))
    return {capability: results[str(capability)] for capability in DEFAULT_TILES}


@pytest.mark.slow
def test_every_kernel_compiles_for_some_chip(compiled):
    files = (
        path for path in Path(kernels.__file__).parent.rglob("*") if path.suffix in (".py", ".cu")
    )
    sources = "".join(path.read_text() for path in files)
    written = set(re.findall(r"(?:@triton\.jit\ndef|THREADS, 1\)) (\w+_kernel)\(", sources))
    assert {kernel["kernel"] for kernels in compiled.values() for kernel in kernels} == written


@every_chip
def test_every_chip_has_every_tile(capability):
    missing = dict(DEFAULT_TILES[90]).keys() - dict(DEFAULT_TILES[capability]).keys()
    assert missing == ({"fp8.up", "fp8.down"} if capability == 80 else set())


@every_chip
@pytest.mark.slow
def test_every_kernel_fits_the_chips_memory(compiled, capability):
    assert not [
        kernel
        for kernel in compiled[capability]
        if kernel["shared"] > SHARED_MEMORY_BYTES[capability]
        or kernel["tensor_memory"] > TENSOR_MEMORY_COLUMNS
    ]


@every_chip
@pytest.mark.slow
def test_no_hot_kernel_spills_registers(compiled, capability):
    """Hot: it uses the tensor cores. A tile that only tuning can choose is timed on the board."""
    hot = [kernel for kernel in compiled[capability] if kernel["products"] and kernel["default"]]
    allowed = TIMED_SPILLS.get(capability, {})
    assert hot and not [each for each in hot if each["spilled"] > allowed.get(each["kernel"], 0)]


def test_every_target_has_tiles_and_all_tiles_a_target():
    assert {chip.capability for chip in TARGETS.values()} == set(DEFAULT_TILES)


@every_chip
@pytest.mark.slow
def test_products_reach_the_chips_own_tensor_cores(compiled, capability):
    for name, patterns in PRODUCTS[capability].items():
        own = (k for k in compiled[capability] if k["kernel"] == f"{name}_kernel" and k["default"])
        found = [product for kernel in own for product in kernel["products"]]
        assert all(any(re.match(pattern, product) for product in found) for pattern in patterns)


@every_chip
@pytest.mark.slow
def test_inductor_describes_blocks_as_triton_reads_them(compiled, capability):
    """Inductor picks a block's swizzle from its width alone. Any other would scramble the data."""
    descriptors = [entry for kernel in compiled[capability] for entry in kernel["descriptors"]]
    assert bool(descriptors) == (capability >= 90)
    for entry in descriptors:
        width = entry["block_size"][-1] * entry["elem_size"]
        assert entry["swizzle"] == {32: 1, 64: 2, 128: 3}[width], entry
        assert not entry["fp4_padded"]


@pytest.mark.slow
def test_thors_nvfp4_products_are_pipelined_and_leave_room_for_a_second_block(compiled):
    products = [kernel for kernel in compiled[110] if kernel["kernel"] == "block_scaled_kernel"]
    assert {kernel["default"] for kernel in products} == {True, False}
    assert all(kernel["copies_scales"] and not kernel["waits_at_once"] for kernel in products)
    for kernel in (kernel for kernel in products if kernel["default"]):
        assert 2 * kernel["tensor_memory"] <= TENSOR_MEMORY_COLUMNS
        assert 2 * kernel["shared"] + 1024 <= SHARED_MEMORY_BYTES[110]  # each block reserves 1 KiB


@pytest.mark.slow
def test_thors_kernels_are_assembled_by_the_first_jetpacks_cuda(compiled):
    assert all(kernel["assembled"] == [["13.0", "sm_110a"]] for kernel in compiled[110])


@pytest.mark.slow
def test_thors_portable_products_use_only_adas_instructions(compiled):
    portable = [kernel for kernel in compiled[110] if kernel["ptx_target"] == "sm_89"]
    assert {kernel["kernel"] for kernel in portable} == {
        kernel["kernel"] for kernel in compiled[89] if kernel["products"]
    }
    assert all(each.startswith("mma.sync") for kernel in portable for each in kernel["products"])


def test_fp8_is_refused_on_ampere_with_the_alternatives():
    with pytest.raises(PraxisError, match=r"has 8\.0.*--quantize nvfp4.*bfloat16"):
        Target.of(Chip(80, 1), "fp8")
    for capability in DEFAULT_TILES:
        Target.of(Chip(capability, 1), "nvfp4")
        Target.of(Chip(capability, 1), "fp8" if capability > 80 else None)
