"""Normal values that are the same on every device.

PyTorch's generators differ between CPU and GPU. Here a value is a table entry picked by an
integer hash of its position, so there is no rounding that could differ.
"""

import functools
import hashlib
import math
import struct
from typing import Any

import numpy as np
import torch
from torch import Tensor

from export_tools.common.arrays import to_numpy, to_torch
from export_tools.common.cores import on_all_cores

TABLE_SIZE = 1 << 16
# Hashes per step: few enough for a CPU's cache, or enough to fill a GPU.
STEP = {"cpu": 1 << 18, "cuda": 1 << 24}


def normal(
    key: str,
    shape: tuple[int, ...],
    deviation: float = 1.0,
    mean: float = 0.0,
    dtype: torch.dtype = torch.float32,
    device: str | torch.device = "cpu",
    first: int = 0,
) -> Tensor:
    """Independent normal values that depend only on `key` and their flat position from `first`."""
    table = (_quantiles() * deviation + mean).to(dtype).to(device)
    salts = struct.unpack("<2i", hashlib.sha256(key.encode()).digest()[:8])
    count, skipped = math.prod(shape), first % 2
    pairs = table.new_empty((skipped + count + 1) // 2, 2)
    if pairs.is_cpu:  # NumPy asks for huge pages, which avoids a page fault for each 4 KiB
        pairs = to_torch(np.empty(pairs.shape, to_numpy(table).dtype))
    step = STEP[pairs.device.type]

    def fill(start: int) -> None:  # each 32-bit hash picks two entries
        part = pairs[start : start + step].view(-1)
        ends = (first // 2 + start, first // 2 + start + len(part) // 2)
        if part.is_cpu:
            picks = _hash(np.arange(*ends, dtype=np.int32), *salts).view(np.uint16)
            to_numpy(table).take(picks, out=to_numpy(part), mode="wrap")
        else:
            hashes = _hash(torch.arange(*ends, dtype=torch.int32, device=device), *salts)
            torch.index_select(table, 0, hashes.view(torch.int16).int() & TABLE_SIZE - 1, out=part)

    starts = range(0, len(pairs), step)
    if pairs.is_cpu:
        on_all_cores(fill, starts)
    else:
        list(map(fill, starts))
    return pairs.view(-1)[skipped : skipped + count].view(shape)


def _hash(x: Any, first_salt: int, second_salt: int) -> Any:
    """MurmurHash3's finaliser in wrapping int32, salted before each multiplication. In place."""
    x ^= first_salt
    x ^= x >> 16 & 0xFFFF
    x *= 0x85EBCA6B - (1 << 32)
    x ^= x >> 13 & 0x7FFFF
    x ^= second_salt
    x *= 0xC2B2AE35 - (1 << 32)
    x ^= x >> 16 & 0xFFFF
    return x


@functools.cache
def _quantiles() -> Tensor:
    levels = (torch.arange(TABLE_SIZE, dtype=torch.float64, device="cpu") + 0.5) / TABLE_SIZE
    return math.sqrt(2) * torch.erfinv(2 * levels - 1)
