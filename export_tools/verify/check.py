"""Plays a bundle at export, and compares its actions with float32 LeRobot's."""

import math
from pathlib import Path

import numpy as np
from tqdm import tqdm

from export_tools.verify.comparison import compare
from export_tools.verify.expectation import Expectation, chunk_count, release_memory
from praxis_ros.bundle.manifest import Check, Manifest
from praxis_ros.checks.self_test import against_lerobot
from praxis_ros.errors import PraxisError
from praxis_ros.jobs import Job
from praxis_ros.policy.playback import Rows
from praxis_ros.rigs import get_rig
from praxis_ros.runtime.no_torch import block_torch


def play(folder: Path, manifest: Manifest) -> list[Rows]:
    """The bundle's chunks on the synthetic episode, from a process without PyTorch."""
    release_memory()
    count = chunk_count(manifest)
    function, arguments = (
        "export_tools.verify.bundle_job:play_bundle",
        {"folder": folder, "chunks": count},
    )
    job = Job("the process that runs the bundle", function, arguments, initializer=block_torch)
    return list(tqdm(job.run(), "Checking: the bundle", count, unit="chunk", disable=None))


def check_stages(folder: Path) -> None:
    """Raises if a stage of the bundle differs from LeRobot's, as its first load would."""
    release_memory()
    function, arguments = "export_tools.verify.bundle_job:check_stages", {"folder": folder}
    list(
        Job("the process that runs the stages", function, arguments, initializer=block_torch).run()
    )


def check_bundle(actions: list[Rows], manifest: Manifest, expectation: Expectation) -> Check:
    """The record for the manifest. Raises if `play`'s actions are off by over a tolerance."""
    (expected, reference, still), rig = expectation, manifest.policy.rig
    errors, tolerance = compare(rig, actions, expected), reference.mean_tolerance
    is_float32 = manifest.precision == "float32"
    kind, error = ("largest", errors.max) if is_float32 else ("mean", errors.mean)
    if math.isnan(error):
        raise PraxisError("the bundle's actions are not finite, although LeRobot's are.")
    rows = (np.concatenate(actions), np.concatenate(expected))
    problem = against_lerobot(get_rig(rig), *rows, reference, still)  # as each load will
    if error > tolerance:
        problem = (
            f"differ from float32 LeRobot's: the {kind} error is {error:.3g} of the action range, "
            f"over the tolerance of {tolerance:.3g}"
        )
    cost = reference.quantization_error
    if problem:
        cause = "" if cost is None else f"Its number formats cost {cost:.3g}. "
        raise PraxisError(
            f"the bundle's actions {problem}. {cause}If that error is acceptable on your robot, "
            "allow it with --tolerance."
        )
    return Check(
        reference=f"{reference.description}; the tolerance limits the {kind} error",
        chunks=len(actions),
        max_error=errors.max,
        mean_error=errors.mean,
        tolerance=tolerance,
        quantization_error=cost,
    )
