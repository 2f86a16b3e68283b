"""ROS 1 `.bag` files."""

from collections.abc import Collection, Iterator
from pathlib import Path

from rosbags.rosbag1 import Reader

from praxis_ros.bags.storage import (
    FileIndex,
    RawMessage,
    Topic,
    UnreadableFileError,
    Warn,
    absolute_topic,
)

# rosbags checks little of a file's structure, so damage comes out as an error of any type.
DAMAGE_ERRORS = Exception


class Ros1File:
    def __init__(self, warn: Warn) -> None:
        self._warn = warn

    def read_index(self, path: Path) -> FileIndex:
        try:
            with Reader(path) as reader:
                topics = [
                    Topic(absolute_topic(each.topic), each.msgtype, "ros1", each.msgcount)
                    for each in reader.connections
                ]
                return FileIndex(topics, reader.start_time, reader.end_time - 1)
        except DAMAGE_ERRORS as error:
            raise UnreadableFileError(
                f"it is a damaged ROS 1 bag ({error}); run `rosbag reindex` on a copy"
            ) from error

    def messages(self, path: Path, topics: Collection[str]) -> Iterator[RawMessage]:
        try:
            with Reader(path) as reader:
                wanted = [c for c in reader.connections if absolute_topic(c.topic) in topics]
                for connection, time_ns, data in reader.messages(wanted) if wanted else ():
                    yield RawMessage(time_ns, absolute_topic(connection.topic), data)
        except DAMAGE_ERRORS as error:
            self._warn(f"is damaged; the messages before the damage were read ({error})")
