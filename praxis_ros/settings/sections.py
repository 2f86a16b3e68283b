"""Which sections of a parameter file apply to this node.

ROS silently ignores a section whose name does not match the node's. That could drop `dry_run` or a
limit, so an unmatched section with our parameters is an error unless it is clearly another node's.
"""

import difflib
import re
from collections.abc import Collection, Mapping
from posixpath import basename

from praxis_ros.errors import PraxisError
from praxis_ros.rigs import RIGS
from praxis_ros.settings.parameters import parameters_for

NODE_NAME = "praxis"
EVERY_NODE = "/**"
WRONG_NAMES = ("policy_node", "policy", "praxis_ros", "praxis_node", "praxis_policy")

Sections = Mapping[str, Collection[str]]  # the parameters' names, by the section's full name


def sections_for(sections: Sections, node: str | None) -> list[str]:
    """The sections for the node of that full name, the most specific last.

    Without a name, the node is the one that the file describes.
    """
    if len(sections) == 1 and (node is None or _in_namespace_of(min(sections), node)):
        return list(sections)  # a file's only section may have any node name
    name = basename(node or NODE_NAME)
    named = [section for section in sections if basename(section) == name and "*" not in section]
    node = node or (named[0] if len(named) == 1 else f"/{name}")
    # A plain `praxis` section applies in any namespace, unless another `praxis` section has one.
    plain = named if named == [f"/{name}"] else []
    used = [section for section in sections if matches(section, node) or section in plain]
    check_sections(sections, node, used)
    if sections and not used:
        found = f"it has sections for {', '.join(sections)}, and none is plainly for {node}"
        raise PraxisError(found, f"Name one `{node}`")
    return sorted(used, key=lambda section: ("*" not in section, _specificity(section)))


def check_sections(sections: Sections, node: str, used: Collection[str] = ()) -> None:
    """Refuse a section that seems meant for the node, and that neither matches nor is `used`."""
    used = used or [section for section in sections if matches(section, node)]
    lost = [name for name in sections if name not in used and _is_ours(name, sections[name])]
    if any(map(_specificity, used)):  # this node has its own section, so others may have theirs
        lost = [name for name in lost if _in_namespace_of(name, node) and _has_wrong_name(name)]
    elif used and len(lost) == 1 and _is_other_node(lost[0], node):
        lost = []
    if lost:
        raise PraxisError(
            f"the settings under {', '.join(lost)} would not reach this node, which is {node}",
            f"Give it a section named `{node}`, or change its namespace",
        )


def matches(section: str, node: str) -> bool:
    """ROS's rule: `*` stands for one word of the name, and `**` for any number of them."""
    wildcards = {"*": r"/\w+", "**": r"(/\w+)*"}
    pattern = "".join(wildcards.get(word, re.escape(f"/{word}")) for word in section.split("/")[1:])
    return re.fullmatch(pattern, node) is not None


def _is_ours(section: str, names: Collection[str]) -> bool:
    """Other nodes have a `seed` or an `autostart` too, but no `guard.max_speed`."""
    ours = {name for rig in RIGS.values() for name in parameters_for(rig) if name in names}
    if basename(section) == NODE_NAME or any("." in name for name in ours):
        return True
    if _has_wrong_name(section):
        return bool(ours - {"use_sim_time"})
    return bool(ours & {"dry_run", "bundle"}) and len(ours) == len(names)


def _is_other_node(section: str, node: str) -> bool:
    """False if it could be the node's name with a typo, or with part of its namespace missing."""
    one, other = section.rpartition("/")[0], node.rpartition("/")[0]
    if _in_namespace_of(section, node):
        one, other = basename(section), basename(node)
        if NODE_NAME in (one, other) or _has_wrong_name(section):
            return False
    if "*" in one or one in other or other in one:
        return False
    return re.sub(r"\d", "", one) == re.sub(r"\d", "", other) or not _is_similar(one, other)


def _in_namespace_of(section: str, node: str) -> bool:
    """A section without a namespace counts as being in every one."""
    namespace = section.rpartition("/")[0]
    return not namespace or matches(namespace, node.rpartition("/")[0])


def _has_wrong_name(section: str) -> bool:
    name = basename(section)
    return name in WRONG_NAMES or (not name.startswith(NODE_NAME) and _is_similar(name, NODE_NAME))


def _is_similar(one: str, other: str) -> bool:
    return difflib.SequenceMatcher(None, one.lower(), other.lower()).ratio() >= 0.8


def _specificity(section: str) -> int:
    return sum("*" not in word for word in section.split("/")[1:])
