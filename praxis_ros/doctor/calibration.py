"""An SO-101's offsets, from the file that `lerobot-calibrate` wrote.

LeRobot stores its homing in the motors, so it and a ROS driver read the same encoder steps. It
then counts from the middle of each recorded range, and the driver from a fixed step.
"""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
import numpy as np

from praxis_ros.doctor.findings import Finding, error, ok
from praxis_ros.errors import PraxisError
from praxis_ros.rigs.so101 import GRIP_CLOSED, GRIP_OPEN, SO101
from praxis_ros.settings import Settings, flatten

STEPS = 4096  # in a turn
DRIVER_ZERO = 2048  # the step that feetech_ros2_driver, with `offset` 2048, reports as 0 rad
TOLERANCE = 0.01  # rad
MAX_FILE_BYTES = 64 * 1024
USUAL_PLACE = "~/.cache/huggingface/lerobot/calibration/robots/"

Step = Annotated[int, msgspec.Meta(ge=0, lt=STEPS)]


class Motor(msgspec.Struct):
    range_min: Step
    range_max: Step
    drive_mode: Literal[0] = 0  # LeRobot inverts no motor of an SO-101

    def __post_init__(self) -> None:
        if self.range_min >= self.range_max:
            raise ValueError("range_min is not below range_max")

    def angle(self, percent: float) -> float:
        """What the driver reads at this point of the range, rad."""
        step = self.range_min + percent / 100 * (self.range_max - self.range_min)
        return round((step - DRIVER_ZERO) * math.tau / STEPS, 3)


def calibrated_values(path: Path) -> dict[str, Any]:
    """The settings that the file determines, by name."""
    with path.expanduser().open("rb") as file:
        data = file.read(MAX_FILE_BYTES)
    try:
        motors = msgspec.json.decode(data.decode("utf-8-sig"), type=dict[str, Motor])
        *joints, jaw = (motors[name] for name in SO101.value_names)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError, KeyError) as failure:
        reason = f"it has no motor {failure}" if isinstance(failure, KeyError) else failure
        raise PraxisError(
            f"{path} is not LeRobot's calibration of an SO-101: {reason}",
            f"Give the follower's JSON file, which lerobot-calibrate writes under {USUAL_PLACE}",
        ) from None
    return {
        "arm.joint_offsets": [motor.angle(50) for motor in joints],
        "arm.gripper.open": jaw.angle(GRIP_OPEN),
        "arm.gripper.closed": jaw.angle(GRIP_CLOSED),
    }


def check_calibration(settings: Settings | None, values: dict[str, Any]) -> Iterator[Finding]:
    """Without settings, the values are only shown."""
    given = values
    if settings is not None:
        given = flatten(settings) | {"arm.joint_offsets": settings.arms["arm"].joint_zeros}
    for name, value in values.items():
        if np.allclose(given[name], value, rtol=0, atol=TOLERANCE):
            yield ok("joints", f"by LeRobot's calibration, {name} is {value}")
        else:
            fix = f"If the driver's zero is step {DRIVER_ZERO}, set it to {value}"
            yield error("joints", f"{name} does not fit LeRobot's calibration", fix)
