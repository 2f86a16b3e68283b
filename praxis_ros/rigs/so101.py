"""SO-101: five joints in radians, zero at the middle of each motor's range, then the gripper."""

from praxis_ros.rigs.rig import Arm, Rig

# The medians of the training data's gripper readings, in percent of the calibrated range.
GRIP_CLOSED, GRIP_OPEN = 1.4, 42.1
# The arm rests folded onto its shoulder, where the links' hulls overlap by up to 24 mm. Its fixed
# jaw is part of `gripper_link`, and slides on a table.
FOLDED = ("lower_arm_link", "wrist_link", "gripper_link", "moving_jaw_so101_v1_link")
CONTACTS = (
    *(f"shoulder_link {link}" for link in FOLDED),
    *("upper_arm_link wrist_link", "gripper_link table"),
)

SO101 = Rig(
    name="so101",
    embodiment="so101",
    views=("exterior", "wrist"),
    native_view=(480, 640),
    value_names=(
        "shoulder_pan",
        "shoulder_lift",
        "elbow_flex",
        "wrist_flex",
        "wrist_roll",
        "gripper",
    ),
    arms=(Arm(name="arm", joints=slice(0, 5), gripper=5, allowed_contacts=CONTACTS),),
    action_ranges=(0.912, 1.497, 1.417, 0.906, 0.876, 0.5),
    example_values=(-0.05, -0.29, 0.44, 1.0, -0.2, 0.0),
    fit_box=416,
)
