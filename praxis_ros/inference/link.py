"""What `praxis serve` and this package's own client say to each other.

Each message is one binary WebSocket frame of msgpack. Orders take effect in the order sent, so a
remote policy gets exactly the calls that a local one would.
"""

import hashlib
import math
import os
from itertools import pairwise
from types import SimpleNamespace
from typing import Annotated

import cv2
import numpy as np
import zstandard
from msgspec import Meta, Struct

from praxis_ros.errors import PraxisError
from praxis_ros.inference.endpoint import Description
from praxis_ros.inference.messages import Answer, Failed, Predict
from praxis_ros.inputs import Frame, decode_image
from praxis_ros.policy.tasks import Encoding

DEFAULT_PORT = 8000
# A change to the messages below needs a new version in these paths.
DESCRIPTION_PATH, TICKS_PATH = "/praxis/v2/description", "/praxis/v2/ticks"
TOKEN_VARIABLE = "PRAXIS_TOKEN"  # not a ROS parameter, which anyone on the graph could read
STATUS_HEADER = "Praxis-Status"  # of a refused session: as the health endpoint has it
MAX_MESSAGE_BYTES = 8 << 20
MAX_MESSAGES_PER_SECOND = 1000
BAND_ROWS = 32
# Looking for short repeats takes time, and in a picture it gains little.
ZSTANDARD = zstandard.ZstdCompressionParameters.from_level(
    1, min_match=7, hash_log=10, window_log=17, write_checksum=True
)


class Begin(Struct, tag=True):
    number: int  # of episodes begun, so that a failure is blamed on the right one
    task: str | Encoding | None
    seed: int | None


class Observe(Struct, tag=True):
    tiles: Annotated[list[bytes], Meta(max_length=8)]  # in the order of the views
    state: Annotated[list[float], Meta(max_length=64)]
    ticks_left: Annotated[int, Meta(ge=0, le=1000)] | None


class Prepare(Struct, tag=True):
    number: int
    text: str


class Ping(Struct, tag=True):
    """Sent back as it is, without waiting for the policy."""

    sent: float  # s, on the client's clock


class Described(Struct, tag=True):
    """Comes first, and again when tasks have been added."""

    description: Description


class Accepted(Struct, tag=True):
    """The task is valid, and is being encoded."""

    number: int


class Prepared(Struct, tag=True):
    number: int
    encoding: Encoding | None = None
    refusal: str | None = None


Order = Begin | Observe | Predict | Prepare | Ping
Report = Described | Answer | Failed | Accepted | Prepared | Ping


def fingerprint(description: Description) -> str:
    """Of all that decides the actions for a task. A link is only made again to the same."""
    decisive = (description.base_digest, sorted(description.tuning.items()))
    return hashlib.sha256(repr(decisive).encode()).hexdigest()


def read_token() -> str:
    """The shared secret of a server and its clients. Empty: there is none."""
    token = os.environ.get(TOKEN_VARIABLE, "").strip()
    if not (token.isascii() and token.isprintable()):
        raise PraxisError(f"{TOKEN_VARIABLE} must be one line of ASCII text.")
    return token


def pack_tile(tile: Frame, jpeg_quality: int) -> bytes:
    """Quality 0 is lossless: each row's difference from the one above, through Zstandard.

    That is PNG's idea at under a third of its time, and the time adds to the reaction. Each band
    of rows starts afresh, so that all bands can be summed up together.
    """
    if jpeg_quality:
        options = (cv2.IMWRITE_JPEG_QUALITY, jpeg_quality)
        return cv2.imencode(".jpg", cv2.cvtColor(tile, cv2.COLOR_RGB2BGR), options)[1].tobytes()
    steps = np.array(tile, order="C")
    _bands(steps)[1:] -= _bands(tile)[:-1]
    return zstandard.ZstdCompressor(compression_params=ZSTANDARD).compress(steps.data)


def unpack_tile(data: bytes, shape: tuple[int, int, int]) -> Frame:
    if not data.startswith(zstandard.FRAME_HEADER):
        tile = decode_jpeg(data)
        if tile.shape == shape:
            return tile
    else:
        try:
            if zstandard.frame_content_size(data) == np.prod(shape):
                tile = np.frombuffer(bytearray(zstandard.decompress(data)), np.uint8).reshape(shape)
                for above, row in pairwise(_bands(tile)):
                    row += above  # quicker than `cumsum`
                return tile
        except zstandard.ZstdError as error:
            raise PraxisError(f"a tile is damaged: {error}") from error
    raise PraxisError(f"a tile is not {shape[1]}x{shape[0]} pixels")


def _bands(tile: Frame) -> Frame:
    """(row in its band, band, values)."""
    return tile.reshape(-1, math.gcd(len(tile), BAND_ROWS), tile[0].size).swapaxes(0, 1)


def decode_jpeg(data: bytes) -> Frame:
    """Its header is held against a limit on pixels before anything is unpacked."""
    return decode_image(SimpleNamespace(format="jpeg", data=data))
