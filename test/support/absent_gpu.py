"""Lets Triton and Inductor compile for a GPU that is not there. Nothing can be launched."""

import types

import torch
import triton
from torch._inductor import async_compile
from torch._inductor.codegen.wrapper import PythonWrapperCodegen
from torch._inductor.runtime import triton_heuristics
from triton.backends.compiler import GPUTarget

SHARED_MEMORY_BYTES = {80: 166_912, 90: 232_448, 110: 232_448, 121: 101_376}  # for one program


def pretend_triton(capability):
    utils = types.SimpleNamespace(
        get_device_properties=lambda _: {"max_shared_mem": SHARED_MEMORY_BYTES[capability]},
        load_binary=lambda *_: (1, 1, 32, 0, 1024),
        unload_module=lambda *_: None,
    )
    triton.runtime.driver.set_active(
        types.SimpleNamespace(
            get_current_target=lambda: GPUTarget("cuda", capability, 32),
            get_current_device=lambda: 0,
            get_current_stream=lambda _: 0,
            get_benchmarker=lambda: None,
            launcher_cls=lambda *_: None,
            utils=utils,
        )
    )
