"""Decides which robots may move, and whose work runs next. It does no I/O and starts no thread."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from praxis_ros.control import RATE_HZ
from praxis_ros.errors import PraxisError
from praxis_ros.inference.messages import ServerLoad

# A robot's share of the time is so many times what its schedule needs, and has a minimum.
SHARE_FACTOR, MIN_SHARE = 2.0, 0.05
SAVED_SECONDS = 3.0  # an unused share is kept for this long
# A job cannot be interrupted, so work ahead waits for a request that is expected within the first
# of these times (or a third of a chunk's), until that request is late by the second.
IMMINENT_SECONDS, LATE_SECONDS = 0.025, 0.005


@dataclass(eq=False)
class RobotSlot[Player]:
    """What one moving robot has of the server. Times are in seconds, on the scheduler's clock."""

    policy: Player
    stride: int = 0  # ticks from one of its requests to the next
    deadline: float = 0.0  # when its open request came, or else when its next one is expected
    started: float = 0.0  # when its latest job began
    # When its share will have covered its work. A client cannot reset this by reconnecting.
    paced_until: float = -math.inf
    awaited_until: float = -math.inf  # the end of the latest wait for its request


class WorkScheduler[Player]:
    """Earliest deadline first, among the robots that have kept within their shares.

    A request's deadline has passed and that of work ahead has not, so requests come first.
    """

    def __init__(
        self,
        policies: Sequence[Player],
        chunk_seconds: float,
        max_load: float,
        clock: Callable[[], float],
    ) -> None:
        self._free = [RobotSlot(policy) for policy in reversed(policies)]
        self._chunk_seconds, self._max_load, self._clock = chunk_seconds, max_load, clock
        self.moving: list[RobotSlot[Player]] = []

    @property
    def load(self) -> ServerLoad:
        strides = [slot.stride for slot in self.moving]
        slots = len(self.moving) + len(self._free)
        return ServerLoad(strides, slots, self._max_load, self._chunk_seconds)

    def admit(self, stride: int) -> RobotSlot[Player]:
        if refusal := self.load.refusal(stride):
            raise PraxisError(refusal)
        self.moving.append(slot := self._free.pop())
        slot.stride, slot.deadline = stride, self._clock()
        return slot

    def release(self, slot: RobotSlot[Player]) -> None:
        self.moving.remove(slot)
        self._free.append(slot)

    def choose(
        self, ready: Collection[RobotSlot[Player]]
    ) -> tuple[RobotSlot[Player] | None, float | None]:
        """Of those that have a job, the next. If none may run yet, the seconds until one may."""
        now = self._clock()
        allowed = ready
        if any(slot.paced_until <= now for slot in self.moving):  # else nobody needs protecting
            allowed = [slot for slot in ready if slot.paced_until <= now]
        if not allowed:
            return None, min((slot.paced_until - now for slot in ready), default=None)
        chosen = min(allowed, key=lambda slot: slot.deadline)
        if chosen.deadline > now:  # it works ahead
            sooner = (x for x in self.moving if x.deadline < chosen.deadline and x not in ready)
            if delays := [slot.awaited_until - now for slot in sooner if self._awaits(slot, now)]:
                return None, min(delays)
        chosen.started = now
        return chosen, None

    def _awaits(self, slot: RobotSlot[Player], now: float) -> bool:
        """A client may announce requests that never come, so waits are half a stride apart."""
        is_imminent = 0 < slot.deadline - now < min(IMMINENT_SECONDS, self._chunk_seconds / 3)
        if is_imminent and now > slot.awaited_until + slot.stride / RATE_HZ / 2:
            slot.awaited_until = slot.deadline + LATE_SECONDS
        return max(now, slot.deadline) < slot.awaited_until

    def finish(self, slot: RobotSlot[Player], seconds: float) -> None:
        """Counts the job's time against the share. No robot is held back for more than a stride."""
        now, share = self._clock(), max(SHARE_FACTOR * self.load.needed_by(slot.stride), MIN_SHARE)
        covered = max(slot.paced_until, now - SAVED_SECONDS) + seconds / share
        slot.paced_until = min(covered, now + slot.stride / RATE_HZ)
