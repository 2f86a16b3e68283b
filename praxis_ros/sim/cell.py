"""The cell's physics, the arm's controller, and the test of success."""

from typing import Any

import mujoco
import numpy as np

from praxis_ros.inputs import Values
from praxis_ros.rigs import kinematics, pose
from praxis_ros.sim.model import FINGER_JOINTS, FINGER_OPEN, TIMESTEP, cell_xml
from praxis_ros.sim.robots import ARMS
from praxis_ros.sim.scene import COLOURS, CUBE_SIDE, make_scene
from praxis_ros.sim.trajectory_controller import TrajectoryController
from praxis_ros.sim.world import World, read_pose

CONTROL_HZ = 60  # of the Cartesian controller
TRAJECTORY_HZ = 150  # as xarm_ros2 runs it; a UR5e has 500
CAMERA_SIZE = (180, 320)  # height, width

# A cube is picked up once it has been this far above the table, between the fingers, this long.
LIFT_HEIGHT = 0.08  # m
LIFT_SECONDS = 0.5

POSTURE_GAIN = 0.3
DAMPING = 0.03  # of the least squares; it keeps steps finite near a singularity
LEAD_SECONDS = 0.19  # a servo's set point leads its joint by at most this long at full speed
FLANGE_TO_FINGERTIPS = pose.pose_to_transform((0, 0, 0.1034, 0, 0, -np.pi / 4))


class Cell(World):
    """`command` the arm, set `finger_target`, and `advance` the time."""

    def __init__(self, seed: int = 0, arm: str = "franka") -> None:
        self.robot = robot = ARMS[arm]
        super().__init__(robot, cell_xml(robot), CAMERA_SIZE)
        self.joint_names = [*robot.names, *FINGER_JOINTS]
        self._arm, self._joints = slice(len(robot.names)), slice(len(self.joint_names))
        self._limits = kinematics.RobotModel(robot.joints, arm).limits(robot.names)
        self._flange = self._data.site("flange")
        self._cubes = [self._model.body(colour).id for colour in COLOURS]
        self._fingers = {self._model.body(f"finger{number}").id for number in (1, 2)}
        self.reset(seed)

    def reset(self, seed: int) -> None:
        mujoco.mj_resetData(self._model, self._data)
        self._random = np.random.default_rng([seed, 1])
        self.lay_out(seed)
        *position, yaw = self.scene.start
        fingertips = pose.pose_to_transform((*position, np.pi, 0, yaw))
        self.place(fingertips @ np.linalg.inv(FLANGE_TO_FINGERTIPS))
        self._time_left_over = 0.0  # s, less than a step, for the next `advance`

    def lay_out(self, seed: int) -> None:
        """Put the cubes where that scene has them. The arm stays."""
        self.scene, first = make_scene(seed), self._joints.stop
        self._data.qvel[first:] = 0
        self._data.qpos[first:] = np.ravel(
            [
                (x, y, CUBE_SIDE / 2, np.cos(yaw / 2), 0, 0, np.sin(yaw / 2))
                for x, y, yaw in self.scene.cubes
            ]
        )
        self._lifted: tuple[int | None, float] = (None, 0.0)  # which cube, and since when
        self._update_kinematics()

    def place(self, flange: Values) -> None:
        """Put the arm at that pose, or as near as it reaches, with the fingers open."""
        self.target, self.finger_target = flange, FINGER_OPEN  # the second in m
        positions = self._data.qpos
        positions[self._joints] = (*self.robot.posture, FINGER_OPEN, FINGER_OPEN)
        for _ in range(20):
            positions[self._arm] = self._set_point()
        self._update_kinematics()
        start = positions[self._arm].copy()
        self.trajectories = TrajectoryController(self.robot.names, start, 1 / TRAJECTORY_HZ)

    def command(self, message: Any, now: float) -> None:
        """A stiff arm takes a trajectory, and the soft Franka a pose as its `target`."""
        if self.robot.is_stiff:
            self.trajectories.receive(message, now)
        else:
            self.target = read_pose(message, self.robot.joints[0].parent)

    def advance(self, seconds: float) -> None:
        data, arm, is_stiff = self._data, self._arm, self.robot.is_stiff
        hz = TRAJECTORY_HZ if is_stiff else CONTROL_HZ
        steps = round((self._time_left_over + seconds) * hz)
        self._time_left_over += seconds - steps / hz
        data.ctrl[arm.stop] = min(max(self.finger_target, 0.0), FINGER_OPEN)
        for _ in range(steps):
            data.ctrl[arm] = (
                self.trajectories.update(data.time, data.qpos[arm], data.qvel[arm])
                if is_stiff
                else self._set_point()
            )
            mujoco.mj_step(self._model, data, round(1 / (hz * TIMESTEP)))
        self._update_kinematics()
        if (lifted := self._lifted_cube()) != self._lifted[0]:
            self._lifted = (lifted, data.time)

    @property
    def picked(self) -> int | None:
        """The colour of the cube that is picked up now."""
        colour, since = self._lifted
        return colour if self._data.time - since >= LIFT_SECONDS else None

    def joints(self) -> tuple[Values, Values]:
        """Positions and velocities of the arm's joints and the fingers."""
        return self._data.qpos[self._joints].copy(), self._data.qvel[self._joints].copy()

    def flange(self) -> Values:
        transform = np.eye(4)
        transform[:3, :3], transform[:3, 3] = self._flange.xmat.reshape(3, 3), self._flange.xpos
        return transform

    def cubes(self) -> tuple[Values, Values]:
        """Each cube's centre (3, 3) and rotation (3, 3, 3)."""
        return self._data.xpos[self._cubes], self._data.xmat[self._cubes].reshape(-1, 3, 3)

    def snapshot(self) -> Values:
        """The positions, which are all that `draw` depends on."""
        return np.array(self._data.qpos)

    def restore(self, snapshot: Values) -> None:
        self._data.qpos[:] = snapshot
        self._update_kinematics()

    def _set_point(self) -> Values:
        """The servos' next set points, by damped least-squares inverse kinematics."""
        self._update_kinematics()
        joints, flange = self._data.qpos[self._arm], self.flange()
        turn, quaternion = np.empty(3), np.empty(4)
        mujoco.mju_mat2Quat(quaternion, (self.target[:3, :3] @ flange[:3, :3].T).ravel())
        mujoco.mju_quat2Vel(turn, quaternion, 1.0)
        error = np.concatenate([self.target[:3, 3] - flange[:3, 3], turn])
        full_jacobian = np.empty((6, self._model.nv))
        mujoco.mj_jacSite(
            self._model, self._data, full_jacobian[:3], full_jacobian[3:], self._flange.id
        )
        jacobian = full_jacobian[:, self._arm]
        drift = POSTURE_GAIN * (self.robot.posture - joints)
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
