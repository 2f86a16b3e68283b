"""Digests of a bundle's files, and the marker of a bundle that is still being written."""

import fcntl
import hashlib
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Event

from tqdm import tqdm

from praxis_ros.bundle.manifest import File

# An export keeps this file locked until the bundle has its final name. The kernel drops the lock
# however the export ends, so a marker without a lock means that the export died.
UNFINISHED_MARKER = ".unfinished"

_PIECE_BYTES = 1 << 20


def is_locked(marker: Path) -> bool:
    with marker.open("rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def hash_files(paths: Sequence[Path]) -> dict[Path, File]:
    """One thread for each core. A terminal shows progress if it takes over two seconds."""
    sizes = {path: path.stat().st_size for path in paths}
    largest_first = sorted(sizes, key=sizes.__getitem__, reverse=True)
    stop = Event()

    def hash_file(path: Path) -> File:
        digest, buffer = hashlib.sha256(), memoryview(bytearray(_PIECE_BYTES))
        with path.open("rb", buffering=0) as file:
            while not stop.is_set() and (count := file.readinto(buffer)):
                digest.update(buffer[:count])
                progress.update(count)
            return File(size=file.tell(), sha256=digest.hexdigest())

    with (
        tqdm(
            desc="hashing",
            total=sum(sizes.values()),
            unit="B",
            unit_scale=True,
            delay=2,
            leave=False,
            disable=None,
        ) as progress,
        ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool,
    ):
        try:
            return dict(zip(largest_first, pool.map(hash_file, largest_first), strict=True))
        finally:
            stop.set()  # after Ctrl-C or an error, do not wait for gigabytes
