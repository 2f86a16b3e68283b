"""Runs a benchmark's passes, each in a fresh process, and saves the report after every result."""

import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from export_tools.bench import jobs, machine
from export_tools.bench.profile import run_profile
from export_tools.bench.projection import run_projection
from export_tools.bench.report import BenchmarkReport, Json
from export_tools.targets.backends import backend_of
from export_tools.verify.episodes import open_episode
from praxis_ros.bundle.folder import Bundle
from praxis_ros.jobs import Job
from praxis_ros.runtime.no_torch import block_torch

MAX_REPEATS = 2  # of invalid passes, for each side


@dataclass(frozen=True, kw_only=True)
class BenchmarkPlan:
    """What to measure. A count of 0 skips that part."""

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
        result = dict(Job("the export", jobs.export_synthetic, arguments).run())
    return result | {"host_gib": peak.gib or 0.0}


class Benchmark:
    def __init__(self, bundle: Bundle, checkpoint: str | None, plan: BenchmarkPlan) -> None:
        self._bundle, self._checkpoint, self._plan = bundle, checkpoint, plan
        self._inputs: Json = {"task": bundle.task(plan.task).text, "data": plan.data}
        self._started = time.monotonic()
        manifest = bundle.manifest
        self._source = {"checkpoint": checkpoint, "options": manifest.origin.options or ()}
        episode = open_episode(manifest.policy, plan.data)
        self._on_gpu = manifest.gpu is not None
        self.report = BenchmarkReport(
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
                "task": self._inputs["task"],
                "episode": episode.description,
                "frame_size": list(episode.size),
            },
        )
        if plan.reuse:
            self.report.reuse(plan.reuse, plan.compared)

    def run(self) -> None:
        plan = self._plan
        self._save()
        # The first round's processes also measure reaction time and accuracy.
        self._run_bundle(plan.reactions, plan.compared)
        self._run_lerobot(0 if plan.reuse else plan.compared)
        for attempt in range(1, plan.rounds + MAX_REPEATS):
            for side, run in (("bundle", self._run_bundle), ("lerobot", self._run_lerobot)):
                if attempt < plan.rounds or len(self.report.valid_passes(side)) < plan.rounds:
                    run()
        own_kernels = self._on_gpu and not backend_of(self._bundle.manifest).third_party_kernels
        if plan.profiled and own_kernels:
            self._run_profile()
        if plan.projected:
            self._run_projection()
        self.report.complete = True
        self._save()

    def _run_bundle(self, reactions: int = 0, compared: int = 0) -> None:
        counts = {"timed": self._plan.timed["bundle"], "reactions": reactions, "compared": compared}
        if any(counts.values()):
            arguments = self._inputs | counts | {"bundle": self._bundle.path}
            job = Job("the bundle's run", jobs.run_bundle, arguments, initializer=block_torch)
            self._collect("bundle", job)

    def _run_lerobot(self, compared: int = 0) -> None:
        counts = {"timed": self._plan.timed["lerobot"], "compared": compared}
        if any(counts.values()):
            device = "cuda" if self._on_gpu else "cpu"
            settings = {"device": device, "precision": self._bundle.manifest.dtype}
            arguments = self._inputs | self._source | settings | counts
            self._collect("lerobot", Job("LeRobot's run", jobs.run_lerobot, arguments))

    def _run_profile(self) -> None:
        self._log("profile: starting a process")
        sources = {"bundle": self._bundle.path, "checkpoint": self._checkpoint}
        job = Job("the profile", run_profile, self._inputs | sources)
        self.report.profile = dict(job.run())["profile"]

    def _run_projection(self) -> None:
        shapes = self._source | {"text_tokens": self._bundle.manifest.max_task_tokens}
        job = Job("the projection", run_projection, shapes)
        self.report.projection = dict(job.run())["projection"]

    def _collect(self, side: str, job: Job) -> None:
        report = self.report
        self._log(f"{side}: starting a process")
        with machine.watch(machine.gpu_bytes if self._on_gpu else lambda: None, 0.1) as peak:
            for kind, value in job.run():
                if kind == "pass":  # the first result, so the peak covers only the timing
                    report.passes[side].append(value | {"gpu_gib": peak.gib})
                    self._log(
                        f"{side}: {value['median_ms']:.1f} ms a chunk, "
                        f"loaded in {value['load_seconds']:.0f} s"
                    )
                elif kind == "actions":
                    source, rows = value
                    report.actions.setdefault(source, []).append(rows)
                    if len(report.actions[source]) % 8 == 0:
                        self._log(f"{source}: {len(report.actions[source])} chunks for accuracy")
                elif kind == "reaction":
                    report.reaction = value
                    self._log(f"{side}: reacts in {value['median_ms']:.1f} ms")
                else:
                    report.routing = value
                self._save()

    def _save(self) -> None:
        if self._plan.json:
            self.report.write(self._plan.json)

    def _log(self, message: str) -> None:
        print(f"[{time.monotonic() - self._started:4.0f} s] {message}", file=sys.stderr)
