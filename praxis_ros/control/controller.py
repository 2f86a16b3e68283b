"""The state machine that decides whether the arm may move.

Requests and ticks go in; guarded actions and a `Snapshot` come out. The node, replay and simulation
all drive this one class. A `request_...` method checks a request and may refuse it. Each change of
state between two ticks is an `Event`, which a recording keeps and `apply` repeats.
"""

import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

from praxis_ros.control.clock import PERIOD, RATE_HZ, TickClock
from praxis_ros.control.contact import ContactGuard
from praxis_ros.control.environment import Environment, PendingEncoding
from praxis_ros.control.episode import Episode
from praxis_ros.control.events import Cause, Event, Findings, Permit, Phase, Progress, Stop, Tick
from praxis_ros.control.hold import hold_target
from praxis_ros.control.homing import Homing, LastCommand, kept_grips, require_home
from praxis_ros.control.inference import Inference
from praxis_ros.control.input_guard import InputGuard
from praxis_ros.control.lease import Lease
from praxis_ros.control.motion_guard import outside_limits
from praxis_ros.control.sent_targets import SentTargets
from praxis_ros.control.snapshot import Goal, Snapshot
from praxis_ros.control.stop_history import LAUNCH, Receipt, StopHistory
from praxis_ros.errors import PraxisError
from praxis_ros.inputs import SECOND, Reading, Values, resolve_at_root
from praxis_ros.inputs.margins import MarginTracker
from praxis_ros.inputs.stops import StopTopics
from praxis_ros.motion.planner import Planner
from praxis_ros.policy.tasks import Encoding
from praxis_ros.settings import Settings
from praxis_ros.settings.changes import changed, changes_in
from praxis_ros.settings.declaration import MAX_SEED

# What a start that may wait waits out: inputs and controllers that are not up yet.
AWAITED = frozenset(
    (
        *(Cause.MISSING_INPUT, Cause.STALE_INPUT, Cause.FROZEN_INPUT, Cause.BAD_INPUT),
        *(Cause.IMPLAUSIBLE_STATE, Cause.OTHER_CLOCK, Cause.NOT_FINITE, Cause.NO_LISTENER),
    )
)
STOP_EVENTS = {"cancel": Cause.CANCELLED, "finish": Cause.JUDGED}  # "stop" is every other
EXTRA_TICK = PERIOD // 10  # a tick that is this early has come between two regular ones


class Controller:
    """Call `tick` every 1/15 s, moving or not, and publish `Tick.action` if there is one."""

    def __init__(
        self,
        settings: Settings,
        inference: Inference | None,
        *,
        enforce_limits: bool = True,
        bundle_seed: int | None = None,
        instant_answers: bool = False,
        clock: Callable[[], Receipt] = lambda: LAUNCH,
    ) -> None:
        """Without `inference` it is unconfigured. `clock` dates a stop that has no receipt.

        Only a replay leaves limits unenforced: the motion guard's stops are then just noted. With
        `instant_answers`, a chunk's first row is played in the tick that asked for it.
        """
        self._enforce_limits, self._instant_answers = enforce_limits, instant_answers
        # These outlive a cleanup.
        self._clock, self._stops = clock, StopHistory()
        self.stop_topics = StopTopics(settings.guard, resolve_at_root)
        self.taken_over = False
        self.starts = 0  # that were granted
        self.configure(settings, inference, Environment(), bundle_seed)

    def configure(
        self,
        settings: Settings,
        inference: Inference | None,
        environment: Environment,
        bundle_seed: int | None = None,
        encoding: Encoding | None = None,
    ) -> None:
        self.settings, self._inference, self._environment = settings, inference, environment
        self.permit = Permit.NONE
        self.task, self.encoding = settings.task, encoding  # the second only for free text
        self.next_task: str | None = None  # chosen, and not yet in effect
        self._next_encoding: PendingEncoding | None = None
        self._task_failure: str | None = None  # why `next_task` never will be
        self.lease = Lease(self, self._clock)
        self.episode = 0
        self.progress: Progress | None = None  # of the latest episode
        self.next_seed = bundle_seed if settings.seed < 0 else settings.seed
        self.last_tick: Tick | None = None
        self.last_stop: Stop | None = None  # why it is stopped
        self.input_faults: list[Stop] = []  # of the last tick
        self.margins = MarginTracker()
        self.input_guard = InputGuard(settings.guard, self.margins)
        self._contact = ContactGuard(settings.guard.max_force, self.margins)
        self._bundle_seed = bundle_seed
        self._tick_clock, self._sent = TickClock(), SentTargets(settings)
        self._planner = Planner(settings, RATE_HZ, self.margins)
        self._is_planner_outdated = False  # by a change of settings
        self._running: Episode | None = None
        self._last_command: LastCommand | None = None
        self._commanded: Values | None = None  # the last target, until it is held
        self._goal: Goal | None = None
        self._start = Event("start")  # the last one that was granted
        self._start_ticks = 0.0  # that it may still wait for good inputs
        self._is_tared = False  # since that start: a reset or a new task keeps the forces' zero
        self._unreported_stop: Stop | None = None
        self._unreported_changes: dict[str, Any] = {}
        self.stop_topics.forget_released()  # those are in the stop history already

    def cleanup(self, reason: str) -> None:
        try:
            self.stop(reason)
        finally:
            self.configure(self.settings, None, Environment())

    # The state

    @property
    def phase(self) -> Phase:
        if self._inference is None:
            return Phase.UNCONFIGURED
        if self.permit is not Permit.GRANTED:
            return Phase.STOPPED
        if self._running is None:
            return Phase.STARTING
        is_homing = isinstance(self._running, Homing) and self._running.phase.plays
        return Phase.HOMING if is_homing else self._running.phase

    @property
    def is_busy(self) -> bool:
        return self.permit is not Permit.NONE or self._goal is not None

    @property
    def chosen_task(self) -> str:
        return self.task if self.next_task is None else self.next_task

    @property
    def input_fault(self) -> Stop | None:
        return next(iter(self.input_faults), None)

    @property
    def fallback(self) -> str | None:
        """Why play is synchronous although overlap was asked for."""
        return self._running.scheduler.fallback if self._running else None

    def snapshot(self, now: int) -> Snapshot:
        at_rest, tick = self.phase in (Phase.STOPPED, Phase.STARTING), self.last_tick
        return Snapshot(
            phase=self.phase,
            permit=self.permit,
            starts=self.starts,
            taken_over=self.taken_over,
            lease_holder=self.lease.holder,
            stop=self.last_stop,
            task="" if self._inference is None else self._environment.task_name(self.task),
            next_task=self.next_task or "",
            task_failure=self._task_failure,
            episode=self.episode,
            success=self.progress.success if self.progress else None,
            dry_run=self._inference is not None and self.settings.dry_run,
            fallback=self.fallback,
            has_ticked=self.last_tick is not None,
            input_cause=self.input_fault.cause if self.input_fault else None,
            progress=self.progress and dataclasses.replace(self.progress),
            delay=tick.veto if tick and self.phase is Phase.STARTING else None,
            input_faults=tuple(self.input_faults),
            start_blockers=tuple(self.start_blockers(now)) if at_rest else (),
        )

    # Requests that are never refused

    def stop(
        self,
        message: str = "asked to stop",
        cause: Cause = Cause.REQUESTED,
        receipt: Receipt | None = None,
    ) -> None:
        """Final, even if the guard has already stopped the arm: only a later start undoes it."""
        self._remember_stop(message, receipt)
        name: Any = next((name for name in STOP_EVENTS if STOP_EVENTS[name] is cause), "stop")
        self.apply(Event(name, message), cause)

    def take_over(self, receipt: Receipt | None = None) -> None:
        """No action comes until `hand_back`. The episode goes on, without its plan and history.

        It counts as a stop against every start and hand-back that was sent before it.
        """
        self._remember_stop("a person took the arm", receipt)
        if not self.taken_over:
            self.apply(Event("take_over"))

    def receive_stop_message(self, topic: str, message: Any, now: int, receipt: Receipt) -> None:
        """The next tick reads the topic's latch, and ends the episode."""
        if self.stop_topics.receive(topic, message, now):
            self._remember_stop(f"{topic} was true", receipt)

    # Requests that are checked. Each raises `PraxisError` with every reason for a refusal.

    def request_start(self, receipt: Receipt, now: int, wait_seconds: float | None = None) -> bool:
        """False if it had been started already. With no time to wait, all must be well now."""
        self.lease.require_free()
        self._require_task()
        self._check_start(receipt, now, wait_seconds is not None)
        is_new = self.permit is not Permit.GRANTED
        self.start(wait_seconds or 0.0)
        return is_new

    def request_leased_start(self, holder: str, receipt: Receipt, now: int) -> None:
        self.lease.require_held(holder)
        self._require_task()
        self._check_start(receipt, now, alone=True)
        self.start(time_limit=self.settings.max_episode_time)

    def request_goal(self, goal: Goal, receipt: Receipt, now: int) -> None:
        """One episode, which begins once its task is encoded. `goal.stop` tells when it is over."""
        goal.check()
        self.lease.require_free()
        self._require_no_goal()
        self._check_start(receipt, now, alone=True)  # first, so that a refusal keeps the task
        if goal.task.strip():
            self.request_change({"task": goal.task}, now)
        self._goal, goal.receipt = goal, receipt
        self.poll(now)

    def request_home(self, receipt: Receipt, now: int) -> None:
        """A slow move to `arm.home`, under the rules of a start. It ends with the cause `homed`."""
        self._require_no_goal()
        self._check_start(receipt, now, alone=True, needs_policy=False)
        require_home(self.settings)
        self.starts += 1
        assert self.last_tick is not None and self.last_tick.reading.state is not None
        grips = kept_grips(self.settings, self.last_tick.reading.state, self._last_command)
        self.apply(Event("home", "0", grips=grips))

    def request_hand_back(self, receipt: Receipt, now: int) -> bool:
        """True if an episode goes on, which is held to the rules of a start."""
        resumes = self.permit is Permit.GRANTED
        if self.taken_over:
            reasons = self._ordering_problems(receipt, "this")
            if resumes:  # the episode itself waits for the person's commands to cease
                found = self.start_blockers(now)
                reasons += self._policy_problems()
                reasons += [str(stop) for stop in found if stop.cause is not Cause.OTHER_COMMANDER]
            if reasons:
                raise PraxisError(f"the person keeps the arm: {'; '.join(reasons)}")
            self.hand_back()
        return resumes

    def request_reset(self) -> None:
        self._require_configured()
        self.lease.require_free()
        self._require_no_goal()
        self.reset()

    def request_mark(self, success: bool) -> None:
        self._require_configured()
        if not self.episode:
            raise PraxisError("there has been no episode yet. Mark one after its start")
        self.apply(Event("mark", "success" if success else "failure", episode=self.episode))

    def request_finish(self, success: bool) -> None:
        """A detector's verdict. The first one counts, and a late one must not end the next move."""
        if self.phase is Phase.STARTING or self._start.name == "home":
            raise PraxisError("the episode is over, and the next move has been asked for")
        if self.phase is Phase.STOPPED and self.progress and self.progress.success is not None:
            raise PraxisError(f"episode {self.episode} has its mark. Only ~/mark changes it")
        self.request_mark(success)
        if self.permit is Permit.GRANTED:
            self.stop(f"judged a {'success' if success else 'failure'}", Cause.JUDGED)

    def request_change(self, values: Mapping[str, Any], now: int, holder: str = "") -> None:
        """Change the task or settings, by dotted name: all of them, or none."""
        self._require_configured()
        self.lease.require_free(holder)
        others = {name: value for name, value in values.items() if name != "task"}
        encoding = None
        if "task" in values:
            self._require_no_goal()
        with self.changing_task() if "task" in values else nullcontext():
            if "task" in values:
                encoding = self._environment.encode_task(values["task"])
            changes = changes_in(self.settings, others, self.phase is Phase.STOPPED)
        if changes:
            # A start that was meant for a dry run, or for a slow one, must not get these settings.
            self.stop("the settings were changed")
            self._environment.change_settings(changed(self.settings, changes), changes)
            self.change_settings(changes)
        if encoding is not None:
            if self._next_encoding is not None:
                self._next_encoding.cancel()
            self.next_task, self._next_encoding, self._task_failure = values["task"], encoding, None
            if not encoding.done():
                self.reset()  # the arm holds until the next episode can begin
            self.poll(now)

    @contextmanager
    def changing_task(self) -> Iterator[None]:
        """Around the checks on a new task. If it is refused, the old one must not go on."""
        try:
            yield
        except PraxisError:
            if self._goal is None and not self.lease.holder and self.permit is not Permit.NONE:
                self.stop("a new task was refused")
            raise

    def poll(self, now: int) -> None:
        """Call regularly: takes a task that has been encoded, and starts a goal that waited."""
        if self.next_task is not None and self._next_encoding and self._next_encoding.done():
            pending, self._next_encoding = self._next_encoding, None
            try:
                encoding = pending.result()
            except (PraxisError, OSError) as error:
                reason = str(error).rstrip(".")
                self._task_failure = f"the task cannot be used: {reason}. Set the task again"
                self.stop(self._task_failure)  # the arm must not go on with a replaced task
            else:
                text, self.next_task = self.next_task, None
                self.set_task(text, encoding)
        if (goal := self._goal) and goal.episode is None and self._next_encoding is None:
            try:
                self._require_task()
                self._check_start(goal.receipt, now, alone=True)
            except PraxisError as error:
                self._goal, goal.refusal = None, str(error)
            else:
                goal.episode = self.episode + 1
                self.start(0.0, goal.seed, goal.time_limit)

    # The rules of a start

    def start_blockers(self, now: int) -> list[Stop]:
        """All that stands against a start, by the last tick's inputs."""
        held = self.stop_topics.holding(now)
        found = [Stop.of(Cause.STOP_TOPIC, held)] if held else []
        if (tick := self.last_tick) is not None:
            faults = self.input_guard.faults(tick.time, tick.reading)
            found += [stop for stop in faults if stop.cause is not Cause.STOP_TOPIC]
            found += [s for s in self._vetoes(tick.reading) if s.cause is not Cause.NOT_READY]
        return found

    def position_blockers(self, reading: Reading) -> list[Stop]:
        """An episode may begin or resume only inside the workspace and the joint limits."""
        return list(outside_limits(self.settings, reading)) if self._enforce_limits else []

    def stop_after(self, receipt: Receipt) -> str | None:
        return self._stops.stop_after(receipt)

    def _vetoes(self, reading: Reading) -> list[Stop]:
        """Those that end a start come before those that it can wait out."""
        if self.phase.plays:
            return self._environment.vetoes(reading, False)
        found = self.position_blockers(reading) + self._environment.vetoes(reading, True)
        if self._next_encoding is not None:
            found.append(Stop(Cause.NOT_READY, "the task is being encoded"))
        return sorted(
            found, key=lambda stop: (stop.cause is Cause.NOT_READY, stop.cause in AWAITED)
        )

    def _check_start(
        self,
        receipt: Receipt,
        now: int,
        waits: bool = False,
        *,
        alone: bool = False,
        needs_policy: bool = True,
    ) -> None:
        """`waits`: for good inputs. `alone`: it cannot join an episode that is running."""
        self._require_configured()
        reasons = self._ordering_problems(receipt, "this start")
        if self.permit is not Permit.GRANTED:
            reasons += self._policy_problems() if needs_policy else []
        elif self._start.name == "home":
            reasons.append("the arm is going home. Wait for that, or stop it")
        elif alone:
            reasons.append("an episode is running. Stop it first")
        if self.taken_over:
            reasons.append("a person has the arm. Hand it back first")
        if not waits and self.last_tick is None:
            reasons.append(
                "this start came while the node was loading, before its first tick. Start again"
                + ", once /clock is published" * self.settings.use_sim_time
            )
        if not waits:
            reasons += map(str, self.start_blockers(now))
        if reasons:
            waiting = "still waiting to start: " * (self.phase is Phase.STARTING)
            raise PraxisError(waiting + "; ".join(reasons))

    def _ordering_problems(self, receipt: Receipt, subject: str) -> list[str]:
        reason = self.stop_after(receipt)
        return [f"{subject} may be older than a stop ({reason})"] if reason else []

    def _policy_problems(self) -> list[str]:
        try:
            self._environment.revive_policy()
        except PraxisError as error:
            return [str(error)]
        return []

    def _require_configured(self) -> None:
        if self._inference is None:
            raise PraxisError("the node is not configured")

    def _require_no_goal(self) -> None:
        if self._goal is not None:
            raise PraxisError("a goal of run_task is running. Cancel it, or stop the node, first")

    def _require_task(self) -> None:
        """A start must never run the task before the chosen one."""
        if self.next_task is not None:
            raise PraxisError(
                self._task_failure or "the task is still being encoded. Start again soon"
            )

    def _remember_stop(self, reason: str, receipt: Receipt | None = None) -> None:
        self._stops.add(receipt or Receipt(self._clock().taken), reason or "a stop")
        if receipt is not None:  # it came from outside
            self.lease.note_stop(reason)
        if (goal := self._goal) and goal.episode is None and self.stop_after(goal.receipt):
            self._goal, goal.refusal = None, f"a stop came after this goal ({reason})"

    # Changes of state. These skip the checks on a request; the next tick's checks still apply.

    def start(
        self, wait_seconds: float = 0.0, seed: int | None = None, time_limit: float | None = None
    ) -> None:
        """Begin an episode at the first tick with good inputs, if that comes in time.

        An episode with a time limit (s) of its own does not restart when `/clock` loops.
        """
        if self.permit is not Permit.GRANTED:
            self.starts += 1
            self.apply(Event("start", str(float(wait_seconds)), seed=seed, time_limit=time_limit))

    def hand_back(self) -> None:
        """Starts nothing: only an episode that is still going resumes."""
        self.apply(Event("hand_back"))

    def reset(self) -> None:
        """Drop the plan and the history. A running episode gives way to a new one."""
        self.apply(Event("reset"))

    def set_task(self, text: str, encoding: Encoding | None = None) -> None:
        self.apply(Event("set_task", text, encoding))

    def change_settings(self, values: Mapping[str, Any]) -> None:
        """While stopped. `values` are by dotted name."""
        self.apply(Event("set", settings=dict(values)))

    def apply(self, event: Event, cause: Cause = Cause.REQUESTED) -> None:
        """The only way that the state changes between ticks, so a recording misses nothing."""
        match event.name:
            case "start" | "home":
                self._grant(event)
            case "stop" | "cancel" | "finish":
                cause = STOP_EVENTS.get(event.name, cause)
                if self.permit is Permit.GRANTED:
                    self._halt(Stop(cause, event.argument))
                self.permit = Permit.NONE
            case "take_over" | "hand_back":
                self.taken_over = event.name == "take_over"
                if self.taken_over and self._running is not None:
                    self._running.pause()
            case "reset" | "set_task":
                if event.name == "set_task":
                    self.task, self.encoding = event.argument, event.encoding
                if self._running is not None:
                    self._running, self._start_ticks = None, 0.0
            case "set":
                self._set(event.settings)
            case "mark" if self.progress and self.progress.episode == event.episode:
                self.progress.success = event.argument == "success"
        self._environment.on_event(event)
        is_news = bool(self._unreported_stop) or event.name in ("set", "mark")
        must_hold = event.name == "take_over" and self._commanded is not None
        if self.last_tick is not None and (must_hold or (is_news and self.phase is Phase.STOPPED)):
            self._environment.tick_now()

    def _grant(self, start: Event) -> None:
        if self.permit is not Permit.GRANTED:
            self.permit, self.last_stop, self._is_tared = Permit.GRANTED, None, False
            self._start, self._start_ticks = start, float(start.argument) * RATE_HZ

    def _set(self, values: Mapping[str, Any]) -> None:
        assert self.permit is not Permit.GRANTED
        self.settings = settings = changed(self.settings, values)
        self.input_guard = InputGuard(settings.guard, self.margins)
        self._contact.limit = settings.guard.max_force
        self._is_planner_outdated = True
        if settings.dry_run:
            self._commanded = None
        if "seed" in values:
            self.next_seed = self._bundle_seed if settings.seed < 0 else settings.seed
        self._unreported_changes |= values

    def _halt(self, stop: Stop) -> None:
        loops = self._expects_rewinds and stop.cause is not Cause.OTHER_COMMANDER
        loops &= self._start.time_limit is None and self._start.name == "start"
        if self.progress and self._running and self._running.follows_policy:
            self.progress.stop = stop
        self._running, self.permit = None, Permit.AFTER_REWIND if loops else Permit.NONE
        self.last_stop = self._unreported_stop = stop
        if (goal := self._goal) is not None:
            self._goal, goal.stop = None, stop
            goal.task = self._environment.task_name(self.task)
            goal.progress = self.progress if goal.episode == self.episode else None

    @property
    def _expects_rewinds(self) -> bool:
        return self.settings.restart_on_rewind and self.settings.use_sim_time

    # Ticks

    def tick(
        self, now: int, reading: Reading, veto: Stop | None = None, command: Values | None = None
    ) -> Tick:
        """A `veto` ends an episode, or a start whose inputs are good. `command` is a person's."""
        clock = self._tick_clock
        clock.advance(now, round(self.settings.guard.max_tick_gap * SECOND))
        if command is None and (self.taken_over or self.phase is Phase.TAKEN_OVER):
            command = self._environment.person_command(now, reading)
        if command is not None:
            self._note_command(now, command, reading)
        if veto is None and self.permit is Permit.GRANTED and not self.taken_over:
            veto = next(iter(self._vetoes(reading)), None)
        reading = self._sent.drop_explained_faults(now, reading)
        tick = Tick(now, reading, clock.missed, clock.lateness, veto=veto)
        self.margins.take()  # drops what was measured between two ticks
        self.input_faults = self.input_guard.faults(now, reading)
        # An extra tick finds the arm on the last tick's spline, which must not be advanced.
        early = 0 if self._running or clock.earliness < EXTRA_TICK else clock.earliness
        if not early:
            self._planner.advance(tick.missed)
        self._advance(tick)
        if held := self.input_guard.stop_topic(reading):  # also if the episode has ended already
            self.permit = Permit.NONE
            self.lease.note_stop(held.message)
        if clock.gap < 0 and self.permit is Permit.AFTER_REWIND:
            self._grant(Event("start", str(math.inf)))
        if (sent := tick.sent) is not None and self._running and not self.settings.dry_run:
            self._note_command(now, sent, reading)
            self._commanded = sent
        elif self._commanded is not None and not self.phase.plays:
            self._hold(tick, self._commanded, early)
        if self.taken_over:
            self._planner.release()

        tick.episode, tick.phase = self.episode, self.phase
        tick.taken_over = self.taken_over or tick.phase is Phase.TAKEN_OVER
        tick.command = command if tick.taken_over else None
        tick.stop, self._unreported_stop = self._unreported_stop, None
        tick.changes, self._unreported_changes = self._unreported_changes, {}
        if tick.stop is not None and tick.stop.cause not in (Cause.REQUESTED, Cause.CANCELLED):
            # After a stall, requests that were sent during it may still be on their way.
            stalled = tick.stop.cause is Cause.CLOCK_JUMP
            self._remember_stop(tick.stop.cause, self._clock() if stalled else None)
        self.last_tick = tick
        return tick

    def _note_command(self, now: int, row: Values, reading: Reading) -> None:
        self._sent.add(now, row)
        if reading.state is not None:
            self._last_command = LastCommand(row, reading.state)

    def _advance(self, tick: Tick) -> None:
        """Begin, play or end an episode."""
        gap, findings, was_running = self._tick_clock.gap, Findings(), self._running is not None
        # A start that may wait, as autostart does, also waits through the first `/clock`.
        waits = self.phase is Phase.STARTING and self._start_ticks >= 1
        jump = None if waits else self.input_guard.clock_jump(gap)
        if jump and gap < 0 and self._expects_rewinds:
            jump = Stop(jump.cause, f"the clock was rewound by {-gap / SECOND:.3f} s")
        if jump and self.permit is Permit.GRANTED:
            self._halt(jump)
        if self.phase is Phase.STARTING:
            if (stop := self.input_fault or tick.veto) is None:
                self._begin(tick)
            elif waits and stop.cause in AWAITED:
                self._start_ticks -= 1
            elif stop.cause is not Cause.NOT_READY:
                self._halt(stop)
        if was_running or self._running:
            tick.findings = findings
        if episode := self._running:
            stop = episode.tick(tick, self.input_fault or self._contact_stop(tick), self.taken_over)
            if self._instant_answers and tick.request and not stop:
                stop = episode.play(tick)
            if stop:
                tick.plan = None
                self._halt(stop)
        findings.measures = self.margins.take()

    def _contact_stop(self, tick: Tick) -> Stop | None:
        if not self._is_tared:
            self._contact.tare(tick.reading)
            self._is_tared = True
        stop = self._contact.check(tick.reading) if self.phase.plays else None
        if tick.findings is not None and not self._enforce_limits:
            tick.findings.waived, stop = stop, None
        return stop

    def _hold(self, tick: Tick, target: Values, early: int) -> None:
        """A controller would drive on to its last target. But a false state must not be sent."""
        settings = self.settings
        tick.untrusted_arms = self.input_guard.untrusted_arms(tick.time, tick.reading, settings)
        if tick.untrusted_arms == settings.arms.keys():
            self._commanded = None
            return
        cause = self.last_stop and self.last_stop.cause
        blocked = cause in (Cause.NOT_FOLLOWING, Cause.CONTACT)
        if not blocked and self._planner.is_braking(tick.reading, tick.untrusted_arms):
            # Its last message brakes it smoothly. It is judged at rest, unless others have it now.
            is_ours = not (self.taken_over or cause is Cause.OTHER_COMMANDER)
            self._commanded = self._commanded if is_ours else None
            if is_ours and self._unreported_stop and early:
                tick.setpoint = self._planner.brake_at(1 - early / PERIOD, target)
                tick.hold = tick.setpoint.row
            return
        target = self._planner.resting_target(target)
        tick.hold = hold_target(settings, target, tick, blocked)
        if tick.hold is not None:
            tick.setpoint = self._planner.hold(tick.hold, tick.reading)
        self._commanded = None

    def _begin(self, tick: Tick) -> None:
        # Not at the change of settings: the hold after a braking needs the old planner's joints.
        if self._is_planner_outdated:
            self._planner = Planner(self.settings, RATE_HZ, self.margins)
            self._is_planner_outdated, self._commanded = False, None
        if self._start.name == "home":
            self._running = Homing(self.settings, self._planner, self.margins, self._start.grips)
        else:
            self._running, tick.begins = self._new_episode(tick.time), True
        if self.taken_over:
            self._running.pause()
        else:
            self._running.begin_history()

    def _new_episode(self, now: int) -> Episode:
        assert self._inference is not None
        settings, start = self.settings, self._start
        seed = start.seed
        self._start = Event("start", time_limit=start.time_limit)  # a reset draws a new seed
        if seed is None and self.next_seed is not None:
            seed = self.next_seed
            self.next_seed = min(seed + settings.seed_step, MAX_SEED)
        limit = min(start.time_limit or math.inf, settings.max_episode_time or math.inf)
        self.episode += 1
        self.progress = Progress(self.episode, self.task, seed, now, limit)
        task = self.encoding or self.task or None
        parts = self.progress, self._planner, self.margins, self._enforce_limits
        return Episode(settings, self._inference, task, *parts)
