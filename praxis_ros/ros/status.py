"""Publishes the controller's snapshot on `~/state` and `/diagnostics`, and logs what changed."""

import time

import msgspec
from diagnostic_msgs.msg import DiagnosticArray
from rclpy.node import Node
from std_msgs.msg import String

from praxis_ros.control import Controller
from praxis_ros.control.snapshot import Snapshot
from praxis_ros.ros import diagnostics
from praxis_ros.ros.diagnostics import Status
from praxis_ros.ros.inbox import Inbox
from praxis_ros.ros.session import Session
from praxis_ros.ros.state import LATCHED, state_of

PERIOD_SECONDS = 0.9  # so that the monitor, at 5 Hz, publishes once a second


class StatusPublisher:
    def __init__(self, node: Node, controller: Controller, inbox: Inbox) -> None:
        self._node, self._controller, self._inbox = node, controller, inbox
        # Ordinary publishers: a lifecycle one is silent while the node is inactive.
        self._state = node.create_publisher(String, "~/state", LATCHED)
        self._diagnostics = node.create_publisher(DiagnosticArray, "/diagnostics", 10)
        # As last published.
        self._snapshot: Snapshot | None = None
        self._levels: dict[str, bytes] = {}
        self._periodic_time, self._missed_ticks = -PERIOD_SECONDS, 0

    def update(self, snapshot: Snapshot, session: Session | None, *, force: bool = False) -> None:
        """Cheap unless the state has changed, so that every tick and request can call it."""
        if force or snapshot != self._snapshot:
            self._publish(snapshot, session, self._statuses(snapshot, session))

    def monitor(self, snapshot: Snapshot, session: Session | None, loading: bool = False) -> None:
        """Publish once a second, and when the state or any status's level has changed."""
        is_due = time.monotonic() - self._periodic_time >= PERIOD_SECONDS
        if is_due and session is not None:
            for subscription in session.subscriptions.values():
                subscription.measure_rate()
            session.event_log.waiting(snapshot)
        statuses = self._statuses(snapshot, session, loading)
        if is_due or (snapshot, _levels(statuses)) != (self._snapshot, self._levels):
            self._publish(snapshot, session, statuses)
        if is_due:
            self._periodic_time = time.monotonic()
            self._missed_ticks = session.files.statistics.missed_ticks if session else 0

    def _statuses(
        self, snapshot: Snapshot, session: Session | None, loading: bool = False
    ) -> list[Status]:
        controller, guard = self._controller, diagnostics.guard_status(snapshot, loading)
        if session is None:
            return [guard]
        now, stops = self._node.get_clock().now().nanoseconds, self._inbox.stop_subscriptions
        return [
            guard,
            diagnostics.inference_status(snapshot, session, controller.settings.schedule.mode),
            diagnostics.tick_status(session, self._missed_ticks),
            *diagnostics.input_statuses(snapshot, session, controller),
            *diagnostics.stop_topic_statuses(stops, controller.stop_topics, now, self._levels),
            *diagnostics.output_statuses(snapshot, session),
        ]

    def _publish(self, snapshot: Snapshot, session: Session | None, statuses: list[Status]) -> None:
        self._snapshot, self._levels = snapshot, _levels(statuses)
        self._state.publish(String(data=msgspec.json.encode(state_of(snapshot, session)).decode()))
        name, stamp = self._node.get_fully_qualified_name(), self._node.get_clock().now().to_msg()
        rig = self._controller.settings.rig.name if session else ""
        self._diagnostics.publish(diagnostics.diagnostic_array(statuses, name, rig, stamp))
        if session is not None:
            session.event_log.state(snapshot, session.publishers, session.files)


def _levels(statuses: list[Status]) -> dict[str, bytes]:
    return {status.name: status.level for status in statuses}
