"""An allocator setting for processes that handle a stream of large frames."""

import ctypes

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # glibc's malloc.h


def reuse_frame_memory() -> None:
    """Have glibc keep freed frames. Otherwise each new frame costs a thousand page faults."""
    if (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)) is not None:
        mallopt(M_MMAP_THRESHOLD, 32 << 20)  # the most it allows
        mallopt(M_TRIM_THRESHOLD, 128 << 20)
