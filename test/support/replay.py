"""Runs the replay commands quickly, with a policy that notices any change in what it is given."""

import json
import re
import zlib

import numpy as np
from support.manifests import policy_settings, write_bundle

from praxis_ros import cli
from praxis_ros.policy.canvas import Canvas
from praxis_ros.rigs import get_rig


class ChecksumPolicy:
    """`Policy`'s interface. Each chunk drifts in a direction drawn from all of its inputs."""

    def __init__(self, bundle, task=None):
        self.settings = bundle.manifest.policy
        self.rig = get_rig(self.settings.rig)
        self.tasks = tuple(task.text for task in bundle.manifest.tasks)
        self.task = task or self.tasks[0]
        self._canvas = Canvas(self.settings)
        self.reset()

    def warm_up(self):
        pass

    def work_ahead(self, ticks_left):
        pass

    def predict_early(self, state):
        return None  # its chunks read the newest frames, as a cold start does

    def set_task(self, text):
        self.task = text

    def reset(self, seed=None):
        self._seed = self.settings.seed if seed is None else seed
        self._chunks = self._ticks = self._checksum = 0

    def observe(self, frames, state):
        if isinstance(frames, dict):
            frames = [frames[view] for view in self.settings.views]
        canvas = self._canvas.compose(frames)
        self._state = np.array(state, float)
        self._checksum = zlib.crc32(self._state, zlib.crc32(canvas, self._checksum))
        self._ticks += 1

    def predict(self):
        count = 24 if self._chunks and self._ticks > 21 else 21
        inputs = [self._seed + self._chunks, self._checksum, zlib.crc32(self.task.encode())]
        self._chunks += 1
        direction = np.random.default_rng(inputs).uniform(-1, 1, len(self._state))
        rows = self._state + 0.001 * np.arange(1, count + 1)[:, None] * direction
        for arm in self.rig.arms:
            rows[:, arm.gripper] = rows[:, arm.gripper].clip(0, 1)
        return rows.astype(np.float32)


def small_bundle(path, rig="droid", **changes):
    """A bundle for `ChecksumPolicy`: small tiles, and programs that never run."""
    return write_bundle(path, policy=policy_settings(rig, tile_height=32, tile_width=64, **changes))


def praxis(*words):
    return cli.main([str(word) for word in words])


def summary_of(output):
    return json.loads((output / "summary.json").read_text())


def report_data(html):
    """What a report's script draws."""
    return json.loads(re.search(r'<script id="data"[^>]*>(.*?)</script>', html, re.DOTALL)[1])


def actions_of(output):
    return np.loadtxt(output / "actions.csv", delimiter=",", skiprows=1, ndmin=2)
