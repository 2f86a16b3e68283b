"""Ticks to ROS messages, without importing ROS."""

from praxis_ros.outputs.builder import MessageBuilder
from praxis_ros.outputs.goal_gate import GoalGate
from praxis_ros.outputs.messages import Outgoing

__all__ = ["GoalGate", "MessageBuilder", "Outgoing"]
