"""Settings as ROS sees them: a flat table of dotted names, each with a type and a range."""

import dataclasses
import difflib
import math
import re
import reprlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

import yaml

from praxis_ros.errors import PraxisError
from praxis_ros.rigs import Rig, get_rig
from praxis_ros.settings.declaration import ArmSettings, Camera, Rule, Settings
from praxis_ros.settings.rules import check_rules

# Parameters that ROS itself declares on a node.
ROS_PREFIXES = ("qos_overrides.", "start_type_description_service")
TOPIC_NAME = re.compile(r"(~/|/)?[A-Za-z_]\w*(/[A-Za-z_]\w*)*", re.ASCII)
MAX_TOPIC_LENGTH = 200  # ROS allows 247, with the namespace
NOT_TEXT = re.compile(r"[\0\ud800-\udfff]")  # neither ROS nor a file name can hold these
KIND_WORDS = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}


@dataclass(frozen=True)
class Parameter:
    name: str
    kind: type  # of the value, or of a list's items
    is_list: bool
    default: Any
    rule: Rule

    def parse(self, value: object, folder: Path | None = None) -> Any:
        """The value in its declared type, or an error that names the parameter.

        Any value may come as text. A relative path is taken from `folder`, if there is one.
        """
        if self.rule.is_path:
            return user_path(self._parse_item(value), folder)
        if not self.is_list:
            return self._parse_item(value)
        items = _text_to_list(value) if isinstance(value, str) else value
        if not isinstance(items, list | tuple):
            raise PraxisError(f"{self.name} needs a list in square brackets, not {_show(value)}")
        if self.rule.length is not None and len(items) != self.rule.length:
            raise PraxisError(f"{self.name} needs {self.rule.length} values and has {len(items)}")
        return tuple(self._parse_item(item) for item in items)

    def _parse_item(self, given: object) -> Any:
        value, rule = _convert(given, self.kind), self.rule
        if value is None:
            raise PraxisError(f"{self.name} must be {KIND_WORDS[self.kind]}, not {_show(given)}")
        if rule.limits and not rule.limits[0] <= value <= rule.limits[1]:
            low, high = rule.limits
            raise PraxisError(f"{self.name} must be from {low:g} to {high:g}, not {value:g}")
        if rule.choices and value not in rule.choices:
            raise PraxisError(f"{self.name} must be one of {', '.join(rule.choices)}: {value!r}")
        if rule.is_topic and value != self.default and not is_ros_name(value):
            raise PraxisError(f"{self.name} must be a ROS name such as /arm/state, not {value!r}")
        return value


def is_ros_name(text: str) -> bool:
    return len(text) <= MAX_TOPIC_LENGTH and TOPIC_NAME.fullmatch(text) is not None


def user_path(text: str, folder: Path | None = None) -> str:
    """A path that `expanduser` cannot fail on. A trailing slash is kept, to mark a folder."""
    slash = "/" * text.endswith("/")
    try:
        path = Path(text).expanduser()
    except RuntimeError:  # `~name`, and no such user: a plain name, as in a shell
        return f"{((folder or Path()) / text).absolute()}{slash}"
    return f"{folder / path}{slash}" if text and folder else text


def _text_to_list(text: str) -> object:
    if not text.lstrip().startswith("["):
        return [text]
    try:
        return yaml.load(text, yaml.BaseLoader)  # its items stay text
    except (yaml.YAMLError, ValueError, OverflowError, RecursionError):
        return None


def _show(value: object) -> str:
    return reprlib.repr(value)  # shortened: a nested list may be huge


def _convert(value: object, kind: type) -> Any:
    if kind is bool and isinstance(value, str):
        return {"true": True, "false": False}.get(value.strip().lower())
    if kind is bool or isinstance(value, bool):
        return value if kind is type(value) else None
    if isinstance(value, str) and NOT_TEXT.search(value):
        return None
    if isinstance(value, int) and value.bit_length() > 128:
        return None
    if kind is str:
        # Joints are sometimes named by number, which YAML and ROS read as integers.
        return str(value).strip() if isinstance(value, str | int) else None
    if kind is int and isinstance(value, int):
        return value
    try:
        number = float(value)  # type: ignore[arg-type]  # PyYAML leaves 1e-3 a string
    except (TypeError, ValueError, OverflowError):
        return None
    if not math.isfinite(number) or (kind is int and not number.is_integer()):
        return None
    return kind(number)


def rig_of(values: Mapping[str, object]) -> Rig:
    value = values.get("rig", Settings.rig_name)
    return get_rig(value.strip() if isinstance(value, str) else _show(value))


def arm_groups(rig: Rig) -> list[str]:
    return ["arm"] if len(rig.arms) == 1 else [f"{arm.name}_arm" for arm in rig.arms]


def _name(prefix: str, field: dataclasses.Field[Any]) -> str:
    return prefix + ("rig" if field.name == "rig_name" else field.name)


def _is_group(field: dataclasses.Field[Any]) -> bool:
    return dataclasses.is_dataclass(field.type) and field.name != "rig"


def group_parameters(group: Any, prefix: str, **names: str) -> Iterator[Parameter]:
    """The parameters of one declared group. `names` fill the braces in its defaults."""
    for field in dataclasses.fields(group):
        if "rule" in field.metadata:
            items = get_args(field.type)
            default = field.default
            yield Parameter(
                name=_name(prefix, field),
                kind=items[0] if items else type(default),
                is_list=bool(items),
                default=default.format(**names) if isinstance(default, str) else default,
                rule=field.metadata["rule"],
            )
        elif _is_group(field):
            yield from group_parameters(field.type, f"{prefix}{field.name}.", **names)


def parameters_for(rig: Rig) -> dict[str, Parameter]:
    found = list(group_parameters(Settings, ""))
    for view in rig.views:
        found += group_parameters(Camera, f"cameras.{view}.", view=view)
    for group in arm_groups(rig):
        found += group_parameters(ArmSettings, f"{group}.")
    return {parameter.name: parameter for parameter in found}


def parse_values(values: Mapping[str, object], rig: Rig) -> dict[str, Any]:
    """Every parameter of the rig by name, with `values` over the defaults."""
    declared = parameters_for(rig)
    parsed = {name: parameter.default for name, parameter in declared.items()} | {"rig": rig.name}
    for name, value in values.items():
        if name in declared:
            parsed[name] = declared[name].parse(value)
        elif not name.startswith(ROS_PREFIXES):
            raise PraxisError(f"unknown parameter {name}. Did you mean {_nearest(name, declared)}?")
    return parsed


def _nearest(name: str, declared: Mapping[str, Parameter]) -> str:
    def similarity(candidate: str) -> float:
        # The last word counts on its own, so that a setting in the wrong group is found too.
        pairs = ((name, candidate), (name.rpartition(".")[2], candidate.rpartition(".")[2]))
        return sum(difflib.SequenceMatcher(None, a.lower(), b).ratio() for a, b in pairs)

    return max(declared, key=similarity)


def _build(group: Any, prefix: str, parsed: Mapping[str, Any], **given: Any) -> Any:
    for field in dataclasses.fields(group):
        if "rule" in field.metadata:
            given[field.name] = parsed[_name(prefix, field)]
        elif _is_group(field):
            given[field.name] = _build(field.type, f"{prefix}{field.name}.", parsed)
    return group(**given)


def make_settings(values: Mapping[str, object] | None = None) -> Settings:
    """Checked settings from dotted names, such as `{"guard.max_speed": 0.5}`."""
    values = values or {}
    rig = rig_of(values)
    parsed = parse_values(values, rig)
    settings: Settings = _build(
        Settings,
        "",
        parsed,
        rig=rig,
        cameras={view: _build(Camera, f"cameras.{view}.", parsed) for view in rig.views},
        arms={group: _build(ArmSettings, f"{group}.", parsed) for group in arm_groups(rig)},
    )
    check_rules(settings)
    return settings


def flatten(settings: Settings) -> dict[str, Any]:
    """The inverse of `make_settings`."""
    values = {}
    for name in parameters_for(settings.rig):
        head, *rest = ("rig_name" if name == "rig" else name).split(".")
        value: Any = settings.arms[head] if head in settings.arms else getattr(settings, head)
        for word in rest:
            value = value[word] if isinstance(value, dict) else getattr(value, word)
        values[name] = value
    return values
