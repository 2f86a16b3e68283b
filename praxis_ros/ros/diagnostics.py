"""The statuses that the node reports on `/diagnostics`."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

from diagnostic_msgs.msg import DiagnosticArray, DiagnosticStatus, KeyValue

from praxis_ros.control import Controller, Phase
from praxis_ros.control.snapshot import Snapshot
from praxis_ros.inputs import Kind
from praxis_ros.inputs.stops import StopTopics
from praxis_ros.ros.session import Session
from praxis_ros.ros.stop_topic import StopSubscription

OK, WARN, ERROR = DiagnosticStatus.OK, DiagnosticStatus.WARN, DiagnosticStatus.ERROR
NO_TICK = "the clock has not ticked yet"


class Status(NamedTuple):
    name: str
    level: bytes
    message: str
    values: dict[str, Any]


def diagnostic_array(statuses: list[Status], node: str, rig: str, stamp: Any) -> Any:
    message = DiagnosticArray(
        status=[
            DiagnosticStatus(
                name=f"{node.lstrip('/')}: {status.name}",
                level=status.level,
                message=status.message,
                hardware_id=rig,
                values=[KeyValue(key=k, value=_text(v)) for k, v in status.values.items()],
            )
            for status in statuses
        ]
    )
    message.header.stamp = stamp
    return message


def _text(value: Any) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    return f"{value:.3f}" if isinstance(value, float) else str(value)


def guard_status(snapshot: Snapshot, loading: bool) -> Status:
    stop, at_rest = snapshot.stop, snapshot.phase in (Phase.STOPPED, Phase.STARTING)
    level, message = OK, str(snapshot.phase)
    if snapshot.phase is Phase.UNCONFIGURED:
        level, message = WARN, "loading the policy" if loading else message
    elif stop is not None and stop.cause.is_fault:
        level, message = ERROR, f"stopped: {stop}"
    elif at_rest and snapshot.taken_over:
        level, message = WARN, "not ready: a person has the arm"
    elif at_rest and (snapshot.start_blockers or not snapshot.has_ticked):
        reasons = "; ".join(map(str, snapshot.start_blockers))
        level, message = WARN, f"not ready: {reasons or NO_TICK}"
    values = {
        "state": snapshot.phase,
        "permit": snapshot.permit,
        "cause": stop.cause if stop else "",
        "inputs_good": snapshot.has_ticked and not snapshot.input_faults,
        "episode": snapshot.episode,
        "task": snapshot.task,
        "next_task": snapshot.next_task,
        "dry_run": "" if snapshot.phase is Phase.UNCONFIGURED else snapshot.dry_run,
        "taken_over": snapshot.taken_over,
    }
    return Status("guard", level, message, values)


def inference_status(snapshot: Snapshot, session: Session, mode: str) -> Status:
    health, totals = session.endpoint.health(), session.files.statistics
    level, message = (OK, "ready") if health.ready else (WARN, "loading")
    if health.failure is not None:
        level, message = ERROR, health.failure
    elif snapshot.fallback is not None:
        level, message = WARN, snapshot.fallback
    values = {
        "chunks": totals.chunks,
        "chunk_time_s": totals.chunk_seconds,
        "compute_time_s": totals.compute_seconds,
        "schedule": "synchronous" if snapshot.fallback else mode,
        **health.details,
        "torch_loaded": health.torch_loaded,
        "synthetic_weights": session.description.synthetic,
    }
    return Status("inference", level, message, values)


def tick_status(session: Session, missed_before: int) -> Status:
    totals = session.files.statistics
    missed = totals.missed_ticks - missed_before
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


def input_statuses(
    snapshot: Snapshot, session: Session, controller: Controller
) -> Iterator[Status]:
    tick = controller.last_tick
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
                age = controller.input_guard.age(tick.time, stream)
                values["age_s"] = max(values.get("age_s", 0.0), age)
        problems = [subscription.problem, None if subscription.publishers else "no publisher"]
        problems += [fault.text for fault in snapshot.input_faults if topic in fault.sources]
        if not subscription.has_received:
            problems.append("nothing has arrived" if tick else NO_TICK)
        problem = next(filter(None, problems), None)
        level, message = (ERROR, problem) if problem else (OK, "ok")
        # A fault elsewhere can keep the reading from using this topic at all.
        unused = "age_s" not in values and subscription.kind is not Kind.DESCRIPTION
        if level == OK and unused and tick and tick.reading.state is None:
            level, message = WARN, "messages arrive, and none has been of use"
        yield Status(f"input {topic}", level, message, values)


def stop_topic_statuses(
    subscriptions: Mapping[str, StopSubscription],
    stops: StopTopics,
    now: int,
    shown: Collection[str],
) -> Iterator[Status]:
    """An unused topic is left out, unless it was `shown`: a monitor keeps the last status."""
    for name, subscription in subscriptions.items():
        topic = stops.topics[name]
        problem = str(stops.held(name, now) or "")
        if topic.is_heartbeat and topic.heard is None:
            problem = problem or "no heartbeat has arrived"
        if problem or subscription.publishers or f"input {name}" in shown:
            values = {"publishers": subscription.publishers, "heartbeat": topic.is_heartbeat}
            message = problem or ("ok" if subscription.publishers else "no stop device")
            yield Status(f"input {name}", ERROR if problem else OK, message, values)


def output_statuses(snapshot: Snapshot, session: Session) -> Iterator[Status]:
    problems = [] if snapshot.taken_over else session.publishers.problems()
    text, files = "; ".join(problems), session.files
    healthy = "dry run" if snapshot.dry_run else "ok"
    yield Status("outputs", WARN if problems else OK, text or healthy, {})
    if files.folder is not None:
        level = WARN if files.failure else OK
        yield Status("actions", level, files.failure or "ok", {"path": files.folder})
    if (recorder := files.recorder) is not None:
        level = OK if recorder.healthy else WARN
        yield Status("recorder", level, recorder.status, {"path": recorder.path})
