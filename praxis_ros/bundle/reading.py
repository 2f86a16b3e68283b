"""Reads a bundle's files into memory, and hashes the bytes as they are read.

So a change to a file, before or after the load, cannot change a loaded policy's actions.
"""

import hashlib
import mmap
import os
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from numpy.typing import NDArray

from praxis_ros.bundle.folder import Bundle
from praxis_ros.bundle.manifest_file import RESTORE
from praxis_ros.bundle.weights import parse_head, views_of
from praxis_ros.errors import PraxisError

READERS = 32  # threads at most; SHA-256 is sequential, so each file is read by one


def stream_file(
    bundle: Bundle, name: str, buffer: memoryview, *, cached: bool = True
) -> Iterator[tuple[int, int]]:
    """Reads piece after piece into `buffer`, and yields where each starts and its length.

    Raises at the end if the digest does not match, so use nothing before then. Unless `cached`,
    each piece is evicted from the page cache.
    """
    path, expected = bundle.path / name, bundle.manifest.files[name]
    digest, start = hashlib.sha256(), 0
    try:
        with path.open("rb", buffering=0) as file:
            # No further than the manifest's size, which is all that the caller has allocated.
            while count := _fill(file.fileno(), buffer[: expected.size - start]):
                digest.update(buffer[:count])
                if not cached:
                    os.posix_fadvise(file.fileno(), start, count, os.POSIX_FADV_DONTNEED)
                yield start, count
                start += count
    except OSError as error:
        raise PraxisError(f"cannot read {path}: {error.strerror}", RESTORE) from error
    if digest.hexdigest() != expected.sha256:
        raise PraxisError(f"{path} was edited or damaged: its digest does not match", RESTORE)


def read_file(bundle: Bundle, name: str) -> bytes:
    return bytes(_read_whole(bundle, name))


def load_tensors(bundle: Bundle, name: str) -> dict[str, NDArray[Any]]:
    """A safetensors file's arrays, in memory of their own that is aligned as the file is."""
    content = _read_whole(bundle, name)
    return views_of(content, parse_head(content, len(content), bundle.path / name))


def read_weights[Tensor](
    bundle: Bundle, load: Callable[[str], Mapping[str, Tensor]]
) -> dict[str, Tensor]:
    """The tensors of every weight file. `load` gets each file's name, on one of many threads."""
    files = bundle.manifest.files
    largest_first = sorted(bundle.manifest.weight_files, key=lambda name: -files[name].size)
    # More threads than cores, so that no core idles while the last large files are read.
    readers = ThreadPoolExecutor(min(READERS, 2 * len(os.sched_getaffinity(0))))
    try:
        return {key: x for file in readers.map(load, largest_first) for key, x in file.items()}
    finally:
        readers.shutdown(cancel_futures=True)


def _read_whole(bundle: Bundle, name: str) -> memoryview:
    size = bundle.manifest.files[name].size
    content = memoryview(mmap.mmap(-1, size or 1, mmap.MAP_PRIVATE))[:size]
    for _ in stream_file(bundle, name, content):
        pass
    return content


def _fill(descriptor: int, buffer: memoryview) -> int:
    """One read gives at most 2 GiB, and may give less."""
    filled = 0
    while filled < len(buffer) and (count := os.readv(descriptor, [buffer[filled:]])):
        filled += count
    return filled
