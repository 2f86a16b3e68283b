"""Notices another node that sends on one of our command topics, or has a goal on our controller."""

import time
from collections import deque
from contextlib import suppress
from posixpath import dirname
from typing import Any

from action_msgs.msg import GoalStatus, GoalStatusArray
from rclpy.node import Node
from rclpy.qos import QoSProfile, ReliabilityPolicy, qos_profile_action_status_default
from rclpy.serialization import deserialize_message

from praxis_ros.ros.interfaces import interface
from praxis_ros.ros.subscriptions import NeverExecuted

QUIET_SECONDS = 1.5  # after its last command; `ros2 topic pub` repeats once a second
DEPTH = 32  # our own commands come back too: up to 17 a tick, at 250 Hz
OWN_KEPT, OTHERS_KEPT = 2 * DEPTH, 4
UNFINISHED = GoalStatus.STATUS_ACCEPTED, GoalStatus.STATUS_EXECUTING, GoalStatus.STATUS_CANCELING


class OtherCommanders:
    """An idle publisher, such as a teleoperation node's, does not count.

    The topic is subscribed to only while another node publishes on it, or a person has the arm.
    """

    def __init__(self, node: Node, name: str, type_name: str) -> None:
        self._node, self._name, self._type = node, name, type_name
        self.topic: str = node.resolve_topic_name(name)
        self.own: deque[Any] = deque(maxlen=OWN_KEPT)  # our last commands; threads append
        self.nodes: list[str] = []  # that have a publisher
        self._subscription: Any = None
        self._heard = self._found = -QUIET_SECONDS
        self._is_expected = False
        self._theirs: deque[Any] = deque(maxlen=OTHERS_KEPT)

    def are_new(self) -> bool:
        """Whether another publisher was found too lately to tell if it is sending."""
        return bool(self.nodes) and time.monotonic() - self._found < QUIET_SECONDS

    def expect(self, is_expected: bool) -> None:
        """From a takeover to its hand-back. Whatever comes after the takeover is the person's."""
        if is_expected == self._is_expected:
            return
        if is_expected:
            self.take()
            self.own.clear()
        self._is_expected = is_expected
        self.match_publishers()

    def take(self) -> list[Any]:
        """The others' newest commands since the last call, oldest first."""
        self.are_sending()
        return [self._theirs.popleft() for _ in range(len(self._theirs))]

    def match_publishers(self) -> None:
        before = len(self.nodes)
        self.nodes = [
            f"{info.node_namespace.rstrip('/')}/{info.node_name}"
            for info in self._node.get_publishers_info_by_topic(self.topic)
            if info.topic_type == self._type
        ]
        if self._is_advertised() and (ours := self._node.get_fully_qualified_name()) in self.nodes:
            self.nodes.remove(ours)
        if len(self.nodes) > before:
            self._found = time.monotonic()
        if not (self.nodes or self._is_expected):
            self.close()
        elif self._subscription is None:
            self._subscription = self._node.create_subscription(
                interface(self._type),
                self._name,
                lambda message: None,
                QoSProfile(depth=DEPTH, reliability=ReliabilityPolicy.BEST_EFFORT),
                callback_group=NeverExecuted(),
                raw=True,
            )

    def _is_advertised(self) -> bool:
        """Without a publisher of our own, one under our name belongs to a second node."""
        return any(publisher.topic_name == self.topic for publisher in self._node.publishers)

    def are_sending(self) -> bool:
        if self._subscription is None:
            return False
        handle, kind = self._subscription.handle, self._subscription.msg_type
        with handle:
            for _ in range(DEPTH):
                if (taken := handle.take_message(kind, True)) is None:
                    break
                with suppress(RuntimeError):  # damaged, and so not ours
                    if (message := deserialize_message(taken[0], kind)) in tuple(self.own)[::-1]:
                        continue
                    self._theirs.append(message)
                received = taken[1]["received_timestamp"] / 1e9 or time.time()
                self._heard = time.monotonic() - max(time.time() - received, 0)
        return time.monotonic() - self._heard < QUIET_SECONDS

    def close(self) -> None:
        if self._subscription is not None:
            self._node.destroy_subscription(self._subscription)
        self._subscription, self._heard = None, -QUIET_SECONDS


class TrajectoryGoals:
    """MoveIt moves an arm through the action of its trajectory controller, not on its topic."""

    def __init__(self, node: Node, command_topic: str) -> None:
        self._node, self._is_running = node, False
        self.action = f"{dirname(command_topic)}/follow_joint_trajectory"
        self._subscription = node.create_subscription(
            GoalStatusArray,
            f"{self.action}/_action/status",
            lambda message: None,
            qos_profile_action_status_default,  # latched, so an earlier goal is heard too
            callback_group=NeverExecuted(),
        )

    def is_running(self) -> bool:
        with (handle := self._subscription.handle):
            while (taken := handle.take_message(GoalStatusArray, False)) is not None:
                self._is_running = any(goal.status in UNFINISHED for goal in taken[0].status_list)
        if self._is_running and not self._node.count_publishers(self._subscription.topic_name):
            self._is_running = False  # the controller has ended
        return self._is_running

    def close(self) -> None:
        self._node.destroy_subscription(self._subscription)
