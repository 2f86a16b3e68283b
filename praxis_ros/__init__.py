"""Runway's Praxis-1 on a ROS 2 robot. Nothing in this package imports PyTorch."""

from praxis_ros.errors import PraxisError
from praxis_ros.policy.policy import Policy

__all__ = ["Policy", "PraxisError"]
