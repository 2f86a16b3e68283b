"""Spreads NumPy work over this machine's cores. NumPy itself uses one, and releases the GIL."""

import os
import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

_thread = threading.local()


def core_count() -> int:
    return len(os.sched_getaffinity(0))


def on_all_cores[T, R](
    function: Callable[[T], R], items: Sequence[T], most: int = sys.maxsize
) -> list[R]:
    """`map` on up to `most` threads. A nested call runs serially, on its caller's thread."""
    if len(items) < 2 or hasattr(_thread, "is_worker"):
        return list(map(function, items))
    with ThreadPoolExecutor(
        min(core_count(), most), initializer=lambda: setattr(_thread, "is_worker", True)
    ) as pool:
        return list(pool.map(function, items))
