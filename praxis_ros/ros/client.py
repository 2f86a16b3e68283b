"""A client of a running node's services, parameters and state. It needs no interface package."""

import os
import secrets
import socket
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, Literal

import msgspec
from rcl_interfaces.srv import GetParameters, SetParametersAtomically
from rclpy.node import Node
from rclpy.parameter import Parameter, parameter_value_to_python
from rclpy.time import Time
from sensor_msgs.msg import CompressedImage
from std_msgs.msg import String
from std_srvs.srv import SetBool, Trigger

from praxis_ros.control.lease import RENEWAL_SECONDS
from praxis_ros.errors import PraxisError
from praxis_ros.inputs import SECOND
from praxis_ros.rigs import get_rig
from praxis_ros.ros.own_node import own_node
from praxis_ros.ros.parameters import ros_parameter
from praxis_ros.ros.read_request import ReadRequest
from praxis_ros.ros.state import LATCHED, UNCONFIGURED, State
from praxis_ros.settings.parameters import parameters_for, parse_values

TIMEOUT = 15.0  # s; the node publishes its state every second
POLL_SECONDS = 0.01
SERVICES = {
    "stop": Trigger,
    "start": Trigger,
    "mark": SetBool,
    "lease": SetParametersAtomically,
    "set_parameters_atomically": SetParametersAtomically,
    "get_parameters": GetParameters,  # last: see `ReadRequest`
}


class NodeLostError(PraxisError):
    """The node does not answer, or is not configured."""


@contextmanager
def connect(name: str, is_loading: Callable[[], bool] = bool) -> Iterator["NodeClient"]:
    """`name` is the node's full name. It need not answer yet while `is_loading` returns true."""
    with own_node("client") as (node, executor), ExitStack() as resources:
        # Spin on a thread, so that states arrive during a prompt and Ctrl-C interrupts no callback.
        done = threading.Event()

        def spin() -> None:
            while not done.is_set():
                executor.spin_once(0.1)

        listener = threading.Thread(target=spin, name="client", daemon=True)
        listener.start()
        resources.callback(listener.join)
        resources.callback(done.set)
        yield NodeClient(node, name, is_loading)


class NodeClient:
    def __init__(self, node: Node, name: str, is_loading: Callable[[], bool]) -> None:
        self.name, self._node = name, node
        self.state = self.last_configured = State()
        self._last_state_time = 0.0  # s, monotonic
        place = f"process {os.getpid()} on {socket.gethostname()}"
        self.holder = f"praxis eval ({place}, {secrets.token_hex(2)})"  # of a lease
        self.is_unattended = False  # then the lease is taken once, and any stop ends it
        self._wants_lease = False
        self.canvas: tuple[float, Any] = -1.0, None  # s by the node's clock, and the newest message
        self._renewal: Any = None  # the future of the last request that renewed it
        self._services = {
            service: node.create_client(kind, f"{name}/{service}")
            for service, kind in SERVICES.items()
        }
        node.create_subscription(String, f"{name}/state", self._on_state, LATCHED)
        node.create_timer(RENEWAL_SECONDS, self._renew)
        while self.state.state == UNCONFIGURED and is_loading():
            time.sleep(POLL_SECONDS)
        self._await(lambda: all(each.service_is_ready() for each in self._services.values()))
        self._await(lambda: self._last_state_time > 0)
        self.wait(lambda _: True)
        self._await(ReadRequest(self._services["get_parameters"], GetParameters.Request()).poll)
        self._rig = get_rig(self.get(["rig"])["rig"])

    def wait(self, condition: Callable[[State], bool]) -> State:
        """Wait without a time limit, as long as the node publishes its state."""
        began = time.monotonic()
        while (state := self.state).state != UNCONFIGURED:
            if condition(state):
                return state
            self._sleep_or_time_out(max(began, self._last_state_time))
        raise NodeLostError(f"{self.name} is not configured. Wait until its log says `ready`")

    def fresh_state(self) -> State:
        """Wait for the next state message, which is newer than the last service response."""
        began = time.monotonic()
        self.wait(lambda _: self._last_state_time > began)
        return self.state

    def send(self, service: str, **fields: Any) -> Any:
        return self._services[service].call_async(SERVICES[service].Request(**fields))

    def call(self, service: str, **fields: Any) -> tuple[bool, str]:
        response = self._result(self.send(service, **fields))
        return response.success, response.message

    def get(self, names: list[str]) -> dict[str, Any]:
        values = self._result(self.send("get_parameters", names=names)).values
        return dict(zip(names, map(parameter_value_to_python, values), strict=True))

    def set(self, values: Mapping[str, object]) -> None:
        self._accepted(self.send("set_parameters_atomically", parameters=self._messages(values)))

    def lease(self, values: Mapping[str, object], *, is_held: bool = False) -> None:
        """Have the node to ourselves, with these settings, for as long as this process runs.

        With `is_held` it is refused if the lease, and so the earlier settings, have expired.
        """
        action = "take_unattended" if self.is_unattended else "take"
        if is_held or (self.is_unattended and self._wants_lease):
            action = "keep"
        self._renewal = request = self._send_lease(action, values)
        self._wants_lease = True
        self._accepted(request)

    def move_leased(self, action: Literal["start", "home"]) -> tuple[bool, str]:
        result = self._result(self._send_lease(action, {})).result
        return result.successful, result.reason

    def watch_canvas(self) -> None:
        def keep(message: Any) -> None:
            self.canvas = Time.from_msg(message.header.stamp).nanoseconds / SECOND, message

        self._node.create_subscription(CompressedImage, f"{self.name}/canvas/compressed", keep, 1)

    def has_detector(self) -> bool:
        return bool(self._node.count_clients(f"{self.name}/finish"))

    def end_lease(self, *, waits: bool = True) -> None:
        """The node stops the arm and takes its own settings back."""
        self._wants_lease = False
        request = self._send_lease("end", {})
        if waits:
            self._accepted(request)

    def _renew(self) -> None:
        # One at a time, so that renewals cannot push a request out of a stalled node's queue.
        if self._wants_lease and self._renewal.done():
            self._renewal = self._send_lease("renew", {})

    def _send_lease(self, action: str, values: Mapping[str, object]) -> Any:
        first = Parameter(action, value=self.holder).to_parameter_msg()
        return self.send("lease", parameters=[first, *(self._messages(values) if values else ())])

    def _messages(self, values: Mapping[str, object]) -> list[Any]:
        declared, parsed = parameters_for(self._rig), parse_values(values, self._rig)
        names = [name for name in values if name in parsed]
        return [ros_parameter(declared[name], parsed[name]).to_parameter_msg() for name in names]

    def _accepted(self, request: Any) -> None:
        if not (result := self._result(request).result).successful:
            raise PraxisError(result.reason)

    def _result(self, request: Any) -> Any:
        self._await(request.done)
        return request.result()

    def _await(self, condition: Callable[[], bool]) -> None:
        began = time.monotonic()
        while not condition():
            self._sleep_or_time_out(began)

    def _sleep_or_time_out(self, waiting_since: float) -> None:
        if time.monotonic() - waiting_since > TIMEOUT:
            raise NodeLostError(
                f"the node {self.name} does not answer. Check that it runs, and that --namespace "
                "and ROS_DOMAIN_ID are its own"
            )
        time.sleep(POLL_SECONDS)

    def _on_state(self, message: Any) -> None:
        with suppress(msgspec.DecodeError):  # another node's topic of that name
            self.state = msgspec.json.decode(message.data, type=State)
            if self.state.state != UNCONFIGURED:
                self.last_configured = self.state
            self._last_state_time = time.monotonic()
