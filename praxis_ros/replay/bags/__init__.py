"""Reads bags as people have them, as a stream, without ever writing to or beside them."""

from praxis_ros.replay.bags.bag import Bag, Message
from praxis_ros.replay.bags.storage import RawMessage, Topic

__all__ = ["Bag", "Message", "RawMessage", "Topic"]
