"""Action and service clients: gripper actions, and MoveIt Servo's mode."""

from functools import partial
from typing import Any

from action_msgs.msg import GoalStatus
from rclpy.action import ActionClient
from rclpy.node import Node

from praxis_ros.control import Tick
from praxis_ros.inputs import SECOND
from praxis_ros.outputs import GoalGate
from praxis_ros.outputs.messages import GRIPPER_ACTIONS, ArmMessages
from praxis_ros.ros.interfaces import interface
from praxis_ros.settings.declaration import Command

SERVO_SERVICE = "moveit_msgs/srv/ServoCommandType"


class GripperGoals:
    """One goal at a time, and then the newest position: a busy server would queue or refuse more.

    A stop cancels no goal: a gripper that let go would drop what it holds.
    """

    def __init__(self, node: Node, arm: ArmMessages) -> None:
        self._arm, self._gripper = arm, arm.settings.gripper
        self._action = interface(GRIPPER_ACTIONS[self._gripper.type])
        self._client = ActionClient(node, self._action, self._gripper.topic)
        self._gate = GoalGate(self._gripper)
        self._episode = 0
        self._wanted: float | None = None
        self._number = 0  # of the last goal; replies to earlier ones are ignored
        self._busy_since: int | None = None
        self.failure: str | None = None

    @property
    def absence(self) -> str | None:
        if self._client.server_is_ready():
            return None
        return f"no {GRIPPER_ACTIONS[self._gripper.type]} server on {self._gripper.topic}"

    def update(self, tick: Tick) -> None:
        if tick.episode != self._episode or not tick.phase.plays:
            self._episode, self._wanted = tick.episode, None
            self._gate.forget()
        if tick.action is not None and self._arm.commands_gripper(tick):
            self._wanted = self._arm.gripper_position(tick.action.values)
        # A position that was held back is still sent while the arm waits for a chunk.
        if self._wanted is None:
            return
        if not self._client.server_is_ready():  # a restarted server needs the goal again
            self._busy_since = None
            self._gate.forget()
        elif not self._is_busy(tick.time) and self._gate.admits(tick.time, self._wanted):
            self._number, self._busy_since = self._number + 1, tick.time
            future = self._client.send_goal_async(self._goal(self._wanted))
            future.add_done_callback(partial(self._answered, self._number, self._wanted))

    def close(self) -> None:
        self._number += 1
        self._client.destroy()

    def _is_busy(self, now: int) -> bool:
        since = self._busy_since
        return since is not None and 0 <= now - since < self._gripper.max_wait * SECOND

    def _goal(self, position: float) -> Any:
        goal = self._action.Goal()
        if self._gripper.type == "action":
            goal.command.position, goal.command.max_effort = position, self._gripper.max_effort
        else:
            goal.command.name, goal.command.position = [self._gripper.joint], [position]
            goal.command.effort = [self._gripper.max_effort]
        return goal

    def _answered(self, number: int, position: float, future: Any) -> None:
        if number != self._number:
            return
        handle = future.result()
        if handle.accepted:
            handle.get_result_async().add_done_callback(partial(self._ended, number, position))
        else:
            self._busy_since = None
            self.failure = f"{self._gripper.topic} rejected the last goal"
            self._gate.retry()

    def _ended(self, number: int, position: float, future: Any) -> None:
        if number != self._number:
            return
        self._busy_since = self.failure = None
        if future.result().status == GoalStatus.STATUS_ABORTED:
            self.failure = (
                f"{self._gripper.topic} aborted the goal {position:.3g}, so the grip may be lost. "
                "For a Franka Hand, set default_grasp_epsilon.outer to 0.08 in franka_gripper; "
                "for a ros2_control gripper, allow_stalling"
            )


class ServoMode:
    """MoveIt Servo ignores commands of any type but the one it was last switched to."""

    def __init__(self, node: Node, command: Command) -> None:
        self._node, self._name = node, command.servo_service
        service = interface(SERVO_SERVICE)
        mode = service.Request.POSE if command.type == "pose" else service.Request.TWIST
        self._request = service.Request(command_type=mode)
        self._client = node.create_client(service, self._name)
        self._is_switched = False
        self.failure: str | None = None

    @property
    def absence(self) -> str | None:
        ready = self._client.service_is_ready()
        return None if ready else f"MoveIt Servo does not offer {self._name}"

    def update(self, tick: Tick) -> None:
        if tick.begins or not tick.phase.plays:  # in between, others may switch the mode
            self._is_switched = False
        if tick.phase.plays and not self._is_switched and self._client.service_is_ready():
            self._is_switched = True
            self._client.call_async(self._request).add_done_callback(self._answered)

    def close(self) -> None:
        self._node.destroy_client(self._client)

    def _answered(self, future: Any) -> None:
        self.failure = None if future.result().success else f"{self._name} refused the command type"
