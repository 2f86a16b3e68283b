"""Plays given ticks through a policy, ours or LeRobot's, chunk after chunk, and times that.

Actions arrive in host memory, so a time includes the GPU's work.
"""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from praxis_ros.policy.player import Player
from praxis_ros.policy.resize import Image

type Rows = NDArray[np.float32]


class Observation(NamedTuple):
    frames: Mapping[str, Image]
    state: Rows


class Ticks(Protocol):
    def __getitem__(self, index: int, /) -> Observation: ...


class Playable(Protocol):
    """What `Policy` and LeRobot's policy have in common."""

    def reset(self, seed: int | None = None) -> None: ...
    def observe(self, frames: Mapping[str, Image], state: Rows) -> None: ...
    def predict(self, seed: int | None = None) -> Rows: ...


def iterate_chunks(
    player: Playable,
    ticks: Ticks,
    chunks: int,
    seed: int = 0,
    feed: Callable[[int, Sequence[Observation]], None] | None = None,
) -> Iterator[Rows]:
    """Resets the player and yields its chunks, with one observation after each played row.

    If given, `feed` does the observing: it gets a chunk's number and the ticks that precede it.
    """
    player.reset(seed)
    first, count = 0, 1
    for chunk in range(chunks):
        observations = [ticks[index] for index in range(first, first + count)]
        if feed:
            feed(chunk, observations)
        else:
            for observation in observations:
                player.observe(*observation)
        actions = player.predict()
        yield actions
        first, count = first + count, len(actions)


def play(player: Playable, ticks: Ticks, chunks: int, seed: int = 0) -> list[Rows]:
    return list(iterate_chunks(player, ticks, chunks, seed))


def time_chunks(
    player: Playable,
    ticks: Ticks,
    warm_up: int,
    chunks: int,
    clock: Callable[[], float] = time.perf_counter,
) -> Mapping[str, list[float]]:
    """Milliseconds of each chunk: all of its `observe` calls and `predict`, and `predict` alone."""
    started, observed = [], []

    def feed(_: int, observations: Sequence[Observation]) -> None:
        started.append(clock())
        for observation in observations:
            player.observe(*observation)
        observed.append(clock())

    ended = [clock() for _ in iterate_chunks(player, ticks, warm_up + chunks, feed=feed)]
    whole, predict = 1000 * np.subtract(ended, [started, observed])[:, warm_up:]
    return {"chunk_ms": whole.tolist(), "predict_ms": predict.tolist()}


def time_reactions(
    player: Player,
    ticks: Ticks,
    chunks: int,
    rate_hz: float,
    clock: Callable[[], float] = time.perf_counter,
    sleep: Callable[[float], None] = time.sleep,
) -> tuple[list[float], list[Rows]]:
    """Milliseconds from when a chunk's last observation is due to its actions, and the actions.

    Work that overruns its tick delays that observation, and so it counts.
    """
    reactions, results, due = [], [], 0.0

    def feed(_: int, observations: Sequence[Observation]) -> None:
        nonlocal due
        due = clock()
        for done, observation in enumerate(observations, 1):
            due += 1 / rate_hz
            sleep(max(0.0, due - clock()))
            player.observe(*observation)
            if ticks_left := len(observations) - done:
                player.work_ahead(ticks_left)

    for actions in iterate_chunks(player, ticks, chunks, feed=feed):
        reactions.append(1000 * (clock() - due))
        results.append(actions)
    return reactions, results
