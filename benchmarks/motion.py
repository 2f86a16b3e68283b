"""Plays real DROID commands on a simulated stiff arm, and measures how far it coasts at a stop.

    python benchmarks/motion.py EPISODE.json... --arm ur5 --json FILE

An episode holds `action.cartesian_position` and `observation.state.cartesian_position` at 15 Hz.
The commands pass the node's controller and messages, the trajectory controller and MuJoCo.
"""

import argparse
import itertools
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import mujoco
import numpy as np

from praxis_ros.control import PERIOD, RATE_HZ, Controller, LocalInference
from praxis_ros.inputs import Frame, Values
from praxis_ros.rigs import pose
from praxis_ros.runtime.network import history_ticks
from praxis_ros.settings.changes import changed
from praxis_ros.settings.declaration import NO_TABLE
from praxis_ros.sim.cell import Cell
from praxis_ros.sim.loop import CAMERA_TOPICS, Loop

ROWS, REST_TICKS = 24, 15
WRIST_HEIGHT = 0.1  # m above a flange that points down
STEP = np.array([0, 0.3 / RATE_HZ, 0, 0, 0, 0])  # before a stop
KEYS = "action.cartesian_position", "observation.state.cartesian_position"
# Each DROID episode has a scene of its own. The guard's other limits stay at their defaults.
OPEN_SPACE = {
    "arm.table_height": NO_TABLE,
    "arm.workspace_min": (-1.5,) * 3,
    "arm.workspace_max": (1.5,) * 3,
    "max_episode_time": 0.0,
}

type Chunks = Callable[[int, Values], Values]  # the first row's number and the state, to poses


class EmptyCell(Cell):
    """Nothing collides, and the cameras show only noise."""

    def __init__(self, arm: str) -> None:
        super().__init__(arm=arm)
        self._model.opt.disableflags |= mujoco.mjtDisableBit.mjDSBL_CONTACT.value

    def camera_frame(self, view: str) -> Frame:
        return self._random.integers(0, 255, (18, 32, 3), np.uint8)


class Playback:
    """A policy with the real one's chunk lengths."""

    tasks = ("",)

    def __init__(self, chunks: Chunks) -> None:
        self._chunks, self._served = chunks, 0

    def set_task(self, task: object) -> None: ...

    def reset(self, seed: int | None) -> None: ...

    def observe(self, frames: Mapping[str, Frame], state: Values) -> None:
        self._state = state

    def predict(self) -> Values:
        poses = self._chunks(self._served, self._state)[
            : ROWS if self._served else history_ticks(1)
        ]
        self._served += len(poses)
        return np.column_stack([poses, np.zeros(len(poses))])


def start(cell: Cell, chunks: Chunks, response: str = "auto") -> tuple[Controller, Loop]:
    """Each chunk follows the one before at once, so the rows keep DROID's timing."""
    settings = changed(cell.settings, OPEN_SPACE | {"arm.command.response": response})
    controller = Controller(settings, LocalInference(Playback(chunks)), instant_answers=True)
    return controller, Loop(cell, controller, tuple(CAMERA_TOPICS))


def play(
    cell: Cell, commands: Values, real: Values, response: str
) -> tuple[Values, Values, float, list[str]]:
    """Until the end or a stop: each row's miss and its unshaped miss, m; the peak, m/s²; the stop.

    As the policy's are, each chunk is relative to the measured pose at its start. So is the real
    path that it is compared with. Unshaped, the arm would be at each command a tick later.
    """
    commanded, reached = pose.pose_to_transform(commands), pose.pose_to_transform(real)
    shifts: dict[int, Values] = {}

    def chunks(first: int, state: Values) -> Values:
        rows = np.minimum(first + np.arange(ROWS), len(real) - 1)
        here, there = pose.pose_to_transform(state[:6]), reached[rows[0]]
        targets, shift = commanded[rows], here[:3, 3] - there[:3, 3]
        targets[:, :3, 3] += shift
        targets[:, :3, :3] = targets[:, :3, :3] @ there[:3, :3].T @ here[:3, :3]
        shifts.update(dict.fromkeys(rows.tolist(), shift))
        return pose.transform_to_pose(targets)

    cell.reset(0)
    cell.place(reached[0])
    controller, loop = start(cell, chunks, response)
    ticks, path, stops = iter(loop), [], []
    for tick in itertools.islice(ticks, len(real)):
        path.append(cell.flange()[:3, 3])
        if tick.stop:
            stops.append(tick.stop.text)
            break
        assert tick.action is not None
    played = len(path) - 1
    controller.stop()
    path += [cell.flange()[:3, 3] for _ in itertools.islice(ticks, REST_TICKS)]
    wanted = real[1 : played + 1, :3]
    moved = np.reshape([path[row + 1] - shifts[row] for row in range(played)], (-1, 3))
    peak = np.linalg.norm(np.diff([path[0], *path], 2, axis=0), axis=1).max() * RATE_HZ**2
    return moved - wanted, commands[:played, :3] - wanted, float(peak), stops


def measure(cell: Cell, commands: Values, real: Values, response: str = "auto") -> dict[str, Any]:
    """After a stop, the arm is put where the real one was a chunk later, and goes on.

    These arms reach less far than a Franka, so the base is mounted at the height that puts the
    shoulder level with the middle of the wrist's path.
    """
    middle = (real[:, 2].min() + real[:, 2].max()) / 2 + WRIST_HEIGHT
    base = np.array([0, 0, middle - cell.robot.joints[0].origin[2], 0, 0, 0])
    commands, real = commands - base, real - base
    parts, first = [], 0
    while first < len(real) - 1:
        parts.append(play(cell, commands[first:], real[first:], response))
        first += len(parts[-1][0]) + ROWS
    misses, unshaped, peaks, stops = zip(*parts, strict=True)
    messages = list(itertools.chain(*stops))
    return {
        "rms_mm": _rms_mm(np.concatenate(misses)),
        "rms_mm_unshaped": _rms_mm(np.concatenate(unshaped)),
        "peak_acceleration": max(peaks),
        "stops": len(messages),
        "stop_messages": messages,
        "rows_played": sum(map(len, misses)),
        "rows": len(real) - 1,
    }


def _rms_mm(misses: Values) -> float | None:
    return float(1000 * np.sqrt(np.square(misses).sum(axis=1).mean())) if len(misses) else None


def coasting(cell: Cell, is_killed: bool, tenths: int) -> tuple[float, float]:
    """For an end that many tenths after a tick: the last tick's speed, m/s, and the way on, m."""
    line = np.array([0.35, -0.45, 0.2, np.pi, 0, 0]) + np.outer(np.arange(99).clip(0, 45), STEP)
    cell.reset(0)
    cell.place(pose.pose_to_transform(line[0]))
    controller, loop = start(cell, lambda row, _: line[row + 1 :])
    played = [(tick, cell.flange()[:3, 3]) for tick in itertools.islice(loop, 30)]
    (_, before), (tick, after) = played[-2:]
    cell.advance(tenths / 10 / RATE_HZ)
    here, path = cell.flange()[:3, 3], []
    controller.stop()
    for tenth in range(tenths, 10 * REST_TICKS):
        if not is_killed and (tenth == tenths or tenth % 10 == 0):  # a stop brings an extra tick
            loop.tick(tick.time + tenth * PERIOD // 10)
        cell.advance(0.1 / RATE_HZ)
        path.append(cell.flange()[:3, 3])
    assert np.linalg.norm(path[-1] - path[-10]) < 1e-5, "it is not at rest"
    speed = np.linalg.norm(after - before) * RATE_HZ
    return float(speed), float(np.linalg.norm(path - here, axis=1).max())


def read_episode(path: Path) -> tuple[Values, Values]:
    episode = json.loads(path.read_bytes())
    commands, real = (np.asarray_chkfinite(episode[key], float) for key in KEYS)
    if commands.shape != real.shape or real.shape[1:] != (6,) or len(real) < 2:
        raise ValueError("the two need as many rows, of six numbers each")
    return commands, real


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("episodes", nargs="+", type=Path, metavar="EPISODE.json")
    parser.add_argument("--arm", choices=("ur5", "xarm7"), default="ur5")
    parser.add_argument("--response", choices=("auto", "none"), default="auto")
    parser.add_argument("--json", type=Path, metavar="FILE")
    options = parser.parse_args()
    cell, results = EmptyCell(options.arm), []
    for path in options.episodes:
        try:
            episode = read_episode(path)
        except (OSError, ValueError, KeyError, TypeError) as error:
            parser.error(f"{path} is no DROID episode with {' and '.join(KEYS)}: {error!r}")
        results.append({"episode": str(path), **measure(cell, *episode, options.response)})
        print(json.dumps(results[-1]), flush=True)
    if options.json:
        options.json.write_text(json.dumps(results, indent=2))
    if ratios := [each["rms_mm"] / each["rms_mm_unshaped"] for each in results if each["rms_mm"]]:
        print(f"On average {np.mean(ratios):.2f} of the unshaped distance")
    for name, is_killed in (("A stop", False), ("A killed node", True)):
        runs = [coasting(cell, is_killed, tenths) for tenths in (1, 5, 10)]
        speed, distance = max(runs, key=lambda run: run[1])
        print(f"{name} at {speed:.3f} m/s: at rest within {1000 * distance:.1f} mm")


if __name__ == "__main__":
    main()
