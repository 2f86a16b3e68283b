"""Bags and recordings through the same control and policy as the node. Needs no ROS."""
