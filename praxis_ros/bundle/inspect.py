"""`praxis inspect`: verify every digest of a bundle and describe it."""

import argparse
import json
from typing import Any

from msgspec import to_builtins

from praxis_ros.bundle.folder import Bundle
from praxis_ros.bundle.tuning import tuning_name

EXAMPLE = "praxis inspect bundle --json"


def add_bundle_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "bundle", metavar="BUNDLE", help="the bundle: a folder that `praxis export` wrote"
    )


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_bundle_argument(parser)
    parser.add_argument("--json", action="store_true", help="print the description as JSON")


def run(arguments: argparse.Namespace) -> int:
    bundle = Bundle.open(arguments.bundle, verify_all=True)
    print(json.dumps(summarize(bundle), indent=2) if arguments.json else describe(bundle))
    return 0


def summarize(bundle: Bundle) -> dict[str, Any]:
    manifest = bundle.manifest
    return {
        "path": str(bundle.path),
        "digest": bundle.digest,
        "format_version": manifest.format_version,
        "rig": manifest.policy.rig,
        "backend": manifest.backend,
        "runtimes": sorted({program.runtime for program in manifest.programs.values()}),
        "workspace_bytes": manifest.workspace.size if manifest.workspace else None,
        "precision": manifest.precision,
        "gpu": to_builtins(manifest.gpu),
        "tensorrt": to_builtins(manifest.tensorrt),
        "origin": to_builtins(manifest.origin),
        "check": to_builtins(manifest.check),
        "reference": to_builtins(manifest.reference or None),
        "self_test": to_builtins(manifest.self_test),
        "kernel_checks": bool(manifest.kernel_checks_file),
        "tuning": dict(bundle.tuning),
        "tasks": [task.text for task in manifest.tasks],
        "free_text": bool(manifest.free_text),
        "max_task_tokens": manifest.max_task_tokens,
        "policy": to_builtins(manifest.policy),
        "programs": list(manifest.programs),
        "schedule_calls": {name: len(calls) for name, calls in manifest.schedules.items()},
        "files": to_builtins(manifest.files),
        "bytes": sum(file.size for file in manifest.files.values()),
        "notices": bundle.notices(),
        "made_by": to_builtins(manifest.made_by or None),
    }


def describe(bundle: Bundle) -> str:
    manifest, policy = bundle.manifest, bundle.manifest.policy
    backend = f"{manifest.backend}, {manifest.precision}"
    if gpu := manifest.gpu:
        backend += f", for {gpu.name} (compute capability {gpu.compute_capability / 10})"
    if manifest.compiler:
        backend += f", by {manifest.compiler}"
    if manifest.assembler:
        backend += f", assembled by CUDA {manifest.assembler}"
    programs = f"{len(manifest.programs)}, in {len(manifest.schedules)} schedules"
    if workspace := manifest.workspace:
        programs += f", run as CUDA graphs in a workspace of {workspace.size / 2**20:.0f} MiB"
    if manifest.kernel_checks_file:
        programs += f"; with kernel checks; tuning here: {tuning_name(bundle.tuning)}"
    check = "never compared with LeRobot"
    if manifest.reference:
        check = f"made by each load, against {manifest.reference.description}"
    if result := manifest.check:
        check = (
            f"largest error {result.max_error:.2g} of the action range (mean "
            f"{result.mean_error:.2g}, tolerance {result.tolerance:g}) over {result.chunks} "
            f"chunks, against {result.reference}"
        )
    self_test = "none"
    if test := manifest.self_test:
        self_test = f"each load plays {test.chunks} chunks"
        if test.reference:
            source = "PyTorch's actions" if test.reference == "pytorch" else "its actions at export"
            self_test += f"; within {test.tolerance:.2g} (mean) of {source}"
        if reference := manifest.reference:
            self_test += f"; within {reference.mean_tolerance:.2g} (mean) of LeRobot's actions"
        if manifest.stage_checks:
            self_test += f"; {len(manifest.stage_checks.stages)} stages can be checked alone"
    made_by = "not recorded: exported before praxis_ros 0.2.0"
    if maker := manifest.made_by:
        hardware = " and ".join(filter(None, (maker.processor, maker.gpu)))
        made_by = f"praxis_ros {maker.version}, on {hardware}"
    kind = "synthetic" if manifest.origin.synthetic else "real"
    sampler, size = policy.sampler, sum(file.size for file in manifest.files.values())
    amount = f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"
    rows = {
        "bundle": f"{bundle.path} (format version {manifest.format_version})",
        "digest": bundle.digest,
        "made by": made_by,
        "rig": f"{policy.rig} at {policy.rate_hz:g} Hz",
        "views": f"{', '.join(policy.views)}; {policy.tile_width}x{policy.tile_height} each",
        "backend": backend,
        "weights": f"{kind}, from {manifest.origin.checkpoint}",
        "sampler": (
            f"{sampler.steps} steps, time shift {sampler.time_shift:g}, action guidance "
            f"{sampler.action_guidance:g}, video guidance {sampler.video_guidance:g}"
        ),
        "check": check,
        "self-test": self_test,
        "tasks": f"\n{'':10}".join(repr(task.text) for task in manifest.tasks)
        + f"\n{'':10}and free text" * bool(manifest.free_text),
        "programs": programs,
        "files": f"{len(manifest.files)}, {amount}; every size and digest matches",
    }
    return "\n".join([*(f"{label:10}{text}" for label, text in rows.items()), *bundle.notices()])
