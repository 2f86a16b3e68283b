"""Keeps the history of an episode, and predicts chunks of actions from it."""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice

import numpy as np
from numpy.typing import ArrayLike, NDArray

from praxis_ros.bundle.manifest import PolicySettings
from praxis_ros.errors import PraxisError
from praxis_ros.policy import noise
from praxis_ros.policy.canvas import PATCH
from praxis_ros.policy.decoding import ROWS_PER_TOKEN, decode_actions, normalize_state
from praxis_ros.policy.resize import Image
from praxis_ros.rigs import get_rig
from praxis_ros.runtime.network import (
    LATENT_CHANNELS,
    LATENTS_PER_CHUNK,
    TICKS_PER_LATENT,
    Network,
    history_ticks,
)
from praxis_ros.runtime.protocol import Array

type Frames = Mapping[str, Image] | Sequence[Image]


class Player:
    """`compose` turns a tick's frames into a canvas that the network's runtime can read.

    `asynchronous` means that the network's calls only queue work for a GPU. While each prediction
    comes at the end of the last chunk, `observe` then encodes the history as it arrives.
    """

    def __init__(
        self,
        settings: PolicySettings,
        network: Network,
        compose: Callable[[Sequence[Image]], Array],
        asynchronous: bool = False,
    ) -> None:
        self.settings = settings
        self.rig = get_rig(settings.rig)
        self._network, self._compose, self._asynchronous = network, compose, asynchronous
        self._canvases: deque[Array] = deque(maxlen=history_ticks(settings.max_context_chunks) + 1)
        self._noise_thread = ThreadPoolExecutor(1, "noise")
        self._noise: tuple[tuple[int, int], Future[NDArray[np.float32]]] | None = None
        self.reset()

    def reset(self, seed: int | None = None) -> None:
        """Starts an episode. Its chunk k draws its noise from `seed + k`, as LeRobot's does."""
        self._seed = self.settings.seed if seed is None else seed
        self._canvases.clear()
        self._state: NDArray[np.float64] | None = None
        self._ticks = self._chunks = 0
        self._encoded = (-1, 0)  # the first tick and the number of the latent frames in the network
        self._planned: tuple[int, int, int] | None = None  # first tick, depth and seed
        self._encodes_in_observe = self._asynchronous  # until the caller uses `work_ahead`
        self._chunk_end = 0  # the tick after the last chunk's last row
        self._on_schedule = False  # whether that chunk came at the end of the one before

    def observe(self, frames: Frames, state: ArrayLike) -> None:
        """Adds one tick: an RGB uint8 frame for each view, and the rig's values in SI units.

        Call it once for each row that is played. A tick that is refused changes nothing.
        """
        values = self._checked_state(state)
        self._canvases.append(self._compose(self._in_view_order(frames)))
        self._state = values
        self._ticks += 1
        self._start_noise_of(self._chunks)
        early = self._encodes_in_observe and self._on_schedule and self._ticks <= self._chunk_end
        if early and (depth := self._depth(self._chunk_end)):
            self._encode(self._chunk_end - history_ticks(depth), depth)

    def predict(self, seed: int | None = None) -> NDArray[np.float32]:
        """The next chunk, from the newest tick: absolute targets, a row for each tick.

        The first chunk of an episode, and any with under 21 ticks before the newest, is a cold
        start: it sees the newest frame alone and has 21 rows. The others have 24.
        """
        if self._state is None:
            raise PraxisError("predict() needs a tick: call observe() first, also after reset().")
        return self._predict(self._ticks - 1, self._state, seed)

    def predict_early(self, state: ArrayLike) -> NDArray[np.float32] | None:
        """What `predict()` would give after one more `observe` with this state, which must follow.

        Only a cold start reads that tick's frames. For one, this does nothing and returns None.
        """
        values = self._checked_state(state)
        return self._predict(self._ticks, values, None) if self._depth(self._ticks) else None

    def _predict(
        self, now: int, state: NDArray[np.float64], seed: int | None
    ) -> NDArray[np.float32]:
        seed = self._seed + self._chunks if seed is None else seed
        depth = self._plan(now, seed)
        self._start_noise_of(self._chunks + 1)  # while a GPU plans, the host has nothing to do
        normalization = self.settings.normalization
        shape = ((depth + 1) * LATENTS_PER_CHUNK, ROWS_PER_TOKEN * len(normalization.action_q01))
        tokens = self._network.finish(
            depth,
            noise.normal(shape, seed, noise.ACTION_SALT, last=LATENTS_PER_CHUNK),
            normalize_state(self.rig, normalization, state),
        )
        self._chunks += 1
        actions = decode_actions(self.rig, normalization, tokens, state, cold=depth == 0)
        actions = actions[: self.settings.played_rows]
        self._on_schedule, self._chunk_end = now == self._chunk_end, now + len(actions)
        return actions

    def work_ahead(self, ticks_left: int) -> None:
        """Precomputes for a `predict()` that comes after `ticks_left` more `observe()` calls.

        The history is encoded as it arrives. It ends one tick before the prediction, so then all
        but the action expert runs. The actions are the same, even if the forecast was wrong.
        """
        if ticks_left < 0:
            raise PraxisError(f"ticks_left is {ticks_left}; it counts ticks to come, from 0.")
        self._encodes_in_observe, now = False, self._ticks - 1 + ticks_left
        depth = self._depth(now)
        if depth and ticks_left <= 1:
            self._plan(now, self._seed + self._chunks)
        elif depth:
            self._encode(now - history_ticks(depth), depth)

    def _depth(self, now: int) -> int:
        """Chunks of history for a prediction at tick `now`. History is never padded."""
        deepest = min(self._chunks, self.settings.max_context_chunks)
        return max(depth for depth in range(deepest + 1) if history_ticks(depth) <= max(now, 0))

    def _plan(self, now: int, seed: int) -> int:
        depth = self._depth(now)
        first = now - history_ticks(depth)
        if self._planned != (first, depth, seed) or not self._network.can_finish(depth):
            self._planned = None
            self._encode(first, depth)
            self._network.plan(depth, self._video_noise(depth, seed).result())
            self._planned = (first, depth, seed)
        return depth

    def _start_noise_of(self, chunk: int) -> None:
        """Drawing noise takes milliseconds, so it happens in advance, on a thread."""
        self._video_noise(min(chunk, self.settings.max_context_chunks), self._seed + chunk)

    def _video_noise(self, depth: int, seed: int) -> Future[NDArray[np.float32]]:
        """LeRobot draws noise for the history's frames too; the network reads only the chunk's."""
        if self._noise is None or self._noise[0] != (depth, seed):
            width = len(self.settings.views) * self.settings.tile_width
            grid = (self.settings.tile_height // PATCH, width // PATCH)
            shape = (LATENT_CHANNELS, (depth + 1) * LATENTS_PER_CHUNK, *grid)
            drawn = self._noise_thread.submit(
                noise.normal, shape, seed, noise.VIDEO_SALT, last=LATENTS_PER_CHUNK, axis=1
            )
            self._noise = ((depth, seed), drawn)
        return self._noise[1]

    def _encode(self, first: int, depth: int) -> None:
        """Encodes as much of the window that starts at tick `first` as has been observed."""
        oldest = self._ticks - len(self._canvases)
        window = list(islice(self._canvases, first - oldest, None))[: history_ticks(depth) or 1]
        latents = (len(window) + TICKS_PER_LATENT - 1) // TICKS_PER_LATENT
        done = self._encoded[1] if self._encoded[0] == first else 0
        if 0 < done < latents and not self._network.can_continue_with(done):
            done = 0
        self._encoded = (-1, 0)  # a clip, or a failure, leaves no state to continue from
        whole = depth > 0 and len(window) == history_ticks(depth)
        if whole and done < latents / 2 and self._network.encodes_clips(depth):
            self._network.encode_clip(depth, window)
            return
        for group in range(done, latents):
            stop = group * TICKS_PER_LATENT + 1
            self._network.encode_group(group, window[max(0, stop - TICKS_PER_LATENT) : stop])
        self._encoded = (first, max(done, latents))

    def _in_view_order(self, frames: Frames) -> Sequence[Image]:
        if not isinstance(frames, Mapping):
            return frames
        if set(frames) != set(self.settings.views):
            raise PraxisError(
                f"this policy takes frames named {', '.join(self.settings.views)}, "
                f"but got {', '.join(map(str, frames)) or 'none'}."
            )
        return [frames[view] for view in self.settings.views]

    def _checked_state(self, state: ArrayLike) -> NDArray[np.float64]:
        names = self.rig.value_names
        try:
            values = np.array(state, dtype=np.float64)
        except (TypeError, ValueError):
            values = np.empty(0)
        if values.shape != (len(names),) or not np.isfinite(values).all():
            raise PraxisError(
                f"the state must be {len(names)} finite numbers ({', '.join(names)}), "
                f"but got {state!r:.200}."
            )
        return values
