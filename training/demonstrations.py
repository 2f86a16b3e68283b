"""Episodes of a noisy demonstrator, labelled with the expert's actions. No PyTorch here.

They run through the real controller, in both schedules, so their history has a robot's timing.
The arms take turns, since the cameras see their bodies.
"""

import functools
import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from praxis_ros.bundle.manifest import Normalization, PolicySettings, Sampler
from praxis_ros.control import RATE_HZ, Controller, LocalInference
from praxis_ros.inputs import Frame, Values
from praxis_ros.policy.canvas import Canvas
from praxis_ros.policy.tasks import Task
from praxis_ros.rigs import pose
from praxis_ros.runtime.network import history_ticks
from praxis_ros.settings.changes import changed
from praxis_ros.sim.cell import Cell
from praxis_ros.sim.loop import Loop
from praxis_ros.sim.robots import ARMS
from praxis_ros.sim.scene import SEEDS, TASKS
from training.expert import GroundTruth, flange_of, plan, read_ground_truth

REACH = 0.25  # m along an axis in one chunk
NORMALIZATION = Normalization(
    action_q01=(-REACH,) * 3 + (-1.0,) * 6 + (0.0,),
    action_q99=(REACH,) * 3 + (1.0,) * 7,
    q99_dims=(0, 1, 2, 9),
    proprio_mean=(0.5, 0.0, 0.2, 0.7, -0.7, 0.0, -0.7, -0.7, 0.0, 0.25),
    proprio_std=(0.15, 0.2, 0.05, 0.25, 0.25, 0.1, 0.25, 0.25, 0.1, 0.2),
)
SETTINGS = PolicySettings(
    rig="droid",
    views=("exterior", "wrist"),
    tile_height=64,
    tile_width=128,
    antialias=True,
    aspect_tolerance=0.03,
    rate_hz=RATE_HZ,
    played_rows=24,
    max_context_chunks=1,
    seed=0,
    normalization=NORMALIZATION,
    sampler=Sampler(steps=2, time_shift=12.5, action_guidance=1.0, video_guidance=4.0),
)
FEATURES_PER_CUBE = 4
FEATURES = len(TASKS) * FEATURES_PER_CUBE + 1
NEARBY = 0.04  # m; distances are encoded linearly up to this, and logarithmically beyond
MAX_TICKS = 13 * RATE_HZ


class Demonstration(NamedTuple):
    """A row for each tick that went into the history."""

    canvases: Frame
    features: NDArray[np.float32]  # each cube's pose in the hand's frame, and 1 if one is held
    states: NDArray[np.float32]  # normalised
    chunks: NDArray[np.float32]  # normalised (tasks, 24, 10): the expert's chunk for every task
    tasks: NDArray[np.int64]  # the one that was being played
    ages: NDArray[np.int64]  # ticks before this one


class Demonstrator:
    """The expert with `Policy`'s interface. Training uses a `noise_scale` of 1."""

    tasks = TASKS

    def __init__(self, cell: Cell, seed: int, noise_scale: float) -> None:
        self._cell, self._noise_scale = cell, noise_scale
        self._random = np.random.default_rng([seed, 2])
        self.seen: list[tuple[Mapping[str, Frame], GroundTruth, int]] = []

    def set_task(self, task: Task) -> None:
        self.colour = TASKS.index(task)

    def reset(self, seed: int | None) -> None:
        self._ticks = 0

    def observe(self, frames: Mapping[str, Frame], state: Values) -> None:
        self.seen.append((frames, read_ground_truth(self._cell), self.colour))
        self._ticks += 1

    def predict(self) -> Values:
        random, truth = self._random, GroundTruth(*(part[None] for part in self.seen[-1][1]))
        error_scale = self._noise_scale * random.choice([0.3, 1.0, 2.5], p=[0.6, 0.28, 0.12])
        misjudged = truth.cubes + error_scale * random.normal(0, (0.009, 0.009, 0.005, 0.07))
        flanges, grips = plan(truth._replace(cubes=misjudged), self.colour)
        rows = np.column_stack([pose.transform_to_pose(flanges[0]), grips[0]])
        drift = error_scale * random.normal(0, (0.003, 0.003, 0.003, 0.025, 0.025, 0.025))
        rows[:, :6] += np.linspace(0, drift, len(rows))
        rows[:, :3] += self._noise_scale * random.normal(0, 0.001, (len(rows), 3))
        if random.random() < 0.07 * self._noise_scale:
            rows[random.integers(len(rows)) :, 6] = random.choice([0, random.random(), 1])
        return rows if self._ticks > history_ticks(1) else rows[: history_ticks(1)]


@functools.cache
def _cell_and_canvas(arm: str) -> tuple[Cell, Canvas]:
    cv2.setNumThreads(1)
    return Cell(arm=arm), Canvas(SETTINGS)


def demonstrate(number: int) -> Demonstration:
    """Picks up a cube. Sometimes the task then changes, so that it must be put down again."""
    arm = list(ARMS)[number // len(TASKS) % len(ARMS)]  # the colours take turns too
    (cell, canvas), seed = _cell_and_canvas(arm), SEEDS + number
    cell.reset(seed)
    random, demonstrator = np.random.default_rng([seed, 3]), Demonstrator(cell, seed, 1.0)
    overlap = random.random() < 0.35
    # With a declared table, an error of the demonstrator's does not end the episode.
    values = {"schedule.mode": "overlap" if overlap else "synchronous", "arm.table_height": 0.0}
    inference = LocalInference(demonstrator, random.uniform(0, 0.6 if overlap else 0.2))
    values["task"] = TASKS[cell.scene.wanted]
    controller = Controller(changed(cell.settings, values), inference)
    switches, ticks_left = int(random.random() < 0.45), int(random.integers(10))
    for tick in itertools.islice(Loop(cell, controller, SETTINGS.views), MAX_TICKS):
        ticks_left -= cell.picked == demonstrator.colour
        if tick.stop or (ticks_left < 0 and not switches):
            break
        if ticks_left < 0:
            controller.set_task(TASKS[(demonstrator.colour + random.integers(1, 3)) % len(TASKS)])
            switches, ticks_left = 0, 0

    frames, truths, tasks = zip(*demonstrator.seen, strict=True)
    truth = GroundTruth(*map(np.array, zip(*truths, strict=True)))
    flange = flange_of(truth.hand)
    chunks = [_chunks(flange, *plan(truth, colour)) for colour in range(len(TASKS))]
    states = _rows(flange[:, :3, 3], flange[:, :3, :3], truth.closure.clip(0, 1))
    return Demonstration(
        np.stack([canvas.compose([each[view] for view in SETTINGS.views]) for each in frames]),
        _float32(_features(truth)),
        _float32((states - NORMALIZATION.proprio_mean) / NORMALIZATION.proprio_std),
        _float32(np.stack(chunks, axis=1)),
        np.array(tasks),
        np.arange(len(tasks)),
    )


def _features(truth: GroundTruth) -> Values:
    offsets = (truth.cubes[..., :3] - truth.hand[:, None, :3]) @ pose.rpy_to_matrix(
        truth.hand[:, 3:]
    )
    turns = truth.cubes[..., 3:] - truth.hand[:, None, 5:]
    cubes = np.concatenate([np.arcsinh(offsets / NEARBY), turns], axis=-1)
    return np.column_stack([cubes.reshape(len(cubes), -1), truth.held.max(axis=1)])


def _chunks(start: Values, flanges: Values, grips: Values) -> Values:
    """The inverse of `praxis_ros.policy.decoding`."""
    moves = (flanges[..., :3, 3] - start[:, None, :3, 3]) / REACH
    turns = flanges[..., :3, :3] @ start[:, None, :3, :3].swapaxes(-1, -2)
    return _rows(moves.clip(-1, 1), turns, 2 * grips - 1)


def _rows(positions: Values, rotations: Values, grips: Values) -> Values:
    columns = [positions, rotations[..., 0], rotations[..., 1], grips[..., None]]
    return np.concatenate(columns, axis=-1)


def _float32(values: Any) -> NDArray[np.float32]:
    return np.asarray(values, np.float32)
