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
from praxis_ros.inputs import jpeg
from praxis_ros.inputs.faults import damaged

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
    "nv12": (1, cv2.COLOR_YUV2RGB_NV12),
    "nv21": (1, cv2.COLOR_YUV2RGB_NV21),
    # ROS names a mosaic by its first two rows, OpenCV by the second row's second and third pixel.
    "bayer_rggb8": (1, cv2.COLOR_BayerBG2RGB),
    "bayer_bggr8": (1, cv2.COLOR_BayerRG2RGB),
    "bayer_gbrg8": (1, cv2.COLOR_BayerGR2RGB),
    "bayer_grbg8": (1, cv2.COLOR_BayerGB2RGB),
}
PLANAR = ("nv12", "nv21")  # `height` rows of brightness, then half as many of colour
JPEG_HEADER_BYTES = 1 << 17  # room for an Exif thumbnail
DEPTH = re.compile(r"16uc1|16sc1|32fc1|64fc1|mono16|compresseddepth")
PNG_START = b"\x89PNG\r\n\x1a\n"
READ_AS_RGB: Any = getattr(cv2, "IMREAD_COLOR_RGB", None)  # from OpenCV 4.11; saves a pass


def decode_image(message: Any, *, strict: bool = True) -> Frame:
    """The pixels of either message type. The result may share memory with the message.

    Unless `strict`, data that is too long and a JPEG with a gap are read as well as they can be.
    """
    if hasattr(message, "encoding"):
        return decode_raw(message, load_bridge(), strict)
    return _decode_compressed(message, strict)


@functools.cache
def load_bridge() -> Any:
    """A working `CvBridge`, or None. Built for NumPy 1, it fails noisily under NumPy 2."""
    try:
        with contextlib.redirect_stderr(io.StringIO()):
            bridge = importlib.import_module("cv_bridge").CvBridge()
            bridge.encoding_to_dtype_with_channels("rgb8")  # loads its C++ extension
    except Exception:  # which error a mismatched binary raises depends on the versions
        return None
    return bridge


def decode_raw(message: Any, bridge: Any = None, strict: bool = True) -> Frame:
    encoding = message.encoding.lower()
    if encoding not in ENCODINGS:
        _refuse_depth(message.encoding)
        raise PraxisError(
            f"the encoding {message.encoding!r} is not supported",
            f"Set the driver to one of {', '.join(ENCODINGS)}",
        )
    channels, conversion = ENCODINGS[encoding]
    height, width, step = int(message.height), int(message.width), int(message.step)
    _check_size(height, width)
    data = np.frombuffer(message.data, np.uint8)
    if data[:2].tobytes() == jpeg.START and jpeg.declared_size(data[:JPEG_HEADER_BYTES].tobytes()):
        raise PraxisError(
            f"the image is labelled {encoding} and holds a JPEG file",
            "Make the driver decode it (usb_cam: pixel_format mjpeg2rgb), or use its compressed "
            "topic",
        )
    count, stride = height, step  # of the rows of bytes
    if encoding in PLANAR:
        count = height * 3 // 2
        if data.size == height * step:  # some drivers count both planes in the step
            stride = step * 2 // 3
    odd = (width % 2 or height % 2) if encoding in PLANAR else (channels == 2 and width % 2)
    extra_bytes = data.size - count * stride
    if stride < width * channels or odd or extra_bytes < 0 or (strict and extra_bytes):
        text = (
            f"a {width}x{height} {encoding} image cannot have a step of {step} and "
            f"{data.size} bytes"
        )
        raise (damaged if extra_bytes > 0 else PraxisError)(text, "Check the camera's driver")
    # Versions of cv_bridge misread padded rows, lack YUV names, or fail on the big-endian flag.
    is_yuv = channels == 2 or encoding in PLANAR
    is_plain = step == width * channels and not is_yuv and not message.is_bigendian
    if bridge and is_plain and encoding == message.encoding:
        pixels = bridge.imgmsg_to_cv2(message, "passthrough")
    else:
        rows = data[: count * stride].reshape(count, stride)
        pixels = rows[:, : width * channels].reshape(count, width, channels)
    return np.asarray(pixels if conversion is None else cv2.cvtColor(pixels, conversion), np.uint8)


def _decode_compressed(message: Any, strict: bool) -> Frame:
    # In "rgb8; jpeg compressed bgr8" the first word is the source's encoding. The payload is an
    # ordinary image file whatever that word says, so it never changes the channel order.
    _refuse_depth(message.format)
    if message.format.lower().startswith("bayer"):
        raise PraxisError(
            "this is a compressed Bayer mosaic", "Use the camera's raw or colour topic"
        )
    data = bytes(message.data)
    if is_jpeg := data.startswith(jpeg.START):
        data = jpeg.whole_file(data) or data
    _check_size(*_declared_size(data, message.format))
    if strict and is_jpeg and (frame := jpeg.decode(data)) is not None:
        return frame
    is_rgb = READ_AS_RGB is not None and is_jpeg
    flags = (READ_AS_RGB if is_rgb else cv2.IMREAD_COLOR) | cv2.IMREAD_IGNORE_ORIENTATION
    pixels = cv2.imdecode(np.frombuffer(data, np.uint8), flags)
    if pixels is None:
        raise PraxisError("the compressed image is damaged", "Check the camera's driver")
    return np.asarray(pixels if is_rgb else cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB), np.uint8)


def _declared_size(data: bytes, format_name: str) -> tuple[int, int]:
    """Height and width from the file's header, so that nothing huge is ever unpacked."""
    if data.startswith(PNG_START) and data.rfind(b"IEND") > 0 and len(data) > 32:
        width, height, bits, colour_type = struct.unpack_from(">IIBB", data, 16)
        if (bits, colour_type) == (16, 0):
            _refuse_depth("mono16")
        return height, width
    if data.endswith(jpeg.END) and (size := jpeg.declared_size(data)):
        return size
    raise PraxisError(
        f"the image (format {format_name!r}, {len(data)} bytes) is not a whole JPEG or PNG",
        "Use the camera's raw or `compressed` topic",
    )


def _refuse_depth(encoding: str) -> None:
    if DEPTH.search(encoding.lower()):
        raise PraxisError(f"this is a depth image ({encoding})", "Use the camera's colour topic")


def _check_size(height: int, width: int) -> None:
    if not 0 < height * width <= MAX_PIXELS:
        raise PraxisError(f"the image is {width}x{height}; it must have 1 to {MAX_PIXELS} pixels")
