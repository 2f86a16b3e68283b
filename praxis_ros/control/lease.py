"""A client's exclusive use of the node, as `praxis eval` takes it."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any, Protocol

from praxis_ros.control.events import Cause
from praxis_ros.control.stop_history import Receipt
from praxis_ros.errors import PraxisError
from praxis_ros.inputs import SECOND
from praxis_ros.settings import Settings
from praxis_ros.settings.parameters import flatten

RENEWAL_SECONDS = 0.1
MIN_TIMEOUT = 0.5  # s; a pedal's heartbeat may be faster than a client's renewals


class Leased(Protocol):
    """What a lease needs of the controller."""

    settings: Settings

    @property
    def is_busy(self) -> bool: ...
    @property
    def chosen_task(self) -> str: ...
    def request_change(self, values: Mapping[str, Any], now: int, holder: str = "") -> None: ...
    def stop(self, message: str, cause: Cause) -> None: ...


class Lease:
    """Others may stop, take over, judge and home. They cannot start, reset or change anything."""

    def __init__(self, controller: Leased, clock: Callable[[], Receipt]) -> None:
        self._controller, self._clock = controller, clock
        self.holder = ""  # empty while nobody has it
        self._renewed = 0  # ns by the steady clock
        self._replaced: dict[str, Any] = {}  # the node's own values, by dotted name
        self._is_unattended = False  # nobody confirms its starts, so anybody's stop must end it
        self._end = "nobody has taken it"  # why it has ended, or is about to

    def take(
        self, holder: str, values: Mapping[str, Any], now: int, is_unattended: bool = False
    ) -> None:
        """Take or keep the lease, and change the task or settings until it ends."""
        controller = self._controller
        self.require_free(holder)
        if controller.is_busy:
            raise PraxisError("an episode is running. Stop it first")
        own = flatten(controller.settings) | {"task": controller.chosen_task}
        controller.request_change(values, now, holder)
        if not self.holder:
            self.holder, self._is_unattended, self._end = holder, is_unattended, ""
        self._replaced = {name: own[name] for name in values} | self._replaced
        self.renew(holder)

    def require_free(self, holder: str = "") -> None:
        if self.holder not in ("", holder):
            raise PraxisError(f"{self.holder} is using the node. End that command first")

    def require_held(self, holder: str) -> None:
        """For a request that relies on the holder's settings, which go when the lease ends."""
        if self._end or self.holder != holder:
            raise PraxisError(f"the lease has ended: {self._end or 'another client has it'}")

    def renew(self, holder: str) -> None:
        if self.holder == holder:
            self._renewed = self._clock().taken

    def note_stop(self, reason: str) -> None:
        if self._is_unattended and not self._end:
            self._end = f"a stop ended the unattended evaluation ({reason})"

    def watch(self, now: int) -> None:
        """Call regularly, just after the renewals that have arrived."""
        timeout = max(self._controller.settings.guard.heartbeat_timeout, MIN_TIMEOUT)
        if self._end or self._clock().taken - self._renewed > timeout * SECOND:
            silence = f"{self.holder} was silent for {timeout:g} s (guard.heartbeat_timeout)"
            self.end(self.holder, self._end or silence, now)

    def end(self, holder: str, reason: str, now: int) -> None:
        """Stop the arm, and put the node's own task and settings back."""
        if not holder or self.holder != holder:
            return
        values, self._replaced, self.holder, self._end = self._replaced, {}, "", reason
        self._controller.stop(reason, Cause.CANCELLED)
        # These two need a file or an encoder, and their failure must not keep the rest changed.
        with ExitStack() as changes:
            for name in sorted(values.keys() & {"task", "record"}, reverse=True):  # run last first
                changes.callback(self._controller.request_change, {name: values.pop(name)}, now)
            self._controller.request_change(values, now)
