"""`Image` and `CompressedImage` messages to RGB arrays."""

import contextlib
import functools
import importlib
import io
import re
import struct
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from praxis_ros.errors import PraxisError

Frame = NDArray[np.uint8]  # (height, width, 3) RGB

MAX_PIXELS = 4096 * 4096
# encoding -> (bytes a pixel, conversion to RGB)
ENCODINGS: dict[str, tuple[int, int | None]] = {
    "rgb8": (3, None),
    "bgr8": (3, cv2.COLOR_BGR2RGB),
    "rgba8": (4, cv2.COLOR_RGBA2RGB),
    "bgra8": (4, cv2.COLOR_BGRA2RGB),
    "mono8": (1, cv2.COLOR_GRAY2RGB),
    "yuyv": (2, cv2.COLOR_YUV2RGB_YUY2),
    "yuv422_yuy2": (2, cv2.COLOR_YUV2RGB_YUY2),
    "uyvy": (2, cv2.COLOR_YUV2RGB_UYVY),
    "yuv422": (2, cv2.COLOR_YUV2RGB_UYVY),
}
DEPTH = re.compile(r"16uc1|16sc1|32fc1|64fc1|mono16|compresseddepth")
PNG_START, JPEG_START, JPEG_END = b"\x89PNG\r\n\x1a\n", b"\xff\xd8", b"\xff\xd9"
JPEG_SCAN = b"\xff\xda"
JPEG_FRAME_MARKERS = set(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
READ_AS_RGB: Any = getattr(cv2, "IMREAD_COLOR_RGB", None)  # from OpenCV 4.11; saves a pass


def decode_image(message: Any) -> Frame:
    """The pixels of either message type. The result may share memory with the message."""
    if hasattr(message, "encoding"):
        return decode_raw(message, load_bridge())
    return _decode_compressed(message)


@functools.cache
def load_bridge() -> Any:
    """A working `CvBridge`, or None. Built for NumPy 1, it fails noisily under NumPy 2."""
    try:
        with contextlib.redirect_stderr(io.StringIO()):
            bridge = importlib.import_module("cv_bridge").CvBridge()
            bridge.encoding_to_dtype_with_channels("rgb8")  # loads the compiled half
    except Exception:  # which error a mismatched binary raises depends on the versions
        return None
    return bridge


def decode_raw(message: Any, bridge: Any = None) -> Frame:
    encoding = message.encoding.lower()
    if encoding not in ENCODINGS:
        _refuse_depth(message.encoding)
        raise PraxisError(
            f"the encoding {message.encoding!r} is not supported. Set the driver to one of "
            + ", ".join(ENCODINGS)
        )
    channels, conversion = ENCODINGS[encoding]
    height, width, step = int(message.height), int(message.width), int(message.step)
    _check_size(height, width)
    data = np.frombuffer(message.data, np.uint8)
    if step < width * channels or data.size < height * step or (channels == 2 and width % 2):
        raise PraxisError(
            f"a {width}x{height} {encoding} image cannot have a step of {step} and "
            f"{data.size} bytes. Check the camera's driver"
        )
    # Versions of cv_bridge misread padded rows, lack YUV names, or fail on the big-endian flag.
    is_plain = step == width * channels and channels != 2 and not message.is_bigendian
    if bridge and is_plain and encoding == message.encoding:
        pixels = bridge.imgmsg_to_cv2(message, "passthrough")
    else:
        rows = data[: height * step].reshape(height, step)
        pixels = rows[:, : width * channels].reshape(height, width, channels)
    return np.asarray(pixels if conversion is None else cv2.cvtColor(pixels, conversion), np.uint8)


def _decode_compressed(message: Any) -> Frame:
    # In "rgb8; jpeg compressed bgr8" the first word is the source's encoding. The payload is an
    # ordinary image file whatever that word says, so it never changes the channel order.
    _refuse_depth(message.format)
    if message.format.lower().startswith("bayer"):
        raise PraxisError("this is a raw Bayer mosaic. Use the camera's debayered colour topic")
    data = bytes(message.data)
    _check_size(*_declared_size(data, message.format))
    is_rgb = READ_AS_RGB is not None and data.startswith(JPEG_START)
    flags = (READ_AS_RGB if is_rgb else cv2.IMREAD_COLOR) | cv2.IMREAD_IGNORE_ORIENTATION
    pixels = cv2.imdecode(np.frombuffer(data, np.uint8), flags)
    if pixels is None:
        raise PraxisError("the compressed image is damaged. Check the camera's driver")
    return np.asarray(pixels if is_rgb else cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB), np.uint8)


def _declared_size(data: bytes, format_name: str) -> tuple[int, int]:
    """Height and width from the file's header, so that nothing huge is ever unpacked."""
    if data.startswith(PNG_START) and b"IEND" in data[-64:] and len(data) > 32:
        width, height, bits, colour_type = struct.unpack_from(">IIBB", data, 16)
        if (bits, colour_type) == (16, 0):
            _refuse_depth("mono16")
        return height, width
    # OpenCV fills the rest of a JPEG that was cut short with grey, so look for its end.
    end = data.rfind(JPEG_END) if data.startswith(JPEG_START) else -1
    if end >= 0 and data.find(JPEG_SCAN, end) < 0:
        at = 2
        while at + 9 < len(data) and data[at] == 0xFF:
            if data[at + 1] in JPEG_FRAME_MARKERS:
                height, width = struct.unpack_from(">HH", data, at + 5)
                return height, width
            at += 1 if data[at + 1] == 0xFF else 2 + int.from_bytes(data[at + 2 : at + 4])
    raise PraxisError(
        f"the image (format {format_name!r}, {len(data)} bytes) is not a whole JPEG or PNG. "
        "Use the camera's raw or `compressed` topic"
    )


def _refuse_depth(encoding: str) -> None:
    if DEPTH.search(encoding.lower()):
        raise PraxisError(f"this is a depth image ({encoding}). Use the camera's colour topic")


def _check_size(height: int, width: int) -> None:
    if not 0 < height * width <= MAX_PIXELS:
        raise PraxisError(f"the image is {width}x{height}; it must have 1 to {MAX_PIXELS} pixels")
