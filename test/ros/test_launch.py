"""The launch file, run against a stand-in: `launch` and `launch_ros` do not come as wheels.

As in their source, all included files share one table of arguments, a declaration fills only a
gap in it, a group restores it, and a launcher that is killed leaves its children running.
"""

import json
import os
import runpy
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace as Stub

import pytest
import yaml
from support.ros_graph import is_alive, until

from praxis_ros.errors import PraxisError
from praxis_ros.rigs import RIGS
from praxis_ros.ros.process import LAUNCH_PID
from praxis_ros.settings import load_settings
from praxis_ros.settings.parameters import parameters_for

ROOT = Path(__file__).parents[2]
CONFIG = str(ROOT / "config" / "droid.yaml")


def visit(actions, context):
    for action in actions:
        visit(action(context) or [], context)


def declare(name, *, default_value, description):
    def execute(context):
        context.launch_configurations.setdefault(name, default_value)

    return execute


def group(actions):
    def execute(context):
        outer = dict(context.launch_configurations)
        visit(actions, context)
        context.launch_configurations = outer

    return execute


def node(*, parameters, **fields):
    def execute(context):
        if fields["package"] == "rviz2":
            context.rviz = fields
            return
        values = {name: value(context) for name, value in parameters[0].items()}
        for each in context.launch_configurations.get("global_params", []):
            is_file = isinstance(each, str)
            given = (
                yaml.safe_load(Path(each).read_text())["/**"]["ros__parameters"]
                if is_file
                else dict([each])
            )
            # rcl keeps a value of each type, and rclpy reads the text last.
            values |= {name: given[name] for name in given if isinstance(values.get(name, ""), str)}
        context.node = Stub(parameters=values, **fields)

    return execute


def parameter_value(text, *, value_type):
    convert = {"true": True, "false": False}.__getitem__ if value_type is bool else str
    return lambda context: convert(text(context))


MODULES = {
    "launch": Stub(LaunchDescription=list),
    "launch.actions": Stub(
        DeclareLaunchArgument=declare,
        GroupAction=group,
        LogInfo=lambda *, msg: lambda context: context.log.append(msg),
        OpaqueFunction=lambda *, function: function,
    ),
    "launch.substitutions": Stub(TextSubstitution=lambda *, text: lambda _: text),
    "launch_ros.actions": Stub(Node=node),
    "launch_ros.parameter_descriptions": Stub(ParameterValue=parameter_value),
}


@pytest.fixture
def launch(monkeypatch):
    for name, module in MODULES.items():
        monkeypatch.setitem(sys.modules, name, module)

    def launch(inherited=None, **typed):
        """The context afterwards, and the node's parameters. Other files have set `inherited`."""
        file = runpy.run_path(str(ROOT / "launch" / "policy.launch.py"))
        argv = [f"{name}:={value}" for name, value in typed.items()]
        context = Stub(launch_configurations=typed | (inherited or {}), argv=argv, log=[])
        visit(file["generate_launch_description"](), context)
        return context, context.node.parameters

    return launch


def test_arguments_left_out_reach_neither_the_node_nor_a_later_launch_file(launch):
    context, parameters = launch(bundle="/data/bundle")
    node = context.node
    assert (node.package, node.executable, node.namespace) == ("praxis_ros", "policy_node", None)
    assert parameters == context.launch_configurations == {"bundle": "/data/bundle"}
    assert node.additional_env == {LAUNCH_PID: str(os.getpid())} and not context.log


def test_every_argument_is_a_parameter_that_the_node_takes(launch):
    texts = {"config": CONFIG, "bundle": "b", "task": "yes", "record": "r", "output": "pick: cup"}
    switches = ("dry_run", "simulated_robot", "use_sim_time", "restart_on_rewind")
    context, parameters = launch(
        namespace="cell", move_at_launch="true", **texts, **dict.fromkeys(switches, "true")
    )
    assert context.node.namespace == "cell" and parameters["use_sim_time"] is True
    settings = load_settings(Path(parameters.pop("config")), None, parameters)
    assert settings.task == "yes" and settings.output.endswith("pick: cup")
    assert all(getattr(settings, name) is True for name in (*switches, "autostart"))


def test_every_parameter_can_be_given_as_an_argument(launch):
    for rig in RIGS.values():
        names = parameters_for(rig).keys()
        assert launch(**dict.fromkeys([*names, "move_at_launch"], "true"))[1].keys() == names
    _, parameters = launch(**{"guard.max_speed": "0.2", "arm.workspace_min": "[0, -0.5, 0.2]"})
    settings = load_settings(CONFIG, None, parameters)
    assert settings.guard.max_speed == 0.2
    assert settings.arms["arm"].workspace_min == (0.0, -0.5, 0.2)


def test_no_autostart_but_our_own_moves_the_arm(launch):
    assert launch({"autostart": "true"})[1] == {}
    assert launch({"autostart": "false", "move_at_launch": "true"})[1] == {"autostart": True}
    context, parameters = launch(autostart="true")
    assert parameters == {} and "move_at_launch:=true" in context.log[0]


@pytest.mark.parametrize(
    ("name", "live", "safe"), [("dry_run", "False", "True"), ("simulated_robot", "True", "False")]
)
def test_only_the_command_line_makes_a_dry_run_live(launch, name, live, safe):
    context, parameters = launch({name: live})
    assert parameters == {} and f"{name}:={live} is ignored" in context.log[0]
    assert launch({name: ""}, **{name: live})[1] == {}
    for inherited, typed in (live, safe), ("", safe), (safe, live), (safe, ""):
        assert launch({name: inherited}, **{name: typed})[1] == {name: safe == "True"}
    assert launch(**{name: live})[1] == {name: live == "True"}
    with pytest.raises(PraxisError, match=name):
        load_settings(None, None, launch({name: "1"})[1])


def test_a_parents_parameters_for_all_nodes_neither_start_the_arm_nor_beat_an_argument(
    launch, tmp_path
):
    shared = {"autostart": True, "dry_run": False, "simulated_robot": True, "use_sim_time": True}
    parent = {"global_params": [*shared.items(), ("guard.max_speed", 1.0)]}
    context, parameters = launch(parent, **{"guard.max_speed": "0.2"})
    assert parameters == {"autostart": False, "use_sim_time": True, "guard.max_speed": "0.2"}
    assert len(context.launch_configurations["global_params"]) == 5  # for the nodes after ours

    path = tmp_path / "all.yaml"
    path.write_text("/**: {ros__parameters: {autostart: true, dry_run: false}}")
    _, parameters = launch({"global_params": [str(path)]}, dry_run="true")
    assert parameters == {"autostart": False, "dry_run": True}


@pytest.mark.parametrize("status", [2, -signal.SIGKILL])
def test_launch_fails_with_the_node(launch, status):
    on_exit = launch()[0].node.on_exit
    with pytest.raises(RuntimeError, match=f"status {status}"):
        on_exit(Stub(returncode=status), Stub(is_shutdown=False))
    assert on_exit(Stub(returncode=0), Stub(is_shutdown=False)) is None
    assert on_exit(Stub(returncode=status), Stub(is_shutdown=True)) is None


@pytest.mark.parametrize(
    "name", ["dryrun", "dry-run", "DRY_RUN", "dry_rnu", "dry", "confg", "name_space", "taks"]
)
def test_an_argument_that_nearly_names_ours_is_refused(launch, name):
    with pytest.raises(RuntimeError, match=f"argument {name}. Did you mean"):
        launch(**{name: "true"})
    assert name not in launch(**{name: "true"}, ignore_other_arguments="true")[1]


@pytest.mark.parametrize(
    "name", ["max_speed", "guard_max_speed", "gaurd.max_speed", "guard/max_speed", "guard.max_sped"]
)
def test_an_argument_that_nearly_names_a_limit_is_refused_by_the_node(launch, name):
    with pytest.raises(PraxisError, match=r"Did you mean guard.max_speed\?"):
        load_settings(None, None, launch(**{name: "0.2"})[1])


@pytest.mark.parametrize(
    "name", ["stop_topic", "heartbeat_topics", "joint_max", "following_time", "guard_jump_speed"]
)
def test_no_safety_setting_is_dropped_for_want_of_its_group(launch, name):
    with pytest.raises(PraxisError, match=name.removeprefix("guard_") + r"\?"):
        load_settings(None, None, launch(**{name: "1"})[1])


def test_rviz_opens_on_request_in_the_configs_base_frame(launch):
    assert not hasattr(launch()[0], "rviz")
    context, parameters = launch(rviz="true", config=str(ROOT / "config/so101.yaml"))
    assert context.rviz["arguments"] == ["-d", str(ROOT / "config/praxis.rviz"), "-f", "base_link"]
    assert "rviz" not in parameters


def test_a_parent_launch_files_own_arguments_pass(launch):
    names = (
        "robot_ip arm_id use_rviz use_sim use_fake_hardware config_file rviz_config config2 speed "
        "output_dir record_bag base_frame camera.fps rgb_camera.color_profile launch-prefix mask"
    )
    parent = dict.fromkeys(names.split(), "1") | {"dryrun": "true"}
    assert launch(parent, dry_run="true")[1].keys() == {"dry_run"}


def run_under(graph, monkeypatch, *launcher):
    """Start a moving node from a stand-in of that name. Returns the node's pid and its targets."""
    script = graph.folder / launcher[0]
    script.write_text(
        "import os, subprocess, sys\n"
        f"if sys.argv[1] == 'file': os.environ['{LAUNCH_PID}'] = str(os.getpid())\n"
        "node = subprocess.Popen(sys.argv[2:])\n"
        f"open('{graph.folder}/pid', 'w').write(str(node.pid))\n"
        "node.wait()"
    )
    popen, prefix = subprocess.Popen, [sys.executable, script, *launcher[1:]]
    monkeypatch.setattr(subprocess, "Popen", lambda words, **rest: popen(prefix + words, **rest))
    graph.launch({"autostart": True, "schedule.mode": "overlap"})
    targets = graph.listen("target_pose")
    graph.drive()
    graph.until(lambda: targets)
    return int((graph.folder / "pid").read_text()), targets


@pytest.mark.parametrize("launcher", [("ros2", "run"), ("ros2", "launch"), ("own.py", "file")])
def test_the_node_stops_and_ends_when_its_launcher_is_killed(graph, monkeypatch, launcher):
    pid, _ = run_under(graph, monkeypatch, *launcher)
    graph.process.kill()
    try:
        until(lambda: not is_alive(pid))
    finally:
        if is_alive(pid):
            os.kill(pid, signal.SIGKILL)
    summary = json.loads((graph.output / "summary.json").read_text())
    assert [stop["cause"] for stop in summary["stops"]] == ["requested"]


def test_under_nohup_the_node_outlives_its_shell(graph, monkeypatch):
    pid, targets = run_under(graph, monkeypatch, "shell", "job", "nohup")
    try:
        graph.process.kill()
        os.kill(pid, signal.SIGHUP)
        wanted = len(targets) + 20
        until(lambda: len(targets) > wanted)
    finally:
        os.kill(pid, signal.SIGTERM)
        until(lambda: not is_alive(pid))


def test_another_programs_config_leaves_the_node_a_dry_run(graph):
    path = graph.folder / "navigation.yaml"
    path.write_text("/**:\n  ros__parameters:\n    autostart: true\n")
    graph.launch(config=["-p", f"config:={path}"])
    assert graph.state(state="starting")["dry_run"]
