"""The arms, the table and the boxes as one MuJoCo model, with the pairs that must not touch."""

import itertools
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from praxis_ros.errors import PraxisError, needs_extra
from praxis_ros.motion.shapes import LinkShapes, Shape, box
from praxis_ros.motion.table import CLOSED_RADIUS, FINGER_TRAVEL
from praxis_ros.rigs import kinematics, pose
from praxis_ros.rigs.kinematics.model import MOVING_KINDS, Mimic
from praxis_ros.rigs.pose import Floats
from praxis_ros.settings.declaration import NO_TABLE, ArmSettings

# A URDF without the gripper gets two cylinders along the flange's z axis: a hand, and fingers.
HAND_RADIUS, HAND_SHARE = 0.045, 0.55  # m, and the hand's part of `finger_length`


class Solid(NamedTuple):
    """What one of MuJoCo's geoms stands for."""

    name: str
    kind: Literal["link", "finger", "default fingers", "table", "box"]
    group: str  # of its arm
    joints: tuple[str, ...] = ()  # the moving joints between it and the base


class CollisionScene:
    """Its positions are each arm's joints as the driver counts them, then its gripper's closure."""

    def __init__(
        self, arms: Mapping[str, ArmSettings], urdfs: Sequence[str], margin: float
    ) -> None:
        with needs_extra("motion"):
            import mujoco
        self.mujoco, self._spec, self._arms = mujoco, mujoco.MjSpec(), arms
        self._solids: dict[str, Solid] = {}  # by the geom's name
        self.drivers: list[tuple[int, float, float]] = []  # each joint's position, factor, offset
        self.ranges: list[tuple[float, float]] = []  # of each position
        for (group, arm), urdf in zip(arms.items(), urdfs, strict=True):
            self._add_arm(group, arm, urdf)
        for first, second in itertools.combinations(self._solids, 2):
            if self._is_checked(self._solids[first], self._solids[second]):
                self._spec.add_pair(geomname1=first, geomname2=second, margin=margin)
        self._spec.option.disableflags |= mujoco.mjtDisableBit.mjDSBL_MULTICCD
        try:
            self.model = model = self._spec.compile()
        except ValueError as error:
            reason = " ".join(str(error).split())
            raise PraxisError(
                f"a <collision> is unusable ({reason})", "Give it a volume"
            ) from error
        self.pairs = [
            (self._solids[model.geom(first).name], self._solids[model.geom(second).name])
            for first, second in zip(model.pair_geom1, model.pair_geom2, strict=True)
        ]

    def _is_checked(self, first: Solid, second: Solid) -> bool:
        kinds = {first.kind, second.kind}
        allowed = ({*pair.split()} for arm in self._arms.values() for pair in arm.allowed_contacts)
        if {first.name, second.name} in allowed or not (first.joints or second.joints):
            return False
        if first.group != second.group or kinds & {"table", "box"}:
            return kinds != {"table", "default fingers"}  # `motion.table` sees to those
        # Neighbours always touch. Links that move with the gripper count as the last link.
        last = len(self._arms[first.group].joints)
        low, high = sorted(min(len(solid.joints), last) for solid in (first, second))
        own = (solid for solid in self._solids.values() if solid.group == first.group)
        return any(low < len(solid.joints) < high for solid in own)

    def _add_arm(self, group: str, arm: ArmSettings, urdf: str) -> None:
        if not urdf:
            raise PraxisError(f"the {group} has no URDF", f"Set {group}.pose.source: description")
        robot = kinematics.parse_urdf(urdf)
        shapes, first = LinkShapes(urdf, Path(arm.pose.urdf).expanduser().parent), len(self.ranges)
        lower, upper, _ = np.clip(robot.limits(arm.joints), -math.pi, math.pi)
        self.ranges += [*zip(lower, upper, strict=True), (0.0, 1.0)]
        drivers = {name: (first + index, 1.0, 0.0) for index, name in enumerate(arm.joints)}
        travel = arm.gripper.closed - arm.gripper.open
        drivers[arm.gripper.joint] = first + len(arm.joints), travel, arm.gripper.open

        def add_link(link: str, body: Any, joints: tuple[str, ...]) -> None:
            solid = Solid(link, "finger" if {*joints} - {*arm.joints} else "link", group, joints)
            self._add_shapes(body, solid, shapes.of(link))
            if link == arm.tool_frame and arm.gripper.joint not in robot.joints:
                self._add_gripper(body, solid, arm)
            for joint in robot.joints.values():
                moves = joint.kind in MOVING_KINDS
                # Other moving parts, such as another arm, are not this arm's to place.
                if joint.parent == link and (joints or joint.name in arm.joints or not moves):
                    child = _add_body(body, pose.pose_to_transform(joint.origin))
                    name, factor, offset = joint.mimic or Mimic(joint.name)
                    if moves and name in drivers:
                        kind = "mjJNT_SLIDE" if joint.kind == "prismatic" else "mjJNT_HINGE"
                        child.add_joint(type=getattr(self.mujoco.mjtJoint, kind), axis=joint.axis)
                        position, scale, shift = drivers[name]
                        self.drivers.append((position, scale * factor, shift * factor + offset))
                    add_link(joint.child, child, (*joints, *[joint.name] * moves))

        base = _add_body(self._spec.worldbody, pose.pose_to_transform(arm.base_offset))
        if arm.table_height > NO_TABLE:
            top = Shape("plane", pose.pose_to_transform((0, 0, arm.table_height, 0, 0, 0)))
            self._add_shapes(base, Solid("table", "table", group), [top])
        for name, corners in arm.named_boxes.items():
            self._add_shapes(base, Solid(name, "box", group), [box(*corners)])
        root, above = arm.base_frame, {joint.child: joint for joint in robot.joints.values()}
        while root in above and above[root].kind == "fixed":
            root = above[root].parent
        add_link(root, _add_body(base, robot.chain(arm.base_frame, root).transform([])), ())
        own = (solid for solid in self._solids.values() if solid.group == group)
        if not any(0 < len(solid.joints) < len(arm.joints) for solid in own):
            raise PraxisError(f"the {group}'s URDF has no <collision> elements", "Add them")

    def _add_gripper(self, body: Any, tool: Solid, arm: ArmSettings) -> None:
        to_flange = np.linalg.inv(pose.pose_to_transform(arm.pose.offset))
        hand, tips = HAND_SHARE * arm.finger_length, arm.finger_length
        fingers = tool._replace(name="fingers", kind="default fingers")
        for solid, start, end, radius in (
            (tool._replace(name="hand"), 0, hand, HAND_RADIUS),
            (fingers, hand, tips, CLOSED_RADIUS + FINGER_TRAVEL),
        ):
            origin = to_flange @ pose.pose_to_transform((0, 0, (start + end) / 2, 0, 0, 0))
            shapes = [Shape("cylinder", origin, (radius, (end - start) / 2))] if tips else []
            self._add_shapes(body, solid, shapes)

    def _add_shapes(self, body: Any, solid: Solid, shapes: list[Shape]) -> None:
        for kind, origin, size, vertices in shapes:
            name, options = f"{solid.name} {len(self._solids)}", _placement(origin)
            if vertices is not None:
                self._spec.add_mesh(name=name, uservert=vertices.ravel())
                options["meshname"] = name
            number = getattr(self.mujoco.mjtGeom, f"mjGEOM_{kind.upper()}")
            # Without a type or an affinity, only the listed pairs are checked.
            body.add_geom(
                name=name, type=number, size=(*size, 1), contype=0, conaffinity=0, **options
            )
            self._solids[name] = solid


def _add_body(parent: Any, origin: Floats) -> Any:
    """MuJoCo requires a mass, although nothing is simulated."""
    return parent.add_body(**_placement(origin), explicitinertial=True, mass=1, inertia=(1, 1, 1))


def _placement(origin: Floats) -> dict[str, Any]:
    return {"pos": origin[:3, 3], "quat": np.roll(pose.matrix_to_quaternion(origin[:3, :3]), 1)}
