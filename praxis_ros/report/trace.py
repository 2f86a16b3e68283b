"""What the report keeps of a run, tick by tick, in constant memory."""

import heapq
from collections import Counter, defaultdict
from typing import NamedTuple

import cv2
import numpy as np

from praxis_ros.bundle.manifest import PolicySettings
from praxis_ros.control import PERIOD, Action, Cause, Phase, Statistics, Tick
from praxis_ros.control.clock import SteadyClock
from praxis_ros.control.input_guard import InputGuard
from praxis_ros.errors import PraxisError
from praxis_ros.inputs import SECOND, Frame, Values
from praxis_ros.inputs.margins import Measure
from praxis_ros.policy.canvas import Canvas
from praxis_ros.recording.journal import Entry
from praxis_ros.recording.writer import Chains
from praxis_ros.report.differences import display_units, positions, separation
from praxis_ros.report.episodes import EpisodeTracker
from praxis_ros.report.joints import JointCommands
from praxis_ros.report.limits import KINDS, Limits, key_of, share_used
from praxis_ros.report.samples import Envelope, RunningStats, Subsample
from praxis_ros.settings import Settings
from praxis_ros.settings.changes import changed

MAX_PICTURES = 64
MAX_PATH_POINTS = 2048
MAX_EVENTS = 300
MAX_STREAMS = 12
LARGEST_SEAMS = 5
MAX_VIOLATIONS = 8


class ReportEvent(NamedTuple):
    time: float
    episode: int
    kind: str
    message: str
    is_stop: bool


class Seam(NamedTuple):
    """The step from the last row played of one chunk to the first of the next."""

    size: tuple[float, ...]  # millimetres, degrees: the sort key
    time: float
    chunk: int
    step: dict[str, float]


class Violation(NamedTuple):
    """A step to a target that broke a limit."""

    share: float  # of the limit, so above 1: the sort key
    time: float
    arm: int
    step: tuple[Values, Values]


class PathSample(NamedTuple):
    time: float
    episode: int
    recorded: Values | None
    predicted: Values | None


class InputAges:
    def __init__(self, is_camera: bool) -> None:
        self.is_camera = is_camera
        self.age = RunningStats()  # ms
        self.message_gap = RunningStats()  # ms since the last message
        self.gaps = 0  # times that the age went over its limit
        self.too_old = False


class Trace:
    """Times are seconds since the first tick."""

    def __init__(self, settings: Settings, policy: PolicySettings) -> None:
        self.settings, self.views = settings, policy.views
        self.statistics = Statistics()
        self.limits = Limits(settings)
        self.episodes = EpisodeTracker()
        self.joints = JointCommands(settings)
        self.guard_stops: Counter[str] = Counter()  # by cause, without requested stops
        self.fallbacks = 0  # from overlap to synchronous play
        self.violations: list[Violation] = []  # the worst
        self.violation_count = 0
        self.start_ns = 0
        self.seconds = 0.0
        self.ticks = Envelope(PERIOD / SECOND)
        self.chunks = Envelope(period=1e9, size=512)
        self.pictures: Subsample[tuple[float, bytes]] = Subsample(MAX_PICTURES, stride=4)
        self.rows: Subsample[PathSample] = Subsample(MAX_PATH_POINTS)
        self.events: list[ReportEvent] = []
        self.event_count = 0
        self.seams: list[Seam] = []  # the largest, as a heap
        self.streams: dict[str, InputAges] = {}
        self.stats: dict[str, RunningStats] = defaultdict(RunningStats)
        self.chains: Chains = [None] * len(settings.arms)
        self._canvas = Canvas(policy)
        self._current_settings, self._guard = settings, InputGuard(settings.guard)
        self._taken_over = self._homing = False
        self._clock = SteadyClock()
        self._scale = np.array([factor for _, factor in display_units(settings.rig)])
        self._unwrapped: Values | None = None  # the last state, with unwrapped angles
        self._last_action: tuple[int, Action] | None = None  # with its episode
        self._upcoming = np.empty((0, 0))  # the newest plan's rows from this tick on
        self._last_cause: Cause | None = None
        self._last_waived: Cause | None = None

    @property
    def has_positions(self) -> bool:
        pairs = zip(self.settings.rig.arms, self.chains, strict=True)
        return all(arm.pose is not None or chain is not None for arm, chain in pairs)

    def add_entry(self, entry: Entry, tick: Tick, chains: Chains) -> None:
        """Like `add`, and also takes the episode's task, seed and marks from the record."""
        self.add(tick, chains)
        if entry.task is not None:
            self.episodes.set_task(entry.task, entry.seed)
        for call in entry.calls:
            if call.name == "mark":
                self.episodes.mark(call.episode, call.argument)

    def add(self, tick: Tick, chains: Chains) -> None:
        now = self._clock(tick.time)
        if not self.statistics.ticks:
            self.start_ns = now
        self.statistics.add(tick)
        self.seconds, self.chains = (now - self.start_ns) / SECOND, chains
        self._add_operator_events(tick)
        values = {"lateness": tick.lateness / 1e6 + tick.missed * PERIOD / 1e6}
        values |= self._motion(tick) | self._steps(tick) | self._ages(tick)
        values |= self.joints.measure(tick)
        if self._events(tick):
            values["stop"] = 1.0
        self.ticks.add(self.seconds, values)
        self.limits.add(self.seconds, tick)
        self.episodes.add(self.seconds, tick)
        self._timing(tick)
        frames = [tick.reading.frames[view] for view in self.views if view in tick.reading.frames]
        if len(frames) == len(self.views):
            try:
                self.pictures.offer(lambda: (self.seconds, _jpeg(self._canvas.compose(frames))))
            except PraxisError:
                return  # the policy refuses these frames too, and its stop says why

    def points_3d(self, row: Values) -> list[Values]:
        """Each arm's point in the 3D view: its tool, or else its first three joints."""
        rig = self.settings.rig
        return [
            np.degrees(row[arm.joints][:3]) if position is None else position
            for arm, position in zip(rig.arms, positions(rig, row, self.chains), strict=True)
        ]

    def _motion(self, tick: Tick) -> dict[str, float]:
        rig, state = self.settings.rig, tick.reading.state
        if state is not None and not np.isfinite(state).all():
            state = None
        if state is not None:
            before = state if self._unwrapped is None else self._unwrapped
            self._unwrapped = before + rig.difference(state, before)
        if self._homing:
            self._upcoming = self._upcoming[:0]
        elif tick.plan is not None:
            self._upcoming = tick.plan
        elif tick.stop and tick.result and tick.result.request.episode == tick.episode:
            self._upcoming = tick.result.rows
        planned = self._upcoming[0] if len(self._upcoming) else None
        self._upcoming = self._upcoming[1:]
        action = tick.action.values if tick.action and not self._homing else None
        self.rows.offer(lambda: PathSample(self.seconds, tick.episode, state, action))

        values: dict[str, float] = {}
        withheld = planned if action is None else None
        rows = {
            "recorded": state,
            "predicted": action,
            "withheld": withheld,
            "person": tick.command,
            "sent": tick.sent if tick.setpoint or self._homing else None,
        }
        if tick.stop and tick.action is None and tick.findings and tick.findings.step:
            rows |= {"withheld": None, "refused": tick.findings.step[1]}
        for name, row in rows.items():
            if row is not None and self._unwrapped is not None:
                shown = (self._unwrapped + rig.difference(row, self._unwrapped)) * self._scale
                values |= {f"{name} {index}": value for index, value in enumerate(shown.tolist())}
        if action is not None and state is not None:
            for measure, value in separation(rig, action, state, self.chains).items():
                self.stats[f"lead {measure}"].add(self.seconds, value)
        return values

    def _steps(self, tick: Tick) -> dict[str, float]:
        if tick.findings is None or tick.findings.step is None:
            return {}
        step = separation(self.settings.rig, *tick.findings.step, self.chains)
        over = [
            m for m in tick.findings.measures if m.exceeded and KINDS[key_of(m)].group == "target"
        ]
        if tick.plan is not None and tick.setpoint:
            over = []  # what was exceeded lies ahead in the plan, not in this step
        if over:
            self._add_violation(max(over, key=share_used), tick.findings.step)
        too_fast = {
            "millimetres" if key_of(m) == "max_speed" else "degrees"
            for m in over
            if key_of(m).endswith("speed")
        }
        values = {f"over {measure}": step[measure] for measure in too_fast}
        for measure, value in step.items():
            self.stats[f"any {measure}"].add(self.seconds, value)
        if tick.action is None or self._homing:
            return values
        last, self._last_action = self._last_action, (tick.episode, tick.action)
        continues = last is not None and last[0] == tick.episode
        kind = "seam" if last and continues and tick.action.chunk != last[1].chunk else "step"
        if kind == "seam":
            heapq.heappush(
                self.seams, Seam(tuple(step.values()), self.seconds, tick.action.chunk, step)
            )
            if len(self.seams) > LARGEST_SEAMS:
                heapq.heappop(self.seams)
        for measure, value in step.items():
            self.stats[f"{kind} {measure}"].add(self.seconds, value)
        return values | {f"{kind} {measure}": value for measure, value in step.items()}

    def _add_violation(self, measure: Measure, step: tuple[Values, Values]) -> None:
        group = measure.subject or measure.name.partition(".")[0]
        violation = Violation(
            share_used(measure), self.seconds, list(self.settings.arms).index(group), step
        )
        self.violation_count += 1
        self.violations = heapq.nlargest(
            MAX_VIOLATIONS, [*self.violations, violation], lambda b: b.share
        )

    def _ages(self, tick: Tick) -> dict[str, float]:
        values = {}
        for stream in tick.reading.streams:
            known = stream.name in self.streams
            if stream.stamp is None or (not known and len(self.streams) >= MAX_STREAMS):
                continue
            if not known:
                self.streams[stream.name] = InputAges(stream.is_camera)
            ages = self.streams[stream.name]
            age = values[f"age {stream.name}"] = 1000 * self._guard.age(tick.time, stream)
            ages.age.add(self.seconds, age)
            ages.message_gap.add(self.seconds, (tick.time - stream.arrival) / 1e6)
            was_too_old, ages.too_old = ages.too_old, bool(self._guard.stale(tick.time, stream))
            ages.gaps += ages.too_old and not was_too_old
        return values

    def _timing(self, tick: Tick) -> None:
        if tick.result is not None:
            times = {"compute": 1000 * tick.result.seconds}
            if tick.plan is not None:
                times["wait"] = (tick.time - tick.result.request.time) / 1e6
            self.chunks.add(self.seconds, times)
            for name, value in times.items():
                self.stats[name].add(self.seconds, value)

    def _add_operator_events(self, tick: Tick) -> None:
        if tick.changes:
            self._current_settings = changed(self._current_settings, tick.changes)
            self._guard = InputGuard(self._current_settings.guard)
            text = ", ".join(f"{name} = {value}" for name, value in tick.changes.items())
            self._event(tick, "settings", text)
        was_homing, self._homing = self._homing, tick.phase is Phase.HOMING
        if self._homing and not was_homing:
            self._event(tick, "home", "the arm began to go home")
        if tick.taken_over != self._taken_over:
            self._taken_over, self._upcoming = tick.taken_over, self._upcoming[:0]
            text = "took the arm" if tick.taken_over else "handed the arm back"
            self._event(tick, "takeover", f"a person {text}")

    def _events(self, tick: Tick) -> bool:
        """Whether the guard stopped the arm at this tick, or would have."""
        if tick.note is not None:
            self.fallbacks += 1
            self._event(tick, "overlap_fallback", tick.note)
        waived = tick.findings.waived if tick.findings else None
        if waived and waived.cause is not self._last_waived:  # one event per run of ticks
            self._event(tick, waived.cause, f"would have stopped: {waived.text}")
        self._last_waived = waived.cause if waived else None
        is_guard = tick.stop is not None and tick.stop.cause.is_fault
        if tick.stop is not None:
            self._last_cause = tick.stop.cause
            self.guard_stops.update([str(tick.stop.cause)] * is_guard)
            self._event(tick, tick.stop.cause, tick.stop.text, is_stop=is_guard)
        elif tick.phase is Phase.STARTING:
            # While one fault delays the next start, another can begin.
            fault = self._guard.check(tick.time, tick.reading)
            if fault is not None and fault.cause is not self._last_cause:
                self._last_cause = fault.cause
                self._event(tick, fault.cause, f"waiting to start: {fault.text}")
        elif tick.phase is not Phase.STOPPED:
            self._last_cause = None
        return is_guard or waived is not None

    def _event(self, tick: Tick, kind: str, message: str, *, is_stop: bool = False) -> None:
        self.event_count += 1
        if len(self.events) < MAX_EVENTS:
            self.events.append(
                ReportEvent(self.seconds, tick.episode, kind, message[:500], is_stop)
            )


def _jpeg(canvas: Frame) -> bytes:
    pixels = cv2.cvtColor(canvas, cv2.COLOR_RGB2BGR)
    return cv2.imencode(".jpg", pixels, (cv2.IMWRITE_JPEG_QUALITY, 80))[1].tobytes()
