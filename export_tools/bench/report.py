"""A benchmark's raw results, their summary, and the printed table."""

import json
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from export_tools.bench import profile, projection
from export_tools.verify.comparison import compare, rotation_errors
from praxis_ros.errors import PraxisError

Json = dict[str, Any]
INVALID_RATIO = 1.25


def invalid_passes(medians: Sequence[float]) -> list[int]:
    """Indices of the passes that took over 1.25 times the median of the other passes."""
    return [
        index
        for index, median in enumerate(medians)
        if len(medians) > 1
        and median > INVALID_RATIO * statistics.median([*medians[:index], *medians[index + 1 :]])
    ]


@dataclass
class BenchmarkReport:
    machine: Json
    bundle: Json  # backend, precision and the origin of the weights
    inputs: Json  # everything but the weights that the actions depend on
    quantize: str | None = None  # not part of `bundle`, so that --reuse works across formats
    disk_gib: float | None = None
    export: Json | None = None
    passes: dict[str, list[Json]] = field(default_factory=lambda: {"bundle": [], "lerobot": []})
    reaction: Json | None = None
    routing: Json | None = None
    profile: Json | None = None
    projection: Json | None = None
    actions: dict[str, list[Any]] = field(default_factory=dict)  # "bundle", "float32", "bfloat16"
    reused: str | None = None  # the report that LeRobot's actions were taken from
    complete: bool = False
    runtime: str = ""
    dense: str | None = None

    def valid_passes(self, side: str) -> list[Json]:
        passes = self.passes[side]
        invalid = invalid_passes([result["median_ms"] for result in passes])
        return [result for index, result in enumerate(passes) if index not in invalid]

    def timing(self, side: str) -> Json | None:
        passes = self.valid_passes(side)
        if not passes:
            return None
        memory = [result["gpu_gib"] for result in passes if result["gpu_gib"] is not None]
        host = [result["load_host_gib"] for result in passes if "load_host_gib" in result]
        return {
            "median_ms": float(np.median([result["median_ms"] for result in passes])),
            "p90_ms": float(np.percentile([result["chunk_ms"] for result in passes], 90)),
            "predict_ms": float(np.median([np.median(result["predict_ms"]) for result in passes])),
            "load_seconds": float(np.median([result["load_seconds"] for result in passes])),
            "gpu_gib": max(memory, default=None),
            "load_host_gib": max(host, default=None),
            "valid_passes": len(passes),
            "invalid_passes": len(self.passes[side]) - len(passes),
        }

    def accuracy(self) -> Json | None:
        """Errors against float32 LeRobot, over the chunks that every side has finished."""
        if not {"bundle", "float32"} <= self.actions.keys():
            return None
        count = min(len(chunks) for chunks in self.actions.values())
        expected, rig = self.actions["float32"][:count], self.inputs["policy"]["rig"]
        errors: Json = {"chunks": count}
        for source, name in (("bundle", "bundle"), ("bfloat16", "lerobot")):
            if source in self.actions:
                compared = (rig, self.actions[source][:count], expected)
                errors[name] = compare(*compared)._asdict() | rotation_errors(*compared)
        return errors

    def summary(self) -> Json:
        ours, theirs = self.timing("bundle"), self.timing("lerobot")
        return {
            "timing": {"bundle": ours, "lerobot": theirs},
            # The bundle's whole chunk against LeRobot's `predict()` alone, which favours LeRobot.
            "speed_up": theirs["predict_ms"] / ours["median_ms"] if ours and theirs else None,
            "accuracy": self.accuracy(),
        }

    def write(self, path: Path) -> None:
        scratch = path.with_name(f".{path.name}.partial")
        scratch.write_bytes(msgspec.json.encode(self.summary() | vars(self)))
        scratch.replace(path)

    def reuse(self, path: Path, chunks: int) -> None:
        """Take LeRobot's actions from an earlier report instead of computing them."""
        try:
            earlier = msgspec.convert(json.loads(path.read_bytes()), BenchmarkReport)
        except (ValueError, msgspec.MsgspecError) as error:
            raise PraxisError(f"{path} is not a report of `praxis bench --json`.") from error
        actions = {source: rows for source, rows in earlier.actions.items() if source != "bundle"}
        if earlier.inputs != self.inputs or earlier.bundle != self.bundle:
            raise PraxisError(
                f"{path} is from another checkpoint, backend, task or episode. Leave out --reuse."
            )
        if len(actions.get("float32", [])) < chunks:
            raise PraxisError(
                f"{path} holds fewer than {chunks} chunks of LeRobot's. Lower --accuracy-chunks."
            )
        self.actions |= actions
        self.routing, self.reused = earlier.routing, str(path)

    def table(self) -> str:
        parts = [self._heading(), self._rows(), self._notes()]
        if self.profile:
            parts.append(profile.table(self.profile))
        if self.projection:
            parts.append(projection.table(self.projection))
        return "\n\n".join("\n".join(lines) for lines in parts if lines)

    def _heading(self) -> list[str]:
        machine, bundle = self.machine, self.bundle
        gpu = f"{machine['gpu']}, driver {machine['driver']}; " if machine["gpu"] else ""
        height, width = self.inputs["frame_size"]
        return [
            f"Machine  {gpu}{machine['cores']} {machine['processor']} cores",
            f"Bundle   {self.inputs['policy']['rig']}, {bundle['backend']}, {bundle['precision']}"
            + (f", {self.runtime} runtime" if bundle["backend"] == "cuda" else "")
            + (f", routed experts in {self.quantize}" if self.quantize else "")
            + (f", dense layers in {self.dense}" if self.dense else ""),
            f"Weights  {'SYNTHETIC' if bundle['synthetic'] else 'from'} {bundle['checkpoint']}",
            f"Inputs   {self.inputs['episode']}, at {width}x{height}",
        ]

    def _rows(self) -> list[str]:
        summary = self.summary()
        timing, accuracy = summary["timing"], summary["accuracy"] or {}
        reaction = {"bundle": self.reaction}
        rows: list[tuple[str, Json, str, str]] = [
            ("Chunk, median (ms)", timing, "median_ms", ".1f"),
            ("Chunk, p90 (ms)", timing, "p90_ms", ".1f"),
            ("Of which predict() (ms)", timing, "predict_ms", ".1f"),
            ("Reaction, median (ms)", reaction, "median_ms", ".1f"),
            ("Reaction, p90 (ms)", reaction, "p90_ms", ".1f"),
            ("Peak GPU memory (GiB)", timing, "gpu_gib", ".1f"),
            ("On disk (GiB)", {"bundle": {"gib": self.disk_gib}}, "gib", ".1f"),
            ("Host memory, loading (GiB)", timing, "load_host_gib", ".1f"),
            ("Load (s)", timing, "load_seconds", ".1f"),
            ("Valid passes", timing, "valid_passes", "d"),
            ("Invalid passes", timing, "invalid_passes", "d"),
            ("Largest error", accuracy, "max", ".3g"),
            ("Mean error", accuracy, "mean", ".3g"),
            ("Largest rotation (degrees)", accuracy, "max_degrees", ".3g"),
            ("Mean rotation (degrees)", accuracy, "mean_degrees", ".3g"),
        ]
        lines = [f"{'':26}{'Bundle':>10}{'LeRobot ' + self.bundle['precision']:>19}"]
        for label, sides, key, style in rows:
            values = [(sides.get(side) or {}).get(key) for side in ("bundle", "lerobot")]
            if values != [None, None]:
                ours, theirs = ("-" if value is None else format(value, style) for value in values)
                lines.append(f"{label:26}{ours:>10}{theirs:>19}")
        return lines

    def _notes(self) -> list[str]:
        summary, notes = self.summary(), []
        if speed_up := summary["speed_up"]:
            notes.append(
                f"The bundle's whole chunk is {speed_up:.2f} times as fast as LeRobot's predict()."
            )
        if accuracy := summary["accuracy"]:
            notes.append(
                f"Errors are fractions of the action range, against float32 LeRobot over "
                f"{accuracy['chunks']} chunks{f' taken from {self.reused}' if self.reused else ''}."
            )
        if accuracy and "lerobot" in accuracy:
            times = accuracy["bundle"]["mean"] / accuracy["lerobot"]["mean"]
            notes.append(f"The bundle's mean error is {times:.2f} times bfloat16 LeRobot's.")
        if self.reaction and self.reaction["same_actions"]:
            notes.append("Working ahead gave the same actions, bit for bit.")
        elif self.reaction:
            notes.append(
                f"FAULT: working ahead moved an action by {self.reaction['max_difference']:.3g}."
            )
        if routing := self.routing:
            notes.append(
                f"Every routed layer used at least {routing['fewest_experts_used']} of "
                f"{routing['experts']} experts, each with {routing['lightest_load']:.2f} to "
                f"{routing['heaviest_load']:.2f} of an even share "
                f"(deviation {routing['load_deviation']:.2f})."
            )
        if export := self.export:
            notes.append(
                f"The export took {export['seconds']:.0f} s and {export['host_gib']:.1f} GiB of "
                f"host memory, with {'an empty' if export['cold'] else 'a used'} program cache."
            )
        if not self.complete:
            notes.append("The run stopped early: these figures are partial.")
        return notes
