"""Takes all that can start or stop the arm from its queue together, so no start undoes a stop."""

import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from rclpy.impl.implementation_singleton import rclpy_implementation
from rclpy.node import Node
from rclpy.service import Service

from praxis_ros.control import Controller
from praxis_ros.control.requests import MAX_WAITING, ControlRequest, RequestQueue
from praxis_ros.control.stop_history import Receipt
from praxis_ros.ros.stop_topic import StopSubscription
from praxis_ros.settings.declaration import Guard


def receipt_now() -> Receipt:
    return Receipt(time.monotonic_ns(), time.time_ns())


def intercept(service: Any, arrived: Callable[[Any, Any], None]) -> None:
    """Have each request and its header given to `arrived`, to be answered with `respond`."""
    # The executor shows the header, which says when a request was sent, only to the second call.
    service.callback = lambda request, _: request
    service.send_response = arrived


def respond(service: Any, response: Any, header: Any) -> None:
    with suppress(rclpy_implementation.RCLError):  # the caller has gone
        Service.send_response(service, response, header)


class Translation(NamedTuple):
    """A ROS request as the controller's, and the way from the controller's answer back."""

    request: ControlRequest
    response: Callable[[bool, str], Any]


type Translate = Callable[[Any, Receipt], Translation]


class Inbox:
    def __init__(self, node: Node, controller: Controller, publish: Callable[[], None]) -> None:
        """`publish` shows what a request has changed, before that request is answered."""
        self._node, self._controller, self._publish = node, controller, publish
        self.stop_subscriptions: dict[str, StopSubscription] = {}
        self._routes: list[tuple[Any, Translate]] = []
        self._queue = RequestQueue(controller)
        self._wake = node.create_guard_condition(self._serve)

    def route(self, service: Any, translate: Translate) -> None:
        """Take a service over. Its queue is emptied before those of the later ones."""
        self._routes.append((service, translate))
        intercept(
            service, lambda request, header: self.collect((service, translate, request, header))
        )

    def follow(self, guard: Guard) -> None:
        """Listen to the stop topics of these settings."""
        resolve, known = self._node.resolve_topic_name, self.stop_subscriptions
        self.collect()
        self._controller.stop_topics.follow(guard, resolve)
        names = {resolve(name): name for name in (guard.stop_topic, *guard.heartbeat_topics)}
        for topic in known.keys() - names.keys():
            known.pop(topic).close()
        for topic in names.keys() - known.keys():
            known[topic] = StopSubscription(self._node, names[topic])

    def watch(self) -> None:
        """Call this regularly, whatever the lifecycle's state."""
        for subscription in self.stop_subscriptions.values():
            subscription.match_publishers()
        self.collect()

    def collect(self, *arrived: tuple[Any, Translate, Any, Any]) -> None:
        """Empty every queue. Stops take effect now, and the executor serves the requests later."""
        heard = [
            (topic, *item)
            for topic, source in self.stop_subscriptions.items()
            for item in source.take_timed()
        ]
        requests = list(arrived)
        for service, translate in self._routes:
            with service.handle:
                for _ in range(MAX_WAITING):
                    request, header = service.handle.service_take_request(service.srv_type.Request)
                    if header is None:
                        break
                    requests.append((service, translate, request, header))
        if not (heard or requests):
            return
        taken, system_time = receipt_now()
        clock = self._node.get_clock()
        now = clock.now().nanoseconds
        for topic, message, received, sent in heard:
            # A heartbeat's age includes its time in the queue.
            known = received and not clock.ros_time_is_active
            age = max(system_time - received, 0) if known else 0
            receipt = Receipt(taken, sent)
            self._controller.receive_stop_message(topic, message, now - age, receipt)
        for service, translate, request, header in requests:
            receipt = Receipt(taken, header.source_timestamp)
            translation = translate(request, receipt)
            reply = partial(self._reply, service, header, translation.response)
            self._queue.put(translation.request, receipt, reply)
        if requests:
            self._wake.trigger()

    def _serve(self) -> None:
        """One request at a time, so that a tick can come between two."""
        if self._queue:
            self.collect()
            self._queue.serve(self._node.get_clock().now().nanoseconds)
        if self._queue:
            self._wake.trigger()

    def _reply(
        self, service: Any, header: Any, build: Callable[[bool, str], Any], granted: bool, text: str
    ) -> None:
        response = build(granted, text)
        self._publish()
        respond(service, response, header)
