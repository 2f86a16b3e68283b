"""The node's rules on starts and stops. They outlive cleanup, and they need no ROS.

A request can wait in a queue, so the order in which requests are served says nothing of the order
in which they were sent. A stop therefore counts from the moment it is taken from its queue, and a
start is honoured only if it is known to have come after every stop.
"""

from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

import numpy as np

from praxis_ros.control import Cause, Controller, Phase, Stop, Tick
from praxis_ros.control.events import Permit
from praxis_ros.control.motion_guard import joints_outside_limits
from praxis_ros.errors import PraxisError
from praxis_ros.inference.endpoint import Endpoint
from praxis_ros.inputs import SECOND, Reading, Values
from praxis_ros.inputs.stops import StopTopics
from praxis_ros.recording.journal import Call
from praxis_ros.rigs import pose

# How long a lost request may take to be sent again. It also bounds how long a start is refused
# whose sender's clock is behind that of the stop's sender.
OVERTAKING = 5 * SECOND
STOPS_KEPT = 1024


class Receipt(NamedTuple):
    taken: int  # ns by the steady clock; the same for all that was taken from the queues together
    sent: int = 0  # ns by the sender's system clock; 0 if unknown


LAUNCH = Receipt(0)  # of `autostart`, which every stop comes after


class Configured(Protocol):
    """What the supervisor needs of a session."""

    controller: Controller
    endpoint: Endpoint
    last_tick: Tick | None

    def apply(self, call: Call) -> None: ...

    def other_commander(self) -> Stop | None: ...

    def person_command(self, now: int, reading: Reading) -> Values | None: ...


class Supervisor:
    def __init__(self, stop_topics: StopTopics, now: Callable[[], Receipt]) -> None:
        self.stop_topics, self._now = stop_topics, now
        self._session: Configured | None = None
        self._stops: deque[tuple[Receipt, str]] = deque(maxlen=STOPS_KEPT)
        self.starts = 0  # that were granted
        self.taken_over = False

    def attach(self, session: Configured | None) -> None:
        """After configure, and with None at cleanup."""
        self._session = session
        self.stop_topics.forget_released()  # those have had their effect on the starts
        if session is not None and self.taken_over:
            session.apply(Call("take_over"))

    def stop(self, reason: str, receipt: Receipt | None = None, *, cancels: bool = False) -> None:
        self._remember(reason, receipt)
        if self._session is not None:
            self._session.apply(Call("cancel" if cancels else "stop", reason))

    def take_over(self, receipt: Receipt) -> None:
        """It counts as a stop against every start and hand-back that was sent before it."""
        self._remember("a person took the arm", receipt)
        was_taken, self.taken_over = self.taken_over, True
        if self._session is not None and not was_taken:
            self._session.apply(Call("take_over"))

    def hand_back(self, receipt: Receipt, now: int) -> bool:
        """True if an episode goes on. That is held to the rules of a start."""
        session = self._session
        resumes = session is not None and session.controller.permit is Permit.GRANTED
        if not self.taken_over:
            return resumes
        causes = [f"this may be older than a stop ({why})" for why in self.overtaken(receipt)]
        if resumes:  # the controller waits for the person's commands to cease
            found = [s for s in self.obstacles(now) if s.cause is not Cause.OTHER_COMMANDER]
            causes += [*self._revive(), *map(str, found)]
        if causes:
            raise PraxisError(f"the person keeps the arm: {'; '.join(causes)}")
        self.taken_over = False
        if session is not None:
            session.apply(Call("hand_back"))
        return resumes

    def hear(self, topic: str, message: Any, now: int, receipt: Receipt) -> None:
        """A message on a stop topic. The next tick reads it, and ends the episode."""
        if self.stop_topics.receive(topic, message, now):
            self._remember(f"{topic} was true", receipt)

    def start(
        self,
        receipt: Receipt,
        now: int,
        wait_seconds: float | None = None,
        seed: int | None = None,
        time_limit: float | None = None,
    ) -> bool:
        """False if it had been started already. With no time to wait, all must be well now."""
        session = self.check_start(receipt, now, wait_seconds, alone=time_limit is not None)
        if session.controller.permit is Permit.GRANTED:
            return False
        self.starts += 1
        wait = repr(float(wait_seconds or 0))
        session.apply(Call("start", wait, seed=seed, time_limit=time_limit))
        return True

    def check_start(
        self, receipt: Receipt, now: int, wait_seconds: float | None = None, *, alone: bool = False
    ) -> Configured:
        """Raises with every cause. `alone`: this start cannot share an episode that is running."""
        session = self._session
        if session is None:
            raise PraxisError("the node is not configured")
        controller = session.controller
        causes = [f"this start may be older than a stop ({why})" for why in self.overtaken(receipt)]
        if controller.permit is not Permit.GRANTED:
            causes += self._revive()
        elif alone:
            causes.append("an episode is running. Stop it first")
        if self.taken_over:
            causes.append("a person has the arm. Hand it back first")
        if wait_seconds is None and session.last_tick is None:
            causes.append(
                "this start came while the node was loading, before its first tick. Start again"
                + ", once /clock is published" * controller.settings.use_sim_time
            )
        if wait_seconds is None:
            causes += map(str, self.obstacles(now))
        if causes:
            waiting = "still waiting to start: " * (controller.phase is Phase.STARTING)
            raise PraxisError(waiting + "; ".join(causes))
        return session

    def obstacles(self, now: int) -> list[Stop]:
        """All that stands against a start, by the last tick's inputs."""
        assert self._session is not None
        controller, tick = self._session.controller, self._session.last_tick
        found = []
        if held := self.stop_topics.holding(now):
            found.append(Stop.of(Cause.STOP_TOPIC, held))
        if tick is not None:
            faults = controller.input_guard.faults(tick.time, tick.reading)
            found += [stop for stop in faults if stop.cause is not Cause.STOP_TOPIC]
            found += self._vetoes(tick.reading)
        return found

    def tick(self, now: int, reading: Reading) -> Tick:
        assert self._session is not None
        controller = self._session.controller
        may_move = controller.permit is Permit.GRANTED and not self.taken_over
        veto = next(self._vetoes(reading), None) if may_move else None
        tick = controller.tick(now, reading, veto, self._session.person_command(now, reading))
        if tick.stop is not None and tick.stop.cause not in (Cause.REQUESTED, Cause.CANCELLED):
            # After a stall, requests that were sent during it may still be on their way.
            stalled = tick.stop.cause is Cause.CLOCK_JUMP
            self._remember(str(tick.stop.cause), self._now() if stalled else None)
        return tick

    def _revive(self) -> list[str]:
        assert self._session is not None
        try:
            self._session.endpoint.revive(self._session.controller.settings.guard.inference_timeout)
        except PraxisError as error:
            return [str(error)]
        return []

    def _remember(self, reason: str, receipt: Receipt | None) -> None:
        self._stops.append((receipt or Receipt(self._now().taken), reason))

    def _vetoes(self, reading: Reading) -> Iterator[Stop]:
        assert self._session is not None
        if self._session.controller.phase not in (Phase.WAITING, Phase.MOVING):
            yield from self.outside_workspace(reading)
            yield from joints_outside_limits(self._session.controller.settings, reading)
        if stop := self._session.other_commander():
            yield stop

    # The checks on a start.

    def overtaken(self, start: Receipt) -> list[str]:
        """The reason of the last stop that this start is not known to have followed, if any."""
        for stop, reason in reversed(self._stops):
            delay = start.taken - stop.taken
            if delay <= 0 or (delay < OVERTAKING and 0 < start.sent <= stop.sent):
                return [reason]
        return []

    def outside_workspace(self, reading: Reading) -> Iterator[Stop]:
        assert self._session is not None
        settings = self._session.controller.settings
        margin = settings.guard.start_margin
        for (group, arm), layout in zip(settings.arms.items(), settings.rig.arms, strict=True):
            if layout.pose is None or reading.state is None:
                continue
            base = pose.pose_to_transform(arm.base_offset)
            position = (reading.state[layout.pose][:3] - base[:3, 3]) @ base[:3, :3]
            box = zip("xyz", position, arm.workspace_min, arm.workspace_max, strict=True)
            for axis, value, low, high in box:
                if np.isfinite(value) and not low - margin <= value <= high + margin:
                    yield Stop(
                        Cause.WORKSPACE,
                        f"the {group} is outside the workspace: its {axis} is {value:.3f} m, not "
                        f"within {low:g} to {high:g}. Move it inside, or change "
                        f"{group}.workspace_min and workspace_max",
                    )
