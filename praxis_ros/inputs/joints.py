"""Joint positions by name, from `JointState` messages in any order, with extras or in parts."""

from collections.abc import Sequence
from typing import Any

from praxis_ros.errors import PraxisError
from praxis_ros.inputs.newest import Newest
from praxis_ros.inputs.reading import Stream

MAX_LAYOUTS = 64


class JointInput:
    def __init__(self) -> None:
        # The newest message for each topic and list of names, least recently heard first.
        self._layouts: dict[tuple[str, tuple[str, ...]], Newest] = {}

    def clear(self) -> None:
        self._layouts.clear()

    def receive(self, topic: str, message: Any, now: int) -> None:
        if not len(message.position):  # velocities or efforts only
            return
        key = (topic, tuple(message.name))
        newest = self._layouts[key] = self._layouts.pop(key) if key in self._layouts else Newest()
        newest.offer(message, now)
        if len(self._layouts) > MAX_LAYOUTS:
            del self._layouts[next(iter(self._layouts))]

    def read(
        self, names: Sequence[str], topics: Sequence[str], streams: list[Stream]
    ) -> dict[str, float] | None:
        """The newest position of each joint, or None if one is missing."""
        positions: dict[str, float] = {}
        layouts = sorted(self._layouts.items(), key=lambda item: _time(item[1]))
        for (topic, layout), newest in reversed(layouts):
            found = [name for name in names if name in layout and name not in positions]
            if not found:
                continue
            streams.append(
                newest.stream(topic if len(found) == len(names) else _part(topic, found))
            )
            values = newest.message.position
            if len(values) != len(layout):
                raise PraxisError(
                    f"{topic}: a message has {len(layout)} names and {len(values)} positions. "
                    "Check the arm's driver"
                )
            positions.update((name, float(values[layout.index(name)])) for name in found)
        missing = [name for name in names if name not in positions]
        if not missing:
            return positions
        source = " or ".join(topics)
        heard = sorted({name for _, layout in self._layouts for name in layout})
        if heard:
            source = f"{', '.join(missing)} on {source} (it has {', '.join(heard[:24])})"
        streams.append(Stream(source, False, None))
        return None


def _time(newest: Newest) -> int:
    return min(newest.stamp, newest.arrival) or newest.arrival


def _part(topic: str, joints: list[str]) -> str:
    return f"{topic} ({joints[0]}{', ...' if len(joints) > 1 else ''})"
