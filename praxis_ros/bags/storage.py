"""The interface between `Bag` and each storage format."""

import heapq
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Protocol

Warn = Callable[[str], None]
# A message of LARGE_BYTES or more may come as a function that reads it, or raises ValueError.
Payload = bytes | memoryview | Callable[[], bytes | memoryview]
LARGE_BYTES = 1 << 16


@dataclass(frozen=True)
class Topic:
    name: str  # always with its leading slash
    type: str  # such as "sensor_msgs/msg/Image"
    encoding: str  # "cdr", "ros1", or one that we cannot decode
    count: int = field(compare=False)
    qos: str = field(default="", compare=False)  # the publishers' profiles, as rosbag2's YAML


class RawMessage(NamedTuple):
    time_ns: int  # when the recorder received it
    topic: str
    data: Payload


@dataclass(frozen=True)
class FileIndex:
    """One storage file's topics and time span, read from the file and never from metadata."""

    topics: list[Topic]
    start_ns: int
    end_ns: int


class Storage(Protocol):
    """One file of a bag. `path` is passed again because a compressed file is unpacked on demand."""

    def read_index(self, path: Path) -> FileIndex: ...

    def messages(self, path: Path, topics: Collection[str]) -> Iterator[RawMessage]:
        """The messages of these topics in order of time. Call `read_index` first."""


class UnreadableFileError(Exception):
    """Nothing at all can be read from a storage file."""


def absolute_topic(name: str) -> str:
    return "/" + name.lstrip("/")


def merge_by_time(parts: Iterable[tuple[int, Iterator[RawMessage]]]) -> Iterator[RawMessage]:
    """Merge sorted streams, given with their start times and in that order.

    Unlike `heapq.merge` it opens a stream only at its start time, so memory holds just the
    streams that overlap.
    """
    heads: list[tuple[int, int, RawMessage, Iterator[RawMessage]]] = []
    end: tuple[float, Iterator[RawMessage]] = (float("inf"), iter(()))
    for rank, (start_ns, stream) in enumerate(itertools.chain(parts, [end])):
        while heads and heads[0][0] <= start_ns:
            _, head_rank, message, head_stream = heapq.heappop(heads)
            yield message
            # Streams rarely overlap, so most messages need not pass through the heap.
            others = min(start_ns, heads[0][0]) if heads else start_ns
            for message in head_stream:
                if message.time_ns >= others:
                    heapq.heappush(heads, (message.time_ns, head_rank, message, head_stream))
                    break
                yield message
        if (first := next(stream, None)) is not None:
            heapq.heappush(heads, (first.time_ns, rank, first, stream))
