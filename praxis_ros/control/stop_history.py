"""Decides whether a start was sent after every stop.

Requests wait in separate queues, so the order in which they are served says nothing about the
order in which they were sent. A stop counts from the moment it is taken from its queue, and a start
is granted only if it is known to have come later.
"""

from collections import deque
from typing import NamedTuple

from praxis_ros.inputs import SECOND

# How long a lost request may take to be sent again. It also bounds how long a start is refused
# if its sender's clock is behind that of the stop's sender.
REORDER_WINDOW = 5 * SECOND
STOPS_KEPT = 1024


class Receipt(NamedTuple):
    """When a request came."""

    taken: int  # ns by the steady clock; equal for all that was taken from the queues together
    sent: int = 0  # ns by the sender's system clock; 0 if unknown


LAUNCH = Receipt(0)  # of `autostart`, which is older than every stop


class StopHistory:
    def __init__(self) -> None:
        self._stops: deque[tuple[Receipt, str]] = deque(maxlen=STOPS_KEPT)

    def add(self, receipt: Receipt, reason: str) -> None:
        self._stops.append((receipt, reason))

    def stop_after(self, start: Receipt) -> str | None:
        """The reason of the last stop that may have been sent after this request."""
        for stop, reason in reversed(self._stops):
            delay = start.taken - stop.taken
            if delay <= 0 or (delay < REORDER_WINDOW and 0 < start.sent <= stop.sent):
                return reason
        return None
