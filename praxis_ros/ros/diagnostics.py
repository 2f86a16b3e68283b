"""What the node reports on `/diagnostics`."""

import time
from collections.abc import Iterator
from typing import Any, NamedTuple

from diagnostic_msgs.msg import DiagnosticArray, DiagnosticStatus, KeyValue
from rclpy.node import Node

from praxis_ros.control import Phase, Stop
from praxis_ros.control.events import Permit
from praxis_ros.inputs import Kind
from praxis_ros.ros.inbox import Inbox
from praxis_ros.ros.log import Log
from praxis_ros.ros.session import Session
from praxis_ros.ros.supervisor import Supervisor

OK, WARN, ERROR = DiagnosticStatus.OK, DiagnosticStatus.WARN, DiagnosticStatus.ERROR
NO_TICK = "the clock has not ticked yet"
UNCONFIGURED = {  # the keys of `_guard`, so that a script finds each in every report
    "state": "unconfigured",
    "permit": Permit.NONE,
    "cause": "",
    "inputs_good": False,
    "episode": 0,
    "task": "",
    "dry_run": "",
    "taken_over": "",
}


class Status(NamedTuple):
    name: str
    level: bytes
    message: str
    values: dict[str, Any]


class Diagnostics:
    def __init__(self, node: Node, supervisor: Supervisor, inbox: Inbox, log: Log) -> None:
        self._node, self._supervisor, self._inbox, self._log = node, supervisor, inbox, log
        # An ordinary publisher: a lifecycle one is silent while the node is inactive.
        self._publisher = node.create_publisher(DiagnosticArray, "/diagnostics", 10)
        self._missed_before = 0
        # As last published.
        self._state: object = ()
        self._levels: dict[str, bytes] = {}
        self._time = -1.0
        self._logged: dict[str, object] = {}

    def publish_change(self, session: Session | None) -> None:
        """Cheap unless the node's state has changed, so that every tick and request can call it."""
        if _state(session) != self._state:
            self.publish(session)

    def publish_periodic(self, session: Session | None) -> None:
        self.publish(session)
        self._missed_before = session.files.statistics.missed_ticks if session else 0

    def publish_loading(self) -> None:
        if self._state != "loading" or time.monotonic() - self._time >= 1:
            self._state = "loading"
            self._send([Status("guard", WARN, "loading the policy", UNCONFIGURED)], "")

    def publish(self, session: Session | None, only_if_changed: bool = False) -> None:
        if session is None:
            statuses = [Status("guard", WARN, "unconfigured", UNCONFIGURED)]
        else:
            now = self._node.get_clock().now().nanoseconds
            statuses = [
                _guard(session, self._supervisor.obstacles(now)),
                _inference(session),
                self._ticks(session),
                *_inputs(session),
                *self._stop_topics(now),
                *self._outputs(session),
            ]
        state, levels = _state(session), {status.name: status.level for status in statuses}
        if not only_if_changed or (state, levels) != (self._state, self._levels):
            self._state, self._levels = state, levels
            self._send(statuses, session.settings.rig.name if session else "")

    def _send(self, statuses: list[Status], rig: str) -> None:
        owner = self._node.get_fully_qualified_name()
        message = DiagnosticArray(
            status=[
                DiagnosticStatus(
                    name=f"{owner.lstrip('/')}: {status.name}",
                    level=status.level,
                    message=status.message,
                    hardware_id=rig,
                    values=[KeyValue(key=k, value=_text(v)) for k, v in status.values.items()],
                )
                for status in statuses
            ]
        )
        message.header.stamp = self._node.get_clock().now().to_msg()
        self._publisher.publish(message)
        self._time = time.monotonic()

    def _ticks(self, session: Session) -> Status:
        totals = session.files.statistics
        missed = totals.missed_ticks - self._missed_before
        level, message = (WARN, f"missed {missed} ticks") if missed > 0 else (OK, "on time")
        if session.clock_stands_still:
            level, message = WARN, "the clock stands still. With use_sim_time, publish /clock"
        values = {
            "ticks": totals.ticks,
            "missed_ticks": totals.missed_ticks,
            "lateness_p99_ms": totals.lateness_ms(0.99),
            "actions": totals.actions,
            "realtime": session.is_realtime,
        }
        return Status("ticks", level, message, values)

    def _stop_topics(self, now: int) -> Iterator[Status]:
        stops = self._supervisor.stop_topics
        for name, subscription in self._inbox.stop_subscriptions.items():
            topic = stops.topics[name]
            problem = subscription.problem or str(stops.held(name, now) or "")
            if topic.is_heartbeat and topic.heard is None:
                problem = problem or "no heartbeat has arrived"
            # One that nobody uses is left out, unless a monitor would go on showing its last word.
            if problem or subscription.publishers or f"input {name}" in self._levels:
                values = {"publishers": subscription.publishers, "heartbeat": topic.is_heartbeat}
                message = problem or ("ok" if subscription.publishers else "no stop device")
                yield Status(f"input {name}", ERROR if problem else OK, message, values)

    def _outputs(self, session: Session) -> Iterator[Status]:
        problems, files = session.publishers.problems(), session.files
        text = "; ".join(problems + session.publishers.notes())
        healthy = "dry run" if session.settings.dry_run else "ok"
        if session.controller.phase is not Phase.STOPPED and self._is_news("outputs", text):
            self._log.warning(text)
        yield Status("outputs", WARN if problems else OK, text or healthy, {})
        if files.folder is not None:
            if self._is_news("actions", files.failure):
                self._log.error(f"no more actions are logged: {files.failure}")
            level = WARN if files.failure else OK
            yield Status("actions", level, files.failure or "ok", {"path": files.folder})
        if (recorder := files.recorder) is not None:
            if self._is_news("recorder", not recorder.healthy):
                self._log.warning(recorder.status)
            level = OK if recorder.healthy else WARN
            yield Status("recorder", level, recorder.status, {"path": recorder.path})

    def _is_news(self, subject: str, problem: object) -> bool:
        before, self._logged[subject] = self._logged.get(subject), problem
        return bool(problem) and problem != before


def _text(value: Any) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    return f"{value:.3f}" if isinstance(value, float) else str(value)


def _state(session: Session | None) -> object:
    if session is None:
        return None
    controller = session.controller
    fault = controller.input_fault
    return (
        (controller.permit, controller.phase, controller.last_stop, controller.episode),
        (session.last_tick is None, fault and fault.cause, controller.taken_over),
        (controller.task, session.settings.dry_run, controller.fallback is None),
    )


def _guard(session: Session, obstacles: list[Stop]) -> Status:
    controller = session.controller
    stop, at_rest = controller.last_stop, controller.phase in (Phase.STOPPED, Phase.STARTING)
    level, message = OK, str(controller.phase)
    if stop is not None and stop.cause.is_fault:
        level, message = ERROR, f"stopped: {stop}"
    elif at_rest and controller.taken_over:
        level, message = WARN, "not ready: a person has the arm"
    elif at_rest and (obstacles or session.last_tick is None):
        level, message = WARN, f"not ready: {'; '.join(map(str, obstacles)) or NO_TICK}"
    values = {
        "state": controller.phase,
        "permit": controller.permit,
        "cause": stop.cause if stop else "",
        "inputs_good": session.last_tick is not None and controller.input_fault is None,
        "episode": controller.episode,
        "task": session.task,
        "next_task": session.next_task.text or "",
        "dry_run": session.settings.dry_run,
        "taken_over": controller.taken_over,
    }
    return Status("guard", level, message, values)


def _inference(session: Session) -> Status:
    health, totals = session.endpoint.health(), session.files.statistics
    fallback = session.controller.fallback
    level, message = (OK, "ready") if health.ready else (WARN, "loading")
    if health.failure is not None:
        level, message = ERROR, health.failure
    elif fallback is not None:
        level, message = WARN, fallback
    values = {
        "chunks": totals.chunks,
        "chunk_time_s": totals.chunk_seconds,
        "compute_time_s": totals.compute_seconds,
        "schedule": "synchronous" if fallback else session.settings.schedule.mode,
        **health.details,
        "torch_loaded": health.torch_loaded,
        "synthetic_weights": session.description.synthetic,
    }
    return Status("inference", level, message, values)


def _inputs(session: Session) -> Iterator[Status]:
    tick, guard = session.last_tick, session.controller.input_guard
    faults = guard.faults(tick.time, tick.reading) if tick else []
    for topic, subscription in session.subscriptions.items():
        if subscription.kind.optional and subscription.problem is None:
            continue
        values: dict[str, Any] = {
            "rate_hz": subscription.rate_hz,
            "publishers": subscription.publishers,
            "type": subscription.requested.type,
            "reliability": "reliable" if subscription.requested.reliable else "best_effort",
        }
        for stream in tick.reading.streams if tick else ():
            if tick and stream.stamp is not None and topic in stream.topics:
                values["age_s"] = max(values.get("age_s", 0.0), guard.age(tick.time, stream))
        problems = [subscription.problem, None if subscription.publishers else "no publisher"]
        problems += [stop.text for stop in faults if topic in stop.sources]
        if topic not in session.heard:
            problems.append("nothing has arrived" if tick else NO_TICK)
        problem = next(filter(None, problems), None)
        level, message = (ERROR, problem) if problem else (OK, "ok")
        # A fault elsewhere can keep the reading from reaching this topic at all.
        unread = "age_s" not in values and subscription.kind is not Kind.DESCRIPTION
        if level == OK and unread and tick and tick.reading.state is None:
            level, message = WARN, "messages arrive, and none has been of use"
        yield Status(f"input {topic}", level, message, values)
