"""DROID: one Franka arm. The pose is the bare flange in the arm's base frame."""

from praxis_ros.rigs.rig import POSE_ARM_VALUES, Arm, Rig

DROID = Rig(
    name="droid",
    embodiment="single_arm",
    views=("exterior", "wrist"),
    native_view=(720, 1280),
    value_names=POSE_ARM_VALUES,
    arms=(Arm(name="arm", pose=slice(0, 6), gripper=6),),
    action_ranges=(0.167, 0.197, 0.201, 1.0, 1.0, 1.0, 0.5),
    example_values=(0.52, 0.0, 0.32, 3.1, -0.1, -0.07, 0.0),
)
