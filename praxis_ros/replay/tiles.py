"""Turns a bag's images into tiles a few ticks ahead, on two cores. A policy takes tiles as is."""

import dataclasses
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from praxis_ros.bundle.manifest import PolicySettings
from praxis_ros.errors import PraxisError
from praxis_ros.inputs import Frame, decode_image
from praxis_ros.policy.canvas import Canvas
from praxis_ros.replay.tile_process import TileProcess

if TYPE_CHECKING:
    from praxis_ros.replay.sources import Moment

IMAGES_AHEAD = 8
WORTH_A_PROCESS = 1 << 19  # bytes of a decoded frame


class PendingImage:
    """An image message, with all of its fields, whose tile may be made before it is asked for."""

    def __init__(self, message: Any) -> None:
        self.message = message
        self.outcome: Frame | PraxisError | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self.message, name)


class Tiler:
    """The second process is kept supplied. Rather than wait for it, this one takes an image too."""

    def __init__(self, policy: PolicySettings) -> None:
        self._policy, self._canvas = policy, Canvas(policy)
        self._process: TileProcess | None = None
        # No tick asks for a frozen or an overtaken image, so the oldest must drop out unasked.
        self._waiting: deque[PendingImage] = deque(maxlen=2 * IMAGES_AHEAD)
        self._sent: deque[PendingImage] = deque()

    def expect(self, message: Any) -> PendingImage:
        """Begin on an image that `tile` will probably be asked for."""
        image = PendingImage(message)
        self._waiting.append(image)
        self._exchange()
        return image

    def tile(self, image: PendingImage) -> Frame:
        """Raises what `decode_image` would. A frame that the policy will refuse is left whole."""
        self._exchange()
        while image.outcome is None:
            if image not in self._sent:
                if image in self._waiting:
                    self._waiting.remove(image)
                self._make(image)
            elif self._waiting:
                self._make(self._waiting.popleft())
            else:
                self._receive()
            self._exchange()
        if isinstance(image.outcome, PraxisError):
            raise PraxisError(*image.outcome.args)
        return image.outcome

    def close(self) -> None:
        if self._process is not None:
            self._process.close()

    def _exchange(self) -> None:
        if (process := self._process) is None:
            return
        while self._sent and process.has_answer():
            self._receive()
        while self._waiting and process.accepts(self._waiting[0].message):
            self._sent.append(self._waiting.popleft())
            process.submit(self._sent[-1].message)

    def _receive(self) -> None:
        assert self._process is not None
        self._sent.popleft().outcome = self._process.receive()

    def _make(self, image: PendingImage) -> None:
        try:
            image.outcome = frame = decode_image(image.message)
        except PraxisError as error:
            image.outcome = PraxisError(*error.args)  # without a traceback, which holds the image
            return
        if self._process is None and frame.nbytes > WORTH_A_PROCESS:
            self._process = TileProcess(self._policy)
        with suppress(PraxisError):
            image.outcome = self._canvas.tile(frame)


def with_tiles(moments: Iterable["Moment"], policy: PolicySettings) -> Iterator["Moment"]:
    """For frames that are decoded already: resized once, for both the policy and the report."""
    canvas = Canvas(policy)
    for moment in moments:
        frames = moment.reading.frames
        with suppress(PraxisError):  # the policy will refuse such frames itself
            tiles = canvas.tiles([frames[view] for view in policy.views if view in frames])
            frames = dict(zip(policy.views, tiles, strict=True))
        yield moment._replace(reading=dataclasses.replace(moment.reading, frames=frames))
