"""`fp8.pack` and `nvfp4.pack` for bfloat16 matrices on a CPU: the same bytes, many times as fast.

The plain definitions would take most of an hour of one core for a full-size checkpoint. These work
on a matrix as the checkpoint stores it, (inputs, outputs), in strips that stay in the cache.
"""

from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from export_tools.common.arrays import to_numpy, to_torch
from export_tools.common.cores import on_all_cores
from export_tools.kernels import fp8, nvfp4
from export_tools.kernels.fp8 import Fp8
from export_tools.kernels.nvfp4 import BLOCK, Nvfp4
from export_tools.kernels.quantized import E2M1, E4M3, SMALLEST_PEAK

type Array = NDArray[Any]

STRIP = 12 * BLOCK  # inputs
SIGN = 0x8000  # of a bfloat16
EXPONENT, ONE = 0x7F800000, 0x3F800000  # of a float32


def can_pack(matrices: Tensor) -> bool:
    return matrices.device.type == "cpu" and matrices.dtype == torch.bfloat16


def pack_fp8(matrices: Tensor) -> Fp8:
    """(matrices, outputs, inputs), with a scale for each matrix."""
    codes = np.empty(matrices.shape, np.uint8)

    def pack(index: int, bits: Array) -> Array:
        table, scale = _fp8_table(bits)
        for rows in _strips(bits):
            codes[index, :, rows] = table.view(np.uint8).take(bits[rows]).T
        return scale

    scales = _each(pack, matrices)
    return Fp8(to_torch(codes), to_torch(np.reshape(scales, (-1, 1, 1))))


def pack_nvfp4(matrices: Tensor) -> Nvfp4:
    count, outputs, inputs = matrices.shape
    codes = np.empty((count, outputs, inputs // 2), np.uint8)
    block_codes = np.empty((count, inputs // BLOCK, outputs), np.uint8)

    def pack(index: int, bits: Array) -> Array:
        block_codes[index], factors, scale = _nvfp4_scales(bits)
        for rows in _strips(bits):
            strip = _e2m1_codes(bits[rows], factors[_every(BLOCK, rows)])
            codes[index, :, _every(2, rows)] = (strip[0::2] | strip[1::2] * 16).T
        return scale

    scales = _each(pack, matrices)
    return Nvfp4(
        to_torch(codes), to_torch(block_codes).mT, to_torch(np.reshape(scales, (-1, 1, 1)))
    )


def round_fp8(matrices: Tensor) -> Tensor:
    """`pack_fp8(matrices).values()`, in bfloat16."""
    rounded = np.empty(matrices.mT.shape, np.uint16)

    def look_up(index: int, bits: Array) -> None:
        table, scale = _fp8_table(bits)
        values = _narrow(table.astype(np.float32) * scale)
        for rows in _strips(bits):
            rounded[index, rows] = values.take(bits[rows])

    _each(look_up, matrices)
    return to_torch(rounded.view(ml_dtypes.bfloat16)).mT


def round_nvfp4(matrices: Tensor) -> Tensor:
    """`pack_nvfp4(matrices).values()`, in bfloat16."""
    rounded = np.empty(matrices.mT.shape, np.uint16)
    block_scales = np.arange(128, dtype=np.uint8).view(E4M3.dtype).astype(np.float32)
    products = np.outer(block_scales, np.arange(16, dtype=np.uint8).view(E2M1.dtype).astype("f4"))

    def look_up(index: int, bits: Array) -> None:
        block_codes, factors, scale = _nvfp4_scales(bits)
        values = _narrow(products * scale)
        for rows in _strips(bits):
            blocks = _every(BLOCK, rows)
            codes = _in_blocks(_e2m1_codes(bits[rows], factors[blocks]))
            places = codes + 16 * block_codes[blocks, None].astype(np.uint16)
            values.take(places, out=_in_blocks(rounded[index, rows]), mode="clip")

    _each(look_up, matrices)
    return to_torch(rounded.view(ml_dtypes.bfloat16)).mT


def _each[R](function: Callable[[int, Array], R], matrices: Tensor) -> list[R]:
    """Calls it with each matrix's number and bits, (inputs, outputs)."""
    bits = to_numpy(matrices.mT).view(np.uint16)

    def call(index: int) -> R:
        with np.errstate(all="ignore"):  # a weight that is not finite shows in its matrix's scale
            return function(index, bits[index])

    return on_all_cores(call, range(len(bits)))


def _fp8_table(bits: Array) -> tuple[Array, Array]:
    """What each of the 65,536 bfloat16 values becomes in this matrix, and the matrix's scale."""
    scale = _scale(max((bits[rows] & SIGN - 1).max() for rows in _strips(bits)), fp8.LARGEST)
    scaled = _widen(np.arange(1 << 16, dtype=np.uint16)) * (1 / scale)
    return scaled.clip(-fp8.LARGEST, fp8.LARGEST).astype(E4M3.dtype), scale


def _nvfp4_scales(bits: Array) -> tuple[Array, Array, Array]:
    """Each block's E4M3 code and what its values are multiplied by, and the matrix's scale."""
    peaks = np.concatenate([_in_blocks(bits[rows] & SIGN - 1).max(1) for rows in _strips(bits)])
    scale = _scale(peaks.max(), nvfp4.LARGEST)
    wanted = (_widen(peaks) * (1 / 6) / scale).clip(2**-6, fp8.LARGEST).view(np.uint32)
    # All are normal numbers in E4M3: keep 3 bits of the mantissa, ties to even.
    kept = (wanted + 0x7FFFF + (wanted >> 20 & 1)) >> 20
    codes = (kept - ((127 - 7) << 3)).astype(np.uint8)
    return codes, (1 / scale) / (kept << 20).view(np.float32), scale


def _e2m1_codes(bits: Array, factors: Array) -> Array:
    magnitudes = _in_blocks(_widen(bits & SIGN - 1))
    magnitudes *= factors[:, None]
    # Adding 2^22 times the power of two below it rounds a value, and leaves its count of E2M1
    # steps in the lowest bits. A code is that count, plus two for each doubling above 1.
    sums = magnitudes.view(np.uint32)
    shifters = np.maximum(sums & EXPONENT, ONE)
    shifters += 22 << 23
    magnitudes += shifters.view(np.float32)
    sums += np.right_shift(sums, 22, out=shifters)
    codes = sums.astype(np.uint8).reshape(bits.shape) - 2 * (127 + 22) % 256
    return np.asarray(codes | (bits >= SIGN).view(np.uint8) * 8)


def _scale(peak: Any, largest: float) -> Array:
    return np.asarray(np.maximum(_widen(np.array(peak)), SMALLEST_PEAK) * (1 / largest))


def _widen(bits: Array) -> Array:
    wide = bits.astype(np.uint32)
    wide <<= 16
    return wide.view(np.float32)


def _narrow(values: Array) -> Array:
    return values.astype(ml_dtypes.bfloat16).view(np.uint16)


def _strips(bits: Array) -> list[slice]:
    return [slice(start, start + STRIP) for start in range(0, len(bits), STRIP)]


def _every(count: int, rows: slice) -> slice:
    """The same strip, in an array with one row for `count` inputs."""
    return slice(rows.start // count, rows.stop // count)


def _in_blocks(strip: Array) -> Array:
    return strip.reshape(-1, BLOCK, strip.shape[-1])
