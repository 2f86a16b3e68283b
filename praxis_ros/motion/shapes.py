"""The collision geometry of a URDF's links. Boxes and meshes count as their convex hulls."""

import itertools
import os
from pathlib import Path
from typing import Literal, NamedTuple
from xml.etree.ElementTree import Element

import numpy as np

from praxis_ros.errors import PraxisError, needs_extra
from praxis_ros.rigs import pose
from praxis_ros.rigs.kinematics.urdf import ElementReader, parse_xml
from praxis_ros.rigs.pose import Floats

MAX_MESH_BYTES = 64 << 20
CORNERS = np.array([*itertools.product((-0.5, 0.5), repeat=3)])  # of a unit cube


class Shape(NamedTuple):
    kind: Literal["sphere", "cylinder", "capsule", "mesh", "plane"]
    origin: Floats  # (4, 4) in the link's frame
    size: tuple[float, ...] = (1.0, 1.0)  # radius and half the length, m
    vertices: Floats | None = None  # (count, 3), m


def box(low: Floats, high: Floats) -> Shape:
    return Shape("mesh", np.eye(4), vertices=(low + high) / 2 + CORNERS * (high - low))


class LinkShapes:
    def __init__(self, urdf: str, folder: Path) -> None:
        """`folder` is where relative paths begin."""
        self._links = {link.get("name"): link for link in parse_xml(urdf).findall("link")}
        self._folder = folder

    def of(self, link: str) -> list[Shape]:
        elements = self._links[link].findall("collision") if link in self._links else []
        return [self._shape(element, f"link {link!r} of the URDF") for element in elements]

    def _shape(self, collision: Element, where: str) -> Shape:
        origin = pose.pose_to_transform(ElementReader(collision, where).origin())
        geometry = next(collision.iterfind("geometry"), collision)
        read, kind = ElementReader(geometry, where), next((part.tag for part in geometry), "")
        if kind in ("sphere", "cylinder", "capsule"):
            size = read.numbers(kind, "radius", "0") + read.numbers(kind, "length", "1")
            if min(size) > 0:
                return Shape(kind, origin, (size[0], size[1] / 2))  # type: ignore[arg-type]
        elif kind == "box":
            return Shape("mesh", origin, vertices=CORNERS * read.numbers(kind, "size", "0 0 0"))
        elif kind == "mesh":
            vertices = _read_mesh(find_mesh(read.required(kind, "filename"), self._folder))
            return Shape("mesh", origin, vertices=vertices * read.numbers(kind, "scale", "1 1 1"))
        raise PraxisError(f"{where} has a <collision> without a shape or size", "Give it one")


def find_mesh(name: str, folder: Path = Path()) -> Path:
    paths = [folder / name.removeprefix("file://")]
    if name.startswith("package://"):
        prefixes = os.environ.get("AMENT_PREFIX_PATH", "").split(os.pathsep)
        paths = [Path(prefix, "share", name.removeprefix("package://")) for prefix in prefixes]
    for path in filter(Path.is_file, paths):
        return path
    fix = "Install the robot's description package here and source its workspace"
    raise PraxisError(f"the URDF's mesh {name} is not on this computer", fix)


def _read_mesh(path: Path) -> Floats:
    with needs_extra("motion"):
        import trimesh
    if path.stat().st_size > MAX_MESH_BYTES:
        raise PraxisError(f"{path} is over {MAX_MESH_BYTES >> 20} MiB", "Use a collision mesh")
    try:
        scene = trimesh.load_scene(path, skip_materials=True)
        metres = trimesh.units.unit_conversion(scene.units or "m", "m")  # only COLLADA has a unit
        vertices = np.asarray(scene.to_mesh().vertices * metres)
        if len(vertices) < 4:
            raise ValueError("it holds no solid")
    except Exception as error:  # each format's parser has errors of its own
        raise PraxisError(f"cannot read the mesh {path}: {error}", "Use STL, OBJ or DAE") from error
    return vertices
