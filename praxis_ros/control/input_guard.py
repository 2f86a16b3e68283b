"""The guard's checks on a tick's inputs."""

from collections.abc import Iterator

import numpy as np

from praxis_ros.control.events import Cause, Stop
from praxis_ros.inputs import OTHER_CLOCK, SECOND, Reading, Stream
from praxis_ros.inputs.faults import InputCheck
from praxis_ros.inputs.margins import MarginTracker
from praxis_ros.settings.declaration import Guard, Settings


class InputGuard:
    def __init__(self, limits: Guard, margins: MarginTracker | None = None) -> None:
        self._limits, self._margins = limits, margins or MarginTracker()

    def check(self, now: int, reading: Reading) -> Stop | None:
        return next(iter(self.faults(now, reading)), None)

    def faults(self, now: int, reading: Reading) -> list[Stop]:
        """Every fault. `check` gives only the first."""
        return [stop for stop in self._run_checks(now, reading) if stop]

    def _run_checks(self, now: int, reading: Reading) -> Iterator[Stop | None]:
        yield self.stop_topic(reading)
        if stop := self.unusable(reading):
            yield stop
            yield from (Stop.of(Cause.BAD_INPUT, problem) for problem in reading.more_problems)
        for stream in reading.streams:
            yield self.check_stream(now, stream)
        yield self.state_not_finite(reading)
        self._keep_measures(reading)
        if reading.doubts:
            yield from self.implausible(reading)

    def _keep_measures(self, reading: Reading) -> None:
        """Keep the inputs' measures, except for disabled checks and jumps that we commanded."""
        jumped = any(fault.check is InputCheck.JUMP for fault in reading.doubts)
        for measure in reading.measures:
            counts = measure.name != "guard.joint_margin" or self._limits.check_range
            if measure.name.startswith("guard.jump_"):
                counts = self._limits.check_jumps and (jumped or not measure.exceeded)
            if counts:
                self._margins.keep(measure)

    def implausible(self, reading: Reading) -> list[Stop]:
        """The likeliest root cause first: a second publisher also triggers the other checks."""
        checks = (self.duplicates, self.out_of_range, self.state_jump, self.sources_disagree)
        return [stop for check in checks for stop in check(reading) or ()]

    def untrusted_arms(self, now: int, reading: Reading, settings: Settings) -> set[str]:
        """The arms whose pose or joints are missing, old, damaged or implausible."""
        arms, state = settings.arms.keys(), reading.known_state
        if state is None:
            return set(arms)
        faults = self.implausible(reading)
        found = {f.group for f in reading.doubts if Stop.of(Cause.IMPLAUSIBLE_STATE, f) in faults}
        for group, _, layout in settings.arm_layouts:
            if not np.isfinite(state[layout.pose or layout.joints]).all():
                found.add(group)
        problems = filter(None, (reading.problem, *reading.more_problems))
        damaged = {topic for each in problems for topic in Stop.of(Cause.BAD_INPUT, each).sources}
        for stream in reading.streams:
            # A missing stream may name no arm, but it has left its own arm's values NaN.
            if stream.is_camera or stream.is_force or stream.is_gripper or stream.stamp is None:
                continue
            if self.check_stream(now, stream) or damaged.intersection(stream.topics):
                found.update([stream.group] if stream.group else arms)
        return found.intersection(arms)

    def check_stream(self, now: int, stream: Stream) -> Stop | None:
        if stream.stamp is None:
            return self.missing(stream)
        return (
            self.other_clock(stream) or self.stale(now, stream) or self.frozen_camera(now, stream)
        )

    def age(self, now: int, stream: Stream) -> float:
        """Seconds since the data was measured."""
        if stream.stamp is None or not self._uses_stamps(stream):
            return (now - stream.arrival) / SECOND
        return (now - min(stream.stamp, stream.arrival)) / SECOND

    def clock_jump(self, gap: int) -> Stop | None:
        if gap < 0:
            text = f"the clock went back by {-gap / SECOND:.3f} s"
            fix = "For a looping bag, set use_sim_time and restart_on_rewind"
            return Stop(Cause.CLOCK_JUMP, text, setting="restart_on_rewind", fix=fix)
        setting = "guard.max_tick_gap"
        if self._margins.above(setting, gap / SECOND, self._limits.max_tick_gap):
            text = f"{gap / SECOND:.2f} s passed between two ticks ({setting}): the clock jumped"
            return Stop(Cause.CLOCK_JUMP, f"{text} or the node was stalled", setting=setting)
        return None

    def stop_topic(self, reading: Reading) -> Stop | None:
        if not reading.stop_requested:
            return None
        reason = reading.stop_reason or f"{self._limits.stop_topic} is true"
        return Stop.of(Cause.STOP_TOPIC, reason)

    def unusable(self, reading: Reading) -> Stop | None:
        return None if reading.problem is None else Stop.of(Cause.BAD_INPUT, reading.problem)

    def missing(self, stream: Stream) -> Stop | None:
        return Stop(Cause.MISSING_INPUT, f"nothing has arrived for {stream.name}", stream.topics)

    def other_clock(self, stream: Stream) -> Stop | None:
        if stream.stamp is None or not self._uses_stamps(stream):
            return None
        lead = stream.stamp - stream.arrival
        ahead, limit = max(lead, 0) / SECOND, self._limits.max_stamp_lead
        is_ahead = self._margins.above("guard.max_stamp_lead", ahead, limit, stream.name)
        if lead > -OTHER_CLOCK and not is_ahead:
            return None
        setting = _stamp_setting(stream)
        if stream.stamp == 0:
            text, fix = f"{stream.name} has no stamps", f"Fix its driver, or set {setting} to false"
        else:
            side = "ahead of" if lead > 0 else "behind"
            text = f"{stream.name} is stamped {abs(lead) / SECOND:.2f} s {side} this node's clock"
            fix = "Give every node the same use_sim_time, and synchronise the computers' clocks"
            fix += f", or set {setting} to false" if stream.is_camera else ""
        return Stop(Cause.OTHER_CLOCK, text, stream.topics, setting, fix)

    def stale(self, now: int, stream: Stream) -> Stop | None:
        name = "max_camera_age" if stream.is_camera else "max_state_age"
        setting, age, limit = f"guard.{name}", self.age(now, stream), getattr(self._limits, name)
        if not self._margins.above(setting, age, limit, stream.name):
            return None
        text, fix = f"{stream.name} is {age:.2f} s old ({setting} is {limit:g} s)", ""
        if stream.is_camera and now - stream.arrival <= limit * SECOND / 2:
            fix = (
                "Its frames do arrive, with old stamps: if the picture is live and the stamps "
                f"are wrong, as usb_cam 0.8.1's are, set {_stamp_setting(stream)} to false"
            )
        return Stop(Cause.STALE_INPUT, text, stream.topics, setting, fix)

    def frozen_camera(self, now: int, stream: Stream) -> Stop | None:
        if not (self._limits.check_frozen and stream.is_camera):
            return None
        setting, still = "guard.frozen_time", stream.still_for / SECOND
        is_frozen = self._margins.above(setting, still, self._limits.frozen_time, stream.name)
        if still and self._limits.repeated_frames_age and not is_frozen:
            setting, age = "guard.max_camera_age", self.age(now, stream) + still
            is_frozen = self._margins.above(setting, age, self._limits.max_camera_age, stream.name)
        if not is_frozen:
            return None
        text = f"{stream.name} has sent the same pixels for {still:.1f} s"
        fix = "Check its driver. For a noise-free simulator, set guard.check_frozen to false"
        return Stop(Cause.FROZEN_INPUT, text, stream.topics, setting, fix)

    def state_not_finite(self, reading: Reading) -> Stop | None:
        if reading.state is None or np.isfinite(reading.state).all():
            return None
        streams = [
            stream for stream in reading.streams if not (stream.is_camera or stream.is_force)
        ]
        names = ", ".join(stream.name for stream in streams)
        topics = tuple(dict.fromkeys(topic for stream in streams for topic in stream.topics))
        return Stop(Cause.NOT_FINITE, f"NaN or infinity in the arm's state from {names}", topics)

    def out_of_range(self, reading: Reading) -> list[Stop]:
        return _found_by(reading, InputCheck.RANGE) if self._limits.check_range else []

    def state_jump(self, reading: Reading) -> list[Stop]:
        return _found_by(reading, InputCheck.JUMP) if self._limits.check_jumps else []

    def duplicates(self, reading: Reading) -> list[Stop]:
        checks = (InputCheck.DUPLICATE_PUBLISHER, InputCheck.DUPLICATE_GRIPPER_PUBLISHER)
        return _found_by(reading, *checks) if self._limits.check_sources else []

    def sources_disagree(self, reading: Reading) -> list[Stop]:
        return _found_by(reading, InputCheck.DISAGREEMENT) if self._limits.check_sources else []

    def _uses_stamps(self, stream: Stream) -> bool:
        return self._limits.use_stamps and stream.use_stamps


def frozen_arms(settings: Settings, reading: Reading) -> list[str]:
    """The arms whose values have been identical for longer than a state may be old."""
    limit, times = settings.guard.max_state_age * SECOND, reading.unchanged_for
    found = [group for group, time in zip(settings.arms, times, strict=False) if time > limit]
    return found if settings.guard.check_frozen else []


def _found_by(reading: Reading, *checks: InputCheck) -> list[Stop]:
    faults = (fault for fault in reading.doubts if fault.check in checks)
    return [Stop.of(Cause.IMPLAUSIBLE_STATE, fault) for fault in faults]


def _stamp_setting(stream: Stream) -> str:
    return f"cameras.{stream.view}.use_stamps" if stream.view else "guard.use_stamps"
