"""Frames and states to run a policy on, recorded or synthetic. It does not import torch."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np

from praxis_ros.bundle.manifest import PolicySettings
from praxis_ros.errors import PraxisError
from praxis_ros.policy.playback import Observation, Rows
from praxis_ros.policy.resize import Image
from praxis_ros.rigs import get_rig

RATE_HZ = 15
MAX_TICKS = 1000  # read from recordings; 32 chunks need 742
SYNTHETIC_TICKS = 100  # not a multiple of 24, so that successive chunks see other frames


@dataclass(frozen=True)
class ResizedTicks:
    """Ticks in an endless loop. Frames are resized to `size` when they are read."""

    ticks: Sequence[Observation]
    size: tuple[int, int]  # height, width
    description: str

    def __getitem__(self, index: int) -> Observation:
        frames, state = self.ticks[index % len(self.ticks)]
        height, width = self.size
        resized = {
            view: np.asarray(
                cv2.resize(x, (width, height), interpolation=cv2.INTER_CUBIC), np.uint8
            )
            for view, x in frames.items()
        }
        return Observation(resized, state)


def open_episode(settings: PolicySettings, data: Path | None = None) -> ResizedTicks:
    """Ticks at the size of the rig's cameras: from the videos under `data`, else synthetic."""
    size = camera_size(settings)
    if data is None:
        return ResizedTicks(_synthetic_ticks(settings), size, "synthetic moving frames and states")
    ticks: list[Observation] = []
    for folder in find_recordings(data):
        if len(ticks) < MAX_TICKS:
            ticks += read_recording(folder, settings.rig, settings.views)
    return ResizedTicks(ticks, size, f"{len(ticks)} ticks of recorded frames")


def find_recordings(data: Path) -> list[Path]:
    folders = sorted({video.parent for video in data.rglob("*") if _is_video(video)})
    if not folders:
        raise PraxisError(f"there is no .mp4 video under {data}. Give a folder of episodes.")
    return folders


def camera_size(settings: PolicySettings) -> tuple[int, int]:
    """The rig's native frame size, unless the checkpoint was made for other cameras."""
    rig = get_rig(settings.rig)
    height, width = rig.native_view
    if rig.fit_box is None:
        return height, width
    tile = (settings.tile_height, settings.tile_width)
    fitted = (height * rig.fit_box // width // 32 * 32, rig.fit_box)
    return (height, width) if tile == fitted else tile


def read_recording(folder: Path, rig: str, views: Sequence[str]) -> list[Observation]:
    """One episode at 15 Hz: one video per camera and, for DROID, an optional JSON file of states.

    A view takes the video whose name contains the view's. Otherwise the first view takes the
    first video and the others the last ones, which is DROID's order.
    """
    videos = sorted(filter(_is_video, folder.iterdir()))
    clips = {}
    for index, view in enumerate(views):
        by_place = videos[max(index - len(views), -len(videos)) if index else 0]
        clips[view] = _read_video(next((v for v in videos if view in v.stem), by_place))
    count = min(len(clip) for clip in clips.values())
    states = _read_droid_states(folder) if rig == "droid" else None
    if states is None:
        states = _swaying_states(rig, count)
    return [
        Observation({view: clip[index] for view, clip in clips.items()}, state)
        for index, state in enumerate(states[:count])
    ]


def _is_video(path: Path) -> bool:
    return path.suffix.lower() == ".mp4" and not path.name.startswith(".")  # macOS leaves ._x.mp4


def _read_video(path: Path) -> list[Image]:
    """The newest frame at each tick, in RGB."""
    video = cv2.VideoCapture(str(path))
    ticks_per_frame = RATE_HZ / (video.get(cv2.CAP_PROP_FPS) or RATE_HZ)
    frames: list[Image] = []
    seen = 0
    while len(frames) < MAX_TICKS and (frame := video.read()[1]) is not None:
        seen += 1
        rgb = np.ascontiguousarray(frame[..., ::-1], dtype=np.uint8)
        frames += [rgb] * (math.ceil(seen * ticks_per_frame - 1e-6) - len(frames))
    video.release()
    if not frames:
        raise PraxisError(f"OpenCV cannot read a frame of {path}. Convert it to H.264.")
    return frames


def _read_droid_states(folder: Path) -> Rows | None:
    for path in sorted(folder.glob("[!.]*.json")):
        try:
            record = json.loads(path.read_bytes())
            if "observation.state.cartesian_position" in record:
                poses = np.reshape(record["observation.state.cartesian_position"], (-1, 6))
                grippers = record["observation.state.gripper_position"]
                return np.column_stack([poses, grippers]).astype(np.float32)
        except (ValueError, KeyError, TypeError) as error:
            raise PraxisError(f"{path} is not a DROID episode ({error}). Remove it.") from error
    return None


def _synthetic_ticks(settings: PolicySettings) -> list[Observation]:
    """A coloured texture that slides past each camera."""
    random = np.random.default_rng(0)
    height, width = 180, 320
    scenes = {}
    for view in settings.views:
        layers = [random.random((n, 2 * n, 3), np.float32) for n in (4, 16, 64)]
        size = (width + SYNTHETIC_TICKS, height + SYNTHETIC_TICKS)
        scenes[view] = (85 * np.sum([cv2.resize(x, size) for x in layers], axis=0)).astype(np.uint8)
    return [
        Observation(
            {v: s[i // 2 : i // 2 + height, i : i + width] for v, s in scenes.items()}, state
        )
        for i, state in enumerate(_swaying_states(settings.rig, SYNTHETIC_TICKS))
    ]


def _swaying_states(rig: str, count: int) -> Rows:
    rest = np.asarray(get_rig(rig).example_state())
    phases = np.arange(count)[:, None] / 20 + np.arange(len(rest))
    states = rest + 0.05 * np.sin(phases)
    for arm in get_rig(rig).arms:
        states[:, arm.gripper] = 0.5 + 0.5 * np.sin(phases[:, arm.gripper])
    return np.asarray(states, np.float32)
