"""Without the interface package: the state topic, changes of settings and takeovers, over DDS."""

import time
from functools import partial

import numpy as np
import pytest
from geometry_msgs.msg import PoseStamped
from std_msgs.msg import Float64
from support import messages
from support.recorded import replayed_entries
from support.ros_graph import fill, nanoseconds

from praxis_ros.control import Phase

SET_BOOL = "std_srvs/srv/SetBool"


def takeover(graph, data):
    return graph.call("takeover", SET_BOOL, data=data)


def test_settings_change_at_rest_and_each_recording_replays(graph):
    graph.launch({"max_episode_time": 0.5, "seed": 3, "seed_step": 100})
    graph.drive()
    graph.status("guard", inputs_good="true")
    worker, tasks = graph.status("inference")["pid"], graph.state()["tasks"]
    assert "no episode yet" in graph.call("mark", SET_BOOL, data=True).message

    def episode(**changes):
        for name, value in changes.items():
            result = graph.set_parameter(name, value)
            assert result.successful, result.reason
        number = graph.state()["episode"] + 1
        assert graph.call("start").success
        return graph.state(episode=number, state="stopped")

    first = episode()
    assert (first["cause"], first["seed"], first["task"]) == ("time_limit", 3, tasks[0])
    assert first["duration_s"] >= 0.5
    graph.status("guard", cause="time_limit", level="ok")
    assert "not being recorded" in graph.call("mark", SET_BOOL, data=True).message

    one, two = graph.folder / "one.mcap", graph.folder / "two.mcap"
    assert episode(task=tasks[1], record=str(one))["seed"] == 103
    assert episode(**{"schedule.slowdown": 3, "schedule.mode": "overlap", "seed": 3})["seed"] == 3
    assert graph.call("mark", SET_BOOL, data=False).message == "episode 3 is marked as a failure"
    for name, value, reason in (
        ("record", str(graph.log), "cannot record to"),
        ("arm.workspace_max", [-1.0, 0.8, 1.1], "must be below"),
        ("guard.use_stamps", False, "read at configure"),
    ):
        assert reason in graph.set_parameter(name, value).reason
    assert graph.set_parameter("arm.workspace_max", [0.1, 0.8, 1.1]).successful
    assert "outside the workspace" in graph.call("start").message
    changes = {"arm.workspace_max": [0.9, 0.8, 1.1], "record": str(two), "max_episode_time": 0.0}
    assert episode(**changes, **{"guard.max_speed": 0.001})["cause"] == "speed"
    assert graph.set_parameter("guard.max_speed", 100.0).successful and graph.call("start").success
    assert "stop the node" in graph.set_parameter("guard.max_speed", 50.0).reason
    graph.state(state="moving")
    assert graph.status("inference")["pid"] == worker
    graph.finish()

    entries = replayed_entries(one, tasks)
    assert [(e.tick.episode, e.task, e.seed) for e in entries if e.tick.begins] == [
        *((2, tasks[1], 103), (3, tasks[1], 3))
    ]
    assert {"schedule.slowdown": 3} in [entry.tick.changes for entry in entries]
    marks = [(c.episode, c.argument) for e in entries for c in e.calls if c.name == "mark"]
    assert marks == [(3, "failure")]
    assert [e.seed for e in replayed_entries(two, tasks) if e.tick.begins] == [103, 203]


def test_a_person_takes_the_arm_and_hands_it_back(graph):
    path = graph.folder / "run.mcap"
    graph.launch({"autostart": True, "record": str(path), "guard.max_speed": 0.3})
    graph.drive()
    targets, grips = (
        graph.listen("target_pose"),
        graph.listen("target_gripper", "std_msgs/msg/Float64"),
    )
    graph.until(lambda: len(targets) > 3)
    assert takeover(graph, True).success
    taken = time.time_ns()
    graph.state(state="taken_over", taken_over=True)
    graph.until(lambda: graph.node.count_publishers("target_pose") == 0)  # as CRISP needs

    hand = graph.publisher("target_pose", "geometry_msgs/msg/PoseStamped")
    fingers = graph.publisher("target_gripper", "std_msgs/msg/Float64")
    graph.until(lambda: (hand.get_subscription_count(), fingers.get_subscription_count()) == (3, 2))
    graph.next_report()  # so that some ticks come before the person's first command
    place = graph.cell.state[:6].copy()

    def drive(step):
        for _ in range(10):
            place[0] += step
            hand.publish(fill(PoseStamped(), messages.pose(0, place)))
            fingers.publish(Float64(data=0.01))
            time.sleep(0.07)
        graph.next_report()

    drive(0.05)
    refusal = takeover(graph, False)
    assert not refusal.success and "outside the workspace" in refusal.message
    assert "a person has the arm" in graph.call("start").message
    drive(-0.035)
    count, returned = len(targets), time.time_ns()
    assert {grip.data for grip in grips[-20:]} == {0.01}
    assert takeover(graph, False).message == "handed back; the episode goes on"
    graph.until(lambda: len(targets) > count + 3)

    ours = [nanoseconds(target.header.stamp) for target in targets if target.header.stamp.sec]
    assert not [stamp for stamp in ours if taken < stamp < returned]
    position = targets[count].pose.position
    assert np.abs(np.subtract([position.x, position.y, position.z], place[:3])).max() < 0.005
    state = graph.state(taken_over=False)
    assert state["episode"] == 1 and graph.finish()["stop_counts"] == {"requested": 1}

    ticks = [entry.tick for entry in replayed_entries(path, state["tasks"])]
    theirs = [tick for tick in ticks if tick.taken_over]
    assert all(t.phase is Phase.TAKEN_OVER and t.action is None for t in theirs)
    assert all(len(t.reading.frames) == 2 and t.reading.state is not None for t in theirs)
    assert theirs[0].command is None
    assert not any(tick.command is not None for tick in ticks if not tick.taken_over)
    rig = graph.cell.settings.rig
    np.testing.assert_allclose(rig.difference(theirs[-1].command, [*place, 0.75]), 0, atol=1e-6)


def test_a_persons_grip_stands_at_the_next_takeover(graph):
    path = graph.folder / "run.mcap"
    graph.launch({"record": str(path)})
    graph.drive()
    graph.status("guard", inputs_good="true")
    hand = graph.publisher("target_pose", "geometry_msgs/msg/PoseStamped")
    fingers = graph.publisher("target_gripper", "std_msgs/msg/Float64")
    graph.until(lambda: (hand.get_subscription_count(), fingers.get_subscription_count()) == (2, 1))
    place = graph.cell.state[:6] + np.array([0.01, 0, 0, 0, 0, 0])
    pose = fill(PoseStamped(), messages.pose(0, place))
    for publisher, message in ((fingers, Float64(data=0.01)), (hand, pose)):
        takeover(graph, True)
        timer = graph.node.create_timer(0.05, partial(publisher.publish, message))
        graph.next_report()
        timer.cancel()
        assert takeover(graph, False).success
    tasks = graph.state()["tasks"]
    graph.finish()
    commands = [entry.tick.command for entry in replayed_entries(path, tasks)]
    last = [command for command in commands if command is not None][-1]
    np.testing.assert_allclose(last[[0, 6]], [place[0], 0.75], atol=1e-6)


@pytest.mark.parametrize("reconfigures", [False, True])
def test_a_takeover_zeroes_a_twist_and_its_end_undoes_no_stop(graph, reconfigures):
    graph.launch({"autostart": True, "arm.command.type": "twist"})
    graph.drive()
    twists = graph.listen("target_pose", "geometry_msgs/msg/TwistStamped")
    graph.until(lambda: twists)
    takeover(graph, True)
    taken = time.time_ns()
    graph.call("stop")
    if reconfigures:
        assert all(map(graph.transition, ("deactivate", "cleanup", "configure")))
        assert not graph.transition("activate")
    assert takeover(graph, False).message == "handed back; still stopped"
    graph.next_report()
    assert graph.state(taken_over=False)["permit"] == "none"
    assert nanoseconds(twists[-1].header.stamp) < taken and twists[-1].twist.linear.x == 0
