"""A client's exclusive use of the node, as `praxis eval` takes it."""

from dataclasses import dataclass, field
from typing import Any

from praxis_ros.inputs import SECOND
from praxis_ros.settings.declaration import Guard

RENEWAL_SECONDS = 0.1
MIN_TIMEOUT = 0.5  # s; a pedal's heartbeat may be faster than a client's renewals


@dataclass
class Lease:
    """Others may stop, take over, mark and home. They cannot start, reset or change anything."""

    holder: str
    renewed: int = 0  # ns by the steady clock
    replaced: dict[str, Any] = field(default_factory=dict)  # the node's own values, by dotted name
    is_unattended: bool = False  # nobody confirms its starts, so anybody's stop must end it
    interruption: str = ""  # that stop

    def note_stop(self, reason: str) -> None:
        if self.is_unattended and not self.interruption:
            self.interruption = f"a stop ended the unattended evaluation ({reason})"

    def expiry(self, guard: Guard, now: int) -> str | None:
        """Why it has expired, if it has."""
        timeout = max(guard.heartbeat_timeout, MIN_TIMEOUT)
        if self.interruption or now - self.renewed <= timeout * SECOND:
            return self.interruption or None
        return f"{self.holder} was silent for {timeout:g} s (guard.heartbeat_timeout)"
