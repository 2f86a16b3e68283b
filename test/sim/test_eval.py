"""`praxis eval --sim` with the trained checkpoint: the whole stack must really pick up a cube."""

import csv
import json
import sys
from pathlib import Path

import pytest

from praxis_ros.cli import main
from praxis_ros.control import Controller
from praxis_ros.evaluation.sim_settings import simulation_settings
from praxis_ros.replay.feed import SettingsOptions
from praxis_ros.replay.output import claimed

CONFIGS = Path(__file__).parents[2] / "config"


@pytest.fixture
def play(tmp_path):
    def play(*words):
        assert main(["eval", "--sim", "--output", str(tmp_path), *words]) == 0
        with (tmp_path / "episodes.csv").open(newline="") as file:
            return json.loads((tmp_path / "summary.json").read_text()), list(csv.DictReader(file))

    return play


@pytest.mark.slow
def test_the_policy_picks_up_each_colour_under_the_default_guard(play):
    summary, rows = play("--episodes", "3", "--seed", "1000")
    assert (summary["episodes"], summary["successes"], summary["stop_counts"]) == (3, 3, {})
    assert [(row["seed"], row["task"].split()[3]) for row in rows] == [
        ("1000", "green"),
        ("1001", "blue"),
        ("1002", "red"),
    ]
    assert summary["median_time_to_success_s"] < 8
    assert "Do not let it move a real arm" in summary["notices"][0]


def test_the_policy_picks_on_a_stiff_arm(play):
    summary, _ = play("--episodes=1", "--seed=1000", "--arm=xarm7")
    assert (summary["successes"], summary["arm"]) == (1, "xarm7")


def test_the_policy_succeeds_in_overlap_on_a_slow_computer(play):
    summary, _ = play("--episodes=1", "--seed=1003", "--latency=0.6", "--set=schedule.mode=overlap")
    assert summary["successes"] == 1 and summary["median_time_to_success_s"] > 6


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--mislead"], "wrong_cube"),
        (["--seconds", "1"], "timeout"),
        (["--set", "guard.max_speed=0.05"], "speed"),
    ],
)
def test_each_kind_of_failure_is_counted(play, words, cause):
    summary, (row,) = play("--episodes", "1", "--seed", "1000", *words)
    assert (summary["successes"], row["cause"], row["success"]) == (0, cause, "0")
    assert summary["stop_counts"] == ({"speed": 1} if cause == "speed" else {})


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--episodes", "0"], "--episodes must be"),
        (["--seed", "-1"], "--seed must be"),
        (["--seed", str(2**31 - 1)], "--seed must be"),
        (["--set", "guard.max_sped=1"], "Did you mean guard.max_speed"),
        (["--set", "task=Open the drawer"], "must name just one"),
        (["--set", "record=run.mcap", "--set", "output=x"], "cannot apply record, output"),
        (["--set", "arm.gripper.binary=true"], "cannot apply arm.gripper.binary"),
        (["--set", "arm.base_offset=[0.1,0,0,0,0,0]"], "cannot apply arm.base_offset"),
        (["--set", "guard.heartbeat_topics=[/pedal]"], "cannot apply guard.heartbeat_topics"),
        (["--set", "cameras.wrist.topic=/zed/left"], "cannot apply cameras.wrist.topic"),
        (["--config", str(CONFIGS / "sim_ur5.yaml")], "give their --arm"),
        (["--arm=ur5", "--set=arm.command.type=pose"], "cannot apply arm.command.type"),
        (["--set", "simulated_robot=false"], "cannot apply simulated_robot"),
        (["--config", str(CONFIGS / "examples/fzi.yaml")], "cannot apply"),
        (["--set", "server=ws://127.0.0.1:1"], "Leave out --set server"),
        (["--set", "max_episode_time=3", "--seconds", "4"], "Leave out --set max_episode_time"),
        (["--set", "max_episode_time=0"], "need a time limit"),
        ([], "has no task 'Pick up the red cube'"),
    ],
)
def test_mistakes_are_refused(tiny_bundle, tmp_path, monkeypatch, capsys, words, message):
    monkeypatch.setitem(sys.modules, "export_tools.demo.cache", None)  # --bundle must not need it
    assert main(["eval", "--sim", f"--bundle={tiny_bundle}", f"--output={tmp_path}", *words]) == 2
    assert message in capsys.readouterr().err and list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("config", "overrides", "option", "limit"),
    [
        (None, {}, None, 20),
        (None, {}, 90.0, 90),
        (None, {"max_episode_time": "60"}, None, 60),
        (CONFIGS / "synthetic.yaml", {}, None, 20),
    ],
)
def test_only_the_evaluations_own_time_limit_applies(config, overrides, option, limit):
    given = SettingsOptions(config, overrides)
    settings, seconds = simulation_settings(given, {"max_episode_time": option})
    assert (seconds, settings.max_episode_time, settings.simulated_robot) == (limit, 0, True)


def test_the_noise_seeds_and_the_time_limit_are_applied(play, monkeypatch):
    seeds, start = [], Controller.start
    monkeypatch.setattr(Controller, "start", lambda c: seeds.append(c.next_seed) or start(c))
    values = ("seed=5", "seed_step=100", "max_episode_time=0.2")
    _, rows = play("--episodes=2", *(f"--set={each}" for each in values))
    assert seeds == [5, 105]
    assert [(row["cause"], row["duration_s"]) for row in rows] == [("timeout", "0.200")] * 2


def test_two_runs_cannot_share_a_folder(tmp_path, capsys):
    with claimed(tmp_path):
        assert main(["eval", "--sim", f"--output={tmp_path}"]) == 2
    assert "another run is writing" in capsys.readouterr().err
