"""Everything that the node sends to controllers and to RViz."""

import dataclasses
from collections.abc import Collection, Iterable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

from rclpy.duration import Duration
from rclpy.node import Node
from rclpy.qos import QoSProfile

from praxis_ros.control import RATE_HZ, Cause, Stop, Tick
from praxis_ros.errors import PraxisError
from praxis_ros.inputs import Values
from praxis_ros.outputs import MessageBuilder, Outgoing
from praxis_ros.outputs.messages import COMMAND_TYPES, GRIPPER_ACTIONS, ArmMessages
from praxis_ros.rigs.kinematics import Chain
from praxis_ros.ros.clients import GripperGoals, ServoMode
from praxis_ros.ros.commanders import OtherCommanders, TrajectoryGoals
from praxis_ros.ros.interfaces import interface, make
from praxis_ros.ros.listeners import ServoUnits, listeners
from praxis_ros.ros.streamer import Streamer
from praxis_ros.settings import Settings

FLUSH_SECONDS, BRAKING_SECONDS = 0.3, 1.0


class Publishers:
    """Command topics are watched from the start, and advertised only while we may use them.

    CRISP ignores every target while its topic has two publishers. So a dry run has no command
    publishers, and a takeover none for poses.
    """

    def __init__(
        self, node: Node, settings: Settings, inputs: Collection[str], priority: int
    ) -> None:
        self._node = node
        self._builder = builder = MessageBuilder(dataclasses.replace(settings, dry_run=False), make)
        self._commands = builder.command_topics()  # type names by configured topic
        self._topics: dict[str, Any] = {}  # publishers
        self._clients: list[GripperGoals | ServoMode] = []
        self._others: dict[str, OtherCommanders] = {}  # by command topic
        self._goals: list[TrajectoryGoals] = []
        self._streamers: dict[str, Streamer] = {}  # by command topic
        self._servo_units = ServoUnits(node)
        for topic in map(node.resolve_topic_name, self._commands):
            if topic in inputs:
                raise PraxisError(
                    f"{topic} is both an input and a command topic. Give the commands the "
                    "topic that the controller listens on"
                )
        with ExitStack() as on_failure:
            on_failure.callback(self.close)
            for topic, name in builder.plan_topics().items():
                self._advertise(topic, name)
            for topic, name in self._commands.items():
                # Fails now, and not when it is advertised, if we use the name with another type.
                node.destroy_subscription(
                    node.create_subscription(interface(name), topic, print, 1)
                )
                self._others[topic] = OtherCommanders(node, topic, name)
                if name == COMMAND_TYPES["joint_trajectory"]:
                    self._goals.append(TrajectoryGoals(node, self._others[topic].topic))
            for arm in builder.arms:
                if (command := arm.settings.command).rate > RATE_HZ:
                    self._streamers[command.topic] = Streamer(command.rate, self._now, priority)
                if arm.settings.command.servo_service:
                    self._clients.append(ServoMode(node, arm.settings.command))
                if arm.settings.gripper.type in GRIPPER_ACTIONS:
                    self._clients.append(GripperGoals(node, arm))
            on_failure.pop_all()
        self.follow(settings)

    @property
    def command_topics(self) -> list[str]:
        return [others.topic for others in self._others.values()]

    def follow(self, settings: Settings) -> None:
        """Take new settings, while stopped."""
        self._builder, self._dry_run = MessageBuilder(settings, make), settings.dry_run

    def advertise(self, taken_over: bool) -> None:
        """Create and destroy command publishers. Cheap if nothing has changed."""
        for topic, name in self._commands.items():
            is_wanted = not (self._dry_run or (taken_over and name == COMMAND_TYPES["pose"]))
            if is_wanted and topic not in self._topics:
                self._advertise(topic, name)
            elif topic in self._topics and not is_wanted:
                self.flush()
                self._node.destroy_publisher(self._topics.pop(topic))
            self._others[topic].expect(taken_over)

    def publish(self, tick: Tick, chains: Sequence[Chain | None]) -> None:
        outgoing, streamed = self._builder.commands(tick, self._now()), self._stream(tick)
        self._send(each for each in outgoing if each.topic not in streamed)
        for client in () if self._dry_run else self._clients:
            client.update(tick)
        if tick.plan is not None:
            self._send(self._builder.plan(tick.time, tick.plan, chains))

    def halt(self) -> None:
        self._send(self._builder.halt(self._now()))

    def overheard(self) -> dict[str, list[Any]]:
        """Others' commands since the last call, by configured topic."""
        return {topic: others.take() for topic, others in self._others.items()}

    def watch(self) -> None:
        for others in self._others.values():
            others.match_publishers()
        twists = [topic for topic, name in self._commands.items() if name == ServoUnits.TYPE]
        self._servo_units.watch([node for topic in twists for node in self._listeners(topic)])

    def other_commanders(self, starting: bool) -> list[Stop]:
        """Before a start, a new publisher is listened to for long enough to tell if it sends."""
        found = [
            f"another node is sending commands on {others.topic} ({' or '.join(others.nodes)})"
            for others in self._others.values()
            if others.are_sending()
        ]
        found += [f"{each.action} is running a goal" for each in self._goals if each.is_running()]
        if found:
            return [Stop(Cause.OTHER_COMMANDER, "; ".join(found), fix="Stop it first")]
        return [
            Stop(Cause.NOT_READY, f"checking whether another node sends on {others.topic}")
            for others in self._others.values()
            if starting and others.are_new()
        ]

    def controller_blockers(self) -> list[Stop]:
        """What the arm's and the gripper's controllers lack for a live start."""
        missing = [problem for client in self._clients if (problem := client.absence)]
        missing += [
            f"nothing listens on {others.topic}"
            for topic, others in self._others.items()
            if not self._listeners(topic)
        ]
        fix = "Start its controller, or correct the config. With no gripper, its type is none"
        absent = [Stop(Cause.NO_LISTENER, "; ".join(missing), fix=fix)] if missing else []
        return absent + self._servo_units.blockers()

    def problems(self) -> list[str]:
        """For diagnostics and warnings."""
        if self._dry_run:
            return []
        found = [stop for stop in self.controller_blockers() if stop.cause is not Cause.NOT_READY]
        shared = [others.topic for others in self._others.values() if others.nodes]
        return [
            *(stop.message for stop in found),
            *(client.failure for client in self._clients if client.failure),
            *(f"another node also publishes on {topic}" for topic in shared),
        ]

    def flush(self) -> None:
        """Before a publisher or the process ends: a last hold or zero must not be lost."""
        self.halt()
        for streamer in self._streamers.values():
            streamer.finish(BRAKING_SECONDS)
        for name in self._commands.keys() & self._topics.keys():
            self._topics[name].wait_for_all_acked(Duration(seconds=FLUSH_SECONDS))

    def close(self) -> None:
        self.flush()
        for publisher in self._topics.values():
            self._node.destroy_publisher(publisher)
        for each in (*self._streamers.values(), *self._clients, *self._others.values()):
            each.close()
        for goals in self._goals:
            goals.close()
        self._servo_units.watch([])

    def _stream(self, tick: Tick) -> list[str]:
        """Give the tick's splines to the streamers. Returns the topics that those now send on."""
        if tick.setpoint is None or self._dry_run:
            return []
        topics = []
        for arm, points in self._builder.commanded_arms(tick):
            if points is not None and (topic := arm.settings.command.topic) in self._streamers:
                send = partial(self._send_point, arm, tick.setpoint.row)
                self._streamers[topic].play(points, tick.time - tick.lateness, send)
                topics.append(topic)
        return topics

    def _send_point(self, arm: ArmMessages, row: Values, now: int, joints: Values) -> None:
        self._send([arm.positions(now, joints, row)])

    def _advertise(self, topic: str, name: str) -> None:
        """Reliable, which every controller accepts; and one deep, so no old target is resent."""
        qos = QoSProfile(depth=1)
        self._topics[topic] = self._node.create_publisher(interface(name), topic, qos)

    def _listeners(self, topic: str) -> list[str]:
        return listeners(self._node, self._others[topic].topic, self._commands[topic])

    def _now(self) -> int:
        return int(self._node.get_clock().now().nanoseconds)

    def _send(self, outgoing: Iterable[Outgoing]) -> None:
        for topic, _, message in outgoing:
            if topic in self._others:  # first, since it may come back at once
                self._others[topic].own.append(message)
            self._topics[topic].publish(message)
