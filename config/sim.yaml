# The cell of `praxis sim`, which has the default topics, frames and limits.
# Do not copy this file for a real arm: start from droid.yaml.
/**:
  ros__parameters:
    rig: droid
    simulated_robot: true
    arm:
      home: [0.49, 0.0, 0.35, 3.141593, 0.0, -0.785398]
      home_opens_gripper: true
