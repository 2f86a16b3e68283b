"""Checks the tools, the disk space and the robot's GPU memory, before any weight is downloaded."""

import math
import shutil
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from export_tools.backends.cpu import require_executorch
from export_tools.backends.protocol import open_backend
from export_tools.checkpoint import hub
from export_tools.checkpoint.reader import CheckpointSummary
from export_tools.checkpoint.stored import Shape
from export_tools.common.cache import cache_folder
from export_tools.common.options import Format
from export_tools.quantization.quantize import BYTES_PER_WEIGHT, format_of
from export_tools.targets.target import Target
from praxis_ros.errors import PraxisError

WORKING_GIB = 1.5  # of GPU memory beside the weights: the workspace and CUDA's own


def require_tools(target: Target, free_text: bool = False) -> None:
    """Refuses a target that this machine cannot compile for."""
    programs = cache_folder() / "programs"
    try:
        programs.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise PraxisError(
            f"cannot write to {programs}: {error.strerror}. Name another folder in $PRAXIS_CACHE."
        ) from error
    if free_text:
        require_executorch()
    open_backend(target).require_tools()


def weight_bytes(shapes: Mapping[str, Shape], target: Target) -> float:
    """The approximate size of a bundle of these tensors, on disk and in GPU memory."""

    def bytes_per_weight(name: str) -> float:
        stored = format_of(name, target)
        return BYTES_PER_WEIGHT[stored] if stored else target.dtype.itemsize

    return sum(math.prod(shape) * bytes_per_weight(name) for name, shape in shapes.items())


def require_gpu_memory(shapes: Mapping[str, Shape], target: Target) -> None:
    def gib(candidate: Target) -> float:
        return weight_bytes(shapes, candidate) / 2**30 + WORKING_GIB

    if target.chip is None or gib(target) <= target.chip.memory_gib:
        return
    fitting = []
    for name in Format:
        with suppress(PraxisError):  # a format that the chip cannot run
            needed = gib(replace(target, experts=Target.of(target.chip, name).experts))
            if needed <= target.chip.memory_gib:
                fitting.append(f"--quantize {name} ({needed:.0f} GiB)")
    raise PraxisError(
        f"in {target.precision} this policy needs {gib(target):.0f} GiB of GPU memory, and "
        f"{target.chip.name} has {target.chip.memory_gib:.0f}. "
        + (f"Use {' or '.join(fitting)}." if fitting else "No format fits: choose another GPU.")
    )


def require_disk_space(
    summary: CheckpointSummary, target: Target, output: Path, freed: int
) -> None:
    """The download and the bundle may share a disk. `freed` bytes beside `output` count as free."""
    downloads = hub.download_folder()
    downloads = next(folder for folder in (downloads, *downloads.parents) if folder.exists())
    uses = [(output, f"the {target.backend.name} bundle", weight_bytes(summary.shapes, target))]
    if summary.download_bytes:
        uses.append((downloads, "the download", summary.download_bytes))
    needed: Counter[int] = Counter({output.stat().st_dev: -freed})
    for folder, _, size in uses:
        needed[folder.stat().st_dev] += int(size)
    for folder, _, _ in uses:
        disk, free = folder.stat().st_dev, shutil.disk_usage(folder).free
        if needed[disk] > free:
            here = [use for use in uses if use[0].stat().st_dev == disk]
            sizes = " and ".join(f"{what} takes about {n / 1e9:.1f} GB" for _, what, n in here)
            places = {output: "choose another output", downloads: "move downloads with $HF_HOME"}
            fixes = ", or ".join(places[place] for place, _, _ in here)
            raise PraxisError(
                f"{sizes}, and {folder} has {free / 1e9:.1f} GB free. Free some space, or {fixes}."
            )
