"""Everything that the node sends to controllers and to RViz."""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from typing import Any

from rclpy.duration import Duration
from rclpy.node import Node
from rclpy.qos import QoSProfile

from praxis_ros.control import Tick
from praxis_ros.outputs import MessageBuilder, Outgoing
from praxis_ros.rigs.kinematics import Chain
from praxis_ros.ros.goals import GRIPPER_ACTIONS, GripperGoals, ServoMode, check_installed
from praxis_ros.ros.interfaces import interface, make
from praxis_ros.settings import Settings

FLUSH_SECONDS = 0.3


class Publishers:
    """A dry run has no command publishers at all: CRISP ignores every target while two exist."""

    def __init__(self, node: Node, settings: Settings) -> None:
        self._node = node
        self._builder = MessageBuilder(settings, make)
        self._topics: dict[str, Any] = {}
        self._clients: list[GripperGoals | ServoMode] = []
        with ExitStack() as on_failure:
            on_failure.callback(self.close)
            # Reliable, which every controller accepts; and one deep, so no old target is resent.
            for topic, name in (
                self._builder.command_topics() | self._builder.plan_topics()
            ).items():
                self._topics[topic] = node.create_publisher(
                    interface(name), topic, QoSProfile(depth=1)
                )
            for arm in self._builder.arms:
                check_installed(arm.settings)  # a dry run must find this out too
                if arm.settings.command.servo_service and not settings.dry_run:
                    self._clients.append(ServoMode(node, arm.settings.command))
                if arm.settings.gripper.type in GRIPPER_ACTIONS and not settings.dry_run:
                    self._clients.append(GripperGoals(node, arm))
            on_failure.pop_all()

    def publish(self, tick: Tick, chains: Sequence[Chain | None]) -> None:
        self._send(self._builder.commands(tick, self._now()))
        for client in self._clients:
            client.update(tick)
        if tick.plan is not None:
            self._send(self._builder.plan(tick.time, tick.plan, chains))

    def halt(self) -> None:
        self._send(self._builder.halt(self._now()))

    def problems(self) -> list[str]:
        found = [problem for client in self._clients if (problem := client.problem)]
        for arm in self._builder.arms:
            if (publisher := self._topics.get(arm.settings.command.topic)) is None:
                continue
            if publisher.get_subscription_count() == 0:
                found.append(f"nothing listens on {publisher.topic_name}")
            if self._node.count_publishers(publisher.topic_name) > 1:
                found.append(f"another node also publishes on {publisher.topic_name}")
        return found

    def close(self) -> None:
        self.halt()
        for topic, publisher in self._topics.items():
            if topic in self._builder.command_topics():  # a last zero must not be lost
                publisher.wait_for_all_acked(Duration(seconds=FLUSH_SECONDS))
            self._node.destroy_publisher(publisher)
        for client in self._clients:
            client.close()

    def _now(self) -> int:
        return int(self._node.get_clock().now().nanoseconds)

    def _send(self, outgoing: Iterable[Outgoing]) -> None:
        for topic, _, message in outgoing:
            self._topics[topic].publish(message)
