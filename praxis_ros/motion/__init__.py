"""Turns the policy's targets into what this arm can do. No ROS, no threads and no clock."""
