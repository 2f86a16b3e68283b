"""The control loop: readings in, guarded actions out. Its caller supplies the time."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from praxis_ros.control.clock import RATE_HZ, TickClock
from praxis_ros.control.events import Cause, Findings, Permit, Phase, Progress, Stop, Tick
from praxis_ros.control.inference import Inference, InferenceError, LinkError, Request, Result
from praxis_ros.control.input_guard import InputGuard
from praxis_ros.control.motion_guard import MotionGuard, first
from praxis_ros.control.scheduler import Scheduler, Step
from praxis_ros.control.sent_targets import SentTargets
from praxis_ros.control.slow_motion import SlowMotion
from praxis_ros.inputs import SECOND, Reading, Values
from praxis_ros.inputs.margins import MarginTracker
from praxis_ros.policy.tasks import Encoding
from praxis_ros.settings import Settings
from praxis_ros.settings.changes import changed
from praxis_ros.settings.declaration import MAX_SEED

# After a hand-back. The shortest wait lets a controller find the node's publisher again.
SETTLING_TICKS, MAX_HAND_BACK_TICKS = 5, 5 * RATE_HZ


class Episode:
    """All that a start, a reset, a change of task or a takeover throws away."""

    def __init__(self, settings: Settings, margins: MarginTracker, requests: int = 0) -> None:
        self.scheduler = Scheduler(settings)
        self.pace = SlowMotion(settings, self.scheduler)
        self.arms = [
            MotionGuard(settings, group, layout, margins)
            for group, layout in zip(settings.arms, settings.rig.arms, strict=True)
        ]
        self.target: Values | None = None  # that the guards measure the next step from
        self.requests = requests
        self.handed_back = 0  # ticks ago
        self.open_request: Request | None = None
        self.previous: Reading | None = None  # the last tick's
        self.phase = Phase.WAITING


class Controller:
    """Call `tick` every 1/15 s, moving or not, and publish `Tick.action` if there is one."""

    def __init__(
        self,
        settings: Settings,
        inference: Inference,
        *,
        enforce_limits: bool = True,
        bundle_seed: int | None = None,
    ) -> None:
        """Only a replay leaves limits unenforced: the motion guard's stops are then just noted."""
        self.settings = settings
        self.task = settings.task
        self.encoding: Encoding | None = None  # of `task`, if that is free text
        self.permit = Permit.NONE
        self.episode = 0
        self.progress: Progress | None = None  # of the latest episode
        self.next_seed = bundle_seed if settings.seed < 0 else settings.seed
        self.taken_over = False
        self.last_stop: Stop | None = None  # why it is stopped
        self.input_fault: Stop | None = None  # what was wrong with the last tick's inputs
        self.margins = MarginTracker()
        self.input_guard = InputGuard(settings.guard, self.margins)
        self._enforce_limits = enforce_limits
        self._inference, self._bundle_seed = inference, bundle_seed
        self._clock = TickClock()
        self._sent = SentTargets(settings)
        self._running: Episode | None = None
        self._start_ticks = 0.0  # that a start may still wait for good inputs
        self._start_seed: int | None = None
        self._start_limit: float | None = None
        self._unreported: Stop | None = None
        self._unreported_changes: dict[str, Any] = {}

    @property
    def phase(self) -> Phase:
        if self.permit is not Permit.GRANTED:
            return Phase.STOPPED
        return self._running.phase if self._running else Phase.STARTING

    @property
    def fallback(self) -> str | None:
        """Why play is synchronous although overlap was asked for."""
        return self._running.scheduler.fallback if self._running else None

    def start(
        self, wait_seconds: float = 0.0, seed: int | None = None, time_limit: float | None = None
    ) -> None:
        """Begin an episode at the first tick with good inputs, if that comes in time.

        A start with a time limit (s) of its own is not renewed by a rewind.
        """
        if self.permit is not Permit.GRANTED:
            self.permit, self.last_stop = Permit.GRANTED, None
            self._start_ticks = wait_seconds * RATE_HZ
            self._start_seed, self._start_limit = seed, time_limit

    def stop(self, message: str = "asked to stop", cause: Cause = Cause.REQUESTED) -> None:
        """Final, even if the guard has already stopped the arm: only `start` undoes it."""
        if self.permit is Permit.GRANTED:
            self._halt(Stop(cause, message))
        self.permit = Permit.NONE

    def take_over(self) -> None:
        """No action comes until `hand_back`. The episode goes on, without its plan and history."""
        self.taken_over = True
        if self._running is not None:
            self._running = Episode(self.settings, self.margins, self._running.requests)
            self._running.phase = Phase.TAKEN_OVER

    def hand_back(self) -> None:
        """Starts nothing: only an episode that is still going resumes."""
        self.taken_over = False

    def change_settings(self, values: Mapping[str, Any]) -> None:
        """While stopped. `values` are by dotted name."""
        assert self.permit is not Permit.GRANTED
        self.settings = settings = changed(self.settings, values)
        self.input_guard = InputGuard(settings.guard, self.margins)
        if "seed" in values:
            self.next_seed = self._bundle_seed if settings.seed < 0 else settings.seed
        self._unreported_changes |= values

    def reset(self) -> None:
        """Drop the plan and the history. A running episode gives way to a new one."""
        if self._running is not None:
            self._running, self._start_ticks = None, 0.0

    def set_task(self, text: str, encoding: Encoding | None = None) -> None:
        self.task, self.encoding = text, encoding
        self.reset()

    def tick(
        self, now: int, reading: Reading, veto: Stop | None = None, command: Values | None = None
    ) -> Tick:
        """A `veto` ends an episode, or a start whose inputs are good. `command` is a person's."""
        clock, settings = self._clock, self.settings
        clock.advance(now, round(settings.guard.max_tick_gap * SECOND))
        if command is not None:
            self._sent.add(now, command)
        reading = self._sent.drop_explained_faults(now, reading)
        tick = Tick(now, reading, clock.missed, clock.lateness, veto=veto)
        self.margins.take()  # drops what others have asked the guard between two ticks
        self.input_fault = self.input_guard.check(now, reading)
        # A start that is content to wait, as autostart is, also waits out the first `/clock`.
        waits = self.phase is Phase.STARTING and self._start_ticks >= 1
        jump = None if waits else self.input_guard.clock_jump(clock.gap)
        if jump and clock.gap < 0 and self._expects_rewinds:
            jump = Stop(jump.cause, f"the clock was rewound by {-clock.gap / SECOND:.3f} s")

        findings, was_running = Findings(), self._running is not None
        if jump and self.phase is not Phase.STOPPED:
            self._halt(jump)
        if self.phase is Phase.STARTING:
            self._try_to_begin(tick, waits)
        if was_running or self._running:
            tick.findings = findings
        if self._running and (stop := self._go_on(self._running, tick)):
            tick.plan = None
            self._halt(stop)
        findings.measures = self.margins.take()
        if self.input_guard.stop_topic(reading):  # whichever cause came first
            self.permit = Permit.NONE
        if clock.gap < 0 and self.permit is Permit.AFTER_REWIND:
            self.start(float("inf"))

        tick.episode, tick.phase = self.episode, self.phase
        tick.taken_over = self.taken_over or tick.phase is Phase.TAKEN_OVER
        tick.command = command if tick.taken_over else None
        tick.stop, self._unreported = self._unreported, None
        tick.changes, self._unreported_changes = self._unreported_changes, {}
        return tick

    @property
    def _expects_rewinds(self) -> bool:
        return self.settings.restart_on_rewind and self.settings.use_sim_time

    def _halt(self, stop: Stop) -> None:
        loops = self._expects_rewinds and stop.cause is not Cause.OTHER_COMMANDER
        loops &= self._start_limit is None
        self._running, self.permit = None, Permit.AFTER_REWIND if loops else Permit.NONE
        self.last_stop = self._unreported = stop

    def _try_to_begin(self, tick: Tick, waits: bool) -> None:
        if self.input_fault is None and tick.veto is not None:
            self._halt(tick.veto)
        elif self.input_fault is None:
            self._begin(tick)
        elif waits and self.input_fault.cause is not Cause.STOP_TOPIC:
            self._start_ticks -= 1
        else:
            self._halt(self.input_fault)

    def _begin(self, tick: Tick) -> None:
        seed, self._start_seed = self._start_seed, None
        if seed is None and self.next_seed is not None:
            seed = self.next_seed
            self.next_seed = min(seed + self.settings.seed_step, MAX_SEED)
        limit = min(self._start_limit or math.inf, self.settings.max_episode_time or math.inf)
        self.episode += 1
        self.progress = Progress(self.episode, self.task, seed, tick.time, limit)
        self._running = Episode(self.settings, self.margins)
        tick.begins = True
        if self.taken_over:
            self._running.phase = Phase.TAKEN_OVER
        else:
            self._inference.begin(self.encoding or self.task or None, seed)

    def _go_on(self, episode: Episode, tick: Tick) -> Stop | None:
        progress = self.progress
        assert progress is not None
        tick.seed, duration = progress.seed, (tick.time - progress.start) / SECOND
        if episode.phase is Phase.TAKEN_OVER:
            progress.person_duration += duration - progress.duration
        progress.duration = duration
        if stop := self.input_fault or self.time_is_up(progress):
            return stop
        if episode.phase is Phase.TAKEN_OVER:
            episode.handed_back += not self.taken_over
            if self.person_still_drives(episode, tick.veto):
                return None
            seed = None if progress.seed is None else progress.seed + episode.requests
            self._inference.begin(self.encoding or self.task or None, seed)
        return tick.veto or self._run(episode, tick)

    def time_is_up(self, progress: Progress) -> Stop | None:
        if progress.duration < progress.time_limit:
            return None
        return Stop(Cause.TIME_LIMIT, f"the episode's {progress.time_limit:g} s are up")

    def person_still_drives(self, episode: Episode, veto: Stop | None) -> bool:
        """After a hand-back, their commands get some time to cease."""
        is_sending = veto is not None and veto.cause is Cause.OTHER_COMMANDER
        return episode.handed_back <= (MAX_HAND_BACK_TICKS if is_sending else SETTLING_TICKS)

    def _run(self, episode: Episode, tick: Tick) -> Stop | None:
        assert tick.reading.state is not None
        for arm in episode.arms:
            arm.measure(tick.reading.state)
        if not self.settings.dry_run and (
            stop := self._enforced([arm.check_arm(tick.time) for arm in episode.arms], tick)
        ):
            return stop

        scheduler = episode.scheduler
        fallback, overlapped = scheduler.fallback, scheduler.overlapping
        if stop := self._collect(episode, tick):
            return stop
        step = episode.pace.step(episode.target, tick.reading.state)
        if fallback is None:
            tick.note = scheduler.fallback

        if step.action and (stop := self._check_target(episode, tick, step.action.values)):
            return stop
        if step.action is None and self.settings.dry_run:
            episode.target = None  # the arm never went there, and the next chunk starts from it
            for arm in episode.arms:
                arm.forget_target()
        self._feed(
            episode, tick, step, fill_gap=overlapped and self.settings.schedule.slowdown == 1
        )
        tick.action = step.action
        if step.action and not self.settings.dry_run:
            self._sent.add(tick.time, step.action.values)
        episode.phase = Phase.MOVING if step.action else Phase.WAITING
        return None

    def _check_target(self, episode: Episode, tick: Tick, row: Values) -> Stop | None:
        assert tick.findings is not None and tick.reading.state is not None
        tick.findings.step = tick.reading.state if episode.target is None else episode.target, row
        episode.target = row
        return self._enforced([arm.check_target(row, tick.reading) for arm in episode.arms], tick)

    def _enforced(self, stops: list[Stop | None], tick: Tick) -> Stop | None:
        if self._enforce_limits:
            return first(stops)
        assert tick.findings is not None
        tick.findings.waived = first([tick.findings.waived, *stops])
        return None

    def _collect(self, episode: Episode, tick: Tick) -> Stop | None:
        try:
            result = tick.result = self._inference.poll(tick.time)
        except InferenceError as error:
            tick.failure = str(error)
            return self.inference_failed(error)
        if episode.open_request is None:
            return None
        if stop := self.inference_timeout(tick.time, episode.open_request):
            return stop
        if result is None or not self.answers(result, episode.open_request):
            return None
        if stop := self.chunk_not_finite(result):
            return stop
        episode.open_request = None
        tick.plan = episode.scheduler.accept(result.request.chunk, result.rows)
        return None

    def _feed(self, episode: Episode, tick: Tick, step: Step, fill_gap: bool) -> None:
        reading, previous = tick.reading, episode.previous
        assert reading.state is not None
        if step.observe:
            if fill_gap and previous is not None and previous.state is not None:
                # Overlap's history is by the clock: a missed tick repeats the sample before it.
                for _ in range(tick.missed):
                    self._inference.observe(previous.frames, previous.state, None)
            self._inference.observe(reading.frames, reading.state, step.ticks_left)
            tick.observed = True
        if step.request:
            episode.open_request = tick.request = Request(self.episode, episode.requests, tick.time)
            episode.requests += 1
            self._inference.request(tick.request)
        episode.previous = reading

    # The guard's checks on inference.

    def answers(self, result: Result, request: Request) -> bool:
        """False for a chunk that an earlier episode asked for."""
        return result.request == request

    def inference_failed(self, error: InferenceError) -> Stop | None:
        is_link = isinstance(error, LinkError)
        return Stop(Cause.LINK_LOST if is_link else Cause.INFERENCE_FAILED, str(error))

    def inference_timeout(self, now: int, request: Request) -> Stop | None:
        limit = self.settings.guard.inference_timeout
        if not self.margins.above("guard.inference_timeout", (now - request.time) / SECOND, limit):
            return None
        return Stop(
            Cause.INFERENCE_TIMEOUT, f"no chunk within {limit:g} s (guard.inference_timeout)"
        )

    def chunk_not_finite(self, result: Result) -> Stop | None:
        if np.isfinite(result.rows).all():
            return None
        return Stop(Cause.NOT_FINITE, "the policy returned NaN or infinity")
