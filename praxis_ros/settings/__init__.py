"""The settings that the node, replay and the doctor share. Nothing here needs ROS."""

from praxis_ros.settings.declaration import Settings
from praxis_ros.settings.files import dump_settings, load_settings
from praxis_ros.settings.parameters import flatten, make_settings
from praxis_ros.settings.sections import NODE_NAME

__all__ = ["NODE_NAME", "Settings", "dump_settings", "flatten", "load_settings", "make_settings"]
