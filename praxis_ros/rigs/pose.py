"""Rotations and poses in float64. Every function takes any number of leading axes.

Angles are radians. `rpy` means R = Rz(yaw) Ry(pitch) Rx(roll), as in URDF. Quaternions are
x y z w, as in ROS. A pose is x y z roll pitch yaw; a transform is its 4x4 matrix.
"""

import numpy as np
from numpy.typing import ArrayLike, NDArray

Floats = NDArray[np.float64]

# Below this cosine of the pitch, roll and yaw turn about the same axis and cannot be told apart.
GIMBAL_LOCK = 1e-6


def wrap_angle(angle: ArrayLike) -> Floats:
    """The same angle within -pi to pi."""
    angle = _floats(angle)
    return _floats(angle - 2 * np.pi * np.rint(angle / (2 * np.pi)))


def rpy_to_matrix(rpy: ArrayLike) -> Floats:
    rpy = _floats(rpy)
    (sr, sp, sy), (cr, cp, cy) = _split(np.sin(rpy)), _split(np.cos(rpy))
    return _matrix(
        [cy * cp, cy * sp * sr - sy * cr, cy * sp * cr + sy * sr],
        [sy * cp, sy * sp * sr + cy * cr, sy * sp * cr - cy * sr],
        [-sp, cp * sr, cp * cr],
    )


def matrix_to_rpy(matrix: ArrayLike) -> Floats:
    """Pitch is within a right angle. In gimbal lock, roll is 0 and yaw takes the whole turn."""
    m = _floats(matrix)
    cos_pitch = np.hypot(m[..., 0, 0], m[..., 1, 0])
    locked = cos_pitch <= GIMBAL_LOCK
    roll = np.where(locked, 0.0, np.arctan2(m[..., 2, 1], m[..., 2, 2]))
    pitch = np.arctan2(-m[..., 2, 0], cos_pitch)
    yaw = np.where(
        locked, np.arctan2(-m[..., 0, 1], m[..., 1, 1]), np.arctan2(m[..., 1, 0], m[..., 0, 0])
    )
    return _join(roll, pitch, yaw)


def quaternion_to_matrix(quaternion: ArrayLike) -> Floats:
    """The quaternion need not have unit length. A zero one gives NaN."""
    x, y, z, w = _split(_floats(quaternion))
    with np.errstate(divide="ignore", invalid="ignore"):
        s = 2 / (x * x + y * y + z * z + w * w)
        return _matrix(
            [1 - s * (y * y + z * z), s * (x * y - z * w), s * (x * z + y * w)],
            [s * (x * y + z * w), 1 - s * (x * x + z * z), s * (y * z - x * w)],
            [s * (x * z - y * w), s * (y * z + x * w), 1 - s * (x * x + y * y)],
        )


def matrix_to_quaternion(matrix: ArrayLike) -> Floats:
    """The unit quaternion whose w is not negative."""
    m = _floats(matrix)
    m00, m01, m02, m10, m11, m12, m20, m21, m22 = _split(m.reshape(*m.shape[:-2], 9))
    # Row i is the quaternion times four of its component i. The longest row is the most exact.
    multiples = _matrix(
        [1 + m00 - m11 - m22, m01 + m10, m02 + m20, m21 - m12],
        [m01 + m10, 1 - m00 + m11 - m22, m12 + m21, m02 - m20],
        [m02 + m20, m12 + m21, 1 - m00 - m11 + m22, m10 - m01],
        [m21 - m12, m02 - m20, m10 - m01, 1 + m00 + m11 + m22],
    ).reshape(-1, 4, 4)
    longest = multiples.diagonal(axis1=1, axis2=2).argmax(axis=1)
    quaternion = multiples[np.arange(len(longest)), longest].reshape(*m.shape[:-2], 4)
    return _floats(quaternion / np.copysign(_length(quaternion), quaternion[..., 3:]))


def rotation_vector_to_matrix(vector: ArrayLike) -> Floats:
    """A rotation vector is the axis times the angle."""
    vector = _floats(vector)
    half_angle = _length(vector) / 2
    axis_part = vector / 2 * np.sinc(half_angle / np.pi)
    return quaternion_to_matrix(np.concatenate([axis_part, np.cos(half_angle)], axis=-1))


def matrix_to_rotation_vector(matrix: ArrayLike) -> Floats:
    """The shortest rotation vector: its length is at most pi."""
    quaternion = matrix_to_quaternion(matrix)
    half_angle = np.arctan2(_length(quaternion[..., :3]), quaternion[..., 3:])
    return _floats(2 * quaternion[..., :3] / np.sinc(half_angle / np.pi))


def angle_between(matrix_a: ArrayLike, matrix_b: ArrayLike) -> Floats:
    """The angle of the shortest turn from one rotation to the other."""
    a, b = _floats(matrix_a), _floats(matrix_b)
    # |A - B|^2 = 8 sin^2(angle / 2), which stays exact for small angles, unlike the trace.
    sine = np.sqrt(np.square(a - b).sum(axis=(-2, -1)) / 8)
    return _floats(2 * np.arcsin(np.minimum(sine, 1.0)))


def pose_to_transform(pose: ArrayLike) -> Floats:
    pose = _floats(pose)
    transform = np.zeros((*pose.shape[:-1], 4, 4))
    transform[..., :3, :3] = rpy_to_matrix(pose[..., 3:])
    transform[..., :3, 3] = pose[..., :3]
    transform[..., 3, 3] = 1.0
    return transform


def transform_to_pose(transform: ArrayLike) -> Floats:
    transform = _floats(transform)
    return np.concatenate([transform[..., :3, 3], matrix_to_rpy(transform[..., :3, :3])], axis=-1)


def _floats(values: ArrayLike) -> Floats:
    return np.asarray(values, dtype=np.float64)


def _length(vectors: Floats) -> Floats:
    return _floats(np.sqrt(np.square(vectors).sum(axis=-1, keepdims=True)))


# Plain transposes: on a single pose, `np.moveaxis` and `np.stack` cost more than the maths.
def _split(vectors: Floats) -> Floats:
    return vectors.transpose(-1, *range(vectors.ndim - 1))


def _join(*components: Floats) -> Floats:
    stacked = np.array(components)
    return stacked.transpose(*range(1, stacked.ndim), 0)


def _matrix(*rows: list[Floats]) -> Floats:
    stacked = np.array(rows)
    return stacked.transpose(*range(2, stacked.ndim), 0, 1)
