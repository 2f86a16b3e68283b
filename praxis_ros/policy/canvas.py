"""Camera frames -> the one image that the network sees: a tile for each view, side by side.

A tile has the same bytes as LeRobot's. `praxis_ros.policy.resize` states the order of operations
that this takes; `docs/rigs.md` gives the rules for cropping.
"""

from collections.abc import Sequence
from concurrent.futures import Executor
from functools import lru_cache

import numpy as np

from praxis_ros.bundle.manifest import PolicySettings
from praxis_ros.errors import PraxisError
from praxis_ros.policy.resize import Image, Resizer, TilePlan, plan_axis
from praxis_ros.rigs import get_rig

MAX_FRAME_SIDE = 8192  # pixels
PATCH = 32  # pixels that one token covers, each way

Size = tuple[int, int]  # height, width


class Canvas:
    """`threads` share the scaling of each frame, for a caller who waits for it."""

    def __init__(self, settings: PolicySettings, threads: Executor | None = None) -> None:
        self._settings = settings
        self._rig = get_rig(settings.rig)
        self._tile: Size = (settings.tile_height, settings.tile_width)
        self._resizer = lru_cache(maxsize=8)(lambda size: Resizer(self._plan(size), threads))

    def compose(self, frames: Sequence[Image]) -> Image:
        """RGB frames in the order of the views -> (tile height, views * tile width, 3)."""
        return np.concatenate(self.tiles(frames), axis=1)

    def tiles(self, frames: Sequence[Image]) -> list[Image]:
        """The tile of each view. A frame of the tile's size is returned itself, not a copy."""
        self.check_frames(frames)
        return [self.tile(frame) for frame in frames]

    def tile(self, frame: Image) -> Image:
        """One frame's tile, which is the same for every view."""
        _check_frame(frame, "camera's")
        return frame if frame.shape[:2] == self._tile else self._resizer(frame.shape[:2])(frame)

    def tile_plans(self, shapes: Sequence[Sequence[int]]) -> list[TilePlan]:
        """What `compose` does to frames of these shapes, (height, width, ...), as data."""
        return [self._resizer((shape[0], shape[1])).plan for shape in shapes]

    def check_frames(self, frames: Sequence[Image]) -> None:
        """Raise what `compose` would raise."""
        views = self._settings.views
        if len(frames) != len(views):
            raise PraxisError(
                f"this policy takes one frame for each of {', '.join(views)}, "
                f"but got {len(frames)}."
            )
        for view, frame in zip(views, frames, strict=True):
            _check_frame(frame, view)

    def _plan(self, frame: Size) -> TilePlan:
        crop, resized, antialias = self._rule(frame)
        rows, columns = (
            plan_axis(crop[axis], resized[axis], antialias).window(
                source_start=(frame[axis] - crop[axis]) // 2,
                first_output=(resized[axis] - self._tile[axis]) // 2,
                outputs=self._tile[axis],
            )
            for axis in (0, 1)
        )
        return TilePlan(rows, columns)

    def _rule(self, frame: Size) -> tuple[Size, Size, bool]:
        """The size of the centre crop, the size it is scaled to, and whether with antialiasing."""
        if frame == self._tile:
            return frame, frame, False
        if self._rig.fit_box is not None:
            fitted = _fit(frame, self._rig.fit_box)
            if tuple(side // PATCH * PATCH for side in fitted) == self._tile:
                return frame, fitted, True
            # LeRobot would refuse this frame or change the canvas. Programs have one fixed size.
        elif not self._settings.antialias:
            return self._crop(frame, self._tile), self._tile, False
        fitted = _fit(self._rig.native_view, self._tile[1])
        if fitted[0] < self._tile[0] or fitted[1] < self._tile[1]:
            return self._crop(frame, self._tile), self._tile, True
        return self._crop(frame, self._rig.native_view), fitted, True

    def _crop(self, frame: Size, like: Size) -> Size:
        """The largest part of `frame` with the aspect of `like`; all of it, if nearly that."""
        (height, width), aspect = frame, like[1] / like[0]
        if abs(aspect / (width / height) - 1) <= self._settings.aspect_tolerance:
            return frame
        if width / height > aspect:
            return height, max(round(height * aspect), 1)
        return max(round(width / aspect), 1), width


def _fit(size: Size, box: int) -> Size:
    """Scaled down, never up, to fit a square of `box` pixels; rounded down."""
    longest = max(*size, box)
    return size[0] * box // longest, size[1] * box // longest


def _check_frame(frame: Image, view: str) -> None:
    if not isinstance(frame, np.ndarray):
        found = f"a {type(frame).__name__}"
    elif frame.dtype != np.uint8 or frame.ndim != 3 or frame.shape[2] != 3 or frame.size == 0:
        found = f"{frame.dtype} of shape {frame.shape}"
    elif max(frame.shape) > MAX_FRAME_SIDE:
        raise PraxisError(
            f"the {view} frame is {frame.shape[1]}x{frame.shape[0]} pixels, and the limit is "
            f"{MAX_FRAME_SIDE} each way. Lower the camera's resolution."
        )
    else:
        return
    raise PraxisError(
        f"the {view} frame is {found}. Give an RGB array of uint8, (height, width, 3)."
    )
