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
        state, row = tick.reading.known_state, tick.sent
        if state is None or row is None or self._dry_run:
            return self.halt(now)
        self._moving |= tick.hold is None
        found = [] if tick.hold is None else self.halt(now)
        for arm, points in self.commanded_arms(tick):
            if points is not None:
                found.append(arm.spline(now, points, row, now - tick.time + tick.lateness))
            elif tick.hold is None or arm.settings.command.type != "twist":
                found.append(arm.command(now, row, state))
            if arm.commands_gripper(tick):
                found += arm.grip(row)
        return found

    def commanded_arms(self, tick: Tick) -> list[tuple[ArmMessages, Values | None]]:
        """The arms that get the tick's row, each with its spline's control points if it has any."""
        splines = tick.setpoint.joints if tick.setpoint else [None] * len(self.arms)
        pairs = zip(self.arms, splines, strict=True)
        return [(arm, points) for arm, points in pairs if arm.group not in tick.untrusted_arms]

    def halt(self, now: int) -> list[Outgoing]:
        """Messages that stop the arms; none unless they were commanded since the last call."""
        was_moving, self._moving = self._moving, False
        return [found for arm in self.arms for found in arm.halt(now)] if was_moving else []

    def plan(self, now: int, rows: Values, chains: Sequence[Chain | None]) -> list[Outgoing]:
        """`chains` holds each `Inputs.arms[i].chain`; a joint-space arm's path needs it."""
        pairs = zip(self.arms, chains, strict=True)
        return [found for arm, chain in pairs for found in arm.plan(now, rows, chain)]
