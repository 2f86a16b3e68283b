"""Reads what the recorder wrote."""

import dataclasses
from collections.abc import Iterator

import msgspec
import numpy as np

from praxis_ros.bags import Bag
from praxis_ros.bags.files import further_file
from praxis_ros.errors import PraxisError
from praxis_ros.inputs import Frame, decode_image
from praxis_ros.recording import journal
from praxis_ros.recording.journal import CANVAS_TOPIC, RUN_TOPIC, TICK_TOPIC, Entry
from praxis_ros.settings import make_settings

TYPES = {
    RUN_TOPIC: "std_msgs/msg/String",
    TICK_TOPIC: "std_msgs/msg/String",
    CANVAS_TOPIC: "sensor_msgs/msg/CompressedImage",
}
LOST = "tick {} of the recording is lost, so it is read up to there"
# For a recording from before a setting existed: the value that leaves its run as it was.
ABSENT_SETTINGS = {
    "guard.check_config": False,
    "guard.check_gripper": False,
    "guard.check_response": False,
    "guard.repeated_frames_age": False,
    "guard.slow_speed_limits": False,
    "guard.urdf_tolerance": 0.0,
    "max_episode_time": 0.0,
}


def is_recording(bag: Bag) -> bool:
    return RUN_TOPIC in bag.topics and bag.topics[RUN_TOPIC].count > 0


class Recording:
    def __init__(self, bag: Bag) -> None:
        self.bag = bag
        for name, kind in TYPES.items():
            if name in bag.topics and bag.topics[name].type != kind:
                raise PraxisError(
                    f"{bag.path} is no recording of the node: its {name} is not {kind}. "
                    "Give the file that `record` wrote, or a bag without that topic."
                )
        first = next(bag.messages([RUN_TOPIC]), None) if is_recording(bag) else None
        if first is None:
            raise PraxisError(
                f"{bag.path} lacks the beginning of a recording",
                "Give what the node's `record` wrote, with all of its files in one folder",
            )
        self.run = self._decode(first.value.data, journal.Run)
        if not 1 <= self.run.format_version <= journal.FORMAT_VERSION:
            raise PraxisError(
                f"{bag.path} is a recording of format {self.run.format_version}, and this version "
                f"reads formats 1 to {journal.FORMAT_VERSION}. Use the praxis_ros that wrote it."
            )
        if not self.run.has_frames:
            raise PraxisError(
                f"{bag.path} holds a replay's outputs and no frames. Give the bag it was made from."
            )
        arms = {name.partition(".")[0] for name in self.run.settings if ".command." in name}
        absent = {f"{arm}.command.smooth": False for arm in arms}
        self.settings = make_settings(ABSENT_SETTINGS | absent | self.run.settings)

    def entries(self) -> Iterator[Entry]:
        """Each tick, with its tiles as the reading's frames wherever they were recorded."""
        views = self.run.policy.views
        tiles: dict[str, Frame] = {}
        canvas_time = number = 0
        urdfs: tuple[str, ...] = ()
        files = 1
        for time, topic, message in self.bag.messages([CANVAS_TOPIC, TICK_TOPIC]):
            if topic == CANVAS_TOPIC:
                parts = np.split(decode_image(message), len(views), axis=1)
                tiles, canvas_time = dict(zip(views, parts, strict=True)), time
                continue
            entry = self._decode(message.data, Entry)
            if entry.number != number or (entry.frames == "new" and canvas_time != time):
                self.bag.warn(LOST.format(number))
                return
            number, files = number + 1, files + entry.ends_file
            frames = tiles if entry.frames in ("new", "same") else {}
            urdfs = entry.tick.reading.urdfs or urdfs
            entry.tick.reading = dataclasses.replace(entry.tick.reading, frames=frames, urdfs=urdfs)
            yield entry
        if TICK_TOPIC in self.bag.topics and number < self.bag.topics[TICK_TOPIC].count:
            self.bag.warn(LOST.format(number))
        elif files > len(self.bag.files):
            name = further_file(self.bag.files[0], files).name
            self.bag.warn(f"the recording goes on in {name}, which is not there")

    def _decode[Record](self, text: str, kind: type[Record]) -> Record:
        try:
            return journal.decode(text, kind)
        except msgspec.DecodeError as error:
            raise PraxisError(
                f"{self.bag.path} is a recording that this version cannot read ({error}). "
                "Use the praxis_ros that wrote it."
            ) from error
