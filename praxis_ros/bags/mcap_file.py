"""MCAP files, also truncated or damaged ones.

`mcap`'s stream reader needs no footer either, but it ends at the first bad chunk, loses the intact
messages of a truncated chunk, and reads every image. This one walks the record headers
once, skips only what is damaged, and leaves a large uncompressed message on disk until it is used.
"""

import os
import struct
import weakref
import zlib
from array import array
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from functools import partial
from io import BytesIO
from pathlib import Path
from typing import BinaryIO

import lz4.frame
import numpy as np
import zstandard
from mcap.data_stream import ReadDataStream
from mcap.exceptions import McapError
from mcap.opcode import Opcode
from mcap.records import Channel, Schema, Statistics

from praxis_ros.bags.background import Job, in_background
from praxis_ros.bags.storage import (
    LARGE_BYTES,
    FileIndex,
    Payload,
    RawMessage,
    Topic,
    UnreadableFileError,
    Warn,
    absolute_topic,
    merge_by_time,
)

MAGIC = b"\x89MCAP0\r\n"
RECORD = struct.Struct("<BQ")  # opcode, length of the body
CHUNK = struct.Struct("<QQQII")  # start, end, unpacked size, CRC, length of the compression's name
MESSAGE = struct.Struct("<HIQQ")  # channel, sequence, log time, publish time
PLAIN_CHUNK_HEADER = RECORD.size + CHUNK.size + 8  # up to the records, without compression
MAX_CHUNK_BYTES = 1 << 30
MAX_BYTES_AHEAD = 64 << 20  # the largest chunk that is unpacked in advance
UNCHUNKED_BLOCK_BYTES = 1 << 20  # messages outside chunks are read in runs of this size
DAMAGE_ERRORS = (struct.error, McapError, ValueError, zstandard.ZstdError, RuntimeError)

Read = Callable[[int, int], bytes]  # offset and count


class McapFile:
    def __init__(self, warn: Warn) -> None:
        self._warn = warn
        self._schemas: dict[int, str] = {}
        self._channels: dict[int, Channel] = {}
        self._statistics: Statistics | None = None
        # A block is a chunk or a run of unchunked messages: start time, offset and length of each.
        self._blocks = array("Q")

    def read_index(self, path: Path) -> FileIndex:
        with path.open("rb") as file:
            if not self._find_blocks(file, path.stat().st_size):
                self._warn("is cut short; the messages that are whole were read")
            summary = self._statistics
            counts = Counter(summary.channel_message_counts if summary else {})
            described = all(
                channel in self._channels and self._channels[channel].schema_id in self._schemas
                for channel in counts
            )
            if summary and counts and described:
                start_ns, end_ns = summary.message_start_time, summary.message_end_time
            else:
                counts, start_ns, end_ns = self._count(_reader(path))
        topics = [
            Topic(
                name=absolute_topic(channel.topic),
                type=self._schemas.get(channel.schema_id, ""),
                encoding=channel.message_encoding,
                count=counts[channel.id],
                qos=channel.metadata.get("offered_qos_profiles", ""),
            )
            for channel in self._channels.values()
        ]
        return FileIndex(topics, start_ns, end_ns)

    def messages(self, path: Path, topics: Collection[str]) -> Iterator[RawMessage]:
        names = {key: absolute_topic(channel.topic) for key, channel in self._channels.items()}
        wanted = {key: name for key, name in names.items() if name in topics}

        def block(offset: int, length: int, unpack: Job[memoryview]) -> Iterator[RawMessage]:
            found = [
                RawMessage(time_ns, wanted[channel], data)
                for channel, time_ns, data in self._read_block(read, offset, length, unpack)
                if channel in wanted
            ]
            yield from sorted(found, key=lambda message: message.time_ns)

        read, blocks = _reader(path), self._block_table()
        in_order = (blocks[row].tolist() for row in np.argsort(blocks[:, 0], kind="stable"))
        prefetched = in_background(in_order, lambda row: _unpack_job(read, *row[1:]))
        return merge_by_time((start, block(at, size, job)) for (start, at, size), job in prefetched)

    def _block_table(self) -> np.ndarray:
        return np.frombuffer(self._blocks, np.uint64).reshape(-1, 3)

    def _find_blocks(self, file: BinaryIO, size: int) -> bool:
        """Walk the top-level records. Returns whether the file has a footer."""
        if file.read(len(MAGIC)) != MAGIC:
            raise UnreadableFileError("it is not an MCAP file")
        offset, run_end = len(MAGIC), 0
        while offset + RECORD.size <= size:
            file.seek(offset)
            opcode, length = RECORD.unpack(file.read(RECORD.size))
            end = offset + RECORD.size + length
            if opcode == Opcode.FOOTER:
                return True
            try:
                if opcode == Opcode.CHUNK:  # even a truncated chunk holds intact messages
                    start_ns = CHUNK.unpack(file.read(CHUNK.size))[0]
                    self._blocks.extend((start_ns, offset, min(end, size) - offset))
                elif opcode == 0 or end > size:  # a power loss can leave a tail of zeros
                    break
                elif opcode == Opcode.MESSAGE:
                    time_ns = MESSAGE.unpack(file.read(MESSAGE.size))[2]
                    if offset != run_end or self._blocks[-1] > UNCHUNKED_BLOCK_BYTES:
                        self._blocks.extend((time_ns, offset, 0))
                    self._blocks[-3] = min(self._blocks[-3], time_ns)
                    self._blocks[-1] += end - offset
                    run_end = end
                elif opcode in (Opcode.SCHEMA, Opcode.CHANNEL, Opcode.STATISTICS):
                    self._read_definition(opcode, file.read(length))
            except DAMAGE_ERRORS:
                break
            offset = end
        return False

    def _count(self, read: Read) -> tuple[Counter[int], int, int]:
        counts: Counter[int] = Counter()
        start_ns, end_ns = 2**63, 0
        for _, offset, length in self._block_table():
            for channel, time_ns, _ in self._read_block(read, int(offset), int(length)):
                counts[channel] += 1
                start_ns, end_ns = min(start_ns, time_ns), max(end_ns, time_ns)
        return counts, start_ns, end_ns

    def _read_definition(self, opcode: int, body: bytes | memoryview) -> None:
        stream = ReadDataStream(BytesIO(body))
        if opcode == Opcode.SCHEMA:
            schema = Schema.read(stream)
            self._schemas[schema.id] = schema.name
        elif opcode == Opcode.CHANNEL:
            channel = Channel.read(stream)
            self._channels[channel.id] = channel
        elif opcode == Opcode.STATISTICS:
            self._statistics = Statistics.read(stream)

    def _read_block(
        self, read: Read, offset: int, length: int, unpack: Job[memoryview] = None
    ) -> Iterator[tuple[int, int, Payload]]:
        """The channel, time and payload of each intact message in a block."""
        try:
            if length > MAX_CHUNK_BYTES:
                raise ValueError("it is over 1 GiB")
            position, end, on_disk = offset, offset + length, True
            head = read(offset, min(length, PLAIN_CHUNK_HEADER))
            if head[0] == Opcode.CHUNK:
                if CHUNK.unpack_from(head, RECORD.size)[3:] == (0, 0):  # no CRC, no compression
                    position += PLAIN_CHUNK_HEADER
                else:
                    records = unpack() if unpack else _unpack_chunk(read, offset, length)
                    position, end, on_disk = 0, len(records), False
            # Large images on disk are skipped, and read only if a tick asks for them.
            window, start = memoryview(b"") if on_disk else records, 0
            while position + RECORD.size <= end:
                if on_disk and position + LARGE_BYTES > start + len(window) < end:
                    start = position
                    window = memoryview(read(start, min(4 * LARGE_BYTES, end - start)))
                opcode, size = RECORD.unpack_from(window, position - start)
                first, position = position + RECORD.size, position + RECORD.size + size
                if opcode == 0 or position > end:
                    break
                body = window[first - start : position - start]
                if opcode == Opcode.MESSAGE:
                    channel, _, time_ns, _ = MESSAGE.unpack_from(body)
                    if len(body) == size:
                        yield channel, time_ns, body[MESSAGE.size :]
                    else:
                        read_later = partial(read, first + MESSAGE.size, size - MESSAGE.size)
                        yield channel, time_ns, read_later
                elif opcode in (Opcode.SCHEMA, Opcode.CHANNEL):
                    self._read_definition(opcode, body if len(body) == size else read(first, size))
        except DAMAGE_ERRORS as error:
            self._warn(f"has a damaged chunk at byte {offset}, which was skipped ({error})")


def _reader(path: Path) -> Read:
    """The file stays open for as long as a message may still be read through the result."""
    descriptor = os.open(path, os.O_RDONLY)

    def read(offset: int, count: int) -> bytes:
        return os.pread(descriptor, count, offset)

    weakref.finalize(read, os.close, descriptor)
    return read


def _unpack_job(read: Read, offset: int, length: int) -> Job[memoryview]:
    """For a chunk that is compressed or has a CRC, and is small enough to be held in advance."""
    head = read(offset, min(length, PLAIN_CHUNK_HEADER))
    if len(head) < PLAIN_CHUNK_HEADER or head[0] != Opcode.CHUNK:
        return None
    _, _, size, crc, name_length = CHUNK.unpack_from(head, RECORD.size)
    if not (crc or name_length) or max(size, length) > MAX_BYTES_AHEAD:
        return None
    return partial(_unpack_chunk, read, offset, length)


def _unpack_chunk(read: Read, offset: int, length: int) -> memoryview:
    """A chunk's records; of a chunk that is cut short, as many bytes as can be recovered."""
    body = memoryview(read(offset, length))[RECORD.size :]
    _, _, size, crc, name_length = CHUNK.unpack_from(body)
    name_end = CHUNK.size + name_length
    compression = bytes(body[CHUNK.size : name_end])
    (packed_size,) = struct.unpack_from("<Q", body, name_end)
    packed = body[name_end + 8 : name_end + 8 + packed_size]
    if size > MAX_CHUNK_BYTES:
        raise ValueError("it unpacks to over 1 GiB")
    if compression == b"zstd":
        records = memoryview(zstandard.ZstdDecompressor().stream_reader(packed).read(size))
    elif compression == b"lz4":
        records = memoryview(lz4.frame.LZ4FrameDecompressor().decompress(packed, max_length=size))
    elif not compression:
        records = packed
    else:
        raise ValueError(f"unknown compression {compression[:20]!r}")
    if len(packed) == packed_size and (
        len(records) != size or (crc and zlib.crc32(records) != crc)
    ):
        raise ValueError("its checksum or size is wrong")
    return records
