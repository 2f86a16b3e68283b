"""Checks planned joints against the arms themselves, the table and the boxes."""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from praxis_ros.errors import PraxisError
from praxis_ros.motion.collision_scene import CollisionScene, Solid
from praxis_ros.motion.faults import PathFault
from praxis_ros.rigs.pose import Floats
from praxis_ros.settings import Settings
from praxis_ros.settings.declaration import JOINT_COMMANDS, NO_TABLE, ArmSettings

SAMPLE_DISTANCE = 0.003  # m; no point of a link moves further between two samples
MAX_SAMPLES_A_ROW = 67  # which is 3 m/s at that distance
FINGER_DEPTH = 0.003  # m; sliding fingers may seem this far inside the table
NOISE = 1e-4  # m, of a distance
POSTURES = 64  # random ones, which find the links that touch by design


class CollisionModel:
    def __init__(self, scene: CollisionScene, clearance: float) -> None:
        self._mujoco, self._model, self._pairs = scene.mujoco, scene.model, scene.pairs
        self._data = self._mujoco.MjData(model := scene.model)
        self._columns, self._factors, self._offsets = map(
            np.array, zip(*scene.drivers, strict=True)
        )
        geoms = model.pair_geom1, model.pair_geom2
        self._pair_of = np.zeros((model.ngeom, model.ngeom), int)
        self._pair_of[geoms] = self._pair_of[geoms[::-1]] = np.arange(model.npair)
        kinds = [{first.kind, second.kind} for first, second in self._pairs]
        slides = [kind == {"finger", "table"} for kind in kinds]
        self._limits = np.where(slides, -FINGER_DEPTH, clearance)  # of each pair's distance

        # Links that touch in most postures do so by design, as a wrist's hulls may.
        (low, high), touches = np.transpose(scene.ranges), np.zeros(model.npair)
        for positions in np.random.default_rng(0).uniform(low, high, (POSTURES, len(low))):
            touches[[pair for pair, _ in self._near(positions)]] += 1
        allowed = (touches > POSTURES / 2) & [not kind & {"table", "box"} for kind in kinds]
        self._limits[allowed] = model.pair_margin[allowed] = -1e3

    def first_collision(self, path: Floats) -> PathFault | None:
        """`path` (entries, positions) begins at the present. What is too near there may part."""
        limits = self._limits.copy()
        for pair, distance in self._near(path[0]):
            limits[pair] = min(limits[pair], distance - NOISE)
        entries = self._sample_times(path)
        samples = np.column_stack([np.interp(entries, range(len(path)), each) for each in path.T])
        for entry, positions in zip(entries, samples, strict=True):
            for pair, distance in self._near(positions):
                if distance < limits[pair]:
                    return _fault(entry, self._pairs[pair])
        return None

    def _sample_times(self, path: Floats) -> Floats:
        """In entries, after the first."""
        frames = [(self._place(each).copy(), self._data.geom_xmat.copy()) for each in path]
        moves, turns = (np.diff(part, axis=0) for part in zip(*frames, strict=True))
        sweeps = np.linalg.norm(turns, axis=2) / math.sqrt(2) * self._model.geom_rbound
        travels = (np.linalg.norm(moves, axis=2) + sweeps).max(axis=1)
        counts = np.clip(np.ceil(travels / SAMPLE_DISTANCE), 1, MAX_SAMPLES_A_ROW).astype(int)
        return np.cumsum(np.repeat(1 / counts, counts))

    def _place(self, positions: Floats) -> Floats:
        self._data.qpos = positions[self._columns] * self._factors + self._offsets
        self._mujoco.mj_kinematics(self._model, self._data)
        return np.asarray(self._data.geom_xpos)

    def _near(self, positions: Floats) -> list[tuple[int, float]]:
        """Each pair within the clearance, and its distance."""
        self._place(positions)
        self._mujoco.mj_collision(self._model, self._data)
        if not self._data.ncon:  # as for most samples; reading the contacts takes longer
            return []
        contact = self._data.contact
        return [*zip(self._pair_of[contact.geom1, contact.geom2], contact.dist, strict=True)]


def _fault(entry: float, pair: Sequence[Solid]) -> PathFault:
    link, other = sorted(pair, key=lambda solid: -len(solid.joints))
    owner = {"table": "the ", "box": "the box "}.get(other.kind, f"the {other.group}'s ")
    text = f"the {link.group}'s {link.name} would hit {owner}{other.name}"
    setting = f"{link.group}.allowed_contacts"
    fix = f'If they may touch, add "{link.name} {other.name}" to {setting}'
    return PathFault("collision", float(entry - 1), text, setting, fix)


def needs_collision_checks(settings: Settings, urdfs: Sequence[str]) -> bool:
    """Whether we choose the joints or know of obstacles. Otherwise they run only where they can."""
    return any(
        (layout.pose is not None and arm.command.type in JOINT_COMMANDS)
        or arm.boxes
        or (urdf and arm.table_height > NO_TABLE)
        for (_, arm, layout), urdf in zip(settings.arm_layouts, urdfs, strict=False)
    )


def collision_model(
    settings: Settings, urdfs: Sequence[str]
) -> CollisionModel | PraxisError | None:
    """Or why there cannot be one. The first call for a cell reads meshes, and takes seconds."""
    if not settings.guard.check_collisions or not any(urdfs):
        return None
    arms = (
        (group, replace(arm, allowed_contacts=arm.allowed_contacts + layout.allowed_contacts))
        for group, arm, layout in settings.arm_layouts
    )
    return _load(tuple(arms), tuple(urdfs), settings.guard.clearance)


@functools.lru_cache(maxsize=4)
def _load(
    arms: tuple[tuple[str, ArmSettings], ...], urdfs: tuple[str, ...], clearance: float
) -> CollisionModel | PraxisError:
    try:
        return CollisionModel(CollisionScene(dict(arms), urdfs, clearance), clearance)
    except PraxisError as error:
        return error
