"""A bag as one stream of decoded messages."""

import dataclasses
import functools
import tempfile
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import zstandard
from rosbags.typesys import Stores, get_typestore
from rosbags.typesys.store import Typestore

from praxis_ros.bags import mcap_file
from praxis_ros.bags.files import storage_files
from praxis_ros.bags.ros1_file import Ros1File
from praxis_ros.bags.sqlite_file import SqliteFile
from praxis_ros.bags.storage import (
    FileIndex,
    RawMessage,
    Storage,
    Topic,
    UnreadableFileError,
    Warn,
    absolute_topic,
    merge_by_time,
)
from praxis_ros.errors import PraxisError

ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
FORMATS: dict[bytes, Callable[[Warn], Storage]] = {
    mcap_file.MAGIC: mcap_file.McapFile,
    b"SQLite format 3\0": SqliteFile,
    b"#ROSBAG V2.0": Ros1File,
}
MAX_WARNINGS = 20
MAX_MESSAGE_BYTES = 256 << 20


class Message(NamedTuple):
    time_ns: int  # when the recorder received it
    topic: str
    value: Any  # has the fields of the ROS message; arrays are NumPy's


@functools.cache
def typestore() -> Typestore:
    """The standard message types. Those we read are the same in every ROS 2 distribution."""
    return get_typestore(Stores.ROS2_JAZZY)


class Bag:
    """A bag's topics, and its messages on request.

    Whatever was damaged or left out is described in `warnings`, which grows while reading.
    """

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.warnings: list[str] = []
        self.topics: dict[str, Topic] = {}
        self._parts: list[tuple[Path, Storage, FileIndex]] = []
        self.files = storage_files(self.path, self.warn)
        failures = []
        for file in self.files:
            try:
                self._add(file)
            except UnreadableFileError as error:
                failures.append(f"{file} cannot be read: {error}")
                self.warn(f"{file.name} was skipped: {error}")
        if len(failures) == len(self.files):
            raise PraxisError(f"{failures[0]}. Give a bag's folder or its .mcap or .db3 file.")
        self._parts.sort(key=lambda part: part[2].start_ns)
        self.start_ns = min((part[2].start_ns for part in self._parts), default=0)
        self.end_ns = max((part[2].end_ns for part in self._parts), default=0)

    @property
    def seconds(self) -> float:
        return (self.end_ns - self.start_ns) / 1e9

    def raw_messages(self, topics: Collection[str]) -> Iterator[RawMessage]:
        """The serialised messages of these topics, in order of time."""
        names = {absolute_topic(name) for name in topics}

        def read(file: Path, storage: Storage) -> Iterator[RawMessage]:
            with self._unpacked(file) as plain:
                yield from storage.messages(plain, names)

        return merge_by_time((part[2].start_ns, read(*part[:2])) for part in self._parts)

    def messages(self, topics: Collection[str]) -> Iterator[Message]:
        """The messages of these topics, in order of time. Other topics may have any type."""
        for raw in self.raw_messages(topics):
            if (value := self.decode(raw)) is not None:
                yield Message(raw.time_ns, raw.topic, value)

    def decode(self, raw: RawMessage) -> Any:
        """The message, or None and a warning if it is damaged."""
        topic = self.topics[raw.topic]
        try:
            return _decode(topic, raw.data() if callable(raw.data) else raw.data)
        except Exception:  # rosbags' generated code raises errors of any type for damaged bytes
            self.warn(f"messages on {topic.name} that are not a whole {topic.type} were skipped")
            return None

    def _add(self, file: Path) -> None:
        with self._unpacked(file) as plain:
            magic = _first_bytes(plain)
            kind = next((kind for key, kind in FORMATS.items() if magic.startswith(key)), None)
            if kind is None:
                problem = "it is not an MCAP, SQLite or ROS 1 bag" if magic else "it is empty"
                raise UnreadableFileError(problem)
            storage = kind(lambda text: self.warn(f"{file.name} {text}"))
            index = storage.read_index(plain)
        for topic in index.topics:
            earlier = self.topics.get(topic.name)
            count = topic.count + (earlier.count if earlier else 0)
            kept = earlier if earlier and earlier.count else topic
            self.topics[topic.name] = dataclasses.replace(kept, count=count, type=_ros2(kept.type))
        if any(topic.count for topic in index.topics):
            self._parts.append((file, storage, index))

    @contextmanager
    def _unpacked(self, file: Path) -> Iterator[Path]:
        """The file itself, or a temporary unpacked copy if it is compressed as a whole."""
        if not _first_bytes(file).startswith(ZSTD_MAGIC):
            yield file
            return
        with tempfile.TemporaryDirectory(prefix="praxis-bag-") as folder:
            plain = Path(folder, file.stem)
            with file.open("rb") as source, plain.open("wb") as target:
                try:
                    zstandard.ZstdDecompressor().copy_stream(source, target)
                except zstandard.ZstdError:
                    self.warn(f"{file.name} is damaged; what could be unpacked was read")
            yield plain

    def warn(self, text: str) -> None:
        if text not in self.warnings and len(self.warnings) < MAX_WARNINGS:
            self.warnings.append(text)


def _first_bytes(file: Path) -> bytes:
    with file.open("rb") as stream:
        return stream.read(16)


def _ros2(type_name: str) -> str:
    """`sensor_msgs/Image`, as ROS 1 and some converters spell it, is `sensor_msgs/msg/Image`."""
    return type_name.replace("/", "/msg/") if type_name.count("/") == 1 else type_name


def _decode(topic: Topic, data: bytes | memoryview) -> Any:
    if topic.encoding == "ros1":
        data = typestore().ros1_to_cdr(data, topic.type)
    elif data[:4] == ZSTD_MAGIC:  # compressed by message; CDR begins with a zero byte
        if zstandard.frame_content_size(data) > MAX_MESSAGE_BYTES:
            raise ValueError("too large")
        data = zstandard.decompress(data, MAX_MESSAGE_BYTES)
    return typestore().deserialize_cdr(memoryview(data), topic.type)  # it would copy `bytes`
