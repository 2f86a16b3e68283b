"""Loads ROS interface types by name, so that a package is needed only where it is used."""

import functools
import importlib
from array import array
from typing import Any

import numpy as np

from praxis_ros.errors import PraxisError


@functools.cache
def interface(name: str) -> Any:
    """The class of a type such as `sensor_msgs/msg/Image`."""
    package, kind, member = name.split("/")
    try:
        return getattr(importlib.import_module(f"{package}.{kind}"), member)
    except (ImportError, AttributeError):
        raise PraxisError(
            f"these settings need {name}, which is not installed. "
            f"Run: sudo apt install ros-$ROS_DISTRO-{package.replace('_', '-')}"
        ) from None


def make(type_name: str, /, **fields: Any) -> Any:
    for key, value in fields.items():
        if isinstance(value, np.ndarray):
            fields[key] = array("B", value.tobytes()) if value.dtype == np.uint8 else value.tolist()
    return interface(type_name)(**fields)
