"""JPEG files to RGB, refusing those that lost data. OpenCV would fill the gap with grey."""

import re
import struct
from collections.abc import Iterator
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from praxis_ros.errors import PraxisError
from praxis_ros.inputs.faults import damaged

START, END, SCAN = b"\xff\xd8", b"\xff\xd9", b"\xff\xda"
FRAME_MARKERS = set(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
BASELINE, HUFFMAN_TABLE, RESTART_INTERVAL = 0xC0, 0xC4, 0xDD
END_MARKER = re.compile(END)  # quicker than `bytes.find` for a two-byte pattern
RESTART = re.compile(rb"\xff[\xd0-\xd7]")
# libjpeg reports its warnings only as text.
EXTRA_BYTES = re.compile(r"(\d+) extraneous bytes before marker 0x(\w\w)")
LOSS = re.compile(r"corrupt|premature|progression|marker|process|bogus|structure", re.IGNORECASE)
MAX_EXTRA_BYTES = 64  # bytes; webcams leave a few before a marker
# How many codes of each length the standard's table for brightness has (ITU-T T.81, K.3.3.2).
STANDARD_CODES = bytes((0, 2, 1, 3, 3, 2, 4, 3, 5, 5, 4, 4, 0, 0, 1, 125))
ZERO_RUN = bytes(64)
NOT_ZERO = re.compile(rb"[^\0]")


def declared_size(data: bytes) -> tuple[int, int] | None:
    """Height and width, if the data begins as a JPEG does."""
    for marker, at in _segments(data):
        if marker in FRAME_MARKERS:
            height, width = struct.unpack_from(">HH", data, at + 5)
            return height, width
    return None


def whole_file(data: bytes) -> bytes | None:
    """The data up to the main image's end marker (not a thumbnail's), without trailing bytes."""
    scan = dict(_segments(data)).get(SCAN[1]) or data.rfind(SCAN)  # a header may have stray bytes
    found = END_MARKER.search(data, scan) if scan > 0 else None
    return data[: found.end()] if found else None


def decode(data: bytes) -> NDArray[np.uint8] | None:
    """None for a file that libjpeg refuses although no data is lost. OpenCV may still read it."""
    try:
        import simplejpeg  # not at the top: raw images do not need it
    except ImportError:
        raise PraxisError("JPEG images need a package", "Run `pip install simplejpeg`") from None

    if _has_zero_run(data):
        raise _damaged("a part of it is zeros")
    try:
        return np.asarray(simplejpeg.decode_jpeg(data, "RGB", strict=True), np.uint8)
    except ValueError as error:
        extra = EXTRA_BYTES.search(str(error))
        harmless = _is_padding(data, *extra.groups()) if extra else not LOSS.search(str(error))
        # libjpeg reports only its first warning, so one about padding may hide a loss.
        if harmless and not _lacks_intervals(data):
            if extra:  # OpenCV would print the warning at every frame
                with suppress(ValueError):
                    return np.asarray(simplejpeg.decode_jpeg(data, "RGB", strict=False), np.uint8)
            return None
        raise _damaged(str(error)) from None


def _damaged(how: str) -> PraxisError:
    return damaged(f"the JPEG is damaged ({how})", "Check the camera's cable and USB bandwidth")


def _has_zero_run(data: bytes) -> bool:
    """Whether zeros replace a lost packet, which libjpeg decodes without a warning.

    The standard Huffman tables, which MJPEG implies, never produce such a run. Custom ones may.
    """
    offsets = dict(_segments(data))
    at = offsets.get(SCAN[1], len(data))
    if HUFFMAN_TABLE in offsets and STANDARD_CODES not in data[:at]:
        return False
    while (at := data.find(ZERO_RUN, at)) >= 0 and (after := NOT_ZERO.search(data, at)):
        if after[0] != b"\xff":  # before a marker, zeros are padding
            return True
        at = after.end()
    return False


def _is_padding(data: bytes, count: str, marker: str) -> bool:
    """Whether the extra bytes are padding, and not the rest of a scan that garbage cut short."""
    extra, in_header = int(count), SCAN[1] not in dict(_segments(data))
    if in_header or extra <= MAX_EXTRA_BYTES:
        return in_header or 0xD0 <= int(marker, 16) <= END[1]
    body = data.removesuffix(END)
    return abs(len(body) - len(body.rstrip(b"\0")) - extra) <= MAX_EXTRA_BYTES


def _segments(data: bytes) -> Iterator[tuple[int, int]]:
    """The marker and the offset of each segment of the header."""
    at = 2
    while data.startswith(START) and at + 9 < len(data) and data[at] == 0xFF:
        yield data[at + 1], at
        if data[at : at + 2] == SCAN:
            return
        at += 1 if data[at + 1] == 0xFF else 2 + int.from_bytes(data[at + 2 : at + 4])


def _lacks_intervals(data: bytes) -> bool:
    """Whether a baseline file with restart markers has fewer than its size calls for."""
    offsets = dict(_segments(data))
    if not offsets.keys() >= {BASELINE, RESTART_INTERVAL, SCAN[1]}:
        return False
    (interval,) = struct.unpack_from(">H", data, offsets[RESTART_INTERVAL] + 4)
    height, width, components = struct.unpack_from(">HHB", data, offsets[BASELINE] + 5)
    sampling = data[offsets[BASELINE] + 11 :: 3][:components] if components > 1 else b"\x11"
    across = max((1, *(factors >> 4 for factors in sampling)))
    down = max((1, *(factors & 15 for factors in sampling)))
    units = -(-width // (8 * across)) * -(-height // (8 * down))
    restarts = len(RESTART.findall(data, offsets[SCAN[1]]))
    return bool(interval and restarts < -(-units // interval) - 1)
