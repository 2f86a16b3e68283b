"""Runway's Praxis-1 on a ROS 2 robot. Nothing in this package imports PyTorch."""

from typing import TYPE_CHECKING

from praxis_ros.errors import PraxisError

if TYPE_CHECKING:
    from praxis_ros.loading import Policy

__all__ = ["Policy", "PraxisError"]
__version__ = "0.2.0"

if not TYPE_CHECKING:

    def __getattr__(name):
        """`Policy` loads OpenCV and the runtimes, which most modules do without."""
        if name != "Policy":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from praxis_ros.loading import Policy

        return Policy
