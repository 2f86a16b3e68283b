"""SO-101 and YAM without physics: their joints move towards each command, within their limits."""

from dataclasses import replace
from typing import Any

import numpy as np

from praxis_ros.errors import PraxisError
from praxis_ros.inputs import Values
from praxis_ros.motion.inverse_kinematics import ArmModel
from praxis_ros.rigs import get_rig, kinematics, yam
from praxis_ros.settings.declaration import NO_OFFSET, ArmSettings
from praxis_ros.sim.model import SPECTATOR, robot_xml, urdf
from praxis_ros.sim.robots import RIGS, Robot
from praxis_ros.sim.world import World, read_pose

CAMERA_HEIGHT = 240
# Each arm's y on the table, and its wrist camera in the tool's frame.
SIDES = {"so101": (0.0,), "yam": tuple(y for _, y, _ in yam.BASES.values())}
WRISTS = {"so101": 'pos="-0.05 0 -0.08" xyaxes="0 -1 0 -1 0 0"', "yam": 'pos="0.07 0 -0.03"'}
OVERHEAD = 'pos="0.9 0 0.7" xyaxes="0 1 0 -0.7 0 0.7" fovy="50"'


class KinematicArm:
    def __init__(self, robot: Robot, settings: ArmSettings) -> None:
        self.robot, self._settings, description = robot, settings, urdf(robot)
        self.joint_names = [*robot.names, settings.gripper.joint]
        self._limits = kinematics.parse_urdf(description).limits(self.joint_names)
        at_tool = replace(settings, pose=replace(settings.pose, offset=NO_OFFSET))
        self._model = ArmModel(at_tool, description)
        self._target, self.finger_target = np.array(robot.posture, float), settings.gripper.open
        self._positions = np.append(self._target, self.finger_target)
        self._velocities = 0 * self._positions

    def command(self, message: Any, now: float) -> None:
        """A pose of the tool frame, or a forward controller's positions of every joint."""
        if self._settings.command.type == "pose":
            target, start = read_pose(message, self._settings.base_frame), self._positions[:-1]
            bounds = np.array([self._model.lower, self._model.upper])
            self._target = self._model.solve(target[None], start, start, bounds).joints[0]
        elif len(message.data) == len(self.joint_names) and np.isfinite(message.data).all():
            self._target, self.finger_target = np.array(message.data[:-1]), message.data[-1]
        else:
            raise PraxisError(f"it needs a finite position for each of {self.joint_names}")

    def advance(self, seconds: float) -> None:
        lower, upper, fastest = self._limits
        gap = np.append(self._target, self.finger_target).clip(lower, upper) - self._positions
        self._velocities = (gap / max(seconds, 1e-9)).clip(-fastest, fastest)
        self._positions = self._positions + self._velocities * seconds

    def joints(self) -> tuple[Values, Values]:
        return self._positions, self._velocities


class KinematicCell(World):
    def __init__(self, name: str) -> None:
        robot, rig = RIGS[name], get_rig(name)
        cameras = (f'<camera name="{view}" {WRISTS[name]} fovy="75"/>' for view in rig.views[1:])
        bodies = "".join(
            f'<body pos="0 {y} 0">{robot_xml(robot, camera)}</body>'
            for y, camera in zip(SIDES[name], cameras, strict=True)
        )
        xml = (
            '<mujoco><compiler angle="radian" eulerseq="XYZ"/><worldbody>'
            f'<camera name="{rig.views[0]}" {OVERHEAD}/>{SPECTATOR}{bodies}</worldbody></mujoco>'
        )
        height, width = rig.native_view
        super().__init__(robot, xml, (CAMERA_HEIGHT, CAMERA_HEIGHT * width // height))
        self.arms = [KinematicArm(robot, settings) for settings in self.settings.arms.values()]
        self.advance(0.0)

    def advance(self, seconds: float) -> None:
        for arm in self.arms:
            arm.advance(seconds)
        self._data.qpos = np.concatenate([arm.joints()[0][:-1] for arm in self.arms])
        self._update_kinematics()
