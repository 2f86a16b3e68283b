"""Declares the settings as ROS parameters."""

import array
import itertools
import sys
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from rcl_interfaces.msg import FloatingPointRange, IntegerRange, ParameterDescriptor
from rclpy.node import Node
from rclpy.parameter import Parameter as RosParameter

from praxis_ros.errors import PraxisError
from praxis_ros.settings.files import check_params_files, read_values, repeated_values
from praxis_ros.settings.parameters import (
    ROS_PREFIXES,
    Parameter,
    parameters_for,
    parse_values,
    rig_of,
)

FIXED_AT_LAUNCH = ("rig", "config", "autoconfigure", "autostart")
TYPES = {
    (bool, False): RosParameter.Type.BOOL,
    (int, False): RosParameter.Type.INTEGER,
    (float, False): RosParameter.Type.DOUBLE,
    (str, False): RosParameter.Type.STRING,
    (int, True): RosParameter.Type.INTEGER_ARRAY,
    (float, True): RosParameter.Type.DOUBLE_ARRAY,
    (str, True): RosParameter.Type.STRING_ARRAY,
}


def plain(value: Any) -> Any:
    return list(value) if isinstance(value, array.array | tuple) else value


def ros_parameter(parameter: Parameter, value: Any) -> RosParameter:
    return RosParameter(parameter.name, TYPES[parameter.kind, parameter.is_list], plain(value))


def current_values(node: Node) -> dict[str, Any]:
    found = node.get_parameters_by_prefix("").items()
    return {name: plain(item.value) for name, item in found if not name.startswith(ROS_PREFIXES)}


def describes_robot(names: Iterable[str]) -> bool:
    """Whether these parameters, as given by the user, say anything about the arm."""
    return any(name.partition(".")[0].endswith("arm") for name in names)


def declare_settings(node: Node) -> bool:
    """Replace the parameters that the command line declared with checked, described ones.

    Returns whether the user has described the robot. If not, a dry run is the default.
    """
    given, full_name = current_values(node), node.get_fully_qualified_name()
    given |= repeated_values(sys.argv, full_name, given)
    if not given["use_sim_time"] and "use_sim_time" not in node._parameter_overrides:
        del given["use_sim_time"]  # rclpy's default, which must not hide the file's value
    config = given.get("config")
    from_file = read_values(str(config), full_name) if config else {}
    values = from_file | given
    rig = rig_of(values)
    check_command_line(sys.argv, full_name, parameters_for(rig))
    parsed = parse_values(values, rig)
    # A parent launch file's `config` may be another program's, which has none of our groups.
    has_config = any("." in name for name in from_file) or describes_robot(
        name for name, value in given.items() if value != ""
    )
    if not (has_config or parsed["simulated_robot"] or "dry_run" in values):
        parsed["dry_run"] = True
    for name, parameter in parameters_for(rig).items():
        value, kind = plain(parsed[name]), TYPES[parameter.kind, parameter.is_list]
        if name != "use_sim_time":
            if node.has_parameter(name):
                node.undeclare_parameter(name)
            # The type of an empty list cannot be told from its value.
            initial = kind if parameter.is_list else value
            node.declare_parameter(name, initial, _descriptor(parameter), ignore_override=True)
        if name == "use_sim_time" or parameter.is_list:
            node.set_parameters([ros_parameter(parameter, value)])
    return has_config


def check_command_line(words: Sequence[str], node: str, names: Collection[str]) -> None:
    """Refuse a setting that ROS would take for a remapping, or for another node's, or drop."""
    pairs = list(itertools.pairwise(words))
    check_params_files([word for flag, word in pairs if flag == "--params-file"], node)
    for_ros = False
    for flag, word in pairs:
        for_ros = word == "--ros-args" or (for_ros and word != "--")
        target, assigns, value = word.partition(":=")
        owner, _, name = target.rpartition(":")
        if for_ros and flag in ("-p", "--param"):
            is_lost = bool(owner) and owner != node.lstrip("/")
        else:
            name = name.lstrip("-").replace("-", "_").partition("=")[0]
            is_lost = bool(assigns) or name == "dry_run"
        if is_lost and name in names:
            raise PraxisError(
                f"ROS would not give `{word}` to {node}. "
                f"Write --ros-args -p {name}:={value or 'VALUE'}"
            )


def _descriptor(parameter: Parameter) -> Any:
    rule = parameter.rule
    descriptor = ParameterDescriptor(
        description=rule.description,
        additional_constraints=" | ".join(rule.choices),
        read_only=parameter.name in FIXED_AT_LAUNCH,
    )
    if rule.limits:
        low, high = map(parameter.kind, rule.limits)
        if parameter.kind is int:
            descriptor.integer_range = [IntegerRange(from_value=low, to_value=high, step=1)]
        else:
            descriptor.floating_point_range = [FloatingPointRange(from_value=low, to_value=high)]
    return descriptor
