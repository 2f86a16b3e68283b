"""How far the fingers would reach below a declared table."""

import numpy as np

from praxis_ros.rigs.pose import Floats
from praxis_ros.settings.declaration import ArmSettings

# From the tool's axis to the outer corner of a closed finger, and how far a finger opens, m.
CLOSED_RADIUS, FINGER_TRAVEL = 0.012, 0.04


def depth_below_table(arm: ArmSettings, flanges: Floats, closures: Floats) -> Floats:
    """In m, and negative above it. `flanges` (..., 4, 4) are in `base_frame`."""
    axis_z = flanges[..., 2, 2]
    radius = CLOSED_RADIUS + FINGER_TRAVEL * (1 - np.clip(closures, 0, 1))
    tilt = radius * np.sqrt(np.maximum(1 - axis_z**2, 0))
    return np.asarray(arm.table_height - (flanges[..., 2, 3] + arm.finger_length * axis_z - tilt))


def lifted(arm: ArmSettings, flanges: Floats, closures: Floats) -> Floats:
    """The poses, raised until the fingers only touch the table, so that they slide along it."""
    raised = flanges.copy()
    raised[..., 2, 3] += np.maximum(depth_below_table(arm, flanges, closures), 0)
    return raised
