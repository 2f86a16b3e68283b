"""Gripper actions over DDS, against servers that end their goals as the real ones do."""

import numpy as np
import pytest
from rclpy.action import ActionServer, GoalResponse
from rclpy.action.server import GoalEvent
from rclpy.callback_groups import ReentrantCallbackGroup
from rclpy.task import Future
from support import interfaces
from support.ros_graph import REAL

from praxis_ros.outputs.messages import GRIPPER_ACTIONS
from praxis_ros.ros.interfaces import interface

pytestmark = pytest.mark.slow  # the first run compiles control_msgs
CLOSING_TASK = "Öffne die Tür"


class Gripper:
    """A goal lasts until `end`, as one does while the fingers move or press on an object."""

    def __init__(self, graph, kind):
        self.graph, self.action = graph, interface(GRIPPER_ACTIONS[kind])
        self.goals, self.outcomes = [], []
        self.server = graph.on_executor(
            lambda: ActionServer(
                graph.node,
                self.action,
                "target_gripper",
                self.execute,
                goal_callback=self.accept,
                callback_group=ReentrantCallbackGroup(),
            )
        )

    @property
    def positions(self):
        return [np.ravel(goal.position).item() for goal in self.goals]

    def accept(self, goal):
        return GoalResponse.ACCEPT

    async def execute(self, handle):
        outcome = Future(executor=self.graph.node.executor)
        self.outcomes.append(outcome)
        self.goals.append(handle.request.command)
        self.begin(handle.request.command, outcome)
        if (how := await outcome) == "canceled":  # as rclcpp does, without a client's request
            handle._update_state(GoalEvent.CANCEL_GOAL)
        getattr(handle, how)()
        return self.action.Result()

    def end(self, how):
        self.graph.on_executor(self.outcomes[-1].set_result, how)


class FrankaHand(Gripper):
    """franka_gripper: a position is half the width, and one out of range is aborted at once."""

    max_width = 0.08

    def begin(self, command, outcome):
        if not 0 <= 2 * command.position <= self.max_width:
            outcome.set_result("abort")


class Ros2Control(Gripper):
    """Its gripper controllers take exactly one position, and a new goal cancels the last."""

    def accept(self, goal):
        return GoalResponse.ACCEPT if np.size(goal.command.position) == 1 else GoalResponse.REJECT

    def begin(self, command, outcome):
        for earlier in self.outcomes[:-1]:
            if not earlier.done():
                earlier.set_result("canceled")


def launch(graph, kind, values=None):
    interfaces.provide(graph, "control_msgs")
    graph.launch(REAL | {"arm.gripper.type": kind, "schedule.mode": "overlap"} | (values or {}))
    targets = graph.listen("target_pose")
    graph.drive()
    return targets


def ticks_pass(graph, targets):
    wanted = len(targets) + 10
    graph.until(lambda: len(targets) > wanted)


@pytest.mark.parametrize("kind", GRIPPER_ACTIONS)
def test_a_live_start_waits_for_the_server_whose_goals_then_replace_each_other(graph, kind):
    targets = launch(graph, kind, {"arm.gripper.max_wait": 0.0})
    graph.status("guard", inputs_good="true", message=f"no {GRIPPER_ACTIONS[kind]} server")
    refusal = graph.call("start")
    assert not refusal.success and "no_listener" in refusal.message and not targets
    gripper = Ros2Control(graph, kind)
    graph.until(lambda: graph.call("start").success)
    graph.until(lambda: gripper.goals)
    graph.set_parameter("task", CLOSING_TASK)
    graph.until(lambda: len(gripper.goals) == 2)
    gripper.end("abort")  # a stall, without allow_stalling
    graph.status("outputs", message="allow_stalling")
    ticks_pass(graph, targets)
    assert gripper.positions == [0.04, 0.0]
    if kind == "parallel_action":
        assert gripper.goals[0].name == [graph.cell.settings.arms["arm"].gripper.joint]


def test_a_franka_hand_gets_one_goal_at_a_time_and_keeps_its_grip_at_a_stop(graph):
    targets = launch(graph, "action", {"autostart": True, "arm.gripper.max_wait": 30.0})
    hand, cancels = FrankaHand(graph, "action"), []
    hand.server.register_cancel_callback(cancels.append)
    graph.until(lambda: hand.goals)
    graph.set_parameter("task", CLOSING_TASK)
    ticks_pass(graph, targets)
    assert hand.positions == [0.04] and not hand.outcomes[0].done()
    hand.end("succeed")
    graph.until(lambda: hand.positions == [0.04, 0.0])
    assert hand.goals[1].max_effort == graph.cell.settings.arms["arm"].gripper.max_effort > 0
    graph.call("stop")
    graph.finish()
    assert len(hand.goals) == 2 and not cancels
