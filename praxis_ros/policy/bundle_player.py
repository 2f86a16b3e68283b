"""A player that runs a bundle's network. `praxis_ros.Policy` adds the checks to it."""

import copy
from typing import Self

import numpy as np

from praxis_ros.bundle.folder import Bundle
from praxis_ros.policy.canvas import Canvas
from praxis_ros.policy.canvas_cuda import CudaCanvas
from praxis_ros.policy.player import Player
from praxis_ros.policy.tasks import Encoding, Tasks
from praxis_ros.runtime.network import Network, history_ticks
from praxis_ros.runtime.opening import loader_for


class BundlePlayer(Player):
    """Call `set_task` before the first `predict`."""

    def __init__(self, bundle: Bundle, tasks: Tasks | None = None) -> None:
        self.bundle, self._tasks = bundle, tasks or Tasks(bundle)
        loader, settings = loader_for(bundle), bundle.manifest.policy
        self.runtime = loader.open()
        canvas = (Canvas if bundle.manifest.backend == "cpu" else CudaCanvas)(settings)
        super().__init__(settings, Network(self.runtime), canvas.compose, loader.asynchronous)

    @property
    def tasks(self) -> tuple[str, ...]:
        """The bundle's, with those that `praxis add-task` has added since it was loaded."""
        self._tasks.refresh()
        return tuple(task.text for task in self._tasks.bundle.manifest.tasks)

    @property
    def task(self) -> str:
        return self._task

    def set_task(self, text: str | Encoding) -> None:
        """The next chunk follows this task. The history is kept; `reset` drops it.

        A bundle with free text takes any sentence. A new one takes seconds to encode.
        """
        spelling, tensors = self._tasks.read(text)
        self._network.set_task(tensors)
        self._task, self._planned = spelling, None

    def fork(self) -> Self:
        """A player with a history and a task of its own, over the same weights.

        Use both from one thread. Raises `MemoryError` if its working memory does not fit.
        """
        twin = copy.copy(self)
        twin.runtime = self.runtime.fork()
        network = Network(twin.runtime)
        Player.__init__(twin, self.settings, network, self._compose, self._asynchronous)
        twin.set_task(self.tasks[0])
        return twin

    def wait(self) -> None:
        """Returns when the GPU has done what `observe` and `work_ahead` have queued."""
        self.runtime.wait()

    def warm_up(self) -> None:
        """Runs every program once, so that no real chunk pays for a first call; then resets."""
        self.reset()
        if self.bundle.manifest.backend == "cpu":
            return  # the self-test has run them all, and no buffer depends on the frames' size
        frame = np.zeros((*self.rig.native_view, 3), np.uint8)
        frames, state = [frame] * len(self.settings.views), self.rig.example_state()
        deepest = self.settings.max_context_chunks
        for depth in range(deepest + 1):
            while self._ticks <= history_ticks(depth):
                self.observe(frames, state)
            self.predict()
        if deepest and self._network.encodes_clips(deepest):
            self.work_ahead(history_ticks(deepest) // 2)
        self.reset()
