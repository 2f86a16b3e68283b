"""Whether a controller listens on a command topic, and is set up to take our commands."""

from rcl_interfaces.srv import GetParameters
from rclpy.node import Node
from rclpy.parameter import parameter_value_to_python
from rclpy.qos import DurabilityPolicy

from praxis_ros.control import Cause, Stop
from praxis_ros.outputs.messages import COMMAND_TYPES
from praxis_ros.ros.read_request import ReadRequest

# Nodes that subscribe to a command topic and move nothing, by how their names begin.
OBSERVERS = ("rosbag2_recorder", "_ros2cli", "rviz", "rqt", "foxglove", "plotjuggler")
SERVO_UNITS = "moveit_servo.command_in_type"
SERVO_SCALES = Stop(
    Cause.BAD_SETUP,
    "MoveIt Servo's command_in_type is unitless, so it would multiply each twist by its scale",
    fix=f"Set {SERVO_UNITS} to speed_units in Servo's parameters",
)


def listeners(node: Node, topic: str, type_name: str) -> list[str]:
    """The full names of the other nodes that would receive our commands and may act on them."""
    return [
        name
        for info in node.get_subscriptions_info_by_topic(topic)
        if info.topic_type == type_name
        and info.qos_profile.durability != DurabilityPolicy.TRANSIENT_LOCAL  # ours are volatile
        and not info.node_name.startswith(OBSERVERS)
        and (name := f"{info.node_namespace.rstrip('/')}/{info.node_name}")
        != node.get_fully_qualified_name()
    ]


class ServoUnits:
    """Reads the unit of twists from whichever nodes listen for them."""

    TYPE = COMMAND_TYPES["twist"]

    def __init__(self, node: Node) -> None:
        self._node = node
        self._requests: dict[str, ReadRequest] = {}  # by node
        self._units: dict[str, object] = {}  # None: that node is not Servo

    def watch(self, names: list[str]) -> None:
        """Call regularly: it keeps asking, since Servo may restart with other settings."""
        for name in self._requests.keys() - names:
            self._node.destroy_client(self._requests.pop(name).client)
            self._units.pop(name, None)
        for name in set(names) - self._requests.keys():
            client = self._node.create_client(GetParameters, f"{name}/get_parameters")
            self._requests[name] = ReadRequest(client, GetParameters.Request(names=[SERVO_UNITS]))
        for name, request in self._requests.items():
            if (response := request.poll()) is not None:
                self._units[name] = next(map(parameter_value_to_python, response.values), None)

    def blockers(self) -> list[Stop]:
        if "unitless" in self._units.values():
            return [SERVO_SCALES]
        return [
            Stop(Cause.NOT_READY, f"{name} has not yet told its {SERVO_UNITS}")
            for name, request in self._requests.items()
            if name not in self._units and request.client.service_is_ready()
        ]
