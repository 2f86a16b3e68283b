"""The WebSocket transport: its paths, token and limits, and the compression of tiles.

Each message is one binary frame.
"""

import hashlib
import ipaddress
import math
import os
from itertools import pairwise
from types import SimpleNamespace

import cv2
import numpy as np
import zstandard

from praxis_ros.credentials import TOKEN_VARIABLE
from praxis_ros.errors import PraxisError
from praxis_ros.inference.endpoint import Description
from praxis_ros.inputs import Frame, decode_image, jpeg

DEFAULT_PORT = 8000
# The version in these paths makes a client and a server with different messages refuse each other.
DESCRIPTION_PATH, TICKS_PATH = "/praxis/v2/description", "/praxis/v2/ticks"
UNENCRYPTED_VARIABLE = "PRAXIS_ALLOW_UNENCRYPTED"
STATUS_HEADER = "Praxis-Status"  # on a refused connection; the same values as /health
MAX_MESSAGE_BYTES = 8 << 20
MAX_MESSAGES_PER_SECOND = 1000
BAND_ROWS = 32
# Searching for short matches is slow, and gains little on images.
ZSTANDARD = zstandard.ZstdCompressionParameters.from_level(
    1, min_match=7, hash_log=10, window_log=17, write_checksum=True
)


def fingerprint(description: Description) -> str:
    """Hashes what determines a task's actions. A client reconnects only if it is unchanged."""
    decisive = (description.base_digest, sorted(description.tuning.items()))
    return hashlib.sha256(repr(decisive).encode()).hexdigest()


def read_token() -> str:
    """The shared secret of a server and its clients. Empty: there is none."""
    token = os.environ.get(TOKEN_VARIABLE, "").strip()
    if not (token.isascii() and token.isprintable()):
        raise PraxisError(f"{TOKEN_VARIABLE} must be one line of ASCII text.")
    return token


def is_loopback(host: str) -> bool:
    """By its spelling alone, since any other name may resolve elsewhere the next time."""
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def refuse_unencrypted(subject: str, fix: str) -> None:
    """For a link without TLS beyond loopback. Raises, unless the user has allowed that."""
    if os.environ.get(UNENCRYPTED_VARIABLE, "").strip().lower() not in ("1", "true"):
        raise PraxisError(
            f"{subject} is not encrypted, so others on the network could read the token and "
            "choose the arm's targets",
            f"{fix}. Or, on a private cable or a VPN, set {UNENCRYPTED_VARIABLE}=1 on both sides.",
        )


def pack_tile(tile: Frame, jpeg_quality: int) -> bytes:
    """Quality 0 is lossless: each row minus the row above, compressed with Zstandard.

    That is PNG's Up filter at under a third of PNG's time, which adds to the reaction. The filter
    restarts in each band of rows, so that the decoder can sum all bands at once.
    """
    if jpeg_quality:
        options = (cv2.IMWRITE_JPEG_QUALITY, jpeg_quality)
        return cv2.imencode(".jpg", cv2.cvtColor(tile, cv2.COLOR_RGB2BGR), options)[1].tobytes()
    differences = np.array(tile, order="C")
    _bands(differences)[1:] -= _bands(tile)[:-1]
    return zstandard.ZstdCompressor(compression_params=ZSTANDARD).compress(differences.data)


def unpack_tile(data: bytes, shape: tuple[int, int, int]) -> Frame:
    if not data.startswith(zstandard.FRAME_HEADER):
        if (size := jpeg.declared_size(data)) == shape[:2]:  # so nothing larger is decoded
            return decode_jpeg(data)
        if size is None:
            raise PraxisError("a tile is damaged: it is neither Zstandard nor JPEG")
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
    """Checks the size in the header against the limit on pixels before decoding."""
    return decode_image(SimpleNamespace(format="jpeg", data=data))
