"""The msgpack of Positronic's offboard protocol, read within limits.

Positronic's own decoder unpacks whatever it is sent. Here arrays and JPEG files stay encoded
until a session asks for one, so a key that no rig reads costs nothing.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import msgpack
import numpy as np
from numpy.typing import NDArray

from praxis_ros.errors import PraxisError
from praxis_ros.inference.link import decode_jpeg
from praxis_ros.inputs import Frame, Values
from praxis_ros.inputs.images import MAX_PIXELS

MAX_MESSAGE_BYTES = 64 << 20
MAX_DECODED_BYTES = 256 << 20  # of all frames decoded from one message
MAX_VALUES = 1 << 14  # in all the lists and maps of a message, and in an array of numbers
MAX_FRAMES = 25
ARRAY, SCALAR, JPEG, H264, COMMAND = MARKERS = (
    b"__ndarray__",
    b"__npgeneric__",
    b"__jpeg__",
    b"__h264__",
    b"__cmd__",
)
NUMBER_TYPE = re.compile(r"[<>|]([fiu][248]|[iub]1)")


def pack(message: Mapping[str, Any]) -> bytes:
    def pack_array(array: NDArray[Any]) -> dict[bytes, Any]:
        layout = {b"dtype": array.dtype.str, b"shape": array.shape}
        return {ARRAY: True, b"data": array.tobytes(), **layout}

    data: bytes = msgpack.packb(message, default=pack_array)
    return data


def unpack(data: bytes) -> dict[Any, Any]:
    remaining = MAX_VALUES

    def counted(items: list[Any]) -> list[Any]:
        nonlocal remaining
        if (remaining := remaining - len(items) - 1) < 0:
            raise ValueError(f"it has over {MAX_VALUES} values")
        return items

    def to_map(pairs: list[tuple[Any, Any]]) -> Any:
        fields = dict(counted(pairs))
        if len(fields) < len(pairs) or sum(marker in fields for marker in MARKERS) > 1:
            raise ValueError("a map has a key twice, or two markers")
        return fields.get(b"data") if SCALAR in fields else fields.get(COMMAND, fields)

    try:
        message = msgpack.unpackb(
            data,
            list_hook=counted,
            object_pairs_hook=to_map,
            max_array_len=1024,
            max_map_len=1024,
            max_ext_len=0,
        )
    except (ValueError, TypeError, msgpack.UnpackException) as error:
        raise PraxisError(f"the message is malformed: {error!s:.200}") from error
    if not isinstance(message, dict):
        raise PraxisError("the message is not a msgpack map")
    return message


def _array(name: str, value: Mapping[bytes, Any]) -> NDArray[Any]:
    dtype, shape = value.get(b"dtype"), value.get(b"shape")
    if not (isinstance(dtype, str) and NUMBER_TYPE.fullmatch(dtype)):
        raise PraxisError(f"{name} has the type {dtype!r:.40}. Send plain numbers")
    try:
        return np.frombuffer(value[b"data"], dtype).reshape(tuple(shape or ()))
    except (KeyError, TypeError, ValueError, OverflowError) as error:
        raise PraxisError(f"{name} is not a whole array: {error!s:.200}") from error


def numbers(name: str, value: Any, width: int) -> Values:
    """(rows, width) of finite numbers, from a stack or from one row."""
    if isinstance(value, dict) and ARRAY in value:
        array = _array(name, value)
    else:
        items = value if isinstance(value, list) else [value]
        rows = items if all(isinstance(row, list) for row in items) else [items]
        if len({len(row) for row in rows}) != 1 or not all(
            isinstance(item, int | float) for row in rows for item in row
        ):
            raise PraxisError(f"{name} is missing, or is not an array of numbers")
        array = np.array(value, np.float64)
    fits = array.shape[-1:] == (width,) or (width == 1 and array.ndim < 2)
    if not (fits and array.ndim < 3 and 0 < array.size <= MAX_VALUES):
        raise PraxisError(f"{name} has the shape {array.shape}, and needs rows of {width}")
    if not np.isfinite(array).all():
        raise PraxisError(f"{name} holds NaN or infinity")
    return array.astype(np.float64).reshape(-1, width)


def stack(name: str, value: Any) -> Sequence[bytes | Frame]:
    """A view's frames, oldest first. JPEG files are not yet decoded."""
    marked = value if isinstance(value, dict) else {}
    frames: Any = None
    if H264 in marked:
        raise PraxisError(f"{name} is H.264, which is not served. Send JPEG or plain arrays")
    if JPEG in marked and isinstance(files := marked.get(b"frames"), list):
        frames = files if all(isinstance(file, bytes) for file in files) else None
    elif ARRAY in marked:
        array = _array(name, marked)
        if array.dtype == np.uint8 and array.ndim in (3, 4) and array.shape[-1] == 3:
            frames = array if array.ndim == 4 else array[None]
            if frames.shape[1] * frames.shape[2] > MAX_PIXELS:
                raise PraxisError(f"{name} has over {MAX_PIXELS} pixels in a frame. Scale it down")
    if frames is None:
        raise PraxisError(f"{name} is missing, or is neither JPEG nor uint8 RGB, (T, H, W, 3)")
    if not 0 < len(frames) <= MAX_FRAMES:
        raise PraxisError(f"{name} has {len(frames)} frames, and the limit is 1 to {MAX_FRAMES}")
    return list(frames)


def decoded(frames: Sequence[bytes | Frame]) -> Iterator[Frame]:
    """Decodes lazily, so that a caller who scales each frame down never holds all at full size."""
    remaining = MAX_DECODED_BYTES
    for given in frames:
        frame = decode_jpeg(given) if isinstance(given, bytes) else given
        if (remaining := remaining - frame.nbytes) < 0:
            raise PraxisError(
                f"the frames decode to over {MAX_DECODED_BYTES >> 20} MiB. "
                "Scale them down, as `local_stack` asks"
            )
        yield frame
