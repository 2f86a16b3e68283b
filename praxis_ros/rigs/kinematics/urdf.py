"""Reads the joints of a URDF. Meshes, inertias and every other element are ignored."""

import math
from pathlib import Path
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

from praxis_ros.errors import PraxisError
from praxis_ros.rigs.kinematics.model import MOVING_KINDS, Joint, Mimic, RobotModel

MAX_URDF_BYTES = 16 << 20
JOINT_KINDS = (*MOVING_KINDS, "fixed", "floating", "planar")
EXPAND_XACRO = "Expand it first: xacro robot.urdf.xacro > robot.urdf"


def read_urdf(path: str | Path) -> RobotModel:
    path = Path(path).expanduser()
    if not path.is_file():
        raise PraxisError(f"there is no URDF file at {path}", "Give the path of an expanded URDF.")
    try:
        with path.open("rb") as file:
            return parse_urdf(file.read(MAX_URDF_BYTES + 1), source=str(path))
    except OSError as error:
        raise PraxisError(f"cannot read the URDF {path}: {error.strerror}.") from error


def parse_urdf(xml: str | bytes, source: str = "the robot description") -> RobotModel:
    """`source` names the text in error messages."""
    if len(xml) > MAX_URDF_BYTES:
        raise PraxisError(f"{source} is over {MAX_URDF_BYTES >> 20} MiB", "Is it really a URDF?")
    try:
        robot = parse_xml(text := _text(xml).lstrip("\ufeff \t\r\n"))
    except expat.ExpatError as error:
        raise PraxisError(
            f"{source} is not valid XML ({error})", "Give a complete URDF."
        ) from error
    if _tag(robot) != "robot":
        raise PraxisError(f"{source} starts with <{_tag(robot)}>", "A URDF starts with <robot>.")
    if _has_macros(robot):
        raise PraxisError(f"{source} still holds xacro macros", EXPAND_XACRO)
    # Direct children only: <ros2_control> and <transmission> hold <joint> elements too.
    joints = [_JointReader(child, source).read() for child in robot if _tag(child) == "joint"]
    if not joints:
        raise PraxisError(f"{source} has no joints", "Give the URDF of the whole arm.")
    return RobotModel(joints, source, text)


def _text(xml: str | bytes) -> str:
    """Editors re-encode a file without changing its declaration, so the bytes decide."""
    if isinstance(xml, str):
        return xml
    try:
        return xml.decode("utf-16" if xml[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8")
    except UnicodeDecodeError:
        return xml.decode("latin-1")


def parse_xml(text: str) -> Element:
    """Without namespaces, as ROS reads a URDF: <gazebo> blocks use prefixes they never declare."""
    parser, tree = expat.ParserCreate(), TreeBuilder()
    parser.StartElementHandler, parser.EndElementHandler = tree.start, tree.end
    parser.Parse(text, True)
    return tree.close()


def _has_macros(robot: Element) -> bool:
    declared = [name for name, uri in robot.attrib.items() if uri.endswith("xacro")]
    prefixes = ("xacro:", *(f"{name.removeprefix('xmlns:')}:" for name in declared))
    return any(element.tag.startswith(prefixes) for element in robot.iter())


def _tag(element: Element) -> str:
    return element.tag.rpartition(":")[2]


class ElementReader:
    """The attributes of an element's children. `where` names it in error messages."""

    def __init__(self, element: Element, where: str) -> None:
        self._parts, self._where = {_tag(child): child.attrib for child in reversed(element)}, where

    def origin(self) -> tuple[float, ...]:
        return self.numbers("origin", "xyz", "0 0 0") + self.numbers("origin", "rpy", "0 0 0")

    def required(self, tag: str, attribute: str) -> str:
        value = self._parts.get(tag, {}).get(attribute)
        if not value:
            raise PraxisError(f'{self._where} has no <{tag} {attribute}="..."/>', "Add it.")
        return value

    def numbers(self, tag: str, attribute: str, default: str) -> tuple[float, ...]:
        """As many finite numbers as `default` has."""
        text = self._parts.get(tag, {}).get(attribute, default)
        try:
            numbers = tuple(float(word) for word in text.split())
        except ValueError:
            numbers = ()
        if len(numbers) != len(default.split()) or not all(map(math.isfinite, numbers)):
            fix = EXPAND_XACRO if "$" in text else f'Write plain numbers, such as "{default}".'
            raise PraxisError(f'{self._where} has <{tag} {attribute}="{text}"/>', fix)
        return numbers


class _JointReader(ElementReader):
    def __init__(self, element: Element, source: str) -> None:
        self._name, self._kind = element.get("name", ""), element.get("type", "")
        super().__init__(element, f"joint {self._name!r} of {source}")

    def read(self) -> Joint:
        if not self._name or self._kind not in JOINT_KINDS:
            raise PraxisError(
                f"{self._where} has type {self._kind!r}",
                f"Give every joint a name and one of the types {', '.join(JOINT_KINDS)}.",
            )
        lower, upper = self._range()
        (velocity,) = self.numbers("limit", "velocity", "0")
        return Joint(
            name=self._name,
            kind=self._kind,
            parent=self.required("parent", "link"),
            child=self.required("child", "link"),
            origin=self.origin(),
            axis=self._axis(),
            lower=lower,
            upper=upper,
            velocity=velocity if velocity > 0 else math.inf,  # CAD exporters write 0 for "not set"
            mimic=self._mimic(),
        )

    def _range(self) -> tuple[float, float]:
        if self._kind not in ("revolute", "prismatic") or "limit" not in self._parts:
            return -math.inf, math.inf
        lower, upper = self.numbers("limit", "lower", "0") + self.numbers("limit", "upper", "0")
        if lower > upper:
            raise PraxisError(
                f"{self._where} has its lower limit above its upper one", "Swap them."
            )
        return lower, upper

    def _axis(self) -> tuple[float, ...]:
        if self._kind not in MOVING_KINDS:
            return (1.0, 0.0, 0.0)
        axis = self.numbers("axis", "xyz", "1 0 0")
        length = math.hypot(*axis)
        if length == 0:
            raise PraxisError(f"{self._where} has a zero axis", "Give the direction it moves in.")
        return tuple(component / length for component in axis)

    def _mimic(self) -> Mimic | None:
        if "mimic" not in self._parts:
            return None
        (multiplier,) = self.numbers("mimic", "multiplier", "1")
        (offset,) = self.numbers("mimic", "offset", "0")
        return Mimic(self.required("mimic", "joint"), multiplier, offset)
