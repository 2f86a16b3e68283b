"""`praxis bench`: measure speed and accuracy beside LeRobot."""

import argparse
import json
import os
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import get_args

from export_tools.bench import projection
from export_tools.bench.run import Benchmark, BenchmarkPlan, export_synthetic
from export_tools.common.options import DEFAULT_TASK_TOKENS, Format, whole_number
from export_tools.verify.episodes import find_recordings
from praxis_ros.bundle.folder import Bundle
from praxis_ros.bundle.manifest import Backend, Runtime
from praxis_ros.errors import PraxisError
from praxis_ros.rigs import RIGS

EXAMPLE = """
praxis bench --bundle bundle --checkpoint checkpoint --short --json results.json
praxis bench --bundle bundle --only timing reaction    # needs no checkpoint
praxis bench --synthetic full --short                  # random weights of the published shapes
"""
PARTS = {
    "timing": "the bundle's time per chunk, memory and load time",
    "baseline": "the same for LeRobot",
    "reaction": "the time from the last observation to the actions, at the robot's rate",
    "accuracy": "errors against float32 LeRobot",
    "profile": "GPU time of each step, for a cuda bundle",
    "projection": "calculated times on a Jetson Thor and a DGX Spark; needs no GPU",
}
# option -> (help, default, default with --short)
COUNTS = {
    "rounds": ("Timed passes of the bundle, and of LeRobot", 3, 1),
    "chunks": ("Chunks to time in each pass", 30, 10),
    "reaction_chunks": ("Chunks to play in real time, to measure the reaction time", 10, 4),
    "accuracy_chunks": ("Chunks to compare with float32 LeRobot", 32, 4),
}
EXPORT_OPTIONS = ("backend", "runtime", "quantize", "dense", "outliers")
SYNTHETIC_TASK = "Move the banana to the right"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        "Measure a bundle's speed and accuracy beside LeRobot, and print a table.\n"
        "The exit status is 1 if working ahead between ticks changes any action."
    )
    add = parser.add_mutually_exclusive_group(required=True).add_argument
    add("--bundle", metavar="DIR", help="The folder of the bundle to measure.")
    add("--synthetic", choices=["full", "tiny"], help="Export random weights, and measure those.")
    add = parser.add_argument
    add(
        "--checkpoint",
        help="The checkpoint that --bundle was exported from. The baseline, profile and projection "
        "need it, and so does the accuracy without --reuse.",
    )
    add("--task", metavar="TEXT", help="The task to run (default: the bundle's first).")
    add(
        "--data",
        type=Path,
        metavar="DIR",
        help="Play recorded episodes instead of synthetic frames. Each folder under DIR with .mp4 "
        "files is an episode, with one video per camera and optionally DROID's JSON of states.",
    )
    add(
        "--json",
        type=Path,
        metavar="FILE",
        help="Save the report in this new file, which is rewritten after every result.",
    )
    parts = ", ".join(f"{name} ({meaning})" for name, meaning in PARTS.items())
    add(
        "--only",
        nargs="+",
        choices=list(PARTS),
        default=list(PARTS),
        metavar="PART",
        help=f"The parts to run (default: all): {parts}.",
    )
    add("--short", action="store_true", help="Use fewer passes and chunks, to end in minutes.")
    for name, (summary, full, short) in COUNTS.items():
        sentence = f"{summary} (default: {full}, or {short} with --short)."
        add(f"--{name.replace('_', '-')}", type=whole_number(1, 1000), metavar="N", help=sentence)
    add(
        "--reuse",
        type=Path,
        metavar="FILE",
        help="Take LeRobot's actions from an earlier --json of the same checkpoint, task and data. "
        "The two bundles may be quantized differently.",
    )
    add = parser.add_argument_group("with --synthetic").add_argument
    add("--rig", choices=list(RIGS), help="The synthetic policy's robot (default: droid).")
    add("--backend", choices=get_args(Backend), help="The backend (default: cuda on a GPU).")
    add("--runtime", choices=get_args(Runtime), help="What runs a cuda bundle (default: graph).")
    add("--quantize", choices=list(map(str, Format)), help="Quantize the routed experts' weights.")
    add("--dense", choices=["fp8"], help="Compute the other large layers in 8 bits.")
    add("--outliers", action="store_true", help="Add the large activations of trained networks.")
    add(
        "--keep",
        type=Path,
        metavar="DIR",
        help="Keep the checkpoint and the bundle in DIR (default: a temporary folder in $TMPDIR). "
        "A full-size bundle takes up to 55 GB.",
    )


def run(arguments: argparse.Namespace) -> int:
    plan = _plan(arguments)
    _validate(arguments, plan)
    with ExitStack() as cleanup:
        if arguments.synthetic:
            folder = arguments.keep or Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
            task, rig = plan.task or SYNTHETIC_TASK, arguments.rig or "droid"
            size = arguments.synthetic
            if set(arguments.only) == {"projection"}:
                return _project(folder / "checkpoint", rig, size, plan)
            options = {key: getattr(arguments, key) for key in EXPORT_OPTIONS}
            export = export_synthetic(folder=folder, size=size, rig=rig, task=task, **options)
            benchmark = Benchmark(Bundle.open(folder / "bundle"), str(folder / "checkpoint"), plan)
            benchmark.report.export = export
        else:
            bundle = Bundle.open(arguments.bundle)
            benchmark = Benchmark(bundle, arguments.checkpoint, plan)
            if _needs_lerobot(plan):
                _require_same_policy(bundle, arguments.checkpoint)
        try:
            benchmark.run()
        finally:
            print(benchmark.report.table())
    reaction = benchmark.report.reaction
    return 1 if reaction and not reaction["same_actions"] else 0


def _project(folder: Path, rig: str, size: str, plan: BenchmarkPlan) -> int:
    """The projection reads only shapes, so nothing is exported."""
    from export_tools.synthetic.writer import synthesize  # imports torch, which is slow

    result = dict(
        projection.run_projection(str(synthesize(folder, rig, size)), DEFAULT_TASK_TOKENS)
    )
    print("\n".join(projection.table(result["projection"])))
    if plan.json:
        plan.json.write_text(json.dumps(result))
    return 0


def _plan(arguments: argparse.Namespace) -> BenchmarkPlan:
    def count(name: str, part: str | None = None) -> int:
        _, full, short = COUNTS[name]
        default = short if arguments.short else full
        return (getattr(arguments, name) or default) if part in (None, *arguments.only) else 0

    return BenchmarkPlan(
        rounds=count("rounds"),
        timed={"bundle": count("chunks", "timing"), "lerobot": count("chunks", "baseline")},
        reactions=count("reaction_chunks", "reaction"),
        compared=count("accuracy_chunks", "accuracy"),
        profiled="profile" in arguments.only,
        projected="projection" in arguments.only,
        task=arguments.task,
        data=arguments.data,
        reuse=arguments.reuse,
        json=arguments.json,
    )


def _needs_lerobot(plan: BenchmarkPlan) -> bool:
    return bool(
        plan.timed["lerobot"]
        or plan.profiled
        or plan.projected
        or (plan.compared and not plan.reuse)
    )


def _validate(arguments: argparse.Namespace, plan: BenchmarkPlan) -> None:
    """Checks the arguments before an export, which takes minutes."""
    if arguments.synthetic and arguments.checkpoint:
        raise PraxisError("--synthetic makes its own checkpoint. Leave out --checkpoint.")
    for option in ("rig", *EXPORT_OPTIONS, "keep"):
        if arguments.bundle and getattr(arguments, option):
            raise PraxisError(f"--{option} can only go with --synthetic. Leave it out.")
    if arguments.bundle and not arguments.checkpoint and _needs_lerobot(plan):
        raise PraxisError(
            "LeRobot's side, the profile and the projection need --checkpoint. To measure the "
            "bundle alone, add --only timing reaction."
        )
    if plan.json and os.path.lexists(plan.json):
        raise PraxisError(f"{plan.json} already exists. Choose another --json, or remove it.")
    if plan.json and not plan.json.parent.is_dir():
        raise PraxisError(f"the folder {plan.json.parent} does not exist. Create it first.")
    if plan.reuse and not plan.reuse.is_file():
        raise PraxisError(f"{plan.reuse} does not exist. Give an earlier --json to --reuse.")
    if plan.data:
        find_recordings(plan.data)


def _require_same_policy(bundle: Bundle, reference: str) -> None:
    from export_tools.checkpoint import Checkpoint

    manifest = bundle.manifest
    checkpoint = Checkpoint.as_exported(reference, manifest.origin.options or ())
    if (checkpoint.settings, checkpoint.origin.synthetic) != (
        manifest.policy,
        manifest.origin.synthetic,
    ):
        raise PraxisError(
            f"{bundle.path} was not exported from {reference}: their settings differ. "
            f"Give the checkpoint {manifest.origin.checkpoint}."
        )
