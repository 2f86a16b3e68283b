"""What the rest of the package needs to know about a robot."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from praxis_ros.rigs.pose import wrap_angle

POSE_ARM_VALUES = ("x", "y", "z", "roll", "pitch", "yaw", "gripper")


@dataclass(frozen=True, kw_only=True)
class Arm:
    """Where one arm's values sit in a state or action row. It has a pose or joints, never both."""

    name: str
    pose: slice | None = None  # x y z (m), roll pitch yaw (rad); R = Rz(yaw) Ry(pitch) Rx(roll)
    joints: slice | None = None  # rad
    gripper: int  # 0 open, 1 closed
    allowed_contacts: tuple[str, ...] = ()  # added to the setting of that name

    @property
    def joint_count(self) -> int | None:
        return None if self.joints is None else self.joints.stop - self.joints.start


@dataclass(frozen=True, kw_only=True)
class Rig:
    """A robot's cameras and the layout that its state rows and action rows share."""

    name: str
    embodiment: str  # LeRobot's name for it
    views: tuple[str, ...]  # cameras, left to right on the canvas
    native_view: tuple[int, int]  # height and width of the training cameras
    value_names: tuple[str, ...]
    arms: tuple[Arm, ...]
    # The scale of error figures: half the span from the 1st to the 99th percentile of the training
    # data's moves, and 1 rad for roll, pitch and yaw.
    action_ranges: tuple[float, ...]
    example_values: tuple[float, ...]  # a state in the middle of the training data
    clips_gripper_state: bool = True  # the network saw gripper readings only within 0 to 1
    # The largest side that training scaled each view down to, keeping the view's own aspect.
    # None: training cropped and scaled every view to one size.
    fit_box: int | None = None

    def example_state(self) -> NDArray[np.float32]:
        return np.array(self.example_values, dtype=np.float32)

    def difference(self, rows_a: ArrayLike, rows_b: ArrayLike) -> NDArray[np.float64]:
        """`rows_a - rows_b`, with roll, pitch and yaw taken the short way round."""
        change = np.asarray(rows_a, dtype=np.float64) - np.asarray(rows_b, dtype=np.float64)
        for arm in self.arms:
            if arm.pose is not None:
                angles = slice(arm.pose.start + 3, arm.pose.stop)
                change[..., angles] = wrap_angle(change[..., angles])
        return change

    def errors(self, actions_a: ArrayLike, actions_b: ArrayLike) -> NDArray[np.float64]:
        """The absolute difference of every value, as a fraction of its action range."""
        return np.asarray(np.abs(self.difference(actions_a, actions_b)) / self.action_ranges)
