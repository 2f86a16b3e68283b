"""A recorded cell with pictures that a video codec keeps well."""

import dataclasses

import numpy as np
from support.cell import Cell, cell_settings
from support.manifests import TASKS, policy_settings, write_bundle
from support.replay import ChecksumPolicy

from praxis_ros.control import LocalInference
from praxis_ros.control.events import Event
from praxis_ros.inference.endpoint import Description
from praxis_ros.recording import recorder

TILE = (64, 128)  # the tiny checkpoint's


def picture(number, size=TILE):
    """Smooth, and far from the pictures of the ticks and the views next to it."""
    rows, columns = np.indices(size)
    phase = columns[..., None] / 20 + rows[..., None] / 15 + 0.7 * number + [0, 1, 2]
    return (128 + 90 * np.sin(phase)).astype(np.uint8)


class Day:
    """A recorded cell, and what was really seen and done in it."""

    def __init__(self, path, rig="droid", size=TILE, values=None, format_version=3):
        policy = policy_settings(rig, tile_height=size[0], tile_width=size[1])
        bundle = write_bundle(path.with_suffix(".bundle"), policy=policy)
        inference = LocalInference(ChecksumPolicy(bundle), 0.2)
        self.cell = Cell(cell_settings(rig, values), inference=inference)
        self.path, self.ticks = path, []
        self._recorder = recorder.Recorder(path, self.cell.settings, Description.of(bundle))
        self.header = self._recorder._run  # it is written with the first tick
        self.header.format_version = format_version
        self.command = None  # a person's
        read, tick = self.cell.inputs.read, self.cell.controller.tick
        self.cell.controller.tick = lambda now, reading: tick(now, reading, command=self.command)

        def with_pictures(now):
            number = len(self.ticks)
            views = {view: picture(number + 4 * n, size) for n, view in enumerate(policy.views)}
            return dataclasses.replace(read(now), frames=views)

        self.cell.inputs.read = with_pictures

    def call(self, *words, **more):
        event = Event(*words, **more)
        self.cell.controller.apply(event)
        self._recorder.add_event(event)

    def run(self, count):
        for _ in range(count):
            self.ticks.append(self.cell.tick())
            self._recorder.add_tick(self.ticks[-1], self.cell.controller.task)

    def episode(self, ticks, task=TASKS[0], *, by_person=0, mark=None, stops=True):
        self.call("set_task", task)
        self.call("start", "inf")
        self.run(ticks)
        if by_person:
            self.call("take_over")
            self.run(by_person)
            self.call("hand_back")
        if stops:
            self.call("stop", "done")
            if mark:
                self.call("mark", mark, episode=self.cell.controller.episode)
            self.run(2)
        return self

    def set(self, values):
        self.call("set", settings=values)
        return self

    def close(self):
        self._recorder.close()
        return self.path
