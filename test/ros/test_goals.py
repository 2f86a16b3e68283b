"""When gripper goals are sent, tick by tick. `test_grippers.py` sends them over DDS."""

from concurrent.futures import Future
from types import SimpleNamespace

import numpy as np
import pytest
from action_msgs.msg import GoalStatus
from support import messages
from support.cell import cell_settings

from praxis_ros.control import PERIOD, Action, Phase, Tick
from praxis_ros.outputs import MessageBuilder
from praxis_ros.ros import clients


class Server:
    """And the client that reaches it."""

    def __init__(self):
        self.positions, self.results = [], []
        self.accepts, self.ready, self.ticks = True, True, 0

    def server_is_ready(self):
        return self.ready

    def send_goal_async(self, goal):
        self.positions.append(round(goal.command.position, 6))
        answer, result = Future(), Future()
        self.results.append(result)
        answer.set_result(SimpleNamespace(accepted=self.accepts, get_result_async=lambda: result))
        return answer

    def end(self, status=GoalStatus.STATUS_SUCCEEDED, goal=-1):
        self.results[goal].set_result(SimpleNamespace(status=status))

    def play(self, closures, phase=Phase.MOVING, episode=1):
        for closure in closures:
            action = None if closure is None else Action(np.full(7, closure), 0, 0)
            tick = Tick(self.ticks * PERIOD, None, episode=episode, phase=phase, action=action)
            self.gripper.update(tick)
            self.ticks += 1
        return self.positions


@pytest.fixture
def server(monkeypatch):
    server = Server()
    action = SimpleNamespace(Goal=lambda: SimpleNamespace(command=SimpleNamespace()))
    monkeypatch.setattr(clients, "interface", lambda name: action)
    monkeypatch.setattr(clients, "ActionClient", lambda *_: server)
    settings = cell_settings(values={"arm.gripper.type": "action"})
    server.gripper = clients.GripperGoals(None, MessageBuilder(settings, messages.make).arms[0])
    return server


@pytest.mark.parametrize(
    ("phase", "episode", "positions"),
    [(Phase.WAITING, 1, [0.04, 0.0]), (Phase.STOPPED, 1, [0.04]), (Phase.WAITING, 2, [0.04])],
)
def test_a_held_back_goal_is_sent_only_within_its_episode(server, phase, episode, positions):
    assert server.play([0.0, 1.0]) == [0.04]
    server.end()
    assert server.play([None] * 18, phase, episode) == positions


def test_goals_wait_for_a_busy_server_and_the_newest_wins(server):
    assert server.play([0.0] + [1.0] * 10 + [0.5] * 10) == [0.04]
    server.end()
    assert server.play([0.5] * 10) == [0.04, 0.02]


def test_a_goal_that_never_ends_is_replaced_in_time_and_then_forgotten(server):
    assert server.play([1.0] + [0.0] * 44) == [0.0]
    assert server.play([0.0]) == [0.0, 0.04]
    server.end(GoalStatus.STATUS_ABORTED, goal=0)
    assert server.gripper.failure is None


def test_a_rejected_goal_is_sent_again_until_it_is_taken(server):
    server.accepts = False
    assert server.play([1.0] * 5) == [0.0] * 2 and "rejected" in server.gripper.failure
    server.accepts = True
    server.play([1.0] * 5)
    server.end()
    assert server.play([1.0] * 60) == [0.0] * 3 and server.gripper.failure is None


def test_an_aborted_goal_is_reported_and_not_repeated(server):
    server.play([1.0])
    server.end(GoalStatus.STATUS_ABORTED)
    assert server.play([1.0] * 60) == [0.0] and "aborted" in server.gripper.failure


def test_a_restarted_server_gets_the_goal_again(server):
    server.play([1.0])
    server.ready = False
    server.play([1.0])
    server.ready = True
    assert server.play([1.0]) == [0.0] * 2
