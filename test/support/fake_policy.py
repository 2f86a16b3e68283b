"""A policy with `Policy`'s interface that moves smoothly from wherever the arm is."""

import numpy as np

COLD_ROWS, WARM_ROWS = 21, 24


class FakePolicy:
    tasks = ("first", "second")

    def __init__(self, rig, step=0.004):
        self.rig, self.step = rig, step
        self.task = self.tasks[0]
        self.home = rig.example_state()
        self.calls = []  # since the last reset, when `keep_calls` is set
        self.keep_calls = False
        self.reset()

    def warm_up(self):
        pass

    def set_task(self, text):
        self.task = text

    def reset(self, seed=None):
        self.seed, self.chunks, self.ticks, self.calls = seed or 0, 0, 0, []

    def observe(self, frames, state):
        self.state = np.array(state, float)
        self.ticks += 1
        if self.keep_calls:
            self.calls.append("observe")

    def work_ahead(self, ticks_left):
        pass

    def predict(self):
        """A straight line in a new direction, pulled home. The gripper is the task's index."""
        count = WARM_ROWS if self.chunks and self.ticks > COLD_ROWS else COLD_ROWS
        random = np.random.default_rng(self.seed + self.chunks)
        self.chunks += 1
        if self.keep_calls:
            self.calls.append("predict")
        pull = np.clip(self.rig.difference(self.home, self.state) / (WARM_ROWS * self.step), -1, 1)
        direction = (random.uniform(-1, 1, len(self.state)) + pull) / 2
        rows = self.state + np.arange(1, count + 1)[:, None] * self.step * direction
        for arm in self.rig.arms:
            rows[:, arm.gripper] = float(self.tasks.index(self.task))
        return rows.astype(np.float32)
