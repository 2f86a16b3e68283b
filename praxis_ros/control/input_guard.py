"""The half of the guard that asks whether a tick's inputs can be trusted."""

from collections.abc import Iterator

import numpy as np

from praxis_ros.control.events import Cause, Stop
from praxis_ros.inputs import OTHER_CLOCK, SECOND, Reading, Stream
from praxis_ros.inputs.margins import MarginTracker
from praxis_ros.inputs.reading import Check
from praxis_ros.settings.declaration import Guard


class InputGuard:
    def __init__(self, limits: Guard, margins: MarginTracker | None = None) -> None:
        self._limits, self._margins = limits, margins or MarginTracker()

    def check(self, now: int, reading: Reading) -> Stop | None:
        return next(iter(self.faults(now, reading)), None)

    def faults(self, now: int, reading: Reading) -> list[Stop]:
        """All that is wrong, where `check` gives the first."""
        return [stop for stop in self._verdicts(now, reading) if stop]

    def _verdicts(self, now: int, reading: Reading) -> Iterator[Stop | None]:
        yield self.stop_topic(reading)
        if stop := self.unusable(reading):
            yield stop
            yield from (Stop(Cause.BAD_INPUT, problem) for problem in reading.more_problems)
        for stream in reading.streams:
            yield self.check_stream(now, stream)
        yield self.state_not_finite(reading)
        self._keep_measures(reading)
        if reading.doubts:
            yield from self.implausible(reading)

    def _keep_measures(self, reading: Reading) -> None:
        """Those of the inputs' own measures that count: a jump that was excused does not."""
        jumped = any(doubt.check is Check.JUMP for doubt in reading.doubts)
        for measure in reading.measures:
            counts = measure.name != "guard.joint_margin" or self._limits.check_range
            if measure.name.startswith("guard.jump_"):
                counts = self._limits.check_jumps and (jumped or not measure.exceeded)
            if counts:
                self._margins.keep(measure)

    def implausible(self, reading: Reading) -> list[Stop]:
        """The likeliest root first: a second publisher also causes the rest."""
        checks = (self.rival_publishers, self.out_of_range, self.state_jump, self.sources_disagree)
        return [stop for check in checks for stop in check(reading) or ()]

    def check_stream(self, now: int, stream: Stream) -> Stop | None:
        if stream.stamp is None:
            return self.missing(stream)
        return self.other_clock(stream) or self.stale(now, stream) or self.frozen_camera(stream)

    def age(self, now: int, stream: Stream) -> float:
        """Seconds since the data was measured."""
        if stream.stamp is None or not self._uses_stamps(stream):
            return (now - stream.arrival) / SECOND
        return (now - min(stream.stamp, stream.arrival)) / SECOND

    def clock_jump(self, gap: int) -> Stop | None:
        if gap < 0:
            return Stop(
                Cause.CLOCK_JUMP,
                f"the clock went back by {-gap / SECOND:.3f} s. For a looping bag, set "
                "use_sim_time and restart_on_rewind",
            )
        if self._margins.above("guard.max_tick_gap", gap / SECOND, self._limits.max_tick_gap):
            return Stop(
                Cause.CLOCK_JUMP,
                f"{gap / SECOND:.2f} s passed between two ticks (guard.max_tick_gap): the clock "
                "jumped or the node was stalled",
            )
        return None

    def stop_topic(self, reading: Reading) -> Stop | None:
        if not reading.stop_requested:
            return None
        return Stop(Cause.STOP_TOPIC, reading.stop_reason or f"{self._limits.stop_topic} is true")

    def unusable(self, reading: Reading) -> Stop | None:
        return None if reading.problem is None else Stop(Cause.BAD_INPUT, reading.problem)

    def missing(self, stream: Stream) -> Stop | None:
        return Stop(Cause.MISSING_INPUT, f"nothing has arrived for {stream.name}")

    def other_clock(self, stream: Stream) -> Stop | None:
        if stream.stamp is None or not self._uses_stamps(stream):
            return None
        lead = stream.stamp - stream.arrival
        ahead, limit = max(lead, 0) / SECOND, self._limits.max_stamp_lead
        is_ahead = self._margins.above("guard.max_stamp_lead", ahead, limit, stream.name)
        if lead > -OTHER_CLOCK and not is_ahead:
            return None
        if stream.stamp == 0:
            return Stop(
                Cause.OTHER_CLOCK,
                f"{stream.name} has no stamps. Fix its driver, or {_without_stamps(stream)}",
            )
        return Stop(
            Cause.OTHER_CLOCK,
            f"{stream.name} is stamped {abs(lead) / SECOND:.2f} s "
            f"{'ahead of' if lead > 0 else 'behind'} this node's clock. Give every node the same "
            "use_sim_time, and synchronise the computers' clocks"
            + (f", or {_without_stamps(stream)}" if stream.is_camera else ""),
        )

    def stale(self, now: int, stream: Stream) -> Stop | None:
        name = "max_camera_age" if stream.is_camera else "max_state_age"
        age, limit = self.age(now, stream), getattr(self._limits, name)
        if not self._margins.above(f"guard.{name}", age, limit, stream.name):
            return None
        message = f"{stream.name} is {age:.2f} s old (guard.{name} is {limit:g} s)"
        if stream.is_camera and now - stream.arrival <= limit * SECOND / 2:
            message += (
                ". Its frames do arrive, with old stamps: if the picture is live and the stamps "
                f"are wrong, as usb_cam 0.8.1's are, {_without_stamps(stream)}"
            )
        return Stop(Cause.STALE_INPUT, message)

    def frozen_camera(self, stream: Stream) -> Stop | None:
        if not (self._limits.check_frozen and stream.is_camera):
            return None
        still = stream.still_for / SECOND
        if not self._margins.above(
            "guard.frozen_time", still, self._limits.frozen_time, stream.name
        ):
            return None
        return Stop(
            Cause.FROZEN_INPUT,
            f"{stream.name} has sent the same pixels for {still:.1f} s. "
            "For a simulator, set guard.check_frozen to false",
        )

    def state_not_finite(self, reading: Reading) -> Stop | None:
        if reading.state is None or np.isfinite(reading.state).all():
            return None
        names = ", ".join(stream.name for stream in reading.streams if not stream.is_camera)
        return Stop(Cause.NOT_FINITE, f"NaN or infinity in the arm's state from {names}")

    def out_of_range(self, reading: Reading) -> list[Stop]:
        return _doubts(reading, Check.RANGE) if self._limits.check_range else []

    def state_jump(self, reading: Reading) -> list[Stop]:
        return _doubts(reading, Check.JUMP) if self._limits.check_jumps else []

    def rival_publishers(self, reading: Reading) -> list[Stop]:
        checks = (Check.RIVALS, Check.GRIPPER_RIVALS)
        return _doubts(reading, *checks) if self._limits.check_sources else []

    def sources_disagree(self, reading: Reading) -> list[Stop]:
        return _doubts(reading, Check.SOURCES) if self._limits.check_sources else []

    def _uses_stamps(self, stream: Stream) -> bool:
        return self._limits.use_stamps and stream.use_stamps


def _doubts(reading: Reading, *checks: Check) -> list[Stop]:
    found = (doubt.message for doubt in reading.doubts if doubt.check in checks)
    return [Stop(Cause.IMPLAUSIBLE_STATE, message) for message in found]


def _without_stamps(stream: Stream) -> str:
    return f"set {f'cameras.{stream.view}' if stream.view else 'guard'}.use_stamps to false"
