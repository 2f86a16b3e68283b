"""Which `JointState` messages a tick may skip without deserialising them.

Joints come at up to 1 kHz. Of a topic's messages with the same layout, a tick needs only the last.
The layout counts the positions, so a message with only velocities never hides one with positions.
The messages before and after a jump in the positions are kept too, to detect a second publisher.
"""

import itertools
import math
import struct
from collections import deque
from collections.abc import Hashable, Iterable

STAMP_END = 12  # bytes of a serialised message: CDR's header, then the stamp
UINT32 = {b"\0\0": struct.Struct(">I"), b"\0\1": struct.Struct("<I")}  # by CDR's first two bytes
RECENT_LAYOUTS = 16
MAX_LAYOUTS = 256
MAX_PER_TICK = 6  # for each layout: a wheel's joint in the same message jumps all the time
JUMP = 0.01  # rad or m, over all joints; at 1 kHz a Franka at full speed stays below it

Fields = tuple[bytes, bytes, int]  # the frame, the names and the number of positions


class _Layout:
    """Messages of one size with the same `Fields`, and their run of positions without a jump."""

    def __init__(self, size: int, end: int, count: int, uint32: struct.Struct) -> None:
        self.size = size
        self.start = end + (4 - end) % 8 if count else end  # aligned from CDR's header on
        self.reader = struct.Struct(f"{uint32.format[0]}{count}d")
        self.run = 0
        self.positions: tuple[float, ...] | None = None


class JointLayouts:
    def __init__(self) -> None:
        # The bytes between the stamp and the positions, and their layout. Comparing them is
        # quicker than parsing them, but they cannot be the key: CDR's padding may hold anything.
        self._recent: deque[tuple[bytes, _Layout]] = deque(maxlen=RECENT_LAYOUTS)
        self._known: dict[tuple[int, Fields], _Layout] = {}

    def of(self, data: bytes) -> _Layout | None:
        """One object for each size, frame, names and number of positions. None: no `JointState`."""
        if (uint32 := UINT32.get(data[:2])) is None:
            return None
        for head, layout in self._recent:
            if len(data) == layout.size and data.startswith(head, STAMP_END):
                return layout
        try:
            end, fields = _parse(data, uint32)
        except struct.error:
            return None
        layout = _Layout(len(data), end, fields[2], uint32)
        if layout.start + layout.reader.size > len(data):
            return None
        if len(self._known) >= MAX_LAYOUTS:
            self._known.clear()
        layout = self._known.setdefault((len(data), fields), layout)
        self._recent.appendleft((data[STAMP_END:end], layout))
        return layout

    def key(self, data: bytes) -> tuple[Hashable, int, bool] | None:
        """Of a topic's messages, given in order, a tick needs the last with each key.

        A key is the layout, the number of its run, and whether the message begins that run.
        """
        if (layout := self.of(data)) is None:
            return None
        positions = layout.reader.unpack_from(data, layout.start)
        jumps = math.dist(layout.positions or positions, positions) > JUMP
        layout.positions = positions
        layout.run += jumps
        return layout, layout.run, jumps

    def needed(self, serialised: Iterable[bytes]) -> list[tuple[int, bool]]:
        """The indices of the messages that a tick needs, in order, and whether each can be read."""
        indices: dict[Hashable, list[int]] = {}  # by layout
        for key, index in dict(zip(map(self.key, serialised), itertools.count())).items():
            indices.setdefault(key and key[0], []).append(index)
        return sorted(
            (index, layout is not None)
            for layout, found in indices.items()
            for index in found[-MAX_PER_TICK:]
        )


def _parse(data: bytes, uint32: struct.Struct) -> tuple[int, Fields]:
    end = STAMP_END

    def count() -> int:
        nonlocal end
        end += -end % 4 + 4
        return int(uint32.unpack_from(data, end - 4)[0])

    def text() -> bytes:
        nonlocal end
        length = count()
        end += length
        return data[end - length : end]

    frame = text()
    names = b"".join(text() for _ in range(count()))  # each ends in a zero byte
    positions = count()
    return end, (frame, names, positions)
