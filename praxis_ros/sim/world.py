"""What every simulated cell has: a MuJoCo model, its cameras, and its shipped settings."""

from typing import Any

import mujoco
import numpy as np

from praxis_ros.errors import PraxisError
from praxis_ros.inputs import Frame, Values
from praxis_ros.inputs.transforms import to_transform
from praxis_ros.settings import load_settings
from praxis_ros.settings.shipped import shipped_config
from praxis_ros.sim.render import Renderer
from praxis_ros.sim.robots import Robot

SENSOR_NOISE = 3  # at most, in levels of 255


class World:
    def __init__(self, robot: Robot, xml: str, camera_size: tuple[int, int]) -> None:
        self.robot, self.camera_size = robot, camera_size
        self.settings = load_settings(shipped_config(robot.config))
        self._model = mujoco.MjModel.from_xml_string(xml)
        self._data = mujoco.MjData(self._model)
        self._renderer = Renderer(self._model, self._data)
        self._random, values = np.random.default_rng(0), 2 * camera_size[0] * camera_size[1] * 3
        self._noise = self._random.integers(0, 2 * SENSOR_NOISE + 1, values, np.uint8)

    def camera_frame(self, view: str) -> Frame:
        """A camera's frame. With its noise, no two are the same, as on a real sensor."""
        frame = self.draw(view, self.camera_size)
        start = self._random.integers(frame.size)
        np.clip(frame, SENSOR_NOISE, 255 - SENSOR_NOISE, out=frame)
        frame += self._noise[start : start + frame.size].reshape(frame.shape)
        frame -= SENSOR_NOISE
        return frame

    def draw(self, view: str, size: tuple[int, int]) -> Frame:
        return self._renderer.draw(view, size)

    def _update_kinematics(self) -> None:
        for stage in (mujoco.mj_kinematics, mujoco.mj_comPos, mujoco.mj_camlight):
            stage(self._model, self._data)


def read_pose(message: Any, frame: str) -> Values:
    """A `PoseStamped` for a Cartesian controller, as a transform."""
    target = to_transform(message.pose.position, message.pose.orientation, "it")
    if message.header.frame_id not in ("", frame):
        raise PraxisError(f"it is in {message.header.frame_id}, and not in {frame}")
    if not np.abs(target).max() < 100:
        raise PraxisError("it is not finite, or not in metres")
    return target
