"""Keeps the newest message of a stream."""

from typing import Any

from praxis_ros.inputs.reading import OTHER_CLOCK, SECOND, Stream


def stamp_of(message: Any) -> int:
    time = message.header.stamp
    return int(time.sec) * SECOND + int(time.nanosec)


class NewestMessage:
    __slots__ = ("_use_stamps", "arrival", "message", "stamp")

    def __init__(self, use_stamps: bool) -> None:
        self._use_stamps = use_stamps
        self.message: Any = None
        self.stamp = 0
        self.arrival = 0

    @property
    def time(self) -> int:
        """The time of the measurement: the stamp if it is usable, else the arrival."""
        return (self._use_stamps and min(self.stamp, self.arrival)) or self.arrival

    def offer(self, message: Any, now: int) -> int:
        """Keep the message and return 0, or drop an out-of-order one and return its delay, ns."""
        stamp = stamp_of(message)
        # A kept stamp from the future or from another clock is not compared with, or one bad
        # message would make all later ones look out of order.
        is_out_of_order = self.stamp - OTHER_CLOCK < stamp < self.stamp <= now
        if is_out_of_order and self._use_stamps and self.message is not None:
            return self.stamp - stamp
        self.message, self.stamp, self.arrival = message, stamp, now
        return 0

    def stream(self, name: str, topic: str) -> Stream:
        stamp = None if self.message is None else self.stamp
        return Stream(name, False, stamp, self.arrival, topics=(topic,))
