"""Kernels for chips without TMA, where Triton turns descriptors into plain loads.

Inductor can pass descriptors only to TMA. So a wrapper takes pointers, builds the descriptors and
calls the kernel. Triton and Inductor both read a kernel's source, so the wrapper is generated as
text.
"""

import functools
import linecache
from typing import Any

import triton
import triton.language as tl

SUFFIX = "_by_pointer"

# A parameter's name, then its tensor's shape and strides and the shape of a block.
type Described = tuple[str, tuple[int, ...], tuple[int, ...], tuple[int, ...]]


@functools.cache
def by_pointer(kernel: Any, described: tuple[Described, ...]) -> Any:
    name, names = kernel.fn.__name__, kernel.arg_names
    made = {
        parameter: f"tl.make_tensor_descriptor({parameter}, {', '.join(str([*s]) for s in sizes)})"
        for parameter, *sizes in described
    }
    parameters = ", ".join(f"{n}: tl.constexpr" if n.isupper() else n for n in names)
    source = (
        f"@triton.jit\ndef {name}{SUFFIX}({parameters}):\n"
        f"    {name}({', '.join(made.get(n, n) for n in names)})\n"
    )
    file = f"<{name}{SUFFIX} {hash(source):x}>"
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
    scope = {"__name__": __name__, "triton": triton, "tl": tl, name: kernel}
    exec(compile(source, file, "exec"), scope)
    return scope[name + SUFFIX]
