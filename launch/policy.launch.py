"""Starts the policy node, configured and at rest.

ros2 launch praxis_ros policy.launch.py bundle:=DIR [config:=YAML] [autostart:=true]
"""

from pathlib import Path

from launch.actions import DeclareLaunchArgument, OpaqueFunction
from launch.substitutions import LaunchConfiguration
from launch_ros.actions import Node
from launch_ros.parameter_descriptions import ParameterValue

from launch import LaunchDescription

DEFAULT_CONFIG = Path(__file__).parent.parent / "config" / "droid.yaml"
# Left empty, each of these keeps the value that the config gives it.
OVERRIDES = {
    "bundle": "The folder that `praxis export` wrote.",
    "task": "One of the bundle's tasks.",
    "autostart": "true: move as soon as the inputs are good.",
    "dry_run": "true: publish the plan and no commands.",
    "use_sim_time": "true: follow /clock.",
    "restart_on_rewind": "true: begin a new episode when a bag loops.",
    "record": "An MCAP file to create, of what the node consumed and produced.",
    "output": "A folder for summary.json and actions.csv.",
}


def policy_node(context):
    given = context.launch_configurations
    # As text, so that a task such as "yes" or "pick: cup" is not read as YAML.
    parameters = {
        name: ParameterValue(LaunchConfiguration(name), value_type=str)
        for name in ("config", *OVERRIDES)
        if given[name]
    }
    if given["use_sim_time"]:  # ROS reads this one itself
        parameters["use_sim_time"] = ParameterValue(
            LaunchConfiguration("use_sim_time"), value_type=bool
        )
    node = Node(
        package="praxis_ros",
        executable="policy_node",
        namespace=given["namespace"] or None,
        parameters=[parameters],
        output="screen",
    )
    return [node]


def generate_launch_description():
    arguments = {
        "config": (str(DEFAULT_CONFIG), "The node's parameter file."),
        "namespace": ("", "A namespace for the node and its relative topics."),
        **{name: ("", description) for name, description in OVERRIDES.items()},
    }
    declarations = [
        DeclareLaunchArgument(name, default_value=default, description=description)
        for name, (default, description) in arguments.items()
    ]
    return LaunchDescription([*declarations, OpaqueFunction(function=policy_node)])
