# The cell of `praxis sim`, which has the default topics, frames and limits.
# Do not copy this file for a real arm: start from droid.yaml.
/**:
  ros__parameters:
    rig: droid
    simulated_robot: true
