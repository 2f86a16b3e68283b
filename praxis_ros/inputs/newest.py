"""Keeps the newest message of a stream."""

from typing import Any

from praxis_ros.inputs.reading import OTHER_CLOCK, Stream


class Newest:
    __slots__ = ("arrival", "message", "stamp")

    def __init__(self) -> None:
        self.message: Any = None
        self.stamp = 0
        self.arrival = 0

    def offer(self, message: Any, now: int) -> None:
        time = message.header.stamp
        stamp = int(time.sec) * 1_000_000_000 + int(time.nanosec)
        # A message that was overtaken on its way is dropped. A stamp from the future or from
        # another clock decides nothing, or one bad message would shut out all the good ones.
        if self.message is not None and self.stamp - OTHER_CLOCK < stamp < self.stamp <= now:
            return
        self.message, self.stamp, self.arrival = message, stamp, now

    def stream(self, name: str, is_camera: bool = False, still_for: int = 0) -> Stream:
        stamp = None if self.message is None else self.stamp
        return Stream(name, is_camera, stamp, self.arrival, still_for)
