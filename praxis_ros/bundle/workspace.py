"""Tracks which buffers of a workspace are valid. They share memory and overwrite each other."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from praxis_ros.bundle.manifest import Call, Manifest, Span, TensorSpec, Workspace


class _Effect(NamedTuple):
    reads: dict[str, TensorSpec]  # from before the schedule
    overwrites: set[str]
    results: dict[str, TensorSpec]


class WorkspaceTracker:
    def __init__(self, manifest: Manifest, workspace: Workspace) -> None:
        self._manifest, self._workspace = manifest, workspace
        self._overlapping = {
            name: self._buffers_in(span) for name, span in workspace.buffers.items()
        }
        self._effects = {name: self._effect(name, x) for name, x in manifest.schedules.items()}
        self._computed = {name for effect in self._effects.values() for name in effect.results}
        self.valid: Mapping[str, TensorSpec] = {}

    def record_upload(self, name: str, spec: TensorSpec) -> None:
        self._replace(self._overlapping[name], {name: spec})

    def record_run(self, schedule: str) -> None:
        self._replace(self._effects[schedule].overwrites, self._effects[schedule].results)

    def record_call(self, call: Call) -> None:
        effect = self._effect(call.program, [call])
        self._replace(effect.overwrites, effect.results)

    def missing(self, schedule: str) -> list[str]:
        """What the schedule reads, and the workspace does not hold in that type and shape."""
        reads = self._effects[schedule].reads
        return [name for name, spec in reads.items() if self.valid.get(name) != spec]

    def has_results_for(self, schedule: str) -> bool:
        return self._computed.isdisjoint(self.missing(schedule))

    def _replace(self, lost: set[str], new: Mapping[str, TensorSpec]) -> None:
        self.valid = {name: spec for name, spec in self.valid.items() if name not in lost} | dict(
            new
        )

    def _buffers_in(self, span: Span) -> set[str]:
        return {name for name, other in self._workspace.buffers.items() if other.overlaps(span)}

    def _effect(self, schedule: str, calls: Sequence[Call]) -> _Effect:
        """Raises a `ValueError` if the schedule would overwrite what it has yet to read."""
        reads, overwrites, results = effect = _Effect({}, set(), {})
        buffers = self._workspace.buffers
        for call in calls:
            program = self._manifest.programs[call.program]
            lost = self._buffers_in(self._workspace.scratch[call.program])
            for name in call.outputs:
                lost |= self._overlapping[name] - {name}
            corrupted = lost.intersection(call.inputs + call.outputs)
            for name, spec in zip(call.inputs, program.inputs, strict=True):
                if name in overwrites and name not in results:
                    corrupted.add(name)
                elif name in buffers and name not in results:
                    reads[name] = spec
            if corrupted:
                raise ValueError(f"schedule {schedule!r} overwrites {min(corrupted)!r} too early")
            overwrites |= lost
            for name in lost:
                results.pop(name, None)
            results |= zip(call.outputs, program.outputs, strict=True)
        return effect
