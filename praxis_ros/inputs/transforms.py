"""Poses from `geometry_msgs`, and a TF tree that keeps each frame's newest transform."""

import math
from typing import Any

import numpy as np

from praxis_ros.inputs.duplicate_publishers import DuplicatePublisherDetector
from praxis_ros.inputs.faults import InputError, InputSource
from praxis_ros.inputs.newest import NewestMessage
from praxis_ros.inputs.reading import Stream, Values
from praxis_ros.rigs import pose

MAX_FRAMES = 4096
DUPLICATE_DISTANCE, MAX_SPEED = 0.02, 2.0  # m, m/s
QUATERNION_METRES = 0.8  # scales a rotation of 0.05 rad to `DUPLICATE_DISTANCE`


def to_transform(position: Any, orientation: Any, label: str, *topics: str) -> Values:
    """A 4x4 matrix; all NaN if a number is not finite, which the guard then reports."""
    translation = (position.x, position.y, position.z)
    quaternion = (orientation.x, orientation.y, orientation.z, orientation.w)
    if not all(map(math.isfinite, translation + quaternion)):
        return np.full((4, 4), np.nan)
    if abs((length := math.hypot(*quaternion)) - 1) > 0.01:
        raise InputError(f"{label}: the quaternion's length is {length:.3g}, not 1", "", *topics)
    transform = np.eye(4)
    transform[:3, :3], transform[:3, 3] = pose.quaternion_to_matrix(quaternion), translation
    return transform


class PoseStream(NewestMessage):
    """A pose topic, or one link of TF."""

    def __init__(self, use_stamps: bool) -> None:
        super().__init__(use_stamps)
        self.duplicates = DuplicatePublisherDetector(DUPLICATE_DISTANCE, MAX_SPEED)
        self._quaternion = (0.0, 0.0, 0.0, 1.0)

    def receive(self, message: Any, now: int) -> None:
        late = self.offer(message, now)
        if hasattr(message, "pose"):
            position, turn = message.pose.position, message.pose.orientation
        else:
            position, turn = message.transform.translation, message.transform.rotation
        same, opposite = (turn.x, turn.y, turn.z, turn.w), (-turn.x, -turn.y, -turn.z, -turn.w)
        flipped = math.dist(opposite, self._quaternion) < math.dist(same, self._quaternion)
        self._quaternion = opposite if flipped else same  # both are the same rotation
        weighted = [QUATERNION_METRES * part for part in self._quaternion]
        self.duplicates.add([position.x, position.y, position.z, *weighted], now, late)


class TransformTree:
    def __init__(self, topic: str, use_stamps: bool) -> None:
        self._topic, self._use_stamps = topic, use_stamps
        self._moving: dict[str, PoseStream] = {}  # `TransformStamped` by child frame
        self._static: dict[str, Any] = {}
        self._used: set[str] = set()

    def clear(self) -> None:
        """Static transforms stay: they are sent only once."""
        self._moving.clear()

    def receive(self, message: Any, now: int, static: bool) -> None:
        for link in message.transforms:
            child = link.child_frame_id.lstrip("/")
            known = child in self._moving or child in self._static
            if not known and len(self._moving) + len(self._static) >= MAX_FRAMES:
                continue
            if static:
                self._static[child] = link
                continue
            if child not in self._moving:
                self._moving[child] = PoseStream(self._use_stamps)
            if child in self._used:
                self._moving[child].receive(link, now)
            else:  # skip duplicate detection for unused links, which may be many
                self._moving[child].offer(link, now)

    def read(
        self, base: str, tool: str, streams: list[Stream]
    ) -> tuple[Values, dict[InputSource, PoseStream]] | None:
        """The tool in the base frame and its moving links, or None while no chain joins them."""
        above_base, above_tool = self._ancestors(base), self._ancestors(tool)
        root = next((frame for frame in above_tool if frame in above_base), None)
        if root is None:
            known = ", ".join(sorted({*self._moving, *self._static})[:24]) or "no frames"
            name = f"TF from {base} to {tool} (it has {known})"
            streams.append(Stream(name, False, None, topics=(self._topic,)))
            return None
        chains = [frames[: frames.index(root)] for frames in (above_base, above_tool)]
        moving = [frame for chain in chains for frame in chain if frame in self._moving]
        if not moving:
            fix = "Check tool_frame and base_frame"
            raise InputError(f"TF holds {tool} fixed to {base}", fix, self._topic)
        self._used.update(moving)
        links = {self._source(frame): self._moving[frame] for frame in moving}
        for source, link in links.items():
            if (stream := link.stream(source.label, self._topic)) not in streams:  # shared by arms
                streams.append(stream)
        to_base, to_tool = (self._compose(chain) for chain in chains)
        result: Values = np.linalg.inv(to_base) @ to_tool if chains[0] else to_tool
        return result, links

    def _source(self, frame: str) -> InputSource:
        return InputSource(f"TF ({frame})", (self._topic,))

    def _link(self, child: str) -> Any:
        return self._moving[child].message if child in self._moving else self._static.get(child)

    def _ancestors(self, frame: str) -> list[str]:
        frames = [frame.lstrip("/")]
        while (link := self._link(frames[-1])) is not None:
            parent = link.header.frame_id.lstrip("/")
            if parent in frames:
                fix = "Check who publishes it"
                raise InputError(f"TF has a loop through {parent}", fix, self._topic)
            frames.append(parent)
        return frames

    def _compose(self, children: list[str]) -> Values:
        result = np.eye(4)
        for child in children:
            link = self._link(child).transform
            label = self._source(child).label
            result = to_transform(link.translation, link.rotation, label, self._topic) @ result
        return result
