"""Gripper goals against a stand-in client, since `control_msgs` may not be installed."""

from types import SimpleNamespace

import numpy as np
import pytest
from support import messages
from support.cell import cell_settings

from praxis_ros.control import PERIOD, Action, Phase, Tick
from praxis_ros.outputs import MessageBuilder
from praxis_ros.ros import goals


class Client:
    def __init__(self):
        self.positions = []

    def server_is_ready(self):
        return True

    def send_goal_async(self, goal):
        self.positions.append(goal.command.position)
        return SimpleNamespace(add_done_callback=lambda callback: None)


@pytest.mark.parametrize(
    ("phase", "episode", "positions"),
    [(Phase.WAITING, 1, [0.04, 0.0]), (Phase.STOPPED, 1, [0.04]), (Phase.WAITING, 2, [0.04])],
)
def test_a_held_back_goal_is_sent_only_within_its_episode(monkeypatch, phase, episode, positions):
    client = Client()
    action = SimpleNamespace(Goal=lambda: SimpleNamespace(command=SimpleNamespace()))
    monkeypatch.setattr(goals, "interface", lambda name: action)
    monkeypatch.setattr(goals, "ActionClient", lambda *_: client)
    settings = cell_settings(values={"arm.gripper.type": "action"})
    gripper = goals.GripperGoals(None, MessageBuilder(settings, messages.make).arms[0])

    for number, closure in enumerate((0.0, 1.0)):  # the second comes too soon after the first
        row = Action(np.full(7, closure), 0, number)
        gripper.update(Tick(number * PERIOD, None, episode=1, phase=Phase.MOVING, action=row))
    assert client.positions == [0.04]
    for number in range(2, 20):
        gripper.update(Tick(number * PERIOD, None, episode=episode, phase=phase))
    assert client.positions == positions
