"""The real DROID episode "Move the banana to the right" as ticks at 15 Hz."""

import functools
import json

from export_tools.verify.episodes import ResizedTicks, read_recording
from praxis_ros.policy.playback import Observation, play

__all__ = [
    "DROID_EPISODES",
    "TASK",
    "Observation",
    "droid_episode",
    "droid_record",
    "droid_ticks",
    "play",
]

TASK = "Move the banana to the right"
FOLDER = "droid/ctrl-world/899"
DROID_EPISODES = ("899/899", "motion/0", "motion/2", "motion/4")  # the last three have no video


@functools.cache
def droid_ticks(data_dir):
    """361 ticks of 320x192 frames and flange states. The videos have 5 fps: frames repeat."""
    return tuple(read_recording(data_dir / FOLDER, "droid", ("exterior", "wrist")))


def droid_episode(data_dir, size=(720, 1280)):
    """The same ticks with frames resized on demand; index it as a list."""
    return ResizedTicks(droid_ticks(data_dir), size, TASK)


def droid_record(data_dir, episode=DROID_EPISODES[0]):
    """The episode's JSON: joints, poses and commands by field name."""
    return json.loads((data_dir / f"droid/ctrl-world/{episode}.json").read_text())
