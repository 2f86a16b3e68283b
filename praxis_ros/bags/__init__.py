"""Streams MCAP, SQLite and ROS 1 bags, also damaged ones. Never writes in a bag's folder."""

from praxis_ros.bags.bag import Bag, Message
from praxis_ros.bags.storage import RawMessage, Topic

__all__ = ["Bag", "Message", "RawMessage", "Topic"]
