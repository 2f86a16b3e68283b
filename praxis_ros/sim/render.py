"""Draws MuJoCo's boxes and capsules from far to near with OpenCV, since a host may have no OpenGL.

The demo's checkpoint was trained on these pictures: retrain it after changing how they look.
"""

import itertools
from collections import defaultdict
from typing import Any

import cv2
import mujoco
import numpy as np

from praxis_ros.inputs import Frame, Values

NEAR = 0.015  # m
SUBPIXEL_BITS = 4
LIGHT = np.array([0.3, -0.2, 0.93])  # the direction towards the light
AMBIENT, DIFFUSE, HEADLIGHT = 0.5, 0.36, 0.2
SHADOW = (34, 34, 30)  # subtracted from the table's colour
BACKDROP = (46, 54, 68)
ROWS_PER_SHADE = 45  # a capsule is shaded in more steps in a larger image

CORNERS = np.array(list(itertools.product((-1.0, 1.0), repeat=3)))
FACES = np.array(
    [(0, 1, 3, 2), (4, 5, 7, 6), (0, 1, 5, 4), (2, 3, 7, 6), (0, 2, 6, 4), (1, 3, 7, 5)]
)
NORMALS = CORNERS[FACES].mean(axis=1)

_TABLE = np.array([(-0.25, -0.55, -0.04), (0.9, 0.55, 0.0)])  # two opposite corners
_MAT = np.array([(0.27, -0.33, 0.0), (0.73, 0.33, 0.0)])
_TABLE_FACES, _MAT_FACES = (
    (box.mean(axis=0) + CORNERS * np.ptp(box, axis=0) / 2)[FACES] for box in (_TABLE, _MAT)
)
GROUND = (
    (_TABLE_FACES[1], (168, 132, 92)),
    (_TABLE_FACES[2], (148, 114, 78)),
    (_TABLE_FACES[5], (214, 182, 140)),
    (_MAT_FACES[5], (205, 208, 212)),
)


class Renderer:
    def __init__(self, model: Any, data: Any) -> None:
        self._model, self._data = model, data
        self._boxes = np.flatnonzero(model.geom_type == mujoco.mjtGeom.mjGEOM_BOX.value)
        self._capsules = np.flatnonzero(model.geom_type == mujoco.mjtGeom.mjGEOM_CAPSULE.value)
        self._colours = model.geom_rgba[:, :3] * 255.0

    def draw(self, view: str, size: tuple[int, int]) -> Frame:
        """RGB, of this height and width."""
        camera = _Camera(self._data.camera(view), self._model.camera(view).fovy[0], size)
        centres, sizes = self._data.geom_xpos, self._model.geom_size
        axes = self._data.geom_xmat.reshape(-1, 3, 3).transpose(0, 2, 1)
        boxes, capsules = self._boxes, self._capsules
        corners = centres[boxes, None] + (CORNERS * sizes[boxes, None]) @ axes[boxes]
        halves = axes[capsules, 2] * sizes[capsules, 1:2]
        ends = np.stack([centres[capsules] + halves, centres[capsules] - halves], axis=1)

        image = np.empty((*size, 3), np.uint8)
        cv2.rectangle(image, (0, 0), size[::-1], BACKDROP, cv2.FILLED)
        for outline, colour in GROUND:
            _fill(image, camera.polygon(camera.from_world(outline)), colour)
        _cast_shadows(image, camera, corners, ends, sizes[capsules, 0])

        shapes = self._box_faces(camera, corners, NORMALS @ axes[boxes])
        shapes |= self._capsule_shades(camera, ends, size[0] // ROWS_PER_SHADE)
        distances = np.linalg.norm(centres - camera.position, axis=1)
        for geom in sorted(shapes, key=lambda geom: -distances[geom]):
            for polygon, shade in shapes[geom]:
                _fill(image, polygon, shade)
        return image

    def _box_faces(self, camera: "_Camera", corners: Values, normals: Values) -> dict[int, Any]:
        towards = camera.position - corners[:, FACES].mean(axis=2)
        facing = (normals * towards).sum(axis=-1) / np.linalg.norm(towards, axis=-1)
        light = AMBIENT + DIFFUSE * (normals @ LIGHT).clip(0) + HEADLIGHT * facing
        colours = (light[..., None] * self._colours[self._boxes, None]).tolist()
        faces = camera.from_world(corners)[:, FACES]
        ahead, pixels = (faces[..., 2] > NEAR).sum(axis=-1), camera.pixels(faces)
        shapes = defaultdict(list)
        for box, face in np.argwhere((facing > 0) & (ahead > 0)).tolist():
            whole = ahead[box, face] == FACES.shape[1]
            polygon = pixels[box, face] if whole else camera.polygon(faces[box, face])
            shapes[self._boxes[box]].append((polygon, colours[box][face]))
        return shapes

    def _capsule_shades(self, camera: "_Camera", ends: Values, shades: int) -> dict[int, Any]:
        """Shading: each capsule is drawn repeatedly, thinner, brighter and nearer the light."""
        seen = camera.from_world(ends)
        in_front = seen[..., 2].min(axis=1) > self._model.geom_size[self._capsules, 0] + NEAR
        geoms, seen = self._capsules[in_front], seen[in_front]
        depth = np.arange(shades)[:, None] / shades
        radii = self._model.geom_size[geoms, 0, None, None, None]
        shift = 0.55 * depth[..., None] ** 2 * radii * (LIGHT @ camera.rotation)
        thinner = radii[..., 0] * (1 - 0.85 * depth**1.5)
        outlines = _stadiums(seen[:, None] + shift, thinner, 2 * shades)
        colours = ((0.62 + 0.42 * depth**0.8) * self._colours[geoms, None]).tolist()
        return {
            geom: list(zip(polygons, shaded, strict=True))
            for geom, polygons, shaded in zip(geoms, camera.pixels(outlines), colours, strict=True)
        }


class _Camera:
    def __init__(self, placed: Any, fovy: float, size: tuple[int, int]) -> None:
        self.position = placed.xpos
        self.rotation = placed.xmat.reshape(3, 3) * (1, -1, -1)  # x right, y down, z forward
        self._focal = size[0] / 2 / np.tan(np.radians(fovy) / 2) * 2**SUBPIXEL_BITS
        self._centre = (np.array(size[::-1]) - 1) / 2 * 2**SUBPIXEL_BITS

    def from_world(self, points: Values) -> Values:
        return np.asarray((points - self.position) @ self.rotation)

    def pixels(self, seen: Values) -> Any:
        depth = np.maximum(seen[..., 2:], NEAR)
        return (seen[..., :2] / depth * self._focal + self._centre).astype(np.int32, "C")

    def polygon(self, seen: Values) -> Any:
        """The pixels of that part of a convex outline which is in front of the camera."""
        ahead = seen[:, 2] > NEAR
        if ahead.all():
            return self.pixels(seen)
        kept = []
        for index, point in enumerate(seen):
            if ahead[index] != ahead[index - 1]:
                edge = seen[index - 1] - point
                kept.append(point + edge * (NEAR - point[2]) / edge[2])
            if ahead[index]:
                kept.append(point)
        return self.pixels(np.reshape(kept, (-1, 3)))


def _stadiums(ends: Values, radii: Values, steps: int = 8) -> Values:
    """Outlines, parallel to the x-y plane, around (..., 2, 3) ends with (..., 1) radii."""
    along = ends[..., 0, :] - ends[..., 1, :]
    angles = np.arctan2(along[..., 1:2], along[..., :1]) + np.pi * (
        np.arange(steps + 1) / steps - 0.5
    )
    arc = radii[..., None] * np.stack([np.cos(angles), np.sin(angles), 0 * angles], axis=-1)
    return np.concatenate([ends[..., :1, :] + arc, ends[..., 1:, :] - arc], axis=-2)


def _cast_shadows(
    image: Frame, camera: _Camera, corners: Values, ends: Values, radii: Values
) -> None:
    def on_table(points: Values) -> Values:
        return np.asarray(points - points[..., 2:] * LIGHT / LIGHT[2])

    shade = np.zeros_like(image)
    for outlines in (on_table(corners), _stadiums(on_table(ends), radii[:, None])):
        seen = camera.from_world(outlines.clip(*_TABLE))
        for points in camera.pixels(seen[seen[..., 2].min(axis=1) > NEAR]):
            cv2.fillConvexPoly(shade, cv2.convexHull(points), SHADOW, cv2.LINE_8, SUBPIXEL_BITS)
    softness = len(image) // 120 * 2 + 1
    cv2.subtract(image, cv2.blur(shade, (softness, softness)), dst=image)


def _fill(image: Frame, polygon: Any, colour: Any) -> None:
    if len(polygon):
        cv2.fillConvexPoly(image, polygon, colour, cv2.LINE_AA, SUBPIXEL_BITS)
