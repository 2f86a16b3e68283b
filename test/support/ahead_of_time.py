"""Compiles the kernels of a full-size export for chips that are not there, and describes them.

    python -m support.ahead_of_time CHECKPOINT [CAPABILITY,... [KERNEL_PATTERN]]

It needs a process of its own, in which Triton's interpreter is off.
"""

import json
import multiprocessing
import os
import re
import subprocess
import sys
import tempfile
from dataclasses import replace

import triton

from export_tools.backends.graph.program import arguments_for, compile_variant, variant_of
from export_tools.backends.graph.record import record, tensors_of
from export_tools.backends.protocol import open_backend
from export_tools.checkpoint import Checkpoint
from export_tools.kernels.launch import Blocks
from export_tools.model.schedules import trace
from export_tools.targets.chips import DEFAULT_TILES, HOPPER_TWINS
from export_tools.targets.target import FIRST_CAPABILITY, Target
from praxis_ros.bundle.chips import TARGETS
from praxis_ros.bundle.launch_list import Address

CHIPS = {chip.capability: chip for chip in TARGETS.values()}
SHAPING = re.compile("TILE_.*|EXTRA_COLUMNS|GATED?|GROUPED|GATHER|ADD|NORM|PACKED|PAST|WIDE")
# A block-scaled product that signals a barrier, and on the next line a wait for that barrier.
WAITS_AT_ONCE = re.compile(r"tc_gen5_mma_scaled.*, (%\S+)\[%\w+\].*\n.*wait_barrier \1,")


def launches(chip, checkpoint, other_tiles=()):
    """With the chip's default tiles, but for those given."""
    calls = []
    formats = [name for name, first in FIRST_CAPABILITY.items() if chip.capability >= first]
    choices = [(name, None) for name in (None, *formats) if name != "mixed"]
    choices += [("nvfp4", "fp8"), ("mixed", "fp8")] if "fp8" in formats else []
    for quantize, dense in choices:
        target = Target.of(chip, quantize).with_dense(dense)
        tiles = dict(target.tiles) | dict(other_tiles)
        target = replace(target, tiles=tuple(tiles.items()), variants=(), portable=False)
        stages = trace(checkpoint, target, 64).stages
        for name, stage in stages.items():
            if (quantize, dense) in ((None, None), ("nvfp4", "fp8")) or name.startswith(
                "step_video"
            ):
                calls += record(stage, target).launches
    return calls


def kind_of(call):
    """Launches of one kind differ in their tensors' sizes, but not in their tiles."""
    given = call.arguments
    if call.stages == 1:  # no tiles wait in shared memory
        return call.kernel, *map(given.get, ("MODULATE", "OPERATION", "PACKED", "MXFP8"))
    return *tile_of(call), *(value for name, value in given.items() if SHAPING.fullmatch(name))


def tile_of(call):
    blocks = [(v.shape, v.tensor.dtype) for v in call.arguments.values() if isinstance(v, Blocks)]
    return call.kernel, call.warps, call.stages, *blocks


def stack_bytes(cubin):
    """A thread's. These kernels call nothing, so all of it is registers that were spilled."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        return int(re.search(r"STACK:(\d+)", subprocess.check_output(command, text=True))[1])


def describe(call, capability):
    compiled = compile_variant(variant_of(call), capability)
    arguments_for(call, {name: Address(0, 0) for name, _ in tensors_of(call)}, compiled)
    return {
        "ptx_target": re.search(r"\.target (\w+)", compiled.asm["ptx"])[1],
        "copies_scales": "tcgen05.cp" in compiled.asm["ptx"],
        "waits_at_once": bool(WAITS_AT_ONCE.search(compiled.asm.get("ttgir", ""))),
        "assembled": re.findall(r"release ([\d.]+).*?-arch (\w+)", str(compiled.asm["cubin"])),
        "kernel": call.kernel.fn.__name__,
        "tiles": {name: v.shape for name, v in call.arguments.items() if isinstance(v, Blocks)},
        "warps": call.warps,
        "spilled": stack_bytes(compiled.asm["cubin"]),
        "shared": compiled.metadata.shared,
        "tensor_memory": compiled.metadata.tmem_size or 0,
        "descriptors": compiled.metadata.tensordesc_meta or [],
        "products": sorted(set(re.findall(r"(?:tcgen05\.|wg|\b)mma\.\S+", compiled.asm["ptx"]))),
    }


def compile_for(capability, folder, pattern):
    """Each distinct kernel once: those of the default tiles, then of tuning and of ExecuTorch.

    For Thor, one portable kernel for each tile comes last.
    """
    chip, checkpoint, described = CHIPS[capability], Checkpoint.open(folder), {}
    os.environ |= open_backend(Target.of(chip)).compiler_environment()
    twins = [HOPPER_TWINS.items()] if capability == 90 else []
    for other_tiles in ((), *Target.of(chip).variants, *twins):
        calls = {kind_of(call): call for call in launches(chip, checkpoint, other_tiles)}
        new = [call for kind, call in calls.items() if kind not in described]
        if other_tiles:  # one epilogue for each tile will do: tuning drops what cannot launch
            new = list({tile_of(call): call for call in new}.values())
        for call in (call for call in new if re.search(pattern, call.kernel.fn.__name__)):
            described[kind_of(call)] = describe(call, capability) | {"default": not other_tiles}
    if capability == 110:
        older = Target.of(chip).alternatives()[-1].chip
        for tile, call in {tile_of(call): call for call in launches(older, checkpoint)}.items():
            if call.stages > 1 and re.search(pattern, call.kernel.fn.__name__):
                described[tile, older] = describe(call, capability) | {"default": False}
    return list(described.values())


def main(folder, capabilities="", pattern=""):
    chosen = [int(word) for word in capabilities.split(",") if word] or list(DEFAULT_TILES)
    triton.knobs.compilation.disable_line_info = True  # as in an export
    cores = min(len(chosen), len(os.sched_getaffinity(0)))
    with multiprocessing.get_context("fork").Pool(cores, maxtasksperchild=1) as pool:
        results = pool.starmap(compile_for, [(chip, folder, pattern) for chip in chosen], 1)
    json.dump(dict(zip(chosen, results, strict=True)), sys.stdout)


if __name__ == "__main__":
    main(*sys.argv[1:])
