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

    def expiry(self, guard: Guard, now: int) -> str | None:
        """Why it has expired, if it has."""
        timeout = max(guard.heartbeat_timeout, MIN_TIMEOUT)
        if now - self.renewed <= timeout * SECOND:
            return None
        return f"{self.holder} was silent for {timeout:g} s (guard.heartbeat_timeout)"
