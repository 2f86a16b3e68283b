"""The ROS 2 node: a thin layer over `inputs`, `control` and `outputs`."""
