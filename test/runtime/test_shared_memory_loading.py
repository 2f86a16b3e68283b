"""On a board whose GPU shares the host's memory, loading must not hold the weights twice."""

import ctypes
import os
from types import SimpleNamespace

import numpy as np
import pytest
from support import manifests

from praxis_ros.bundle import reading
from praxis_ros.bundle.weights import read_tensors
from praxis_ros.errors import PraxisError
from praxis_ros.runtime import gpu, host_memory
from praxis_ros.runtime.gpu import GpuInfo

PIECE_BYTES = 64


class Pinned(bytearray):
    @property
    def ptr(self):
        return ctypes.addressof(ctypes.c_char.from_buffer(self))


class Pointer:
    def __init__(self, memory, offset):
        self.memory, self.offset = memory, offset

    def __add__(self, count):
        return Pointer(self.memory, self.offset + count)

    def copy_from_host(self, address, count):
        self.memory[self.offset : self.offset + count] = ctypes.string_at(address, count)


def cupy_in_host_memory(staged):
    cuda = SimpleNamespace(
        Memory=bytearray,
        MemoryPointer=Pointer,
        PinnedMemory=lambda size: staged.append(size) or Pinned(size),
        PinnedMemoryPointer=lambda memory, _: memory,
        runtime=SimpleNamespace(CUDARuntimeError=MemoryError),
    )
    return SimpleNamespace(
        cuda=cuda, ndarray=lambda shape, dtype, at: np.ndarray(shape, dtype, at.memory, at.offset)
    )


@pytest.mark.parametrize("shared", [True, False])
def test_weights_are_streamed_and_evicted_from_the_page_cache(shared, tmp_path, monkeypatch):
    bundle, staged, dropped = manifests.write_bundle(tmp_path / "bundle"), [], []
    thor = GpuInfo("Thor", 110, 1 << 30, 1 << 30, shares_host_memory=shared)
    monkeypatch.setattr(gpu, "PIECE_BYTES", PIECE_BYTES)
    monkeypatch.setattr(gpu, "import_cupy", lambda: cupy_in_host_memory(staged))
    monkeypatch.setattr(gpu, "find_gpu", lambda: thor)
    monkeypatch.setattr(type(bundle), "require_gpu", lambda *_: None)
    monkeypatch.setattr(os, "posix_fadvise", lambda _, *advice: dropped.append(advice))

    weights = gpu.GpuMemory(bundle).load_weights()
    (file,) = (bundle.path / name for name in bundle.manifest.weight_files)
    np.testing.assert_equal(weights, read_tensors(file))
    assert sum(staged) <= reading.READERS * PIECE_BYTES
    size = file.stat().st_size
    pieces = [
        (start, min(PIECE_BYTES, size - start), os.POSIX_FADV_DONTNEED)
        for start in range(0, size, PIECE_BYTES)
    ]
    assert sorted(dropped) == (pieces if shared else [])


@pytest.mark.parametrize(("shared", "available"), [(True, 8 << 30), (True, 0), (False, 8 << 30)])
def test_a_full_page_cache_is_evicted(shared, available, tmp_path, monkeypatch):
    bundle, cupy = manifests.write_bundle(tmp_path / "bundle"), cupy_in_host_memory([])
    evicted, mapping = [], host_memory.mmap.mmap

    def allocate(size):
        if not evicted:
            raise MemoryError("out of memory")
        return bytearray(size)

    cupy.cuda.Memory = allocate
    monkeypatch.setattr(gpu, "import_cupy", lambda: cupy)
    monkeypatch.setattr(gpu, "find_gpu", lambda: GpuInfo("Thor", 110, 0, 0, shared))
    monkeypatch.setattr(host_memory, "HEADROOM_BYTES", 4096)
    monkeypatch.setattr(host_memory, "available_memory", lambda: available)
    monkeypatch.setattr(host_memory.mmap, "mmap", lambda *x: evicted.append(x[1]) or mapping(*x))
    if shared and available:
        assert gpu.GpuMemory(bundle).load_weights() and evicted[0] > bundle.manifest.weight_bytes
    else:
        with pytest.raises(PraxisError, match="Stop what else uses the GPU"):
            gpu.GpuMemory(bundle).load_weights()
