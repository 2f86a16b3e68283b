"""The machine that a benchmark runs on, and the memory that its processes take."""

import os
import platform
import re
import resource
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

import psutil
import pynvml

GIB = 2**30


def describe(with_gpu: bool) -> dict[str, Any]:
    description: dict[str, Any] = {
        "processor": platform.machine(),
        "cores": len(os.sched_getaffinity(0)),
        "gpu": None,
        "driver": None,
    }
    if with_gpu:
        with suppress(pynvml.NVMLError):
            description["gpu"] = pynvml.nvmlDeviceGetName(_gpu())
            description["driver"] = pynvml.nvmlSystemGetDriverVersion()
    for package in ("executorch", "lerobot", "torch", "triton"):
        with suppress(metadata.PackageNotFoundError):
            description[package] = metadata.version(package)
    return description


def gpu_bytes() -> int | None:
    """GPU memory in use by all processes. None if the driver does not report it, as on a Jetson."""
    try:
        return int(pynvml.nvmlDeviceGetMemoryInfo(_gpu()).used)
    except pynvml.NVMLError:
        return None


def children_bytes() -> int:
    """Host memory of all descendant processes. A shared page counts once."""
    total = 0
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error, OSError):
            memory = process.memory_full_info()
            total += memory.pss or memory.rss
    return total


def own_peak_bytes() -> int:
    """The most host memory that this process has held so far."""
    found = re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())
    # `ru_maxrss` also counts the parent's memory at the time it started this process.
    return 1024 * (int(found[1]) if found else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)


@dataclass
class Peak:
    gib: float | None = None  # the largest increase over the first reading


@contextmanager
def watch(read: Callable[[], int | None], seconds: float) -> Iterator[Peak]:
    """Samples `read` on a thread, this many seconds apart."""
    peak, before, done = Peak(), read(), threading.Event()

    def sample() -> None:
        while before is not None and not done.wait(seconds):
            peak.gib = max(peak.gib or 0.0, ((read() or 0) - before) / GIB)

    thread = threading.Thread(target=sample)
    thread.start()
    try:
        yield peak
    finally:
        done.set()
        thread.join()


def _gpu() -> Any:
    pynvml.nvmlInit()
    first = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")[0].strip() or "0"
    if first.isdecimal():
        return pynvml.nvmlDeviceGetHandleByIndex(int(first))
    return pynvml.nvmlDeviceGetHandleByUUID(first)
