"""Recovers the rows of `messages` from the pages of a file that SQLite calls malformed.

A table's inner pages can lie anywhere in the file, so losing the tail may cut off rows that are
themselves intact. `index` reads the leaves without the tree. The layout is described at
https://www.sqlite.org/fileformat2.html.
"""

import struct
from array import array
from pathlib import Path
from typing import BinaryIO

import numpy as np

TABLE_LEAF = 13
INTEGER_BYTES = {1: 1, 2: 2, 3: 3, 4: 4, 5: 6, 6: 8, 8: 0, 9: 0}  # by serial type


def is_cut_short(path: Path) -> bool:
    with path.open("rb") as file:
        pages = Pages(file)
        return pages.file_size < pages.declared_count * pages.size


class Pages:
    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        header = file.read(100)
        self.file_size = file.seek(0, 2)
        self.size = max(int.from_bytes(header[16:18]), 1)
        if self.size == 1:
            self.size = 65536
        self.declared_count = int.from_bytes(header[28:32])
        self._usable = self.size - int.from_bytes(header[20:21])

    def index(self) -> np.ndarray:
        """Time, row id, topic id and file position of each message, sorted: (messages, 4)."""
        found = array("q")
        for start in range(self.size, self.file_size - self.size + 1, self.size):
            page = self._read(start, self.size)
            if page[0] != TABLE_LEAF:
                continue
            try:
                for cell in struct.unpack_from(f">{int.from_bytes(page[3:5])}H", page, 8):
                    total, position = _varint(page, cell)
                    row, position = _varint(page, position)
                    topic, time_ns, _ = _parse_message(page[position : position + total][:64])
                    found.extend(array("q", (time_ns, row, topic, start + cell)))
            except (ValueError, IndexError, OverflowError, struct.error):
                continue  # a leaf of another table, or a torn page
        return np.unique(np.frombuffer(found, np.int64).reshape(-1, 4), axis=0)

    def data(self, cell: int) -> memoryview | None:
        """The `data` column of the row at this position, or None if part of it is lost."""
        local = self._read(cell, self.size - cell % self.size)
        total, position = _varint(local, 0)
        _, position = _varint(local, position)
        kept = self._bytes_in_leaf(total)
        following = int.from_bytes(local[position + kept : position + kept + 4])
        if total > self.file_size or position + kept > len(local):
            return None
        payload = bytearray(local[position : position + kept])
        while len(payload) < total:  # each overflow page begins with the number of the next
            page = self._read((following - 1) * self.size, self.size) if following else b""
            if len(page) < self.size:
                return None
            following = int.from_bytes(page[:4])
            payload += page[4 : self._usable]
        try:
            return memoryview(payload)[_parse_message(bytes(payload[:64]))[2] : total]
        except (ValueError, IndexError):
            return None

    def _bytes_in_leaf(self, total: int) -> int:
        most = self._usable - 35
        if total <= most:
            return total
        least = (self._usable - 12) * 32 // 255 - 23
        kept = least + (total - least) % (self._usable - 4)
        return kept if kept <= most else least

    def _read(self, position: int, count: int) -> bytes:
        self._file.seek(position)
        return self._file.read(count)


def _parse_message(record: bytes) -> tuple[int, int, int]:
    """Topic id, time and offset of the blob in a record of (NULL, integer, integer, blob)."""
    header_size, position = _varint(record, 0)
    kinds = []
    while position < header_size:
        kind, position = _varint(record, position)
        kinds.append(kind)
    key, *integers, blob = kinds
    if key or blob < 12 or blob % 2 or not set(integers) <= INTEGER_BYTES.keys():
        raise ValueError("not a message")
    values = []
    for kind in integers:
        end = position + INTEGER_BYTES[kind]
        values.append(1 if kind == 9 else int.from_bytes(record[position:end], signed=True))
        position = end
    topic, time_ns = values
    return topic, time_ns, position


def _varint(data: bytes, position: int) -> tuple[int, int]:
    value = 0
    for index in range(position, position + 8):
        value = value << 7 | data[index] & 0x7F
        if data[index] < 0x80:
            return value, index + 1
    return value << 8 | data[position + 8], position + 9
