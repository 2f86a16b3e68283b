"""One episode: asks the policy for chunks, and passes their rows through the motion guard."""

import dataclasses
import itertools

import numpy as np

from praxis_ros.control.clock import RATE_HZ
from praxis_ros.control.events import Cause, Phase, Progress, Stop, Tick
from praxis_ros.control.inference import Inference, InferenceError, LinkError, Request, Result
from praxis_ros.control.motion_guard import MotionGuard, first
from praxis_ros.control.rest import RestTimer
from praxis_ros.control.scheduler import Scheduler, Step
from praxis_ros.control.slow_motion import SlowMotion
from praxis_ros.inputs import SECOND, Reading, Values
from praxis_ros.inputs.margins import MarginTracker
from praxis_ros.motion.planner import Planner
from praxis_ros.policy.tasks import Task
from praxis_ros.settings import Settings
from praxis_ros.settings.declaration import ScheduleSettings

# Ticks to wait after a hand-back: at least the first, so that the arm's controller finds the
# node's publisher again, and at most the second, for the person's commands to cease.
SETTLING_TICKS, MAX_HAND_BACK_TICKS = 5, 5 * RATE_HZ


class Episode:
    """It proposes actions and reports faults. Only the controller starts or stops it."""

    follows_policy = True

    def __init__(
        self,
        settings: Settings,
        inference: Inference,
        task: Task | None,
        progress: Progress,
        planner: Planner,
        margins: MarginTracker,
        enforce_limits: bool,
    ) -> None:
        self._settings, self._inference, self._task = settings, inference, task
        self._progress, self._margins, self._enforce_limits = progress, margins, enforce_limits
        self._planner, self._requests = planner, 0
        self._clear()
        self.phase = Phase.WAITING

    def begin_history(self) -> None:
        """Start the policy afresh. After a takeover, the chunks' seeds go on counting."""
        seed = self._progress.seed
        self._inference.begin(self._task, None if seed is None else seed + self._requests)

    def pause(self) -> None:
        """For a takeover: drop the plan and the history."""
        self._clear()
        self.phase = Phase.TAKEN_OVER

    def _clear(self) -> None:
        settings = self._settings
        self.scheduler = Scheduler(settings)
        self._pace = SlowMotion(settings, self.scheduler)
        self._rest = RestTimer(settings)
        self._planner.begin(settings.schedule.slowdown, self.follows_policy)
        self._guards = [
            MotionGuard(settings, group, layout, self._margins)
            for group, _, layout in settings.arm_layouts
        ]
        self._target: Values | None = None  # the policy's last
        self._sent: Values | None = None  # the last that was sent
        self._open_request: Request | None = None
        self._previous: Reading | None = None  # the last tick's
        self._ticks_since_hand_back = 0

    def tick(self, tick: Tick, input_fault: Stop | None, taken_over: bool) -> Stop | None:
        """Fills in the tick, and returns what ends the episode."""
        progress = self._progress
        tick.seed, duration = progress.seed, (tick.time - progress.start) / SECOND
        if self.phase is Phase.TAKEN_OVER:
            progress.person_duration += duration - progress.duration
        progress.duration = duration
        if stop := input_fault or self._time_is_up():
            return stop
        if self.phase is Phase.TAKEN_OVER:
            self._ticks_since_hand_back += not taken_over
            cause = tick.veto and tick.veto.cause
            wait = MAX_HAND_BACK_TICKS if cause is Cause.OTHER_COMMANDER else SETTLING_TICKS
            if self._ticks_since_hand_back <= wait or cause is Cause.NOT_READY:
                return None
            self.begin_history()
        return tick.veto or self.play(tick)

    def play(self, tick: Tick) -> Stop | None:
        """Check the arm, take a chunk that has come, choose a row, and feed the policy."""
        settings, state = self._settings, tick.reading.state
        assert state is not None
        for guard in self._guards:
            guard.measure(state)
        if not settings.dry_run and (
            stop := self._enforced([guard.check_arm(tick.time) for guard in self._guards], tick)
        ):
            return stop

        fallback, overlapped = self.scheduler.fallback, self.scheduler.overlapping
        if stop := self._take_chunk(tick):
            return stop
        if tick.plan is not None and (stop := self._plan(tick, tick.plan)):
            return stop
        step = self._pace.step(self._target, state)
        if fallback is None:
            tick.note = self.scheduler.fallback
        if step.action and self.follows_policy and (stop := self._rest.count(state)):
            return stop

        if step.action is None and settings.dry_run:
            self._target = self._sent = None  # the arm never went there: start from it again
            self._planner.release()
            for guard in self._guards:
                guard.forget_target()
        if stop := self._check_command(tick, step.action.values if step.action else None):
            return stop
        self._feed(tick, step, fill_gap=overlapped and settings.schedule.slowdown == 1)
        tick.action = step.action
        self.phase = Phase.MOVING if step.action else Phase.WAITING
        return None

    def _plan(self, tick: Tick, rows: Values) -> Stop | None:
        """Plan a chunk, and check all of it before any of it moves the arm."""
        reading = tick.reading
        assert reading.state is not None
        if (forecast := self._planner.plan(rows, reading)) is None:
            return None
        found = [
            (fault.row + 1, Stop(Cause(fault.cause), fault.message, (), fault.setting, fault.fix))
            for fault in forecast.faults
        ]
        previous = reading.state if self._target is None else self._target
        asked, settings = np.vstack([previous, rows]), self._settings
        by_row = dataclasses.replace(settings, schedule=ScheduleSettings())  # without slow mode
        for group, _, layout in settings.arm_layouts if self._planner.shapes else ():
            guard = MotionGuard(by_row, group, layout, self._margins)
            guard.measure(reading.state)
            found += itertools.islice(guard.check_ahead(asked, forecast.rows, reading), 1)
        if not found:
            return None
        row, stop = min(found, key=lambda item: item[0])
        seconds = row * self._settings.schedule.slowdown / RATE_HZ
        stop = dataclasses.replace(stop, message=f"in {seconds:.1f} s, {stop.message}")
        return self._enforced([stop], tick)

    def _check_command(self, tick: Tick, row: Values | None) -> Stop | None:
        """`row` is the policy's. A shaped arm also moves on while there is none."""
        reading, setpoint = tick.reading, self._planner.propose(row)
        assert tick.findings is not None and reading.state is not None
        if (sent := setpoint.row if setpoint else row) is None:
            return None
        tick.findings.step = reading.state if self._sent is None else self._sent, sent
        self._target, self._sent = self._target if row is None else row, sent
        stops = [guard.check_target(sent, reading) for guard in self._guards]
        if (stop := self._enforced(stops, tick)) is None and setpoint:
            self._planner.commit(setpoint)
            tick.setpoint = setpoint
        return stop

    def _enforced(self, stops: list[Stop | None], tick: Tick) -> Stop | None:
        if self._enforce_limits:
            return first(stops)
        assert tick.findings is not None
        tick.findings.waived = first([tick.findings.waived, *stops])
        return None

    def _take_chunk(self, tick: Tick) -> Stop | None:
        try:
            result = tick.result = self._inference.poll(tick.time)
        except InferenceError as error:
            tick.failure = str(error)
            return self._inference_failed(error)
        if self._open_request is None:
            return None
        if stop := self._inference_timeout(tick.time, self._open_request):
            return stop
        if result is None or not self._is_expected(result):
            return None
        if stop := self._chunk_not_finite(result):
            return stop
        self._open_request = None
        tick.plan = self.scheduler.accept(result.request.chunk, result.rows)
        return None

    def _feed(self, tick: Tick, step: Step, fill_gap: bool) -> None:
        reading, previous = tick.reading, self._previous
        assert reading.state is not None
        if step.observe:
            if fill_gap and previous is not None and previous.state is not None:
                # Overlap needs an observation for every period: a missed tick repeats the last.
                for _ in range(tick.missed):
                    self._inference.observe(previous.frames, previous.state, None)
            self._inference.observe(reading.frames, reading.state, step.ticks_left)
            tick.observed = True
        if step.request:
            request = Request(self._progress.episode, self._requests, tick.time)
            self._open_request = tick.request = request
            self._requests += 1
            self._inference.request(request)
        self._previous = reading

    def _time_is_up(self) -> Stop | None:
        if self._progress.duration < self._progress.time_limit:
            return None
        limit = self._progress.time_limit
        setting = "max_episode_time" * (limit == self._settings.max_episode_time)
        text = f"the episode's {limit:g} s are up" + f" ({setting})" * bool(setting)
        return Stop(Cause.TIME_LIMIT, text, setting=setting)

    def _is_expected(self, result: Result) -> bool:
        """False for a chunk that an earlier episode asked for."""
        return result.request == self._open_request

    def _inference_failed(self, error: InferenceError) -> Stop | None:
        cause = Cause.LINK_LOST if isinstance(error, LinkError) else Cause.INFERENCE_FAILED
        return Stop(cause, str(error))

    def _inference_timeout(self, now: int, request: Request) -> Stop | None:
        name, limit = "guard.inference_timeout", self._settings.guard.inference_timeout
        if not self._margins.above(name, (now - request.time) / SECOND, limit):
            return None
        return Stop(Cause.INFERENCE_TIMEOUT, f"no chunk within {limit:g} s ({name})", setting=name)

    def _chunk_not_finite(self, result: Result) -> Stop | None:
        if np.isfinite(result.rows).all():
            return None
        return Stop(Cause.NOT_FINITE, "the policy returned NaN or infinity")
