"""Reads and writes ROS parameter files without ROS."""

import codecs
import itertools
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from praxis_ros.errors import PraxisError
from praxis_ros.settings.declaration import Settings
from praxis_ros.settings.parameters import flatten, make_settings, parameters_for, rig_of, user_path
from praxis_ros.settings.sections import EVERY_NODE, check_sections, matches, sections_for
from praxis_ros.settings.shipped import shipped_config

SECTION = "ros__parameters"
MAX_FILE_BYTES = 256 * 1024
MAX_DEPTH = 12
MAX_NUMBER_LENGTH = 64
MAX_VALUES = 10_000  # YAML's aliases can make a small file hold billions


class _StrictLoader(yaml.SafeLoader):
    """Refuses a repeated key: YAML would drop the first, and with it perhaps a limit."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value if isinstance(node, yaml.MappingNode) else ():
            if not isinstance(key, yaml.ScalarNode):
                raise yaml.MarkedYAMLError(None, None, "a name must be text", key.start_mark)
            if key.value in seen:
                raise yaml.MarkedYAMLError(None, None, f"{key.value} is repeated", key.start_mark)
            seen.add(key.value)
        return super().construct_mapping(node, deep)

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        """A date, or digits that make no number, stay text: `output: 2026-01-31` is a folder."""
        if not isinstance(node, yaml.ScalarNode):
            return super().construct_object(node, deep)
        if node.tag.endswith(":timestamp") or len(node.value) > MAX_NUMBER_LENGTH:
            return node.value
        try:
            return super().construct_object(node, deep)
        except (ValueError, LookupError):
            self.constructed_objects[node] = node.value  # for an alias of it
            return node.value


def load_settings(
    path: str | Path | None, rig: str | None = None, overrides: Mapping[str, object] | None = None
) -> Settings:
    """Settings from a parameter file, or the defaults. `rig` is the bundle's, which must agree."""
    values = (read_values(path) if path else {}) | dict(overrides or {})
    try:
        if rig is not None:
            values.setdefault("rig", rig)
            check_rig(rig_of(values).name, rig)
        return make_settings(values)
    except PraxisError as error:
        raise PraxisError(f"{path}: {error}" if path else str(error)) from None


def check_rig(configured: str, bundled: str) -> None:
    if configured != bundled:
        raise PraxisError(
            f"the settings are for rig {configured} and the bundle is for {bundled}. "
            f"Start from {shipped_config(f'{bundled}.yaml')}"
        )


def read_values(path: str | Path, node: str | None = None) -> dict[str, object]:
    """The values that a file gives the node of that full name, or else the one it describes."""
    path = Path(user_path(str(path))).expanduser()
    sections = _read_sections(path)
    values: dict[str, object] = {}
    try:
        for section_name in sections_for(sections, node):
            values |= sections[section_name]
        declared = parameters_for(rig_of(values))
        for name, value in values.items():
            if name in declared and declared[name].rule.is_path:
                values[name] = declared[name].parse(value, path.parent)
    except PraxisError as error:
        raise PraxisError(f"{path}: {error}") from None
    return values


def check_params_files(paths: Iterable[str], node: str) -> None:
    """Refuse a section that is meant for the node, and that ROS's `--params-file` ignored."""
    names: dict[str, set[str]] = {}
    for path in paths:
        with suppress(PraxisError):  # ROS accepts some files that this reader refuses
            for section_name, values in _read_sections(Path(path)).items():
                names.setdefault(section_name, set()).update(values)
    try:
        check_sections(names, node)
    except PraxisError as error:
        raise PraxisError(f"--params-file: {error}") from None


def repeated_values(words: Sequence[str], node: str, names: Iterable[str]) -> dict[str, object]:
    """The last value of each of these parameters that a command line gives more than once.

    ROS prefers a file's section that names the node, even to a later `-p dry_run:=true`.
    """
    sources: list[dict[str, object]] = []
    for flag, word in itertools.pairwise(words):
        target, _, text = word.partition(":=")
        owner, _, name = target.rpartition(":")
        with suppress(PraxisError, yaml.YAMLError):  # ROS accepts some that this reader refuses
            if flag == "--params-file":
                sections = _read_sections(Path(word))
                used = [section for section in sections if matches(section, node)]
                sources += map(sections.__getitem__, sorted(used, key=lambda each: "*" not in each))
            elif flag in ("-p", "--param") and owner in ("", node.lstrip("/")):
                sources.append({name: yaml.load(text, _StrictLoader)})
    found = {name: [values[name] for values in sources if name in values] for name in names}
    return {name: values[-1] for name, values in found.items() if len(values) > 1}


def _read_sections(path: Path) -> dict[str, dict[str, object]]:
    entries = list(itertools.islice(_leaves(_parse(path), (), path), MAX_VALUES))
    if len(entries) == MAX_VALUES:
        raise PraxisError(f"{path} has too many values: the limit is {MAX_VALUES}")
    sections: dict[str, dict[str, object]] = {}
    has_sections = any(SECTION in keys for keys, _ in entries)
    for keys, value in entries:
        if has_sections and SECTION not in keys[:-1]:
            raise PraxisError(f"{path}: {'.'.join(keys)} is outside `{SECTION}`. Check its indent")
        split = keys.index(SECTION) if has_sections else -1
        words = [word for key in keys[: max(split, 0)] for word in key.split("/") if word]
        section_name = "/" + "/".join(words) if words else EVERY_NODE
        section, name = sections.setdefault(section_name, {}), ".".join(keys[split + 1 :])
        if name in section:
            raise PraxisError(f"{path}: {name} is given twice. Remove one")
        section[name] = value
    return sections


def _parse(path: Path) -> dict[Any, Any]:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise PraxisError(f"cannot read the config {path}: {error.strerror}") from None
    if len(data) > MAX_FILE_BYTES:
        raise PraxisError(f"{path} is over {MAX_FILE_BYTES // 1024} KiB, so it is not a config")
    try:
        documents = [item for item in yaml.load_all(_text(data), _StrictLoader) if item is not None]
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = ". It has no-break spaces: type plain ones" * ("\xa0" in _text(data))
        raise PraxisError(f"{path}{line}: not valid YAML: {error.problem}{hint}") from None
    except (yaml.YAMLError, ValueError, TypeError, OverflowError, RecursionError):
        raise PraxisError(f"{path} is not YAML text. Save it as UTF-8") from None
    if len(documents) != 1 or not isinstance(documents[0], dict) or not documents[0]:
        example = shipped_config("droid.yaml")
        raise PraxisError(f"{path} must hold one table of parameters, as {example} does")
    return documents[0]


def _text(data: bytes) -> str:
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        text = data.decode("utf-16")
    else:
        try:
            text = data.decode("utf-8-sig")
        except UnicodeDecodeError:
            text = data.decode("cp1252")
    # PyYAML refuses a tab even after a value, where YAML allows it. An indent must stay an error.
    return re.sub(r"(?<=\S)[ \t]+(?=#|\r?$)|(?<=:)\t+|^[ \t]+(?=\r?$)", " ", text, flags=re.M)


def _leaves(
    table: dict[Any, Any], parents: tuple[str, ...], path: Path
) -> Iterator[tuple[tuple[str, ...], object]]:
    if len(parents) > MAX_DEPTH:
        raise PraxisError(f"{path}: {'.'.join(parents)} is nested too deeply")
    for key, value in table.items():
        keys = (*parents, str(key))
        if isinstance(value, dict):
            yield from _leaves(value, keys, path)
        elif value is None:
            raise PraxisError(f"{path}: {'.'.join(keys)} has no value. Give one or remove the line")
        else:
            yield keys, value


def dump_settings(settings: Settings, always: Collection[str] = ()) -> str:
    """A parameter file with the rig, the names in `always` and whatever is not the default."""
    declared = parameters_for(settings.rig)
    tree: dict[str, Any] = {}
    for name, value in flatten(settings).items():
        if name == "rig" or name in always or value != declared[name].default:
            *groups, last = name.split(".")
            branch = tree
            for group in groups:
                branch = branch.setdefault(group, {})
            branch[last] = list(value) if isinstance(value, tuple) else value
    return yaml.safe_dump({EVERY_NODE: {SECTION: tree}}, sort_keys=False, allow_unicode=True)
