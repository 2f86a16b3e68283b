"""The limits, the plan and the state as markers, all in the first arm's `base_frame`."""

import itertools
import textwrap
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from praxis_ros import rigs
from praxis_ros.control import Phase, Stop, Tick
from praxis_ros.inputs import Values
from praxis_ros.motion.inverse_kinematics import ArmModel
from praxis_ros.motion.table import FINGER_TRAVEL
from praxis_ros.outputs.messages import Make
from praxis_ros.rigs import pose
from praxis_ros.settings import Settings
from praxis_ros.settings.declaration import NO_TABLE, ArmSettings

MARKERS_TYPE = "visualization_msgs/msg/MarkerArray"
CUBE, LINE_STRIP, LINE_LIST, TEXT = 1, 4, 5, 9  # a marker's types
ADD, DELETE_ALL = 0, 3  # and its actions
Colour = tuple[float, float, float, float]
WHITE, RED, BLUE, GREEN = (1, 1, 1, 1), (1, 0.2, 0.2, 1), (0.3, 0.6, 1, 1), (0.2, 0.9, 0.4, 1)
GREY, ORANGE = (0.6, 0.6, 0.6, 0.5), (1, 0.6, 0.1, 0.5)
TABLE_THICKNESS, TEXT_HEIGHT = 0.01, 0.05  # m
CORNERS = np.array([*itertools.product((0, 1), repeat=3)])
EDGES = np.concatenate([e for e in itertools.combinations(CORNERS, 2) if sum(e[0] != e[1]) == 1])


class View(NamedTuple):
    """What the markers show. It is replaced only when that changes."""

    phase: Phase | None = None
    task: str = ""
    stop: Stop | None = None
    planned: Tick | None = None  # the tick that took the plan

    def after(self, tick: Tick, task: str) -> "View":
        if (tick.phase, task) == self[:2] and not (tick.stop or tick.changes) and tick.plan is None:
            return self
        stop = tick.stop or self.stop if tick.phase is Phase.STOPPED else None
        planned = self.planned if tick.plan is None else tick
        return View(tick.phase, task, stop, planned if tick.phase.plays else None)


class Drawing(NamedTuple):
    name: str
    type: int
    colour: Colour
    scale: Any  # x, y, z; a line's width is x
    centre: Any = (0, 0, 0)
    points: Any = ()
    text: str = ""


def marker_array(view: View, settings: Settings, make: Make) -> Any:
    first = next(iter(settings.arms.values()))
    to_frame = np.linalg.inv(pose.pose_to_transform(first.base_offset))
    found = [_marker(make, first, Drawing("", 0, WHITE, (1, 1, 1)), np.eye(4), DELETE_ALL)]
    for number, (group, arm, layout) in enumerate(settings.arm_layouts):
        base = to_frame @ pose.pose_to_transform(arm.base_offset)
        parts = [*_limits(arm, layout), *_plan(view.planned, number, arm, layout)]
        found += [_marker(make, first, p._replace(name=f"{group}/{p.name}"), base) for p in parts]
    state = f"{view.phase}{' (dry run)' * settings.dry_run}"
    detail = f"{view.stop.cause}: {view.stop.message}" if view.stop else view.task
    colour = RED if view.stop and view.stop.cause.is_fault else WHITE
    text = f"{state}\n{textwrap.fill(detail, 50, max_lines=5)}"
    label = Drawing("state", TEXT, colour, (0, 0, TEXT_HEIGHT), (0, 0, 1), text=text)
    return make(MARKERS_TYPE, markers=[*found, _marker(make, first, label, np.eye(4))])


def _limits(arm: ArmSettings, layout: rigs.Arm) -> Iterator[Drawing]:
    low, high = np.array(arm.workspace_low), np.array(arm.workspace_max)
    if layout.pose is not None:
        yield Drawing(
            "workspace", LINE_LIST, BLUE, (0.004, 0, 0), points=np.where(EDGES, high, low)
        )
    if arm.table_height > NO_TABLE:
        low[2], high[2] = arm.table_height - TABLE_THICKNESS, arm.table_height
        yield Drawing("table", CUBE, GREY, high - low, (low + high) / 2)
    for name, (low, high) in arm.named_boxes.items():
        yield Drawing(f"boxes/{name}", CUBE, ORANGE, high - low, (low + high) / 2)


def _plan(tick: Tick | None, number: int, arm: ArmSettings, layout: rigs.Arm) -> Iterator[Drawing]:
    """The flange's path, and the arm and its gripper at the end of it."""
    if tick is None or (rows := tick.plan) is None:
        return
    urdf = tick.reading.urdfs[number] if tick.reading.urdfs else ""
    model, joints = ArmModel(arm, urdf) if urdf else None, None
    if layout.pose is not None:
        to_base = np.linalg.inv(pose.pose_to_transform(arm.base_offset))
        flanges = to_base @ pose.pose_to_transform(rows[:, layout.pose])
        if model is not None and (start := tick.reading.joints[number]) is not None:
            joints = model.solve(flanges, start, start, np.array([model.lower, model.upper])).joints
    elif model is not None:
        flanges = model.flange(joints := rows[:, layout.joints] + arm.joint_zeros)
    else:
        return
    yield Drawing("path", LINE_STRIP, GREEN, (0.004, 0, 0), points=flanges[:, :3, 3])
    if model is not None and joints is not None:
        yield Drawing(
            "arm", LINE_STRIP, GREEN, (0.015, 0, 0), points=model.joint_origins(joints[-1])
        )
    half, tip = FINGER_TRAVEL * (1 - np.clip(rows[-1, layout.gripper], 0, 1)), arm.finger_length
    ends = [
        (0, side * half, tip - back, 1) for side, back in ((1, 0), (1, 0.05), (-1, 0.05), (-1, 0))
    ]
    yield Drawing("gripper", LINE_STRIP, GREEN, (0.008, 0, 0), points=(ends @ flanges[-1].T)[:, :3])


def _marker(make: Make, arm: ArmSettings, part: Drawing, base: Values, action: int = ADD) -> Any:
    """Its stamp is zero, which means the newest transform."""

    def numbers(name: str, keys: str, values: Any) -> Any:
        return make(name, **dict(zip(keys, map(float, values), strict=False)))

    def vector(name: str, values: Any) -> Any:
        return numbers(f"geometry_msgs/msg/{name}", "xyzw", values)

    stamp = make("builtin_interfaces/msg/Time", sec=0, nanosec=0)
    header = make("std_msgs/msg/Header", stamp=stamp, frame_id=arm.base_frame)
    position = vector("Point", base[:3] @ (*part.centre, 1))
    orientation = vector("Quaternion", pose.matrix_to_quaternion(base[:3, :3]))
    nothing = np.empty(0, np.uint8)
    return make(
        "visualization_msgs/msg/Marker",
        header=header,
        ns=part.name,
        id=0,
        type=part.type,
        action=action,
        pose=make("geometry_msgs/msg/Pose", position=position, orientation=orientation),
        scale=vector("Vector3", part.scale),
        color=numbers("std_msgs/msg/ColorRGBA", "rgba", part.colour),
        lifetime=make("builtin_interfaces/msg/Duration", sec=0, nanosec=0),
        points=[vector("Point", point) for point in part.points],
        texture=make("sensor_msgs/msg/CompressedImage", header=header, format="", data=nothing),
        mesh_file=make("visualization_msgs/msg/MeshFile", filename="", data=nothing),
        text=part.text,
        colors=[],
        uv_coordinates=[],
        frame_locked=True,
        texture_resource="",
        mesh_resource="",
        mesh_use_embedded_materials=False,
    )
