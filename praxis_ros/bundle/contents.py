"""Knows which buffers of a workspace hold a value. They share memory, and overwrite each other."""

from collections.abc import Mapping
from typing import NamedTuple

from praxis_ros.bundle.manifest import Manifest, Span, TensorSpec, Workspace


class _Effect(NamedTuple):
    needs: dict[str, TensorSpec]  # from before the schedule
    destroys: set[str]
    leaves: dict[str, TensorSpec]


class Contents:
    def __init__(self, manifest: Manifest, workspace: Workspace) -> None:
        self._workspace = workspace
        self._neighbours = {name: self._within(span) for name, span in workspace.buffers.items()}
        self._effects = {name: self._effect(manifest, name) for name in manifest.schedules}
        self._computed = {name for effect in self._effects.values() for name in effect.leaves}
        self.held: Mapping[str, TensorSpec] = {}

    def put(self, name: str, spec: TensorSpec) -> None:
        self._replace(self._neighbours[name], {name: spec})

    def ran(self, schedule: str) -> None:
        self._replace(self._effects[schedule].destroys, self._effects[schedule].leaves)

    def missing(self, schedule: str) -> list[str]:
        """What the schedule reads, and the workspace does not hold in that type and shape."""
        needs = self._effects[schedule].needs
        return [name for name, spec in needs.items() if self.held.get(name) != spec]

    def has_results_for(self, schedule: str) -> bool:
        return self._computed.isdisjoint(self.missing(schedule))

    def _replace(self, lost: set[str], new: Mapping[str, TensorSpec]) -> None:
        self.held = {name: spec for name, spec in self.held.items() if name not in lost} | dict(new)

    def _within(self, span: Span) -> set[str]:
        return {name for name, other in self._workspace.buffers.items() if other.overlaps(span)}

    def _effect(self, manifest: Manifest, schedule: str) -> _Effect:
        """Raises a `ValueError` if the schedule would overwrite what it has yet to read."""
        needs, destroys, leaves = effect = _Effect({}, set(), {})
        buffers = self._workspace.buffers
        for call in manifest.schedules[schedule]:
            program = manifest.programs[call.program]
            lost = self._within(self._workspace.scratch[call.program])
            for name in call.outputs:
                lost |= self._neighbours[name] - {name}
            spoiled = lost.intersection(call.inputs + call.outputs)
            for name, spec in zip(call.inputs, program.inputs, strict=True):
                if name in destroys and name not in leaves:
                    spoiled.add(name)
                elif name in buffers and name not in leaves:
                    needs[name] = spec
            if spoiled:
                raise ValueError(f"schedule {schedule!r} overwrites {min(spoiled)!r} too early")
            destroys |= lost
            for name in lost:
                leaves.pop(name, None)
            leaves |= zip(call.outputs, program.outputs, strict=True)
        return effect
