"""Starts the policy node, configured and at rest.

ros2 launch praxis_ros policy.launch.py bundle:=DIR [config:=YAML] [PARAMETER:=VALUE]

`ros2 launch` may run in another Python than the node, so nothing of praxis_ros is imported here.
"""

import difflib
import os
import re
from pathlib import Path

from launch.actions import DeclareLaunchArgument, GroupAction, LogInfo, OpaqueFunction
from launch.substitutions import TextSubstitution
from launch_ros.actions import Node
from launch_ros.parameter_descriptions import ParameterValue

from launch import LaunchDescription

# Left empty, each of these keeps the value that the config gives it.
OVERRIDES = {
    "config": "The node's parameter file. Without one, the node is a dry run.",
    "bundle": "The folder that `praxis export` wrote.",
    "server": "In place of a bundle: the address of `praxis serve`, such as wss://gpu:8000.",
    "jpeg_quality": "With a server: send frames as JPEG of this quality, for a thin link.",
    "task": "One of the bundle's tasks, or any sentence if it has free text.",
    "move_at_launch": "true: move as soon as the inputs are good (the parameter `autostart`).",
    "dry_run": "true: publish the plan and no commands.",
    "simulated_robot": "true: the cell is a simulator. Only from the command line.",
    "use_sim_time": "true: follow /clock.",
    "restart_on_rewind": "true: begin a new episode when a bag loops.",
    "record": "An MCAP file to create, of what the node consumed and produced.",
    "output": "A folder for summary.json and actions.csv.",
}
# All included launch files share their arguments, and another's default may land here. So these
# values, which can turn a dry run into a live one, count only from the command line.
LIVE_VALUES = {"dry_run": "false", "simulated_robot": "true"}
IGNORE_OTHERS = "ignore_other_arguments"
# Launch shows an included file all of its parents' arguments, so an unknown one is no mistake.
# These are passed on to the node, which applies them or refuses them with the nearest name.
OTHER_PARAMETERS = (
    *("rig", "seed", "seed_step", "max_episode_time", "max_rest_time", "autoconfigure"),
    *("realtime_priority", "record_limit_mb"),
)
GROUPS = ("guard", "schedule", "cameras", "arm", "left_arm", "right_arm")
UNGROUPED_LIMIT = re.compile(
    r"(guard|arm)?(max(turn|joint)?speed|maxfollowing.*|max(camera|state)age|followingtime"
    r"|(workspace|joint)(min|max)|stoptopic|heartbeattopics)|guard(check|heartbeat|jump).+"
)


def letters(name):
    return re.sub(r"[^a-z0-9]", "", name.lower())


def nearly(name, ours):
    """Other case or punctuation, or a slip of one letter. `config2` is a name of its own."""
    name, ours = letters(name), letters(ours)
    if name[-1:].isdigit() or abs(len(name) - len(ours)) > 1:
        return False
    alike = difflib.SequenceMatcher(None, name, ours).ratio() >= 0.8
    return alike or sorted(name) == sorted(ours)


def is_for_the_node(name):
    if name in OTHER_PARAMETERS or UNGROUPED_LIMIT.fullmatch(letters(name)):
        return True
    group, *rest = re.split("[./]", name)
    if not rest:
        return letters(name) in map(letters, OTHER_PARAMETERS)
    if group == "camera":  # a driver's `camera.fps`, or our `cameras.wrist.topic` mistyped
        return len(rest) > 1
    return any(nearly(group, ours) for ours in GROUPS)


def other_parameters(given):
    """The names of the undeclared arguments to pass on. Refuses a declared one that is mistyped."""
    declared = ("namespace", *OVERRIDES)
    others = [name for name in given if name not in declared]
    for name in others:
        for ours in declared:
            is_mistyped = nearly(name, ours) or (name, ours) == ("dry", "dry_run")
            if is_mistyped and given[name] not in ("", given[ours]):  # a parent may forward it
                raise RuntimeError(
                    f"unknown launch argument {name}. Did you mean {ours}:={given[name]}? "
                    f"If it is another launch file's, add {IGNORE_OTHERS}:=true"
                )
    return [name for name in others if is_for_the_node(name)]


def own_arguments(given, typed):
    """The arguments to use, and a note on each that is ignored. `typed` is the command line's."""
    values, notes = dict(given), []
    for name, live in LIVE_VALUES.items():
        own = typed.get(name, "")
        if letters(given[name]) == live or letters(own) not in ("", live):
            values[name] = own
        if letters(given[name]) not in ("", letters(values[name])):
            notes.append(
                f"{name}:={given[name]} is ignored, since another launch file set it. "
                "Give it on the command line or in the config"
            )
    if "autostart" in typed:
        notes.append("autostart is ignored. To move without a start, give move_at_launch:=true")
    return values, notes


def is_overruled(inherited, ours):
    """Given a parameter twice, ROS prefers a number or a boolean to our text, in either order."""
    if not isinstance(inherited, tuple):
        return False
    name, value = inherited
    return name in ours or LIVE_VALUES.get(name) == letters(str(value))


def parameter_value(name, text):
    """Text, so that a task such as "yes" or "pick: cup" is not read as YAML.

    A switch is a boolean, or it would lose against one in a parent's file of parameters.
    """
    is_switch = name in ("autostart", *LIVE_VALUES) and text.lower() in ("true", "false")
    if is_switch or name == "use_sim_time":  # ROS reads that one itself
        return ParameterValue(TextSubstitution(text=text.lower()), value_type=bool)
    return ParameterValue(TextSubstitution(text=text), value_type=str)


def fail_with_node(event, context):
    """Otherwise launch exits with status 0, however its nodes have ended."""
    if event.returncode and not context.is_shutdown:
        raise RuntimeError(f"the policy node failed with status {event.returncode}")


def policy_node(context):
    typed = dict(word.split(":=", 1) for word in context.argv if ":=" in word)
    given, notes = own_arguments(context.launch_configurations, typed)
    others = [] if given[IGNORE_OTHERS].lower() == "true" else other_parameters(given)
    # A parent's `SetParameter` gives a name and a value, and `SetParametersFromFile` a path.
    if for_all_nodes := given.get("global_params"):
        given["move_at_launch"] = given["move_at_launch"] or "false"
    texts = {name: given[name] for name in (*OVERRIDES, *others) if given[name]}
    if given["move_at_launch"]:  # Nav2 has an argument `autostart`, true by default
        texts["autostart"] = texts.pop("move_at_launch")
    if for_all_nodes:
        kept = [each for each in for_all_nodes if not is_overruled(each, texts)]
        context.launch_configurations["global_params"] = kept
    parameters = {name: parameter_value(name, text) for name, text in texts.items()}
    node = Node(
        package="praxis_ros",
        executable="policy_node",
        namespace=given["namespace"] or None,
        parameters=[parameters],
        output="screen",
        additional_env={"PRAXIS_LAUNCH_PID": str(os.getpid())},  # the node ends with this process
        on_exit=fail_with_node,
    )
    viewers = [rviz(given)] if given["rviz"].lower() == "true" else []
    return [*(LogInfo(msg=note) for note in notes), *viewers, node]


def rviz(given):
    """Its fixed frame is the config's first `base_frame`, in which the markers are."""
    config = Path(given["config"]).expanduser()
    text = config.read_text(errors="replace") if config.is_file() else ""
    frames = re.findall(r"^[^#\n]*base_frame\W+([\w/]+)", text, re.MULTILINE)
    frame = given.get("arm.base_frame") or next(iter(frames), "fr3_link0")
    layout = Path(__file__).parents[1] / "config" / "praxis.rviz"
    return Node(
        package="rviz2",
        executable="rviz2",
        namespace=given["namespace"] or None,
        arguments=["-d", str(layout), "-f", frame],
        parameters=[{"use_sim_time": given["use_sim_time"].lower() == "true"}],
    )


def generate_launch_description():
    arguments = {
        "namespace": ("", "A namespace for the node and its relative topics."),
        "rviz": ("false", "true: open RViz with the live view."),
        IGNORE_OTHERS: ("false", "true: take no argument that is not listed here for a parameter."),
        **{name: ("", description) for name, description in OVERRIDES.items()},
    }
    declarations = [
        DeclareLaunchArgument(name, default_value=default, description=description)
        for name, (default, description) in arguments.items()
    ]
    # In a group, so that these defaults do not replace those of files that are included later.
    return LaunchDescription([GroupAction([*declarations, OpaqueFunction(function=policy_node)])])
