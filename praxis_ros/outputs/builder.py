"""Turns each tick into the messages to publish."""

from collections.abc import Sequence

from praxis_ros.control import Tick
from praxis_ros.inputs import Values
from praxis_ros.outputs.messages import ArmMessages, Make, Outgoing
from praxis_ros.rigs.kinematics import Chain
from praxis_ros.settings import Settings


class MessageBuilder:
    def __init__(self, settings: Settings, make: Make) -> None:
        self.arms = [
            ArmMessages(settings, group, layout, make) for group, _, layout in settings.arm_layouts
        ]
        self._dry_run = settings.dry_run
        self._moving = False

    def command_topics(self) -> dict[str, str]:
        """Type names by topic. A dry run has none."""
        arms = [] if self._dry_run else self.arms
        return {topic: name for arm in arms for topic, name in arm.command_topics().items()}

    def plan_topics(self) -> dict[str, str]:
        return {topic: name for arm in self.arms for topic, name in arm.plan_topics().items()}

    def commands(self, tick: Tick, stamp: int | None = None) -> list[Outgoing]:
        """Stamped with the tick's time, unless the moment of publication is given."""
        now = tick.time if stamp is None else stamp
        state = tick.reading.state
        if state is None or self._dry_run:
            return self.halt(now)
        if tick.action is None:
            last = self.halt(now)
            if tick.hold is not None:
                last += [found for arm in self.arms for found in arm.hold(now, tick.hold)]
            return last
        self._moving = True
        row = tick.action.values
        return [found for arm in self.arms for found in arm.commands(now, row, state)]

    def halt(self, now: int) -> list[Outgoing]:
        """Messages that stop the arms; none unless they were commanded since the last call."""
        was_moving, self._moving = self._moving, False
        return [found for arm in self.arms for found in arm.halt(now)] if was_moving else []

    def plan(self, now: int, rows: Values, chains: Sequence[Chain | None]) -> list[Outgoing]:
        """`chains` holds each `Inputs.arms[i].chain`; a joint-space arm's path needs it."""
        pairs = zip(self.arms, chains, strict=True)
        return [found for arm, chain in pairs for found in arm.plan(now, rows, chain)]
