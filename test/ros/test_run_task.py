"""The action, over real DDS, with its type built by colcon."""

import signal
import time

import numpy as np
import pytest
from action_msgs.msg import GoalStatus
from rclpy.action import ActionClient, get_action_server_names_and_types_by_node
from std_msgs.msg import Bool, Float64
from support import free_text, interfaces
from support.recorded import replayed_entries
from support.replay import praxis, summary_of
from support.ros_graph import nanoseconds, until

from praxis_ros.ros.commanders import QUIET_SECONDS
from praxis_ros.ros.interfaces import interface

pytestmark = pytest.mark.slow  # the first run compiles the interface package
STATUS = {"time_limit": GoalStatus.STATUS_SUCCEEDED, "cancelled": GoalStatus.STATUS_CANCELED}


class Caller:
    def __init__(self, graph, values=None, bundle=None):
        self.graph, self.kind = graph, interfaces.action_type()
        graph.environment = interfaces.environment(graph.environment)
        graph.launch(values, bundle=bundle)
        graph.drive()
        self.client = ActionClient(graph.node, self.kind, "praxis/run_task")
        graph.until(self.client.server_is_ready)
        graph.until_discovered()
        graph.status("guard", inputs_good="true")
        self.feedback = []

    def wait(self, future):
        self.graph.until(future.done)
        return future.result()

    def send(self, **fields):
        self.feedback = heard = []
        return self.graph.on_executor(
            self.client.send_goal_async,
            self.kind.Goal(**fields),
            lambda message: heard.append(message.feedback),
        )

    def outcome(self, handle):
        return self.wait(self.graph.on_executor(handle.get_result_async))

    def run(self, **fields):
        return self.outcome(self.wait(self.send(**fields)))

    def until_moving(self):
        self.graph.until(lambda: any(each.state == "moving" for each in self.feedback))


def test_colcon_builds_the_interfaces_beside_the_node():
    install = interfaces.workspace() / "install"
    assert (install / "praxis_ros/lib/praxis_ros/policy_node").is_file()
    goal = interfaces.action_type().Goal()
    assert (goal.task, goal.time_limit, goal.seed) == ("", 60.0, -1)


def test_twenty_episodes_each_end_with_their_cause(graph):
    path = graph.folder / "run.mcap"
    caller = Caller(graph, {"seed": 5, "seed_step": 1000, "record": str(path)})
    servers = get_action_server_names_and_types_by_node(graph.node, "praxis", graph.namespace)
    assert servers == [
        (f"{graph.namespace}/praxis/run_task", ["praxis_ros_interfaces/action/RunTask"])
    ]
    tasks = graph.state()["tasks"]
    button = graph.publisher("praxis/stop_request", "std_msgs/msg/Bool")
    rival = graph.publisher("target_gripper", "std_msgs/msg/Float64")
    graph.until(lambda: button.get_subscription_count() == 2 and rival.get_subscription_count())

    def poison(sent):
        sent["/current_pose"].pose.position.x = np.nan
        return sent

    def cancel(handle):
        answer = caller.wait(graph.on_executor(handle.cancel_goal_async))
        assert [info.goal_id for info in answer.goals_canceling] == [handle.goal_id]

    endings = {
        "cancelled": cancel,
        "requested": lambda _: graph.call("stop"),
        "stop_topic": lambda _: button.publish(Bool(data=True)),
        "not_finite": lambda _: setattr(graph, "alter", poison),
        "other_commander": lambda _: rival.publish(Float64(data=0.0123)),
    }
    causes = [*endings, "time_limit", "speed"] * 3
    seeds, next_seed = [], 5
    for number, cause in enumerate(causes[:20], 1):
        task, seed = tasks[number % len(tasks)], 77 if number % 4 == 0 else -1
        assert graph.set_parameter(
            "guard.max_speed", 0.001 if cause == "speed" else 100.0
        ).successful
        limit = 0.6 if cause == "time_limit" else 600.0
        handle = caller.wait(caller.send(task=task, seed=seed, time_limit=limit))
        if cause in endings:
            caller.until_moving()
            assert caller.feedback[-1].episode == number and caller.feedback[-1].elapsed > 0
            endings[cause](handle)
        outcome = caller.outcome(handle)
        result = outcome.result
        seeds.append(next_seed if seed < 0 else seed)
        next_seed += 1000 * (seed < 0)
        assert (result.episode, result.cause, result.task) == (number, cause, task), result.message
        assert (outcome.status, result.seed) == (
            *(STATUS.get(cause, GoalStatus.STATUS_ABORTED), seeds[-1]),
        )
        assert result.duration >= 0.6 if cause == "time_limit" else result.duration > 0
        assert graph.state(episode=number, state="stopped")["cause"] == cause
        graph.alter = lambda sent: sent
        button.publish(Bool(data=False))
        if cause in ("stop_topic", "not_finite", "other_commander"):
            graph.next_report()
            graph.status("guard", inputs_good="true")
            time.sleep(QUIET_SECONDS * (cause == "other_commander"))

    assert graph.finish()["episodes"] == 20
    entries = replayed_entries(path, tasks)
    named = [(entry.task, entry.seed) for entry in entries if entry.tick.begins]
    assert named == [(tasks[number % len(tasks)], seed) for number, seed in enumerate(seeds, 1)]
    assert [entry.tick.stop.cause for entry in entries if entry.tick.stop] == causes[:20]
    for number, (task, seed) in enumerate(named, 1):
        assert f"episode {number}: task {task!r}, seed {seed}\n" in graph.log.read_text()


def test_the_time_limit_stops_the_arm_of_a_caller_that_was_killed(graph):
    caller, targets = Caller(graph), graph.listen("target_pose")
    script = graph.spawn("support.caller", f"{graph.namespace}/praxis", 4.0)
    graph.until(lambda: targets)
    script.kill()
    script.wait()
    ended = graph.state(state="stopped", cause="time_limit")
    graph.next_report()
    assert nanoseconds(targets[-1].header.stamp) / 1e9 < ended["start"] + ended["duration_s"]
    assert graph.state()["permit"] == "none"
    assert caller.run(time_limit=0.1).result.episode == 2


def test_a_goal_is_refused_with_its_reason_and_cannot_undo_a_stop(graph):
    caller = Caller(graph)
    first, second = graph.state()["tasks"][:2]

    def refusal(outcome):
        assert (outcome.status, outcome.result.cause) == (GoalStatus.STATUS_ABORTED, "refused")
        return outcome.result.message

    assert "has no task" in refusal(caller.run(task="juggle"))
    assert "seed must be" in refusal(caller.run(seed=-2))
    for limit in 0.0, -1.0, float("nan"):
        assert "time_limit must be" in refusal(caller.run(time_limit=limit))

    # A goal, and then a stop or a cancel of all goals, wait in their queues together.
    for service, name in (
        ("stop", "std_srvs/srv/Trigger"),
        ("run_task/_action/cancel_goal", "action_msgs/srv/CancelGoal"),
    ):
        kind = interface(name)
        stopper = graph.client(service, name)
        caller.wait(stopper.call_async(kind.Request()))
        graph.process.send_signal(signal.SIGSTOP)
        sent, stopped = caller.send(task=second), stopper.call_async(kind.Request())
        graph.process.send_signal(signal.SIGCONT)
        caller.wait(stopped)
        result = caller.outcome(caller.wait(sent)).result
        assert result.cause in ("refused", "requested", "cancelled")
        assert graph.state(state="stopped")["permit"] == "none"

    running = caller.wait(caller.send(task=first))
    caller.until_moving()
    assert "is running" in refusal(caller.run(task=second))
    assert "is running" in graph.call("reset").message
    assert "is running" in graph.set_parameter("task", second).reason
    ending = graph.on_executor(running.get_result_async)
    graph.finish()
    assert until(lambda: ending.done() and ending.result()).result.cause == "requested"


def test_a_goal_takes_free_text_and_a_later_recording_keeps_its_encoding(graph):
    bundle, sentence, path = free_text.bundle(), free_text.SENTENCES[1], graph.folder / "run.mcap"
    anywhere = {"arm.workspace_min": [-10.0] * 3, "arm.workspace_max": [10.0] * 3}
    caller = Caller(graph, anywhere, bundle)
    result = caller.run(task=sentence, time_limit=0.1).result
    assert (result.episode, result.task, result.cause) == (1, sentence, "time_limit")
    assert graph.set_parameter("record", str(path)).successful
    caller.send(seed=9, time_limit=600.0)
    caller.until_moving()
    graph.finish()
    assert praxis("replay", path, "--bundle", bundle, "--output", graph.folder / "again") == 0
    summary = summary_of(graph.folder / "again")
    assert (summary["matches_recording"], summary["task"]) == (True, sentence)
