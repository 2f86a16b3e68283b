"""Writes samples through LeRobot's own writer, under the names and in the units of its Praxis-1."""

import itertools
import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import av
import datasets
import numpy as np
from lerobot.configs.video import RGBEncoderConfig
from lerobot.datasets.lerobot_dataset import LeRobotDataset
from lerobot.policies.praxis.praxis_core import so101
from tqdm import tqdm

from export_tools.dataset.episodes import DatasetEpisode, DatasetFrame, ScannedRecording
from praxis_ros.bundle.manifest import PolicySettings
from praxis_ros.control import RATE_HZ
from praxis_ros.errors import PraxisError
from praxis_ros.inputs import Values
from praxis_ros.rigs import Rig, get_rig

# LeRobot's default of 30 suits full frames that are then scaled down. A tile is used as it is.
QUALITY = 18
SUCCESS_CODES = {True: 1, False: 0, None: -1}
ORIGINS = "meta/praxis.json"


def write_dataset(sources: Sequence[ScannedRecording], root: Path) -> None:
    """`root` must not exist. Frames go straight to the encoder, so none pile up in memory."""
    policy = sources[0].recording.run.policy
    rig = get_rig(policy.rig)
    av.logging.set_libav_level(av.logging.ERROR)
    datasets.disable_progress_bars()
    dataset = LeRobotDataset.create(
        "local/praxis",  # required, but not stored in the dataset
        RATE_HZ,
        _features(rig, policy),
        root,
        robot_type=rig.name,
        video_backend="pyav",
        rgb_encoder=RGBEncoderConfig(vcodec="h264", crf=QUALITY),
        streaming_encoding=True,
        encoder_drop_on_full=False,
    )
    total = sum(episode.frames for source in sources for episode in source.episodes.values())
    origins: list[dict[str, Any]] = []
    try:
        with tqdm(desc="dataset", total=total, unit=" frames", leave=False, disable=None) as bar:
            for source in sources:
                run, path = source.recording.run, source.recording.bag.path
                for number, samples in itertools.groupby(source.samples(), lambda s: s.episode):
                    episode = source.episodes[number]
                    for count, sample in enumerate(samples, 1):
                        dataset.add_frame(_frame(rig, episode, sample, count == episode.frames))
                        bar.update()
                    dataset.save_episode()
                    origin = {
                        "recording": path.name,
                        "bundle_digest": run.bundle_digest,
                        "simulated": source.is_simulated,
                    }
                    origins.append({"episode_index": len(origins), **origin, **asdict(episode)})
    except BaseException as error:
        with suppress(Exception):
            dataset.finalize()  # ends the encoder's threads before their folder is removed
        if isinstance(error, RuntimeError):  # how LeRobot reports an encoder's error
            raise PraxisError(f"cannot write the videos ({error}). Is the disk full?") from error
        raise
    dataset.finalize()
    (root / ORIGINS).write_text(json.dumps({"episodes": origins}, indent=2) + "\n", "utf-8")


def _features(rig: Rig, policy: PolicySettings) -> dict[str, Any]:
    names = [f"{name}.pos" if rig.embodiment == "so101" else name for name in rig.value_names]
    video = {
        "dtype": "video",
        "shape": (policy.tile_height, policy.tile_width, 3),
        "names": ["height", "width", "channels"],
    }
    row = {"dtype": "float32", "shape": (len(names),), "names": names}
    return {
        **{f"observation.images.{view}": dict(video) for view in policy.views},
        "observation.state": dict(row),
        "action": dict(row),
        "intervention": {"dtype": "bool", "shape": (1,), "names": None},
        "next.success": {"dtype": "bool", "shape": (1,), "names": None},
        "success": {"dtype": "int64", "shape": (1,), "names": None},
    }


def _frame(
    rig: Rig, episode: DatasetEpisode, sample: DatasetFrame, is_last: bool
) -> dict[str, Any]:
    return {
        **{f"observation.images.{view}": tile for view, tile in sample.tiles.items()},
        "observation.state": _in_lerobots_units(rig, sample.state),
        "action": _in_lerobots_units(rig, sample.action),
        "intervention": np.array([sample.by_person]),
        "next.success": np.array([is_last and episode.success is True]),
        "success": np.array([SUCCESS_CODES[episode.success]], np.int64),
        "task": episode.task,
    }


def _in_lerobots_units(rig: Rig, row: Values) -> np.ndarray:
    if rig.embodiment == "so101":  # degrees, and the gripper on the follower's scale of 0 to 100
        row = so101.model_to_lerobot(row, so101.GripRange())
    return np.asarray(row, np.float32)
