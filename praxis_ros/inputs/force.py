"""The force at an arm's wrist, from `WrenchStamped` messages."""

import numpy as np

from praxis_ros.inputs.faults import InputError
from praxis_ros.inputs.newest import NewestMessage
from praxis_ros.inputs.reading import Stream, Values


def read_force(newest: NewestMessage, topic: str, streams: list[Stream]) -> Values | None:
    """x, y and z in the sensor's frame, N."""
    streams.append(newest.stream(topic, topic)._replace(is_force=True))
    if newest.message is None:
        return None
    force = newest.message.wrench.force
    if not np.isfinite(values := np.array([force.x, force.y, force.z], float)).all():
        raise InputError(f"{topic}: the force is NaN or infinite", "Check the sensor", topic)
    return values
