"""A client of a running node's services, parameters and state. It needs no interface package."""

import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import msgspec
from rcl_interfaces.srv import GetParameters, SetParametersAtomically
from rclpy.node import Node
from rclpy.parameter import Parameter, parameter_value_to_python
from std_msgs.msg import String
from std_srvs.srv import SetBool, Trigger

from praxis_ros.errors import PraxisError
from praxis_ros.rigs import get_rig
from praxis_ros.ros.own_node import own_node
from praxis_ros.ros.parameters import TYPES, plain
from praxis_ros.ros.state import LATCHED, UNCONFIGURED, State
from praxis_ros.settings.parameters import parameters_for, parse_values

TIMEOUT = 15.0  # s; the node publishes its state every second
POLL_SECONDS = 0.01
SERVICES = {
    "stop": Trigger,
    "start": Trigger,
    "mark": SetBool,
    "get_parameters": GetParameters,
    "set_parameters_atomically": SetParametersAtomically,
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
        self.name = name
        self.state = self.last_configured = State()
        self._last_state_time = 0.0  # s, monotonic
        self._services = {
            service: node.create_client(kind, f"{name}/{service}")
            for service, kind in SERVICES.items()
        }
        node.create_subscription(String, f"{name}/state", self._on_state, LATCHED)
        while self.state.state == UNCONFIGURED and is_loading():
            time.sleep(POLL_SECONDS)
        self._await(lambda: all(each.service_is_ready() for each in self._services.values()))
        self._await(lambda: self._last_state_time > 0)
        self.wait(lambda _: True)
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
        response = self._response(service, **fields)
        return response.success, response.message

    def parse(self, values: Mapping[str, object]) -> dict[str, Any]:
        parsed = parse_values(values, self._rig)
        return {name: plain(parsed[name]) for name in values if name in parsed}

    def get(self, names: list[str]) -> dict[str, Any]:
        found = map(parameter_value_to_python, self._response("get_parameters", names=names).values)
        return dict(zip(names, found, strict=True))

    def set(self, values: Mapping[str, object]) -> None:
        declared = parameters_for(self._rig)
        changes = [
            Parameter(name, TYPES[declared[name].kind, declared[name].is_list], value)
            for name, value in self.parse(values).items()
        ]
        messages = [change.to_parameter_msg() for change in changes]
        result = self._response("set_parameters_atomically", parameters=messages).result
        if not result.successful:
            raise PraxisError(result.reason)

    def _response(self, service: str, **fields: Any) -> Any:
        future = self.send(service, **fields)
        self._await(future.done)
        return future.result()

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
