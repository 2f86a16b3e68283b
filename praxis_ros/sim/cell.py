"""The cell's physics, the arm's controller, and the test of success."""

import mujoco
import numpy as np

from praxis_ros.inputs import Frame, Values
from praxis_ros.rigs import kinematics, pose
from praxis_ros.sim.model import ARM_JOINTS, FINGER_JOINTS, FINGER_OPEN, TIMESTEP, cell_xml
from praxis_ros.sim.render import Renderer
from praxis_ros.sim.scene import COLOURS, CUBE_SIDE, make_scene

CONTROL_HZ = 60
CAMERA_SIZE = (180, 320)  # height, width
SENSOR_NOISE = 3  # at most, in levels of 255

# A cube is picked up once it has been this far above the table, between the fingers, this long.
LIFT_HEIGHT = 0.08  # m
LIFT_SECONDS = 0.5

POSTURE = np.array([0.0, -0.1, 0.0, -2.2, 0.0, 2.1, np.pi / 4])  # rad; the null-space target
POSTURE_GAIN = 0.1
DAMPING = 0.03  # of the least squares; it keeps steps finite near a singularity
LEAD_SECONDS = 0.06  # a servo's set point leads its joint by at most this long at full speed
FLANGE_TO_FINGERTIPS = pose.pose_to_transform((0, 0, 0.1034, 0, 0, -np.pi / 4))

_ARM, _FINGER = slice(0, len(ARM_JOINTS)), len(ARM_JOINTS)
_JOINTS = slice(0, len(ARM_JOINTS) + len(FINGER_JOINTS))


class Cell:
    """Set `target` and `finger_target` as a controller's topics would, and `advance` the time."""

    def __init__(self, seed: int = 0) -> None:
        self._model = mujoco.MjModel.from_xml_string(cell_xml())
        self._data = mujoco.MjData(self._model)
        self._renderer = Renderer(self._model, self._data)
        self._limits = kinematics.builtin("fr3").limits(ARM_JOINTS)
        self._flange = self._data.site("flange")
        self._cubes = [self._model.body(colour).id for colour in COLOURS]
        self._fingers = {self._model.body(f"finger{number}").id for number in (1, 2)}
        values = 2 * CAMERA_SIZE[0] * CAMERA_SIZE[1] * 3
        self._noise = np.random.default_rng(0).integers(0, 2 * SENSOR_NOISE + 1, values, np.uint8)
        self.reset(seed)

    def reset(self, seed: int) -> None:
        self.scene, self._random = make_scene(seed), np.random.default_rng([seed, 1])
        data = self._data
        mujoco.mj_resetData(self._model, data)
        data.qpos[_JOINTS] = (*POSTURE, FINGER_OPEN, FINGER_OPEN)
        data.qpos[_JOINTS.stop :] = np.ravel(
            [
                (x, y, CUBE_SIDE / 2, np.cos(yaw / 2), 0, 0, np.sin(yaw / 2))
                for x, y, yaw in self.scene.cubes
            ]
        )
        *position, yaw = self.scene.start
        fingertips = pose.pose_to_transform((*position, np.pi, 0, yaw))
        self.target: Values = fingertips @ np.linalg.inv(FLANGE_TO_FINGERTIPS)  # of the flange
        self.finger_target = FINGER_OPEN  # m
        for _ in range(20):
            self._update_kinematics()
            data.qpos[_ARM] = self._set_point()
        self._update_kinematics()
        self._time_left_over = 0.0  # s, less than a step, for the next `advance`
        self._lifted: tuple[int | None, float] = (None, 0.0)  # which cube, and since when

    def advance(self, seconds: float) -> None:
        steps = round((self._time_left_over + seconds) * CONTROL_HZ)
        self._time_left_over += seconds - steps / CONTROL_HZ
        for _ in range(steps):
            self._data.ctrl[_ARM] = self._set_point()
            self._data.ctrl[_FINGER] = min(max(self.finger_target, 0.0), FINGER_OPEN)
            mujoco.mj_step(self._model, self._data, round(1 / (CONTROL_HZ * TIMESTEP)))
            self._update_kinematics()
            if (lifted := self._lifted_cube()) != self._lifted[0]:
                self._lifted = (lifted, self._data.time)

    @property
    def picked(self) -> int | None:
        """The colour of the cube that is picked up now."""
        colour, since = self._lifted
        return colour if self._data.time - since >= LIFT_SECONDS else None

    def joints(self) -> tuple[Values, Values]:
        """Positions and velocities of the arm's joints and the fingers."""
        return self._data.qpos[_JOINTS].copy(), self._data.qvel[_JOINTS].copy()

    def flange(self) -> Values:
        transform = np.eye(4)
        transform[:3, :3], transform[:3, 3] = self._flange.xmat.reshape(3, 3), self._flange.xpos
        return transform

    def cubes(self) -> tuple[Values, Values]:
        """Each cube's centre (3, 3) and rotation (3, 3, 3)."""
        return self._data.xpos[self._cubes], self._data.xmat[self._cubes].reshape(-1, 3, 3)

    def camera_frame(self, view: str) -> Frame:
        """A camera's frame. With its noise, no two are the same, as on a real sensor."""
        frame = self.draw(view, CAMERA_SIZE)
        start = self._random.integers(frame.size)
        np.clip(frame, SENSOR_NOISE, 255 - SENSOR_NOISE, out=frame)
        frame += self._noise[start : start + frame.size].reshape(frame.shape)
        frame -= SENSOR_NOISE
        return frame

    def draw(self, view: str, size: tuple[int, int]) -> Frame:
        return self._renderer.draw(view, size)

    def snapshot(self) -> Values:
        """The positions, which are all that `draw` depends on."""
        return np.array(self._data.qpos)

    def restore(self, snapshot: Values) -> None:
        self._data.qpos[:] = snapshot
        self._update_kinematics()

    def _update_kinematics(self) -> None:
        for stage in (mujoco.mj_kinematics, mujoco.mj_comPos, mujoco.mj_camlight):
            stage(self._model, self._data)

    def _set_point(self) -> Values:
        """The servos' next set points, by damped least-squares inverse kinematics."""
        joints, flange = self._data.qpos[_ARM], self.flange()
        turn, quaternion = np.empty(3), np.empty(4)
        mujoco.mju_mat2Quat(quaternion, (self.target[:3, :3] @ flange[:3, :3].T).ravel())
        mujoco.mju_quat2Vel(turn, quaternion, 1.0)
        error = np.concatenate([self.target[:3, 3] - flange[:3, 3], turn])
        full_jacobian = np.empty((6, self._model.nv))
        mujoco.mj_jacSite(
            self._model, self._data, full_jacobian[:3], full_jacobian[3:], self._flange.id
        )
        jacobian, drift = full_jacobian[:, _ARM], POSTURE_GAIN * (POSTURE - joints)
        inverse = np.linalg.inv(jacobian @ jacobian.T + DAMPING**2 * np.eye(6))
        # A second iteration removes the flange motion that damping leaves in the posture term.
        step = drift + jacobian.T @ inverse @ (error - jacobian @ drift)
        step += jacobian.T @ inverse @ (error - jacobian @ step)
        step /= max(1.0, np.abs(step / (self._limits.velocity * LEAD_SECONDS)).max())
        return np.asarray(np.clip(joints + step, self._limits.lower, self._limits.upper))

    def _lifted_cube(self) -> int | None:
        for colour, cube in enumerate(self._cubes):
            if self._data.xpos[cube, 2] >= CUBE_SIDE / 2 + LIFT_HEIGHT:
                pairs = self._model.geom_bodyid[self._data.contact.geom]
                if self._fingers <= set(pairs[(pairs == cube).any(axis=1)].flat):
                    return colour
        return None
