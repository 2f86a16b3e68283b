"""Operating-system settings that keep ticks on time."""

import ctypes
import os

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # glibc's malloc.h


def reuse_frame_memory() -> None:
    """Have glibc keep freed frames. Handed back, each new one costs a thousand page faults."""
    if (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)) is not None:
        mallopt(M_MMAP_THRESHOLD, 32 << 20)  # the most it allows
        mallopt(M_TRIM_THRESHOLD, 128 << 20)


def set_realtime_priority(priority: int) -> bool:
    """For this thread, and for no thread or process that it starts. False: not in effect."""
    policy = os.SCHED_FIFO if priority else os.SCHED_OTHER
    try:
        os.sched_setscheduler(0, policy | os.SCHED_RESET_ON_FORK, os.sched_param(priority))
    except OSError:  # not permitted
        return False
    return priority > 0
