"""Kernels that are written in CUDA C++. NVRTC compiles them, with neither a GPU nor a toolkit."""

import functools
import hashlib
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from triton.runtime.cache import get_cache_manager

from praxis_ros.bundle.launch_list import Address, Argument, Integer, Kernel, Launch, TensorMap
from praxis_ros.runtime.driver import Driver

THREADS_A_WARP = 32
SWIZZLE_128_BYTES = 3  # of CUtensorMapSwizzle


@dataclass(frozen=True, eq=False)
class CudaKernel:
    """Used like a Triton kernel in `launch`. Arguments not in `parameters` become macros."""

    name: str
    file: Path
    prelude: str  # source that comes before the file's
    parameters: tuple[str, ...]  # tensors, `Blocks` that are 128 bytes wide, and integers
    architecture: str
    shared_bytes: int

    @property
    def fn(self) -> Any:
        return SimpleNamespace(__name__=self.name)

    @functools.cached_property
    def source(self) -> str:
        return self.prelude + self.file.read_text()

    def macros(self, arguments: Mapping[str, Any]) -> tuple[tuple[str, Any], ...]:
        names = sorted(arguments.keys() - self.parameters)
        return tuple((n, arguments[n]) for n in names if re.search(rf"\b{n}\b", self.source))

    def compile(self, macros: tuple[tuple[str, Any], ...], warps: int, stages: int) -> Any:
        """Returns an object with the fields that the export reads from a compiled Triton kernel."""
        sizes = {"THREADS": THREADS_A_WARP * warps, "STAGES": stages}
        values = dict(macros) | sizes | {"SHARED_BYTES": self.shared_bytes}
        lines = (f"#define {name} {_literal(value)}\n" for name, value in values.items())
        cubin, ptx = _compiled("".join(lines) + self.source, self.architecture)
        unused = dict.fromkeys(("tmem_size", "global_scratch_size", "profile_scratch_size"), 0)
        fields = {"num_warps": warps, "num_ctas": 1, "tensordesc_meta": None} | unused
        metadata = SimpleNamespace(name=self.name, shared=self.shared_bytes, **fields)
        return SimpleNamespace(asm={"cubin": cubin, "ptx": ptx.decode()}, metadata=metadata)

    def arguments(self, given: Mapping[str, Any], at: Mapping[str, Address]) -> list[Argument]:
        def argument(name: str, value: Any) -> Argument:
            if isinstance(value, int):
                return Integer(value, 4)
            if isinstance(value, Tensor):
                return at[name]
            tensor, block = value
            size = tensor.element_size()
            assert block[-1] * size == 128 and size <= 2
            return TensorMap(
                address=at[name],
                dtype=size - 1,  # unsigned integers: a copy needs only their size
                shape=tuple(tensor.shape[::-1]),
                strides=tuple(stride * size for stride in tensor.stride()[::-1]),
                block=block[::-1],
                swizzle=SWIZZLE_128_BYTES,
            )

        return [argument(name, given[name]) for name in self.parameters]

    def run_now(self, blocks: int, warps: int, stages: int, given: Mapping[str, Any]) -> None:
        """Launches the kernel on PyTorch's current stream."""
        values = {name: given[name] for name in self.parameters}
        tensors = {n: v[0] if isinstance(v, tuple) else v for n, v in values.items()}
        bases = {name: x.data_ptr() for name, x in tensors.items() if isinstance(x, Tensor)}
        at = {name: Address(number, 0) for number, name in enumerate(bases)}
        _driver().launch(
            *_loaded(self, self.macros(given), warps, stages),
            Launch(0, (blocks, 1, 1), tuple(self.arguments(given, at))),
            list(bases.values()),
            torch.cuda.current_stream().cuda_stream,
        )


def _literal(value: float) -> str:
    return f"{value!r}f" if isinstance(value, float) else str(int(value))


_driver = functools.cache(Driver)


@functools.cache
def _loaded(
    kernel: CudaKernel, macros: tuple[tuple[str, Any], ...], warps: int, stages: int
) -> tuple[Kernel, Any]:
    cubin = kernel.compile(macros, warps, stages).asm["cubin"]
    entry = Kernel(kernel.name, 0, len(cubin), THREADS_A_WARP * warps, kernel.shared_bytes)
    return entry, _driver().load(entry, cubin)


def _compiled(source: str, architecture: str) -> tuple[bytes, bytes]:
    """The cubin and its PTX. They are kept in Triton's cache."""
    from cuda.bindings import nvrtc

    key = repr((source, architecture, nvrtc.nvrtcVersion()[1:]))
    cache = get_cache_manager(hashlib.sha256(key.encode()).hexdigest())
    files = [cache.get_file(name) for name in ("kernel.cubin", "kernel.ptx")]
    if all(files):
        return Path(files[0]).read_bytes(), Path(files[1]).read_bytes()

    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], [])

    def fetch(part: str) -> bytes:
        buffer = bytes(getattr(nvrtc, f"nvrtcGet{part}Size")(program)[1])
        getattr(nvrtc, f"nvrtcGet{part}")(program, buffer)
        return buffer

    try:
        options = [f"--gpu-architecture={architecture}".encode(), b"--std=c++17"]
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        log = fetch("ProgramLog").decode()
        # ptxas reports a "Performance Loss" when it serializes the `wgmma`s, which halves the
        # speed.
        assert not status and "Performance Loss" not in log, log
        cubin, ptx = fetch("CUBIN"), fetch("PTX").rstrip(b"\0")
    finally:
        nvrtc.nvrtcDestroyProgram(program)
    cache.put(cubin, "kernel.cubin")
    cache.put(ptx, "kernel.ptx")
    return cubin, ptx
