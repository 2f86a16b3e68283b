"""One camera: its newest message, decoded when a tick asks for it."""

from collections.abc import Hashable
from typing import Any

import cv2
import numpy as np

from praxis_ros.errors import PraxisError
from praxis_ros.inputs.duplicate_publishers import DuplicatePublisherDetector, duplicate_publisher
from praxis_ros.inputs.faults import InputError, InputFault, InputSource, on_topic
from praxis_ros.inputs.images import Frame, decode_image
from praxis_ros.inputs.newest import NewestMessage
from praxis_ros.inputs.reading import OtherPublisher, Stream
from praxis_ros.inputs.scenes import SceneAlternation
from praxis_ros.settings.declaration import Camera, Guard

SAMPLE_STRIDE = 4099  # a prime, so the bytes compared first span all rows and channels
ROTATIONS = {90: cv2.ROTATE_90_CLOCKWISE, 180: cv2.ROTATE_180, 270: cv2.ROTATE_90_COUNTERCLOCKWISE}


class CameraInput:
    def __init__(self, view: str, topic: str, camera: Camera, guard: Guard) -> None:
        self.topic, self._view, self._camera = topic, view, camera
        self._use_stamps, self._strict = camera.use_stamps and guard.use_stamps, guard.check_damage
        self.clear()

    def clear(self) -> None:
        self._newest = NewestMessage(self._use_stamps)
        self._decoded: Any = None  # the message that `_frame` came from
        self._frame: Frame | None = None
        self._changed = 0  # time of the last message with new pixels
        self._formats: tuple[Hashable, Hashable] = (None, None)  # the last, and the one before it
        self._senders = DuplicatePublisherDetector(0.0)  # by the middleware and the headers
        self._scenes = SceneAlternation()

    def receive(self, message: Any, now: int) -> None:
        if isinstance(message, OtherPublisher):
            self._senders.add_outlier(now)
            return
        if (current := (message.header.frame_id, _format(message))) != self._formats[0]:
            if current == self._formats[1]:
                self._senders.add_outlier(now)
            self._formats = current, self._formats[0]
        self._newest.offer(message, now)
        if hasattr(message, "encoding"):
            data = np.frombuffer(message.data, np.uint8)
            if data.size == int(message.height) * int(message.step) > 0:
                self._scenes.add(data.reshape(message.height, -1), now)

    def read(self, streams: list[Stream]) -> Frame | None:
        newest = self._newest
        try:
            if newest.message is not self._decoded:
                if self._decoded is None or not _same_pixels(newest.message, self._decoded):
                    self._changed = newest.time
                    self._frame = self._decode(newest.message)
                self._decoded = newest.message
        except PraxisError as error:
            raise on_topic(self.topic, error) from None
        finally:
            stream = newest.stream(self.topic, self.topic)._replace(is_camera=True, view=self._view)
            still_for = max(newest.time - self._changed, 0)
            streams.append(stream._replace(still_for=still_for, use_stamps=self._camera.use_stamps))
        return self._frame

    def faults(self, now: int) -> list[InputFault]:
        source = InputSource(self.topic, (self.topic,))
        is_duplicated = self._senders.detected(now) or self._scenes.detected(now)
        return [duplicate_publisher(self._view, source, "this camera")] if is_duplicated else []

    def _decode(self, message: Any) -> Frame:
        frame = decode_image(message, strict=self._strict)
        if not hasattr(message, "encoding"):  # `receive` has done this for a raw image
            self._scenes.add(frame.reshape(len(frame), -1), self._newest.arrival)
        if self._camera.crop:
            x, y, width, height = self._camera.crop
            if x + width > frame.shape[1] or y + height > frame.shape[0]:
                setting = f"cameras.{self._view}.crop"
                raise InputError(
                    f"the image is {frame.shape[1]}x{frame.shape[0]}, and the crop reaches to "
                    f"{x + width}x{y + height}",
                    f"Correct {setting}, which is in pixels of the image before it is rotated",
                    setting=setting,
                )
            frame = frame[y : y + height, x : x + width]
        if self._camera.rotate:
            return np.asarray(cv2.rotate(frame, ROTATIONS[self._camera.rotate]), np.uint8)
        return np.ascontiguousarray(frame) if self._camera.crop else frame


def _format(message: Any) -> Hashable:
    if hasattr(message, "encoding"):
        return message.encoding, message.width, message.height, message.step
    return (message.format,)


def _same_pixels(first: Any, second: Any) -> bool:
    one, other = np.frombuffer(first.data, np.uint8), np.frombuffer(second.data, np.uint8)
    return (
        one[::SAMPLE_STRIDE].tobytes() == other[::SAMPLE_STRIDE].tobytes()
        and np.array_equal(one, other)
        and _format(first) == _format(second)
    )
