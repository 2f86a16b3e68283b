"""Joint positions for a path of flange poses, by damped least squares. All in `base_frame`."""

import functools
from typing import NamedTuple

import numpy as np

from praxis_ros.rigs import kinematics, pose
from praxis_ros.rigs.pose import Floats
from praxis_ros.settings.declaration import ArmSettings

NUDGE = 1e-6  # rad, for the Jacobian by differences
METRES_A_RADIAN = 0.3  # weighs rotation against position
DAMPING = 2e-3**2 * np.eye(6)  # m²; it keeps steps finite at a singularity
MAX_ITERATIONS, MAX_STEP = 8, 0.3  # the second in rad
SOLVED, MISSED = 2e-5, 2e-3  # m
LIMIT_MARGIN = 0.01  # rad; solutions stay this far inside a joint's limits
POSTURE_GAIN, MAX_POSTURE_STEP = 0.03, 0.01  # for each pose; the second in rad


class JointPath(NamedTuple):
    """One entry for each pose."""

    joints: Floats  # (poses, joints), rad
    jacobians: Floats  # (poses, 6, joints): position, then rotation times `METRES_A_RADIAN`
    misses: Floats  # how far the flange stays from the pose, m

    def singular_values(self) -> Floats:
        """The least that the flange moves for a radian of joint motion, m."""
        return np.asarray(np.linalg.svd(self.jacobians, compute_uv=False)[:, -1])


@functools.lru_cache(maxsize=8)
def _model(urdf: str) -> kinematics.RobotModel:
    return kinematics.parse_urdf(urdf)


class ArmModel:
    def __init__(self, arm: ArmSettings, urdf: str) -> None:
        self._robot = model = _model(urdf)
        self._chain = model.chain(arm.base_frame, arm.tool_frame)
        self._to_flange = np.linalg.inv(pose.pose_to_transform(arm.pose.offset))
        self.lower, self.upper, self.velocity = model.limits(arm.joints)
        self._nudges = np.vstack([np.zeros(len(arm.joints)), NUDGE * np.eye(len(arm.joints))])

    def flange(self, joints: Floats) -> Floats:
        return self._chain.transform(joints) @ self._to_flange

    def joint_origins(self, joints: Floats) -> Floats:
        """(joints + 2, 3): the base, each joint and the flange."""
        base, names = self._chain.base_frame, self._chain.joint_names
        chains = (self._robot.chain(base, self._robot.joints[name].child) for name in names)
        origins = (chain.transform(joints[: len(chain.joint_names)]) for chain in chains)
        return np.array([np.eye(4), *origins, self.flange(joints)])[:, :3, 3]

    def linearize(self, joints: Floats) -> tuple[Floats, Floats]:
        """The flange's transform (..., 4, 4) and Jacobian (..., 6, joints)."""
        transforms = self.flange(joints[..., None, :] + self._nudges)
        here = transforms[..., :1, :, :]
        moves = _displacement(here, transforms[..., 1:, :, :]) / NUDGE
        return here[..., 0, :, :], moves.swapaxes(-1, -2)

    def solve(self, targets: Floats, start: Floats, posture: Floats, bounds: Floats) -> JointPath:
        """Each solution begins at the one before, so the path stays on one branch.

        Joints beyond six drift towards `posture`. `bounds` (2, joints) are never crossed.
        """
        joints, found = start, []
        for target in targets:  # one step each; the further steps take all poses at once
            drift = np.clip(POSTURE_GAIN * (posture - joints), -MAX_POSTURE_STEP, MAX_POSTURE_STEP)
            flange, jacobian = self.linearize(joints)
            error = _displacement(flange, target)
            found.append(
                joints := _step(joints, jacobian, error, drift * (len(joints) > 6), bounds)
            )
        solved = np.array(found)
        for remaining in reversed(range(MAX_ITERATIONS)):
            flanges, jacobians = self.linearize(solved)
            errors = _displacement(flanges, targets)
            if not remaining or np.square(errors).sum(axis=1).max() < SOLVED**2:
                break
            solved = _step(solved, jacobians, errors, 0 * solved, bounds)
        distances = np.linalg.norm(flanges[:, :3, 3] - targets[:, :3, 3], axis=1)
        angles = pose.angle_between(flanges[:, :3, :3], targets[:, :3, :3])
        return JointPath(solved, jacobians, np.hypot(distances, METRES_A_RADIAN * angles))


def _step(joints: Floats, jacobian: Floats, error: Floats, drift: Floats, bounds: Floats) -> Floats:
    step = _least_squares(jacobian, error, drift)
    is_free = (joints + step >= bounds[0]) & (joints + step <= bounds[1])
    if not is_free.all():  # the other joints may still reach the pose
        others = _least_squares(jacobian * is_free[..., None, :], error, drift * is_free)
        step = np.where(is_free, others, step)
    step /= np.maximum(1.0, np.abs(step).max(axis=-1, keepdims=True) / MAX_STEP)
    return np.asarray(np.clip(joints + step, *bounds))


def _least_squares(jacobian: Floats, error: Floats, drift: Floats) -> Floats:
    transposed, rest = jacobian.swapaxes(-1, -2), error[..., None] - jacobian @ drift[..., None]
    return drift + (transposed @ np.linalg.solve(jacobian @ transposed + DAMPING, rest))[..., 0]


def _displacement(start: Floats, end: Floats) -> Floats:
    """(..., 6) between two transforms. The rotation is the axis times the angle's sine."""
    turn = end[..., :3, :3] @ start[..., :3, :3].swapaxes(-1, -2)
    skew = turn[..., (2, 0, 1), (1, 2, 0)] - turn[..., (1, 2, 0), (2, 0, 1)]
    return np.concatenate([end[..., :3, 3] - start[..., :3, 3], METRES_A_RADIAN / 2 * skew], -1)
