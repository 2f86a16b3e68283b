"""Checks on what the cameras show, and the picture of it."""

import itertools
from collections.abc import Iterator, Mapping

import cv2
import numpy as np

from praxis_ros.bundle.manifest import PolicySettings
from praxis_ros.doctor.findings import Finding, ok, warning
from praxis_ros.inputs import Frame
from praxis_ros.policy.canvas import Canvas
from praxis_ros.rigs import Rig

PREVIEW_WIDTH = 416  # of a view, without a bundle to say how it is cropped
CAPTION_HEIGHT, FONT = 40, cv2.FONT_HERSHEY_SIMPLEX
DARK = 12  # mean brightness of 255
ASPECT_SLACK = 0.05


def check_cameras(
    rig: Rig, frames: Mapping[str, Frame], topics: Mapping[str, str]
) -> Iterator[Finding]:
    """`frames` and `topics` are by view."""
    native_height, native_width = rig.native_view
    for view, frame in frames.items():
        height, width = frame.shape[:2]
        name = f"{view} ({topics[view]})"
        yield ok("cameras", f"{name} is {width}x{height}")
        if abs(width * native_height / (height * native_width) - 1) > ASPECT_SLACK:
            yield warning(
                "cameras",
                f"{name} is not shaped like the training cameras, so its edges are cut off",
                f"Use a mode with the shape of {native_width}x{native_height}",
            )
        if frame.mean() < DARK:
            yield warning("cameras", f"{name} is almost black", "Check its cap and its exposure")
        elif not np.ptp(frame, axis=2).any():
            yield warning("cameras", f"{name} has no colour", "Use the camera's colour topic")
        others = [other for other in topics if other != view and other in topics[view]]
        if others and view not in topics[view]:
            yield warning(
                "cameras",
                f"the {view} view reads {topics[view]}, which sounds like the {others[0]} camera",
                f"Look at the canvas, and swap cameras.{view}.topic if it is",
            )
    for one, other in itertools.combinations(frames, 2):
        if np.array_equal(frames[one], frames[other]):
            text = f"{one} and {other} show the same image"
            yield warning("cameras", text, "Give each view the topic of its own camera")


def canvas_picture(
    policy: PolicySettings | None, rig: Rig, frames: Mapping[str, Frame], topics: Mapping[str, str]
) -> bytes:
    """A PNG of the canvas, with each view's name and topic under it. A missing view is grey."""
    blank = np.full((*rig.native_view, 3), 128, np.uint8)
    ordered = [frames.get(view, blank) for view in topics]
    if policy is None:
        height = PREVIEW_WIDTH * rig.native_view[0] // rig.native_view[1]
        sizes = [(max(height * frame.shape[1] // frame.shape[0], 1), height) for frame in ordered]
        tiles = [
            np.asarray(
                cv2.resize(frame, (min(width, 4 * height), height), interpolation=cv2.INTER_AREA),
                np.uint8,
            )
            for frame, (width, height) in zip(ordered, sizes, strict=True)
        ]
    else:
        tiles = Canvas(policy).tiles(ordered)
    columns = []
    for tile, (view, topic) in zip(tiles, topics.items(), strict=True):
        caption = np.full((CAPTION_HEIGHT, tile.shape[1], 3), 255, np.uint8)
        for text, row, scale in ((view, 16, 0.5), (topic, 33, 0.4)):
            scale = min(scale, (tile.shape[1] - 8) / cv2.getTextSize(text, FONT, 1, 1)[0][0])
            cv2.putText(caption, text, (4, row), FONT, scale, (0, 0, 0), 1, cv2.LINE_AA)
        columns.append(np.concatenate([tile, caption]))
    picture = cv2.cvtColor(np.concatenate(columns, axis=1), cv2.COLOR_RGB2BGR)
    return cv2.imencode(".png", picture)[1].tobytes()
