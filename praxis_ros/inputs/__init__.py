"""ROS messages to frames and states, without importing ROS."""

from praxis_ros.inputs.images import Frame, decode_image
from praxis_ros.inputs.reading import OTHER_CLOCK, SECOND, Reading, Stream, Values
from praxis_ros.inputs.rig_inputs import Inputs, Kind, resolve_at_root

__all__ = [
    "OTHER_CLOCK",
    "SECOND",
    "Frame",
    "Inputs",
    "Kind",
    "Reading",
    "Stream",
    "Values",
    "decode_image",
    "resolve_at_root",
]
