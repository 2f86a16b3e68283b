"""`Canvas.compose` on the GPU: the same sums in the same order, so the same bytes."""

from collections import deque
from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np

from praxis_ros.bundle.manifest import PolicySettings
from praxis_ros.policy.canvas import Canvas, Size
from praxis_ros.policy.resize import AxisPlan, Image, TilePlan
from praxis_ros.runtime.gpu import import_cupy
from praxis_ros.runtime.protocol import Array

type Shapes = tuple[tuple[int, ...], ...]  # of a tick's frames

THREADS = 128
UPLOADS_IN_FLIGHT = 4  # ticks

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


class _UploadSlot:
    """Takes one tick's frames to a canvas, through page-locked memory and one CUDA graph.

    Each slot has a stream of its own, so one tick's upload overlaps another's resizing.
    """

    def __init__(
        self, cupy: Any, resize: Any, shapes: Shapes, plans: Sequence[TilePlan], tile: Size
    ) -> None:
        cuda, (height, tile_width) = cupy.cuda, tile
        self._cuda, self._stream = cuda, cuda.Stream(non_blocking=True)
        self._drawn, self._free = (cuda.Event(disable_timing=True) for _ in range(2))
        self._canvas = cupy.empty((height, len(shapes) * tile_width, 3), np.uint8)
        # The graph holds bare addresses, so the slot must keep these arrays alive.
        self._frames = [cupy.empty(shape, np.uint8) for shape in shapes]
        self._taps = [[*_taps(cupy, plan.rows), *_taps(cupy, plan.columns)] for plan in plans]
        self._staged = [
            np.frombuffer(cuda.alloc_pinned_memory(x.size), np.uint8, x.size).reshape(x.shape)
            for x in self._frames
        ]
        self._free.record()  # after the tables have arrived
        grid, runtime = (-(-3 * tile_width // THREADS), height), cuda.runtime
        with self._stream:
            self._stream.begin_capture()
            for view, (frame, staged) in enumerate(zip(self._frames, self._staged, strict=True)):
                copy = (frame.data.ptr, staged.ctypes.data, staged.nbytes)
                runtime.memcpyAsync(*copy, runtime.memcpyHostToDevice, self._stream.ptr)
                source = (frame, np.int32(frame.shape[1]), *self._taps[view])
                place = map(np.int32, (self._canvas.shape[1], view * tile_width, tile_width))
                resize(grid, (THREADS,), (*source, self._canvas, *place))
            self._graph = self._stream.end_capture()

    def compose(self, frames: Sequence[Image]) -> Array:
        self._free.synchronize()
        for frame, staged in zip(frames, self._staged, strict=True):
            # OpenCV spreads a colour conversion over all cores, which beats a plain copy on one.
            cv2.cvtColor(frame, cv2.COLOR_RGB2BGR, dst=staged)
        self._graph.launch(self._stream)
        self._drawn.record(self._stream)
        self._cuda.get_current_stream().wait_event(self._drawn)
        canvas = self._canvas.copy()
        self._free.record()
        return canvas


def _taps(cupy: Any, axis: AxisPlan) -> list[Any]:
    tables = (axis.indices, axis.weights, axis.fused)
    return [*(cupy.asarray(np.ascontiguousarray(x)) for x in tables), np.int32(tables[0].shape[1])]


class CudaCanvas:
    def __init__(self, settings: PolicySettings) -> None:
        self._cupy, self._canvas = import_cupy(), Canvas(settings)
        self._tile = (settings.tile_height, settings.tile_width)
        self._resize = self._cupy.RawKernel(RESIZE_SOURCE, "resize")
        self._resize.compile()
        self._shapes: Shapes = ()
        self._slots: deque[_UploadSlot] = deque()

    def compose(self, frames: Sequence[Image]) -> Array:
        self._canvas.check_frames(frames)
        shapes = tuple(frame.shape for frame in frames)
        if shapes != self._shapes:
            self._cupy.cuda.get_current_stream().synchronize()  # the old slots are done
            parts = (self._cupy, self._resize, shapes, self._canvas.tile_plans(shapes), self._tile)
            self._slots = deque(_UploadSlot(*parts) for _ in range(UPLOADS_IN_FLIGHT))
            self._shapes = shapes
        self._slots.rotate()
        return self._slots[0].compose(frames)
