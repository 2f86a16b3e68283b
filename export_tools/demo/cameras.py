"""Line drawings of the simulated cell, from beside the table and from the wrist."""

import cv2
import numpy as np
from numpy.typing import NDArray

from export_tools.demo.arm import SimulatedArm
from praxis_ros.inputs import Values
from praxis_ros.rigs import pose

# Optical frames (z forward, y down) as x, y, z, roll, pitch, yaw.
EXTERIOR = pose.pose_to_transform((1.1, 0.9, 0.75, -1.95, 0.0, 2.45))  # in the base frame
WRIST = pose.pose_to_transform((0.06, 0.0, 0.0, 0.0, 0.0, np.pi / 2))  # on the flange
NEAR = 0.02  # m
BACKGROUND, GRID, ARM, FINGER, BANANA = (
    (60, 52, 48, 255),
    (120, 150, 175, 255),
    (235, 235, 235, 255),
    (30, 30, 30, 255),
    (40, 215, 245, 255),
)  # BGRA
TICKS = np.linspace(-0.4, 0.4, 9)
TABLE = [[(0.1, y, 0.0), (0.9, y, 0.0)] for y in TICKS] + [
    [(0.5 + x, -0.4, 0.0), (0.5 + x, 0.4, 0.0)] for x in TICKS
]
FRUIT = [(0.52 + 0.04 * np.cos(angle), 0.08 * np.sin(angle), 0.02) for angle in TICKS * 3.5]


class SimulatedCamera:
    def __init__(self, on_wrist: bool, pixels: NDArray[np.uint8]) -> None:
        """`pixels` is the (height, width, 4) BGRA image that `draw` fills."""
        self._on_wrist, self._pixels = on_wrist, pixels
        self._background = np.full_like(pixels, BACKGROUND)
        self._focal = 0.6 * pixels.shape[1]
        self._random = np.random.default_rng(0)

    def draw(self, arm: SimulatedArm) -> None:
        flange = arm.flange()
        self._pixels[...] = self._background
        to_camera = np.linalg.inv(flange @ WRIST if self._on_wrist else EXTERIOR)
        for line in TABLE:
            self._line(to_camera, np.array(line), GRID, 0.002)
        self._line(to_camera, np.array(FRUIT), BANANA, 0.03)
        if not self._on_wrist:
            self._line(to_camera, arm.skeleton(), ARM, 0.07)
        for side in (-1, 1):
            y = side * (arm.finger + 0.008)
            finger = np.array([(0, 0, 0.03), (0, y, 0.06), (0, y, 0.14)])
            self._line(to_camera @ flange, finger, FINGER, 0.012)
        # Sensor noise: without it, a still scene would look like a frozen camera.
        self._pixels[0, :, :3] += self._random.integers(0, 4, (self._pixels.shape[1], 3), np.uint8)

    def _line(
        self, to_camera: Values, points: Values, colour: tuple[int, ...], metres_wide: float
    ) -> None:
        seen = points @ to_camera[:3, :3].T + to_camera[:3, 3]
        if seen[:, 2].min() < NEAR:
            return
        centre = np.array(self._pixels.shape[1::-1]) / 2
        corners = (seen[:, :2] / seen[:, 2:] * self._focal + centre).astype(np.int32)
        thickness = max(1, round(metres_wide * self._focal / seen[:, 2].mean()))
        cv2.polylines(self._pixels, [corners], False, colour, thickness)
