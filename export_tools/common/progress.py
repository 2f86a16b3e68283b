"""Progress messages on stderr: bars on a terminal, and plain lines in a log."""

import sys
import time
from collections.abc import Iterable, Iterator

from tqdm import tqdm

LOG_INTERVAL_S = 30.0  # the least time between two lines of one stage


def log(message: str) -> None:
    print(message, file=sys.stderr)


def progress[T](items: Iterable[T], stage: str, total: int) -> Iterator[T]:
    if sys.stderr.isatty():
        yield from tqdm(items, stage, total)
        return
    log(f"{stage}: {total} in all.")
    logged = time.monotonic()
    for done, item in enumerate(items, 1):
        yield item
        if time.monotonic() - logged >= LOG_INTERVAL_S:
            log(f"{stage}: {done} of {total} done.")
            logged = time.monotonic()
