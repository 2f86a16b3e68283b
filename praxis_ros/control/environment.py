"""What the controller needs from the program around it."""

from collections.abc import Mapping
from typing import Any, Protocol

from praxis_ros.control.events import Event, Stop
from praxis_ros.inputs import Reading, Values
from praxis_ros.policy.tasks import Encoding, finished
from praxis_ros.settings import Settings


class PendingEncoding(Protocol):
    """A future. Its result is None for one of the bundle's own tasks."""

    def done(self) -> bool: ...

    def result(self) -> Encoding | None: ...

    def cancel(self) -> bool: ...


class Environment:
    """The node overrides all of these. Replay and simulation need none."""

    def on_event(self, event: Event) -> None:
        """The controller has just changed its state, between two ticks."""

    def tick_now(self) -> None:
        """Run an extra tick, which will give no action, to publish and record an event at once."""

    def vetoes(self, reading: Reading, starting: bool) -> list[Stop]:
        """Reasons against moving that the inputs do not show, such as another commander.

        `starting` is false while an episode plays.
        """
        return []

    def person_command(self, now: int, reading: Reading) -> Values | None:
        """During a takeover, the newest command that the person sent, as a row."""
        return None

    def revive_policy(self) -> None:
        """Replace a dead or hung policy. Raises `PraxisError` until the new one is ready."""

    def encode_task(self, text: str) -> PendingEncoding:
        """Raises `PraxisError` for a task that is known at once to be unusable."""
        return finished(None)

    def task_name(self, text: str) -> str:
        """The task as the policy spells it."""
        return text

    def change_settings(self, settings: Settings, changes: Mapping[str, Any]) -> None:
        """Apply all of the changes, or raise and apply none."""
