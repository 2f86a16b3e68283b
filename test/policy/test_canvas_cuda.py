"""The GPU's canvas has the bytes of the CPU's."""

import numpy as np
import pytest
from support.manifests import policy_settings

from praxis_ros.policy.canvas import Canvas
from praxis_ros.policy.canvas_cuda import CudaCanvas

cupy = pytest.importorskip("cupy", reason="no CuPy, so no GPU")


@pytest.mark.parametrize("rig", ["droid", "yam"])
def test_every_tick_keeps_its_own_frames_while_the_gpu_lags(rig):
    settings, random = policy_settings(rig), np.random.default_rng(0)
    ours, plain, ballast = CudaCanvas(settings), Canvas(settings), cupy.zeros(1 << 27)
    canvases, ticks = [], []
    for sizes in ([(720, 1280)] * 3, [(480, 640), (224, 416), (360, 640)]):
        frames = [np.empty((*size, 3), np.uint8) for size in sizes[: len(settings.views)]]
        fills = [[random.integers(0, 256, x.shape, np.uint8) for x in frames] for _ in range(9)]
        for tick in fills:
            for frame, fill in zip(frames, tick, strict=True):
                frame[...] = fill  # a camera driver reuses its buffers
            for _ in range(8):
                ballast += 1
            canvases.append(ours.compose(frames))
        ticks += fills
    for canvas, tick in zip(canvases, ticks, strict=True):
        np.testing.assert_array_equal(canvas.get(), plain.compose(tick))
