"""Compiles a stage's launches with Triton, and writes them as a `LaunchList` and its code."""

import os
import re
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice, repeat
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import msgspec
import triton
from msgspec.structs import replace
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.driver import TMA_DTYPE_DEVICE_TO_HOST
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import mangle_type

from export_tools.backends.graph.record import record
from export_tools.kernels.attention import attention_kernel
from export_tools.kernels.cuda import THREADS_A_WARP, CudaKernel
from export_tools.kernels.launch import Blocks, KernelCall, triton_argument
from export_tools.model.graph import Stage
from export_tools.targets.target import Target
from praxis_ros.bundle import launch_list
from praxis_ros.bundle.chips import FIRST_BLACKWELL
from praxis_ros.bundle.launch_list import (
    VECTOR_BYTES,
    Address,
    Argument,
    Integer,
    Kernel,
    LaunchList,
    TensorMap,
)

COMPILERS = 4  # threads; Triton releases the GIL in its passes and while ptxas runs
LIST_FILE, CODE_FILE = "program.json", "program.cubins"
PORTABLE_OPTIONS = {"ptx_version": 88}  # the same PTX, whichever assemblers are installed


class KernelVariant(NamedTuple):
    """Everything that affects a kernel's machine code."""

    kernel: Any
    types: tuple[str, ...]  # of every parameter
    constants: tuple[tuple[str, Any], ...]
    aligned: tuple[int, ...]  # the pointers that start on a vector's boundary
    warps: int
    stages: int
    capability: int  # of the chip whose instructions it may use


def variant_of(call: KernelCall, unaligned: Collection[str] = ()) -> KernelVariant:
    call, launching = call.for_target_chip(), (call.warps, call.stages, call.capability)
    if isinstance(call.kernel, CudaKernel):
        assert not set(unaligned).intersection(call.kernel.parameters)
        return KernelVariant(call.kernel, (), call.kernel.macros(call.arguments), (), *launching)
    types, constants, aligned = [], [], []
    for index, name in enumerate(call.kernel.arg_names):
        if name.isupper():
            types.append("constexpr")
            constants.append((name, call.arguments[name]))
        else:
            types.append(mangle_type(triton_argument(name, call.arguments[name])))
            if types[-1].startswith("*") and name not in unaligned:
                aligned.append(index)
    return KernelVariant(call.kernel, tuple(types), tuple(constants), tuple(aligned), *launching)


def compile_variant(variant: KernelVariant, capability: int) -> Any:
    """Triton's compiled kernel, or for CUDA C++ an object with the same attributes."""
    if isinstance(variant.kernel, CudaKernel):
        return variant.kernel.compile(variant.constants, variant.warps, variant.stages)
    source = ASTSource(
        variant.kernel,
        dict(zip(variant.kernel.arg_names, variant.types, strict=True)),
        dict(variant.constants),
        {(index,): [["tt.divisibility", VECTOR_BYTES]] for index in variant.aligned},
    )
    options: dict[str, Any] = {"num_warps": variant.warps, "num_stages": variant.stages}
    chip = GPUTarget("cuda", capability, THREADS_A_WARP)
    is_deep_attention = variant.kernel is attention_kernel and variant.stages > 2
    if is_deep_attention and variant.capability >= FIRST_BLACKWELL:
        # ptxas 13.0 would spill to make room for a second block, which shared memory rules out.
        options["maxnreg"] = 255
    if variant.capability == capability:
        return triton.compile(source, chip, options)
    # A portable kernel is the older chip's PTX, assembled for this one. Triton's `arch` option
    # would let LLVM choose this chip's instructions.
    older = GPUTarget("cuda", variant.capability, THREADS_A_WARP)
    compiled, backend = (
        triton.compile(source, older, options | PORTABLE_OPTIONS),
        make_backend(chip),
    )
    ptx = compiled.asm["ptx"]
    cubin = backend.make_cubin(ptx, {}, backend.parse_options(options), capability)
    return SimpleNamespace(asm={"ptx": ptx, "cubin": cubin}, metadata=compiled.metadata)


def arguments_for(call: KernelCall, addresses: dict[str, Address], compiled: Any) -> list[Argument]:
    """The compiled kernel's parameters. Their sizes are checked against its PTX."""
    metadata = compiled.metadata
    arguments = list(_arguments(call.for_target_chip(), addresses, metadata))
    entry = compiled.asm["ptx"].partition(".entry")[2].partition(")")[0]
    declared = re.findall(r"\.param.* \.[ubs](\d+) .*?(?:\[(\d+)\])?,?$", entry, re.MULTILINE)
    sizes = [int(bits) // 8 * int(count or 1) for bits, count in declared]
    extras = (metadata.global_scratch_size, metadata.profile_scratch_size, metadata.num_ctas - 1)
    assert sizes == [argument.size for argument in arguments] and not any(extras), (
        f"Triton {triton.__version__} launches {metadata.name} with an unsupported parameter layout"
    )
    return arguments


def _arguments(
    call: KernelCall, addresses: dict[str, Address], metadata: Any
) -> Iterator[Argument]:
    if isinstance(call.kernel, CudaKernel):
        yield from call.kernel.arguments(call.arguments, addresses)
        return
    layouts = iter(metadata.tensordesc_meta or ())
    for name in (name for name in call.kernel.arg_names if not name.isupper()):
        if not isinstance(blocks := call.arguments[name], Blocks):
            yield addresses[name]
            continue
        layout, tensor = next(layouts), blocks.tensor
        assert not layout["fp4_padded"] and addresses[name].offset % VECTOR_BYTES == 0
        yield TensorMap(
            address=addresses[name],
            dtype=TMA_DTYPE_DEVICE_TO_HOST[layout["elem_type"]],
            shape=tuple(tensor.shape[::-1]),
            strides=tuple(stride * tensor.element_size() for stride in tensor.stride()[::-1]),
            block=tuple(layout["block_size"][::-1]),
            swizzle=layout["swizzle"],
        )
        yield from (Integer(size, 4) for size in tensor.shape)
        yield from (Integer(stride, 8) for stride in tensor.stride())
    yield from [Integer(0, 8)] * 2  # Triton's own scratch memory and its profiler's: none


def compile_stage(stage: Stage, folder: Path, target: Target) -> None:
    assert target.chip is not None
    trace = record(stage, target)
    calls = list(zip(trace.launches, trace.addresses, strict=True))
    calls += [call for _, others in trace.operations for other in others for call in other]
    variants = [
        variant_of(call, [name for name, at in addresses.items() if at.offset % VECTOR_BYTES])
        for call, addresses in calls
    ]
    distinct = list(dict.fromkeys(variants))
    with triton.knobs.compilation.scope():
        triton.knobs.compilation.disable_line_info = True  # it contains this machine's paths
        with ThreadPoolExecutor(min(COMPILERS, len(os.sched_getaffinity(0)))) as pool:
            compiled = list(pool.map(compile_variant, distinct, repeat(target.chip.capability)))

    kernels = []
    with (folder / CODE_FILE).open("wb") as code:
        for binary in compiled:
            metadata, start = binary.metadata, code.tell()
            size = code.write(binary.asm["cubin"])
            threads = metadata.num_warps * THREADS_A_WARP
            kernels.append(Kernel(metadata.name, start, size, threads, metadata.shared))
    launches = []
    for (call, addresses), variant in zip(calls, variants, strict=True):
        kernel, (x, y, z) = distinct.index(variant), (*call.grid, 1, 1)[:3]
        arguments = arguments_for(call, addresses, compiled[kernel])
        launches.append(launch_list.Launch(kernel, (x, y, z), tuple(arguments)))
    remaining = iter(launches)
    own = tuple(islice(remaining, len(trace.launches)))
    operations = []
    for operation, others in trace.operations:
        lists = [tuple(islice(remaining, len(other))) for other in others]
        portable = lists.pop() if target.portable else ()
        operations.append(replace(operation, variants=tuple(lists), portable=portable))
    program = LaunchList(tuple(kernels), own, trace.scratch_bytes, tuple(operations))
    (folder / LIST_FILE).write_bytes(msgspec.json.encode(program))
