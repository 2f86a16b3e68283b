"""The scene of a seed: the cubes' poses, the hand's start pose and the task."""

import itertools
import math
from typing import NamedTuple

import numpy as np

from praxis_ros.inputs import Values

COLOURS = ("red", "green", "blue")
TASKS = tuple(f"Pick up the {colour} cube" for colour in COLOURS)
SEEDS = 2**31  # a user's seeds lie below this, and those of training above

CUBE_SIDE = 0.045  # m
CUBE_SPACING = 0.12  # m between centres: room for the open fingers
# Lower and upper bounds in the base frame, in m and rad.
CUBES = ((0.38, -0.2, -0.35), (0.62, 0.2, 0.35))  # x, y, yaw
START = ((0.42, -0.12, 0.2, -0.25), (0.56, 0.12, 0.3, 0.25))  # x, y, z, yaw of the fingertips


class Scene(NamedTuple):
    cubes: Values  # x, y and yaw for each colour
    start: Values
    wanted: int  # the colour to pick up


def make_scene(seed: int) -> Scene:
    random = np.random.default_rng(seed)
    while True:
        cubes = random.uniform(*CUBES, (len(COLOURS), 3))
        if all(
            math.dist(*pair) >= CUBE_SPACING for pair in itertools.combinations(cubes[:, :2], 2)
        ):
            return Scene(cubes, random.uniform(*START), seed % len(COLOURS))
