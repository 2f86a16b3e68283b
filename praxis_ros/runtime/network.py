"""The schedules that every bundle has, and the buffers through which they are fed."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from praxis_ros.runtime.protocol import Array, Runtime

FRAMES = "frames"  # uint8 (ticks, height, width, 3)
TASK_TEXT = "task.text"
TASK_PADDING = "task.padding"
VIDEO_NOISE = "video_noise"  # float32 (192, 6, height / 32, width / 32)
ACTION_NOISE = "action_noise"  # float32 (6, 4 * values)
STATE = "state"  # float32 (values,), normalised
ACTIONS = "actions"  # like the action noise
LATENT_PREFIX = "latent."  # and the number of a latent frame

TICKS_PER_LATENT = 4  # but a clip's first latent frame holds one tick
LATENTS_PER_CHUNK = 6
LATENT_CHANNELS = 192


def history_ticks(depth: int) -> int:
    """Ticks in `depth` chunks of history: 0, 21, 45 or 69."""
    return max(0, 1 + (depth * LATENTS_PER_CHUNK - 1) * TICKS_PER_LATENT)


def clip_schedule(depth: int) -> str:
    return f"clip.{depth}"


def group_schedule(group: int) -> str:
    return f"group.{group}"


def plan_schedule(depth: int) -> str:
    return f"plan.{depth}"


def finish_schedule(depth: int) -> str:
    return f"finish.{depth}"


class Network:
    """A chunk is: encode the history (as a clip, or group by group), plan, finish."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime

    def set_task(self, tensors: Mapping[str, NDArray[Any]]) -> None:
        self._runtime.upload(TASK_TEXT, tensors["text"])
        self._runtime.upload(TASK_PADDING, tensors["padding"])

    def encodes_clips(self, depth: int) -> bool:
        """Whether the bundle has a faster way than group by group."""
        return clip_schedule(depth) in self._runtime.schedules

    def can_continue_with(self, group: int) -> bool:
        """Whether the state from the previous group is still valid. A plan may overwrite it."""
        return self._runtime.has_results_for(group_schedule(group))

    def can_finish(self, depth: int) -> bool:
        """Whether the last plan is still valid. Encoding may overwrite it."""
        return self._runtime.has_results_for(finish_schedule(depth))

    def encode_clip(self, depth: int, canvases: Sequence[Array]) -> None:
        self._runtime.stack(FRAMES, canvases)
        self._runtime.run(clip_schedule(depth))

    def encode_group(self, group: int, canvases: Sequence[Array]) -> None:
        """Group 0 is one frame and starts a clip. Each later one is the next four frames."""
        self._runtime.stack(FRAMES, canvases)
        self._runtime.run(group_schedule(group))

    def plan(self, depth: int, video_noise: NDArray[np.float32]) -> None:
        """Runs the part of a chunk that does not depend on the arm's state."""
        self._runtime.upload(VIDEO_NOISE, video_noise)
        self._runtime.run(plan_schedule(depth))

    def finish(
        self, depth: int, action_noise: NDArray[np.float32], state: NDArray[np.float32]
    ) -> NDArray[np.float32]:
        self._runtime.upload(ACTION_NOISE, action_noise)
        self._runtime.upload(STATE, state)
        self._runtime.run(finish_schedule(depth))
        return self._runtime.download(ACTIONS)
