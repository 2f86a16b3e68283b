"""Runs a benchmark's passes, each in a fresh process, and saves the report after every result."""

import sys
import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from export_tools.bench import machine
from export_tools.bench.report import Json, Report
from export_tools.isolated import run_isolated
from export_tools.targets.backends import backend_of
from export_tools.verify.episodes import open_episode
from praxis_ros.bundle.folder import Bundle

JOBS = "export_tools.bench.jobs"
MOST_REPEATS = 2  # of invalid passes, for each side


@dataclass(frozen=True, kw_only=True)
class Plan:
    """A count of 0 leaves that part out."""

    rounds: int
    timed: dict[str, int]  # chunks a pass, for "bundle" and "lerobot"
    reactions: int
    compared: int
    profiled: bool = False
    projected: bool = False
    task: str | None = None
    data: Path | None = None
    reuse: Path | None = None
    json: Path | None = None


def export_synthetic(**arguments: Any) -> Json:
    """Runs `jobs.export_synthetic`, which writes a checkpoint and a bundle, and measures it."""
    with machine.watch(machine.children_bytes, 1.0) as peak:
        result = dict(run_isolated(f"{JOBS}:export_synthetic", with_torch=True, **arguments))
    return result | {"host_gib": peak.gib or 0.0}


class Benchmark:
    def __init__(self, bundle: Bundle, checkpoint: str | None, plan: Plan) -> None:
        self._bundle, self._checkpoint, self._plan = bundle, checkpoint, plan
        self._task = bundle.task(plan.task).text
        self._started = time.monotonic()
        manifest = bundle.manifest
        self._source = {"checkpoint": checkpoint, "options": manifest.origin.options or ()}
        episode = open_episode(manifest.policy, plan.data)
        self._on_gpu = manifest.gpu is not None
        self.report = Report(
            machine=machine.describe(with_gpu=self._on_gpu),
            bundle={
                "backend": manifest.backend,
                "precision": manifest.dtype,
                "synthetic": manifest.origin.synthetic,
                "checkpoint": manifest.origin.checkpoint,
            },
            quantize=manifest.quantize,
            dense=manifest.dense,
            runtime=backend_of(manifest).runtime,
            disk_gib=sum(file.size for file in manifest.files.values()) / machine.GIB,
            inputs={
                "policy": msgspec.json.decode(msgspec.json.encode(manifest.policy)),
                "task": self._task,
                "episode": episode.description,
                "frame_size": list(episode.size),
            },
        )
        if plan.reuse:
            self.report.reuse(plan.reuse, plan.compared)

    def run(self) -> None:
        plan = self._plan
        self._save()
        # The first round's processes also do the parts that are not timed in rounds.
        self._run_bundle(plan.reactions, plan.compared)
        self._run_lerobot(0 if plan.reuse else plan.compared)
        for attempt in range(1, plan.rounds + MOST_REPEATS):
            for side, run in (("bundle", self._run_bundle), ("lerobot", self._run_lerobot)):
                if attempt < plan.rounds or len(self.report.valid_passes(side)) < plan.rounds:
                    run()
        if (
            plan.profiled
            and self._on_gpu
            and not backend_of(self._bundle.manifest).third_party_kernels
        ):
            self._run_profile()
        if plan.projected:
            self._run_projection()
        self.report.complete = True
        self._save()

    def _run_bundle(self, reactions: int = 0, compared: int = 0) -> None:
        counts = {"timed": self._plan.timed["bundle"], "reactions": reactions, "compared": compared}
        if any(counts.values()):
            self._collect("bundle", bundle=self._bundle.path, **counts)

    def _run_lerobot(self, compared: int = 0) -> None:
        counts = {"timed": self._plan.timed["lerobot"], "compared": compared}
        if any(counts.values()):
            device = "cuda" if self._on_gpu else "cpu"
            like_ours = {"device": device, "precision": self._bundle.manifest.dtype}
            self._collect("lerobot", **self._source, **like_ours, **counts)

    def _run_profile(self) -> None:
        self._say("profile: starting a process")
        sources = {"bundle": self._bundle.path, "checkpoint": self._checkpoint}
        job = "export_tools.bench.profile:run_profile"
        for _, profile in run_isolated(
            job, with_torch=True, task=self._task, data=self._plan.data, **sources
        ):
            self.report.profile = profile

    def _run_projection(self) -> None:
        job = "export_tools.bench.projection:run_projection"
        shapes = self._source | {"text_tokens": self._bundle.manifest.max_task_tokens}
        self.report.projection = dict(run_isolated(job, with_torch=True, **shapes))["projection"]

    def _collect(self, side: str, **arguments: Any) -> None:
        report = self.report
        arguments |= {"task": self._task, "data": self._plan.data}
        results: Iterable[tuple[str, Any]] = run_isolated(
            f"{JOBS}:run_{side}", with_torch=side == "lerobot", **arguments
        )
        self._say(f"{side}: starting a process")
        with machine.watch(machine.gpu_bytes if self._on_gpu else lambda: None, 0.1) as peak:
            for kind, value in results:
                if kind == "pass":  # a process's first result, so the peak is the timing's own
                    report.passes[side].append(value | {"gpu_gib": peak.gib})
                    self._say(
                        f"{side}: {value['median_ms']:.1f} ms a chunk, "
                        f"loaded in {value['load_seconds']:.0f} s"
                    )
                elif kind == "actions":
                    who, rows = value
                    report.actions.setdefault(who, []).append(rows)
                    if len(report.actions[who]) % 8 == 0:
                        self._say(f"{who}: {len(report.actions[who])} chunks for accuracy")
                elif kind == "reaction":
                    report.reaction = value
                    self._say(f"{side}: reacts in {value['median_ms']:.1f} ms")
                else:
                    report.routing = value
                self._save()

    def _save(self) -> None:
        if self._plan.json:
            self.report.write(self._plan.json)

    def _say(self, message: str) -> None:
        print(f"[{time.monotonic() - self._started:4.0f} s] {message}", file=sys.stderr)
