"""Normal values that are the same on every device.

PyTorch's generators differ between CPU and GPU. Here a value is a table entry picked by an
integer hash of its position, so nothing is left to round differently.
"""

import functools
import hashlib
import math
import struct

import torch
from torch import Tensor

TABLE_SIZE = 1 << 16
# Hashes per step: what fits a CPU's cache, and what keeps a GPU busy.
STEP = {"cpu": 1 << 17, "cuda": 1 << 24}


def normal(
    key: str,
    shape: tuple[int, ...],
    deviation: float = 1.0,
    mean: float = 0.0,
    dtype: torch.dtype = torch.float32,
    device: str | torch.device = "cpu",
) -> Tensor:
    """Independent normal values that depend only on `key` and their flat position."""
    table = (_quantiles() * deviation + mean).to(dtype).to(device)
    salts = struct.unpack("<2i", hashlib.sha256(key.encode()).digest()[:8])
    count = math.prod(shape)
    values = torch.empty(count, dtype=dtype, device=device)
    step = STEP[values.device.type]
    for start in range(0, (count + 1) // 2, step):
        part = values[2 * start : 2 * (start + step)]  # each 32-bit hash picks two entries
        stop = start + (len(part) + 1) // 2
        hashes = _hash(torch.arange(start, stop, dtype=torch.int32, device=device), *salts)
        picks = hashes.view(torch.int16)[: len(part)].int().bitwise_and_(TABLE_SIZE - 1)
        torch.index_select(table, 0, picks, out=part)
    return values.view(shape)


def _hash(x: Tensor, first_salt: int, second_salt: int) -> Tensor:
    """MurmurHash3's finaliser in wrapping int32, salted before each multiplication. In place."""
    x ^= first_salt
    x ^= (x >> 16).bitwise_and_(0xFFFF)
    x *= 0x85EBCA6B - (1 << 32)
    x ^= (x >> 13).bitwise_and_(0x7FFFF)
    x ^= second_salt
    x *= 0xC2B2AE35 - (1 << 32)
    x ^= (x >> 16).bitwise_and_(0xFFFF)
    return x


@functools.cache
def _quantiles() -> Tensor:
    levels = (torch.arange(TABLE_SIZE, dtype=torch.float64, device="cpu") + 0.5) / TABLE_SIZE
    return math.sqrt(2) * torch.erfinv(2 * levels - 1)
