"""The host's memory, which on a Jetson or a DGX Spark is the GPU's too."""

import mmap
from pathlib import Path

HEADROOM_BYTES = 1 << 30


def available_memory() -> int:
    """In bytes, including the page cache that can be evicted."""
    lines = Path("/proc/meminfo").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith("MemAvailable"))


def evict_page_cache(size: int) -> bool:
    """Evicts cached files until `size` bytes are free, if possible. Needs no privilege.

    The GPU's driver may fail where an ordinary allocation would evict cached files. So this makes
    an ordinary allocation, and frees it.
    """
    if available_memory() < size + HEADROOM_BYTES:
        return False
    try:
        mmap.mmap(-1, size + HEADROOM_BYTES // 2, mmap.MAP_PRIVATE | mmap.MAP_POPULATE).close()
    except OSError:
        return False
    return True
