import cv2
import numpy as np
import pytest
from numpy.testing import assert_allclose

from praxis_ros.rigs import pose


@pytest.fixture
def vectors():
    """Rotation vectors of every size, with the hard ones: none, tiny and half turns."""
    random = np.random.default_rng(0)
    axes = np.vstack([np.eye(3), random.normal(size=(57, 3))])
    axes /= np.linalg.norm(axes, axis=1, keepdims=True)
    angles = np.array([0, 1e-9, 1e-4, 1, 2, 3, np.pi - 1e-6, np.pi])
    return angles[:, None, None] * axes


def test_rpy_turns_about_fixed_x_then_y_then_z():
    roll, pitch, yaw = (cv2.Rodrigues(vector)[0] for vector in np.diag([0.3, -0.7, 2.5]))
    assert_allclose(pose.rpy_to_matrix([0.3, -0.7, 2.5]), yaw @ pitch @ roll, atol=1e-14)


def test_quaternions_are_xyzw_of_any_length():
    quarter_turn_about_z = [[0, -1, 0], [1, 0, 0], [0, 0, 1]]
    assert_allclose(pose.quaternion_to_matrix([0, 0, 3, 3]), quarter_turn_about_z, atol=1e-15)
    assert_allclose(pose.matrix_to_quaternion(quarter_turn_about_z), [0, 0, 0.5**0.5, 0.5**0.5])
    assert np.isnan(pose.quaternion_to_matrix([0, 0, 0, 0])).all()


def test_rotation_vectors_agree_with_opencv(vectors):
    expected = [[cv2.Rodrigues(vector)[0] for vector in row] for row in vectors]
    assert_allclose(pose.rotation_vector_to_matrix(vectors), expected, atol=1e-14)


@pytest.mark.parametrize(
    ("there", "back"),
    [
        (pose.matrix_to_rpy, pose.rpy_to_matrix),
        (pose.matrix_to_quaternion, pose.quaternion_to_matrix),
        (pose.matrix_to_rotation_vector, pose.rotation_vector_to_matrix),
    ],
)
def test_every_form_gives_the_rotation_back(vectors, there, back):
    locked = pose.rpy_to_matrix([[0.4, np.pi / 2, -2], [3, -np.pi / 2, 1]])
    for matrices in pose.rotation_vector_to_matrix(vectors), locked, locked[0]:
        assert_allclose(back(there(matrices)), matrices, atol=1e-12, strict=True)


def test_the_angle_between_rotations_is_the_turn_applied(vectors):
    start = pose.rpy_to_matrix([1.0, 0.2, -2.0])
    turned = pose.rotation_vector_to_matrix(vectors) @ start
    assert_allclose(pose.angle_between(turned, start), np.linalg.norm(vectors, axis=-1), atol=1e-7)
    assert np.isnan(pose.angle_between(start * np.nan, start))


def test_transforms_and_poses():
    transform = pose.pose_to_transform([1, 2, 3, 0, 0, np.pi / 2])
    assert_allclose(transform @ [1, 0, 0, 1], [1, 3, 3, 1])
    assert_allclose(pose.transform_to_pose(transform), [1, 2, 3, 0, 0, np.pi / 2])


def test_angles_wrap():
    assert_allclose(pose.wrap_angle([0.1, 2 * np.pi - 0.1, -7 * np.pi + 1]), [0.1, -0.1, 1 - np.pi])
