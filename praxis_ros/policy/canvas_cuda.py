"""`Canvas.compose` on the GPU: the same sums in the same order, so the same bytes."""

from collections import deque
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import cv2
import numpy as np

from praxis_ros.bundle.gpu import import_cupy
from praxis_ros.bundle.interpreter import Array
from praxis_ros.bundle.manifest import PolicySettings
from praxis_ros.policy.canvas import Canvas
from praxis_ros.policy.resize import Image

THREADS = 128
UPLOADS_IN_FLIGHT = 4

# One thread for each output value. The frame arrives as BGR.
RESIZE_SOURCE = r"""
__device__ float add_tap(int tap, float total, float value, float weight, bool fused) {
    if (tap == 0) return __fmul_rn(value, weight);
    return fused ? __fmaf_rn(value, weight, total) : __fadd_rn(total, __fmul_rn(value, weight));
}

extern "C" __global__ void resize(
    const unsigned char* frame, int frame_width,
    const int* rows, const float* row_weights, const bool* row_fused, int row_taps,
    const int* columns, const float* column_weights, const bool* column_fused, int column_taps,
    unsigned char* canvas, int canvas_width, int left, int tile_width
) {
    int value = blockIdx.x * blockDim.x + threadIdx.x, y = blockIdx.y;
    int x = value / 3, colour = value % 3;
    if (x >= tile_width) return;
    float total = 0;
    for (int i = 0; i < row_taps; i++) {
        int r = y * row_taps + i;
        const unsigned char* line = frame + (size_t)rows[r] * frame_width * 3 + 2 - colour;
        float across = 0;
        for (int j = 0; j < column_taps; j++) {
            int c = x * column_taps + j;
            across = add_tap(j, across, line[columns[c] * 3], column_weights[c], column_fused[c]);
        }
        total = add_tap(i, total, across, row_weights[r], row_fused[r]);
    }
    canvas[(y * canvas_width + left) * 3 + value] = fminf(fmaxf(rintf(total), 0), 255);
}
"""


class _Uploader:
    """Takes frames of one size to the GPU through page-locked buffers, without waiting for it."""

    def __init__(self, cupy: Any, canvas: Canvas, shape: tuple[int, ...]) -> None:
        plan = canvas.tile_plans([shape])[0]
        self.frame = cupy.empty(shape, np.uint8)
        self.taps: list[Any] = []
        for axis in (plan.rows, plan.columns):
            tables = (axis.indices, axis.weights, axis.fused)
            self.taps += [cupy.asarray(np.ascontiguousarray(table)) for table in tables]
            self.taps.append(np.int32(axis.indices.shape[1]))
        size = self.frame.nbytes
        self._slots = deque(
            (
                np.frombuffer(cupy.cuda.alloc_pinned_memory(size), np.uint8, size).reshape(shape),
                cupy.cuda.Event(disable_timing=True),
            )
            for _ in range(UPLOADS_IN_FLIGHT)
        )

    def upload(self, frame: Image) -> None:
        self._slots.rotate()
        staged, copied = self._slots[0]
        copied.synchronize()
        # OpenCV spreads a colour conversion over all cores, which beats a plain copy on one.
        cv2.cvtColor(frame, cv2.COLOR_RGB2BGR, dst=staged)
        self.frame.data.copy_from_host_async(staged.ctypes.data, staged.nbytes)
        copied.record()


class CudaCanvas:
    def __init__(self, settings: PolicySettings) -> None:
        cupy, canvas = import_cupy(), Canvas(settings)
        self._cupy, self._canvas = cupy, canvas
        self._height, self._tile_width = settings.tile_height, settings.tile_width
        self._resize = cupy.RawKernel(RESIZE_SOURCE, "resize")
        self._uploader = lru_cache(maxsize=8)(lambda shape: _Uploader(cupy, canvas, shape))

    def compose(self, frames: Sequence[Image]) -> Array:
        self._canvas.check_frames(frames)
        width = len(frames) * self._tile_width
        canvas = self._cupy.empty((self._height, width, 3), np.uint8)
        grid = (-(-3 * self._tile_width // THREADS), self._height)
        for view, frame in enumerate(frames):
            uploader = self._uploader(frame.shape)
            uploader.upload(frame)
            place = map(np.int32, (width, view * self._tile_width, self._tile_width))
            source = (uploader.frame, np.int32(frame.shape[1]))
            self._resize(grid, (THREADS,), (*source, *uploader.taps, canvas, *place))
        return canvas
