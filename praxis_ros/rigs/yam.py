"""YAM: two arms, left then right. Both poses are in the rig's one world frame."""

import re

from praxis_ros.rigs.rig import POSE_ARM_VALUES, Arm, Rig

# Each base in that frame, facing along x. The table's top is at z = 0.3, under an 11 mm plate.
BASES = {"left": (0.3, 0.305, 0.311), "right": (0.3, -0.305, 0.311)}
# A pose is that of the grasp site, between the fingers. A URDF's chain ends at the wrist.
WRIST_FRAME = re.compile(r"(gripper|link_?6)$")
I2RT_WRIST = (0.0, 0.0, -0.1347, 3.141593, 0.0, 0.0)  # i2rt's link `gripper`, seen from the site

YAM = Rig(
    name="yam",
    embodiment="bimanual",
    views=("top_left", "wrist_left", "wrist_right"),
    native_view=(1200, 1920),
    value_names=tuple(f"{side}_{name}" for side in ("left", "right") for name in POSE_ARM_VALUES),
    arms=(
        Arm(name="left", pose=slice(0, 6), gripper=6),
        Arm(name="right", pose=slice(7, 13), gripper=13),
    ),
    action_ranges=(
        *(0.186, 0.210, 0.216, 1.0, 1.0, 1.0, 0.5),
        *(0.199, 0.234, 0.232, 1.0, 1.0, 1.0, 0.5),
    ),
    example_values=(
        *(0.61, 0.12, 0.52, -2.4, 0.88, -2.96, 0.0),
        *(0.61, -0.09, 0.51, 2.5, 0.88, 3.1, 0.0),
    ),
    clips_gripper_state=False,
    fit_box=416,
)
