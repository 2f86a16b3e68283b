"""Everything that the node sends to controllers and to RViz."""

from collections.abc import Collection, Iterable, Sequence
from contextlib import ExitStack
from typing import Any

from rclpy.duration import Duration
from rclpy.node import Node
from rclpy.qos import QoSProfile

from praxis_ros.control import Cause, Stop, Tick
from praxis_ros.errors import PraxisError
from praxis_ros.outputs import MessageBuilder, Outgoing
from praxis_ros.outputs.messages import COMMAND_TYPES
from praxis_ros.rigs.kinematics import Chain
from praxis_ros.ros.clients import GRIPPER_ACTIONS, GripperGoals, ServoMode, check_installed
from praxis_ros.ros.commanders import OtherCommanders
from praxis_ros.ros.interfaces import interface, make
from praxis_ros.settings import Settings

FLUSH_SECONDS = 0.3


class Publishers:
    """A dry run has no command publishers at all: CRISP ignores every target while two exist."""

    def __init__(self, node: Node, settings: Settings, inputs: Collection[str]) -> None:
        self._node = node
        self._builder = MessageBuilder(settings, make)
        self._topics: dict[str, Any] = {}
        self._clients: list[GripperGoals | ServoMode] = []
        self._others: dict[str, OtherCommanders] = {}  # by command topic
        for arm in self._builder.arms:
            for topic in map(node.resolve_topic_name, arm.command_topics()):
                if topic in inputs:
                    raise PraxisError(
                        f"{topic} is both an input and a command topic. Give the commands the "
                        "topic that the controller listens on"
                    )
        with ExitStack() as on_failure:
            on_failure.callback(self.close)
            for topic, name in (
                self._builder.command_topics() | self._builder.plan_topics()
            ).items():
                self._advertise(topic, name)
            for topic, name in self._builder.command_topics().items():
                self._others[topic] = OtherCommanders(node, topic, name)
            for arm in self._builder.arms:
                check_installed(arm.settings)  # a dry run must find this out too
                if arm.settings.command.servo_service and not settings.dry_run:
                    self._clients.append(ServoMode(node, arm.settings.command))
                if arm.settings.gripper.type in GRIPPER_ACTIONS and not settings.dry_run:
                    self._clients.append(GripperGoals(node, arm))
            on_failure.pop_all()

    @property
    def command_topics(self) -> list[str]:
        return [others.topic for others in self._others.values()]

    def publish(self, tick: Tick, chains: Sequence[Chain | None]) -> None:
        self._send(self._builder.commands(tick, self._now()))
        for client in self._clients:
            client.update(tick)
        if tick.plan is not None:
            self._send(self._builder.plan(tick.time, tick.plan, chains))

    def halt(self) -> None:
        self._send(self._builder.halt(self._now()))

    def follow(self, settings: Settings) -> None:
        """Take new limits, while at rest."""
        self._builder = MessageBuilder(settings, make)

    def give_way(self, to_person: bool) -> None:
        """During a takeover, drop the publisher of a pose topic: CRISP takes only one."""
        for topic, name in self._builder.command_topics().items():
            if name == COMMAND_TYPES["pose"] and to_person == (topic in self._topics):
                if to_person:
                    self._node.destroy_publisher(self._topics.pop(topic))
                else:
                    self._advertise(topic, name)
            self._others[topic].expect(to_person)

    def overheard(self) -> dict[str, list[Any]]:
        """Others' commands since the last call, by configured topic."""
        return {topic: others.take() for topic, others in self._others.items()}

    def watch(self) -> None:
        for others in self._others.values():
            others.match_publishers()

    def other_commander(self) -> Stop | None:
        found = [
            f"another node is sending commands on {others.topic} ({' or '.join(others.nodes)})"
            for others in self._others.values()
            if others.are_sending()
        ]
        return Stop(Cause.OTHER_COMMANDER, f"{'; '.join(found)}. Stop it first") if found else None

    def problems(self) -> list[str]:
        found = [problem for client in self._clients if (problem := client.problem)]
        found += self._unheard(arm.settings.command.topic for arm in self._builder.arms)
        shared = [others.topic for others in self._others.values() if others.nodes]
        return found + [f"another node also publishes on {topic}" for topic in shared]

    def notes(self) -> list[str]:
        """Not a problem: an arm may be tried without its gripper."""
        return self._unheard(arm.settings.gripper.topic for arm in self._builder.arms)

    def flush(self) -> None:
        """Before the process ends or is suspended: a last zero must not be lost."""
        self.halt()
        for name in self._others.keys() & self._topics.keys():
            self._topics[name].wait_for_all_acked(Duration(seconds=FLUSH_SECONDS))

    def close(self) -> None:
        self.flush()
        for publisher in self._topics.values():
            self._node.destroy_publisher(publisher)
        for client in self._clients:
            client.close()
        for others in self._others.values():
            others.close()

    def _advertise(self, topic: str, name: str) -> None:
        """Reliable, which every controller accepts; and one deep, so no old target is resent."""
        qos = QoSProfile(depth=1)
        self._topics[topic] = self._node.create_publisher(interface(name), topic, qos)

    def _unheard(self, names: Iterable[str]) -> list[str]:
        return [
            f"nothing listens on {others.topic}"
            for name in names
            if (others := self._others.get(name))
            and name in self._topics
            and self._topics[name].get_subscription_count() <= others.is_listening
        ]

    def _now(self) -> int:
        return int(self._node.get_clock().now().nanoseconds)

    def _send(self, outgoing: Iterable[Outgoing]) -> None:
        for topic, _, message in outgoing:
            self._topics[topic].publish(message)
            if topic in self._others:
                self._others[topic].own.append(message)
