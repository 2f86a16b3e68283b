"""A kinematic Franka FR3 that follows pose targets as a soft Cartesian controller would."""

import numpy as np

from praxis_ros.inputs import Values
from praxis_ros.rigs import kinematics, pose

HOME = (0.0, -0.3, 0.0, -2.2, 0.0, 1.9, 0.0)  # rad; the flange points down, 0.47 m out
FINGER_OPEN = 0.04  # m
FINGER_SPEED = 0.1  # m/s
TIME_CONSTANT = 0.08  # s
DAMPING = 0.05
NUDGE = 1e-6  # rad, for the numerical Jacobian


class SimulatedArm:
    def __init__(self) -> None:
        model = kinematics.builtin("fr3")
        self._chain = model.chain("fr3_link0", "fr3_link8")
        self._links = [model.chain("fr3_link0", f"fr3_link{number}") for number in (1, 3, 4, 5, 7)]
        self._lower, self._upper, self._speed = model.limits(self._chain.joint_names)
        self.names = [*self._chain.joint_names, "fr3_finger_joint1"]
        self.joints: Values = np.array(HOME)
        self.finger = self.finger_target = FINGER_OPEN
        self.target: Values = self.flange()

    def flange(self) -> Values:
        return self._chain.transform(self.joints)

    def skeleton(self) -> Values:
        """Points from the base to the flange, (7, 3)."""
        frames = [link.transform(self.joints[: len(link.joint_names)]) for link in self._links]
        return np.array([frame[:3, 3] for frame in (np.eye(4), *frames, self.flange())])

    def advance(self, seconds: float) -> None:
        """One step of damped least squares towards the target."""
        frames = self._chain.transform(self.joints + np.eye(8, 7, -1) * NUDGE)
        jacobian = _motion(frames[0], frames[1:]).T / NUDGE
        wanted = _motion(frames[0], self.target) * min(seconds / TIME_CONSTANT, 1.0)
        step = jacobian.T @ np.linalg.solve(jacobian @ jacobian.T + DAMPING**2 * np.eye(6), wanted)
        step /= max(1.0, float(np.max(np.abs(step) / (self._speed * seconds))))
        self.joints = np.clip(self.joints + step, self._lower, self._upper)
        reach = FINGER_SPEED * seconds
        self.finger += min(max(self.finger_target - self.finger, -reach), reach)


def _motion(start: Values, end: Values) -> Values:
    turn = pose.matrix_to_rotation_vector(end[..., :3, :3] @ start[:3, :3].T)
    return np.concatenate([end[..., :3, 3] - start[:3, 3], turn], axis=-1)
