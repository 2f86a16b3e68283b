"""A tree of links and joints, and the pose of one link in the frame of another."""

import functools
import math
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from praxis_ros.errors import PraxisError
from praxis_ros.rigs.pose import Floats, pose_to_transform, transform_to_pose

MOVING_KINDS = ("revolute", "continuous", "prismatic")
_IDENTITY = np.eye(4)


class Mimic(NamedTuple):
    """A joint whose position is `multiplier * joint + offset`."""

    joint: str
    multiplier: float = 1.0
    offset: float = 0.0


@dataclass(frozen=True, kw_only=True)
class Joint:
    name: str
    kind: str  # URDF's joint type
    parent: str
    child: str
    origin: tuple[float, ...]  # pose of the child in the parent's frame, at position 0
    axis: tuple[float, ...] = (0.0, 0.0, 1.0)  # unit length, in the child's frame
    lower: float = -math.inf  # rad or m
    upper: float = math.inf
    velocity: float = math.inf  # rad/s or m/s
    mimic: Mimic | None = None


class JointLimits(NamedTuple):
    """One value for each joint asked for. A limit that the model does not set is infinite."""

    lower: Floats
    upper: Floats
    velocity: Floats


class RobotModel:
    """`source` names the model in error messages. `urdf` is the text it was read from."""

    def __init__(self, joints: Iterable[Joint], source: str, urdf: str = "") -> None:
        self.source, self.urdf = source, urdf
        self.joints: dict[str, Joint] = {}
        self._joint_above: dict[str, Joint] = {}
        for joint in joints:
            if joint.name in self.joints:
                raise PraxisError(f"{source} has two joints named {joint.name!r}", "Rename one.")
            if joint.child in self._joint_above:
                raise PraxisError(
                    f"{source} makes link {joint.child!r} the child of two joints, "
                    f"{self._joint_above[joint.child].name!r} and {joint.name!r}",
                    "Remove one.",
                )
            self.joints[joint.name] = self._joint_above[joint.child] = joint
        ends = (link for joint in self.joints.values() for link in (joint.parent, joint.child))
        self.links = tuple(dict.fromkeys(ends))

    def chain(self, base_frame: str, tool_frame: str) -> "Chain":
        """The joints between two links. The base need not be an ancestor of the tool."""
        to_base, to_tool = self._path_from_root(base_frame), self._path_from_root(tool_frame)
        base_root = to_base[0].parent if to_base else base_frame
        tool_root = to_tool[0].parent if to_tool else tool_frame
        if base_root != tool_root:
            raise PraxisError(
                f"no joints connect {base_frame!r} to {tool_frame!r} in {self.source}",
                "Choose a base frame and a tool frame of the same robot.",
            )
        while to_base and to_tool and to_base[0] is to_tool[0]:
            del to_base[0], to_tool[0]
        for joint in to_base + to_tool:
            if joint.kind not in (*MOVING_KINDS, "fixed"):
                raise PraxisError(
                    f"joint {joint.name!r} between {base_frame!r} and {tool_frame!r} in "
                    f"{self.source} is {joint.kind}, so joint states cannot give its pose",
                    "Choose a base frame on the arm's side of it.",
                )
        return Chain(base_frame, tool_frame, to_base, to_tool)

    def limits(self, joint_names: Sequence[str]) -> JointLimits:
        moving = {name: joint for name, joint in self.joints.items() if joint.kind in MOVING_KINDS}
        for name in joint_names:
            if name not in moving:
                raise PraxisError(
                    f"{self.source} has no moving joint named {name!r}",
                    f"Use one of: {', '.join(moving)}.",
                )
        joints = [moving[name] for name in joint_names]
        return JointLimits(
            lower=np.array([joint.lower for joint in joints]),
            upper=np.array([joint.upper for joint in joints]),
            velocity=np.array([joint.velocity for joint in joints]),
        )

    def _path_from_root(self, link: str) -> list[Joint]:
        if link not in self.links:
            raise PraxisError(
                f"{self.source} has no link named {link!r}", f"Use one of: {', '.join(self.links)}."
            )
        path: list[Joint] = []
        while link in self._joint_above:
            if len(path) == len(self.joints):
                raise PraxisError(
                    f"the joints of {self.source} form a loop through link {link!r}",
                    "A URDF must be a tree: remove one joint of the loop.",
                )
            path.append(self._joint_above[link])
            link = path[-1].parent
        return path[::-1]


class Chain:
    """The pose of a tool frame in a base frame, from the positions of `joint_names`."""

    def __init__(
        self, base_frame: str, tool_frame: str, to_base: list[Joint], to_tool: list[Joint]
    ) -> None:
        """Both lists of joints start at the link where the two frames' branches meet."""
        self.base_frame, self.tool_frame = base_frame, tool_frame
        moving = [joint for joint in to_base[::-1] + to_tool if joint.kind != "fixed"]
        self.joint_names = tuple(dict.fromkeys(_driver(joint).joint for joint in moving))
        self._to_base = _Branch(to_base, self.joint_names) if to_base else None
        self._to_tool = _Branch(to_tool, self.joint_names)

    def transform(self, positions: ArrayLike) -> Floats:
        """(..., joints) in rad or m -> (..., 4, 4). Positions that are not finite give NaN."""
        positions = np.asarray(positions, dtype=np.float64)
        if positions.shape[-1:] != (len(self.joint_names),):
            raise PraxisError(
                f"the pose of {self.tool_frame!r} needs {len(self.joint_names)} joint positions "
                f"({', '.join(self.joint_names)}), but got an array of shape {positions.shape}."
            )
        with np.errstate(invalid="ignore"):
            tool = self._to_tool.transform(positions)
            if self._to_base is None:
                return tool
            return np.asarray(np.linalg.inv(self._to_base.transform(positions)) @ tool)

    def pose(self, positions: ArrayLike) -> Floats:
        """(..., joints) -> (..., 6): x y z roll pitch yaw."""
        return transform_to_pose(self.transform(positions))


class _Branch:
    """Joints in a row, with everything that does not depend on their positions done once."""

    def __init__(self, joints: list[Joint], joint_names: tuple[str, ...]) -> None:
        self._origins = pose_to_transform(np.reshape([joint.origin for joint in joints], (-1, 6)))
        self._moving = [place for place, joint in enumerate(joints) if joint.kind != "fixed"]
        moving = [joints[place] for place in self._moving]
        drivers = [_driver(joint) for joint in moving]
        self._columns = np.array([joint_names.index(driver.joint) for driver in drivers], np.intp)
        self._multipliers = np.array([driver.multiplier for driver in drivers])
        self._offsets = np.array([driver.offset for driver in drivers])
        self._slides = np.array([joint.kind == "prismatic" for joint in moving], bool)
        motions = np.zeros((len(moving), 4, 4))
        for motion, joint in zip(motions, moving, strict=True):
            x, y, z = joint.axis
            if joint.kind == "prismatic":
                motion[:3, 3] = x, y, z
            else:
                motion[:3, :3] = [[0, -z, y], [z, 0, -x], [-y, x, 0]]
        self._rest = self._origins[self._moving]
        self._first = self._rest @ motions
        self._second = self._first @ motions  # zero for a prismatic joint

    def transform(self, positions: Floats) -> Floats:
        values = positions[..., self._columns] * self._multipliers + self._offsets
        first = np.where(self._slides, values, np.sin(values))[..., None, None]
        second = (1 - np.cos(values))[..., None, None]
        moved = self._rest + (first * self._first + second * self._second)  # Rodrigues' formula
        steps = list(self._origins)
        for number, place in enumerate(self._moving):
            steps[place] = moved[..., number, :, :]
        start = np.zeros((*positions.shape[:-1], 4, 4)) + _IDENTITY
        return functools.reduce(operator.matmul, steps, start)


def _driver(joint: Joint) -> Mimic:
    return joint.mimic or Mimic(joint.name)
