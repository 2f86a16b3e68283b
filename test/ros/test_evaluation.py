"""`praxis eval` through the running node, with an operator at a terminal or behind a pipe."""

import contextlib
import csv
import json
import os
import pty
import signal
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from support import free_text
from support.cell import cell_settings
from support.recorded import replayed_entries
from support.replay import praxis
from support.ros_graph import PATIENCE, is_alive, until
from support.served import Server

from praxis_ros.server.node_session import MAX_PREPARING

# `praxis`, without the packages that a robot's install lacks.
ON_A_ROBOT = """
import sys
sys.modules.update(dict.fromkeys(["export_tools", "torch", "lerobot", "executorch", "mujoco"]))
from praxis_ros.cli import main
sys.exit(main())
"""


@pytest.fixture
def cell(graph):
    graph.launch()
    graph.drive()
    graph.status("guard", inputs_good="true")
    return graph


def command(graph, *words):
    place = ("--output", graph.folder / "day")
    if "--resume" not in words:  # a busy machine must not end the lease
        place += ("--namespace", graph.namespace, "--set", "guard.heartbeat_timeout=2")
    return [sys.executable, "-c", ON_A_ROBOT, "eval", *map(str, (*place, *words))]


def piped(graph, answers, *words):
    options = {"env": graph.environment, "capture_output": True, "text": True}
    return subprocess.run(command(graph, *words), input=answers, timeout=3 * PATIENCE, **options)


def parameters_of(graph):
    names = ["dry_run", "task", "seed", "max_episode_time", "record", "guard.heartbeat_timeout"]
    return graph.call("get_parameters", "rcl_interfaces/srv/GetParameters", names=names).values


@contextlib.contextmanager
def in_an_episode(graph, *words):
    streams = {"stdin": subprocess.PIPE, "stdout": subprocess.DEVNULL}
    words = command(graph, "--seconds", 600, "--episodes", 1, *words)
    with subprocess.Popen(words, env=graph.environment, **streams) as process:
        try:
            process.stdin.write(b"\n")
            process.stdin.flush()
            graph.state(state="moving")
            yield process
        finally:
            process.kill()


def rows_of(graph):
    with (graph.folder / "day/episodes.csv").open(newline="") as table:
        return list(csv.DictReader(table))


@pytest.mark.slow
def test_an_evaluation_is_written_as_it_goes_and_resumes(cell):
    tasks, day = cell.state()["tasks"][:2], cell.folder / "day"
    assert (
        "has no task 'juggle'" in piped(cell, "\n", "--task", tasks[0], "--task", "juggle").stderr
    )
    assert cell.state()["starts"] == 0

    options = ("--episodes", 4, "--seconds", 0.5, "--seed", 7, "--record")
    options += ("--task", tasks[1], "--task", tasks[0], "--set", "schedule.slowdown=2")
    first = piped(cell, "\nS\nwhat\n\n", *options)
    assert first.returncode == 0 and "add --resume" in first.stdout, first.stderr
    assert [row["success"] for row in rows_of(cell)] == ["1", ""]
    assert "Add --resume" in piped(cell, "", *options).stderr
    assert "began with --seed 7" in piped(cell, "", "--resume", "--seed", 8).stderr

    assert "began with --namespace" in piped(cell, "", "--resume", "--namespace", "/").stderr
    domain, cell.environment["ROS_DOMAIN_ID"] = cell.environment["ROS_DOMAIN_ID"], "59"
    assert f"began with ROS_DOMAIN_ID={domain}" in piped(cell, "", "--resume").stderr
    cell.environment["ROS_DOMAIN_ID"] = domain

    edited = (day / "episodes.csv").read_bytes() + b"my note\r\n"
    (day / "episodes.csv").write_bytes(edited)
    second = piped(cell, "f\n\nu\n\ns\n", "--resume")
    assert "2 of 3 episodes succeeded" in second.stdout and "Stops: none" in second.stdout
    assert (day / "episodes-edited-1.csv").read_bytes() == edited
    rows = rows_of(cell)
    assert [(row["task"], row["seed"], row["cause"], row["success"]) for row in rows] == [
        (tasks[1], "7", "time_limit", "1"),
        (tasks[0], "1007", "time_limit", "0"),
        (tasks[1], "2007", "time_limit", ""),
        (tasks[0], "3007", "time_limit", "1"),
    ]
    summary = json.loads((day / "summary.json").read_text())
    assert (summary["episodes"], summary["successes"]) == (4, 2)
    assert (day / "report.html").is_file()
    assert sorted(map(str, day.glob("recordings/*"))) == sorted(row["recording"] for row in rows)
    entries = replayed_entries(rows[3]["recording"], cell.state()["tasks"])
    assert [(e.task, e.seed) for e in entries if e.tick.begins] == [(tasks[0], 3007)]
    assert [c.argument for e in entries for c in e.calls if c.name == "mark"] == ["success"]

    names = ["max_episode_time", "schedule.slowdown"]
    values = cell.call("get_parameters", "rcl_interfaces/srv/GetParameters", names=names).values
    assert (values[0].double_value, values[1].integer_value) == (0.0, 1)


@pytest.mark.slow
def test_at_a_terminal_a_key_stops_the_arm_and_so_does_ctrl_c(cell):
    ours, theirs = pty.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    process = subprocess.Popen(command(cell, "--seconds", 600), env=cell.environment, **streams)
    os.close(theirs)
    screen = bytearray()

    def watch():
        with contextlib.suppress(OSError):  # the terminal has closed
            while text := os.read(ours, 4096):
                screen.extend(text)

    def answer(question, keys):
        until(lambda: question in screen, lambda: screen.decode())
        screen.clear()
        os.write(ours, keys)

    threading.Thread(target=watch, daemon=True).start()
    try:
        answer(b"Enter starts", b"\n")
        cell.state(state="moving")
        cell.call("takeover", "std_srvs/srv/SetBool", data=True)
        cell.next_report()
        answer(b"Enter stops", b"\n")
        answer(b"s for success", b"s\n\n\n")  # keys typed ahead start nothing
        answer(b"Enter starts", b"\n")
        until(lambda: b"Not started: a person has the arm" in screen, lambda: screen.decode())
        assert screen.count(b"Not started") == 1
        cell.call("takeover", "std_srvs/srv/SetBool", data=False)
        answer(b"Enter starts", b"\n")
        cell.state(state="moving", episode=2)
        process.send_signal(signal.SIGINT)
        assert process.wait(PATIENCE) == 130
    finally:
        process.kill()
        os.close(ours)
    assert cell.state(state="stopped")["starts"] == 2
    rows = rows_of(cell)
    assert [(row["cause"], row["success"]) for row in rows] == [
        ("requested", "1"),
        ("requested", ""),
    ]
    assert float(rows[0]["person_s"]) > 0 == float(rows[1]["person_s"])
    assert "1 of 1 (1 with help)" in (cell.folder / "day/report.html").read_text()


@pytest.mark.parametrize(
    ("ending", "cause"), [(signal.SIGKILL, "cancelled"), (signal.SIGHUP, "requested")]
)
def test_any_end_stops_the_arm_keeps_the_episode_and_restores_the_node(graph, ending, cause):
    graph.launch({"dry_run": True})
    graph.drive()
    graph.status("guard", inputs_good="true")
    before, task = parameters_of(graph), graph.state()["tasks"][1]
    with in_an_episode(graph, "--set", "dry_run=false", "--task", task, "--record") as process:
        assert parameters_of(graph) != before
        until(lambda: rows_of(graph)[0]["recording"])
        process.send_signal(ending)
        ended = graph.state(state="stopped", lease_holder="")
    assert (ended["cause"], ended["dry_run"], ended["recording"]) == (cause, True, "")
    assert parameters_of(graph) == before and len(rows_of(graph)) == 1

    assert "1 of 1 episodes succeeded" in piped(graph, "s\n", "--resume").stdout
    (row,) = rows_of(graph)
    assert (row["task"], row["cause"]) == (task, cause)
    assert float(row["duration_s"]) == ended["duration_s"] and Path(row["recording"]).is_file()
    assert parameters_of(graph) == before and graph.state()["starts"] == 1


def test_nobody_else_changes_an_evaluations_episode(cell):
    before = parameters_of(cell)
    with in_an_episode(cell):
        running = cell.state()
        refusals = [cell.call(service).message for service in ("reset", "next_task", "start")]
        changes = [("task", running["tasks"][1]), ("task", 1.5), ("max_episode_time", 1.0)]
        assert not any(cell.set_parameter(*change).successful for change in changes)
        refusals.append(piped(cell, "\n", "--output", cell.folder / "other").stderr)
        assert all("is using the node" in text for text in refusals), refusals
        assert "another run is writing" in piped(cell, "\n", "--resume").stderr
        state = cell.state(state="moving")
        assert (state["episode"], state["task"]) == (1, running["task"])
        assert cell.transition("deactivate") and cell.transition("cleanup")
        assert parameters_of(cell) == before  # which the next configure reads


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--resume"], "holds no evaluation"),
        (["--bundle", "bundle"], "--bundle needs --sim"),
        (["--sim", "--record"], "--record is for an evaluation through the node"),
        (["--seed", "-1"], "--seed must be from 0"),
        (["--reset", " "], "--reset is empty"),
        (["--verdict-seconds", "1"], "needs --reset"),
        (["--set", "max_episode_time=0"], "Give --seconds"),
        (["--record", "--set", "record=x"], "Leave out --set record"),
    ],
)
def test_a_mistake_is_refused_before_any_node_is_asked(tmp_path, capsys, words, message):
    assert praxis("eval", "--output", tmp_path / "day", *words) == 2
    assert message in capsys.readouterr().err and not (tmp_path / "day").exists()


def launch_with_home(graph, offset, values):
    home = cell_settings().rig.example_state()[:6] + offset * np.eye(6)[1]
    graph.launch({"arm.home": home.tolist(), **values})
    graph.drive()
    graph.status("guard", inputs_good="true")


def test_a_lease_that_expires_at_a_prompt_is_taken_again_with_its_settings(graph):
    launch_with_home(graph, 0.0, {})
    targets, task = graph.listen("target_pose"), graph.state()["tasks"][1]
    words = command(graph, "--home", "--task", task, "--set", "dry_run=true", "--seconds", 0.3)
    streams = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(words, env=graph.environment, **streams) as process:
        try:
            assert any("sends the arm home" in line for line in process.stdout)
            graph.state(dry_run=True)
            process.send_signal(signal.SIGSTOP)
            graph.state(lease_holder="", dry_run=False)
            process.send_signal(signal.SIGCONT)
            process.stdin.write("\n\n")
            process.stdin.flush()
            played = graph.state(episode=1, state="stopped")
        finally:
            process.kill()
    assert (played["task"], played["dry_run"], targets) == (task, True, [])


@pytest.mark.slow
def test_a_server_encodes_more_tasks_than_it_queues_at_once(graph):
    sentences = [f"Put cube {number} in the box" for number in range(MAX_PREPARING + 1)]
    with Server(free_text.bundle(), real=True) as server:
        graph.launch({"server": server.url, "guard.link_timeout": 60.0})
        graph.status("guard", state="stopped")
        done = piped(graph, "", *(f"--task={text}" for text in sentences))
    assert done.returncode == 0 and f"1 of 20: {sentences[0]}" in done.stdout, done.stderr


def unattended(graph, reset, *words):
    words = command(graph, "--reset", reset, *words)
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return subprocess.Popen(words, env=graph.environment, text=True, **streams)


def test_unattended_episodes_are_homed_reset_and_judged(graph):
    launch_with_home(graph, 0.0, {})
    resets, task = graph.folder / "resets", graph.state()["tasks"][0]
    reset = f'echo "$PRAXIS_EPISODE $PRAXIS_SEED $PRAXIS_TASK" >> {resets}'
    options = ("--home", "--record", "--episodes", 3, "--seconds", 600, "--task", task)
    with unattended(graph, reset, *options) as process:
        try:
            for number, success in ((1, True), (2, False)):
                graph.state(state="moving", episode=number)
                assert graph.call("finish", "std_srvs/srv/SetBool", data=success).success
            assert graph.state(state="moving", episode=3)["starts"] == 6
            graph.call("stop")
            said = process.communicate(timeout=PATIENCE)[0]
        finally:
            process.kill()
    assert process.returncode == 2 and "does not start again by itself" in said, said
    rows = rows_of(graph)
    assert [(row["cause"], row["success"]) for row in rows] == [
        *(("judged", "1"), ("judged", "0"), ("requested", ""))
    ]
    assert resets.read_text() == f"1 0 {task}\n2 1000 {task}\n3 2000 {task}\n"
    page = (graph.folder / "day/report.html").read_text()
    assert page.count("data:image/jpeg") == 3
    assert all(f'href="recordings/{Path(row["recording"]).name}"' in page for row in rows)
    entries = replayed_entries(rows[1]["recording"], graph.state()["tasks"])
    assert [c.argument for e in entries for c in e.calls if c.name == "mark"] == ["failure"]


def test_unattended_no_verdict_is_a_failure_and_no_start_follows_a_bad_reset_or_a_stop(cell):
    options = ("--episodes", 3, "--seconds", 0.3, "--verdict-seconds", 0.1)
    failed = piped(cell, "", "--reset", 'test "$PRAXIS_EPISODE" = 1', *options)
    assert failed.returncode == 2 and "failed with exit status 1" in failed.stderr, failed
    assert [(row["cause"], row["success"]) for row in rows_of(cell)] == [("time_limit", "0")]
    assert "No detector has called" in (cell.folder / "day/report.html").read_text()

    marker = cell.folder / "pid"
    with unattended(cell, f"echo $$ > {marker}; sleep 600", "--resume") as process:
        try:
            shell = int(until(lambda: marker.exists() and marker.read_text()))
            cell.call("stop")
            said = process.communicate(timeout=PATIENCE)[0]
        finally:
            process.kill()
    assert "a stop ended the unattended evaluation" in said and cell.state()["starts"] == 1
    until(lambda: not is_alive(shell))


def test_unattended_a_contact_is_a_failure_and_ends_it_also_in_another_client_s_home(graph):
    launch_with_home(graph, 0.2, {"arm.force_topic": "wrench", "arm.home_speed": 0.01})
    began, released = graph.folder / "began", graph.folder / "released"

    def push(process, state):
        graph.state(state=state)
        graph.cell.force[0] += 200
        graph.state(state="stopped", cause="contact")
        released.touch()
        said = process.communicate(timeout=PATIENCE)[0]
        assert process.returncode == 2 and "does not start again by itself" in said, said
        assert [(row["cause"], row["success"]) for row in rows_of(graph)] == [("contact", "0")]

    with contextlib.ExitStack() as stack:
        options = ("--episodes", 2, "--seconds", 30, "--verdict-seconds", 0.1)
        stack.callback((first := stack.enter_context(unattended(graph, "true", *options))).kill)
        push(first, "moving")
        released.unlink()
        reset = f"touch {began}; until test -e {released}; do sleep 0.05; done"
        stack.callback((second := stack.enter_context(unattended(graph, reset, "--resume"))).kill)
        until(began.exists)
        assert graph.call("home").success
        push(second, "homing")
    assert graph.state()["starts"] == 2


def test_unattended_a_verdict_outlives_a_kill_and_enter_forbids_the_next_start(cell):
    with unattended(cell, "true", "--episodes", 2, "--seconds", 600) as process:
        cell.state(state="moving")
        process.kill()
    assert cell.call("finish", "std_srvs/srv/SetBool", data=True).success
    cell.state(lease_holder="")
    ours, theirs = pty.openpty()
    os.write(ours, b"\n")
    words = command(cell, "--resume", "--reset", "true")
    done = subprocess.run(words, env=cell.environment, stdin=theirs, timeout=PATIENCE)
    os.close(ours), os.close(theirs)
    assert [row["success"] for row in rows_of(cell)] == ["1"]
    assert (done.returncode, cell.state()["starts"]) == (2, 1)
