"""What float32 LeRobot does on the synthetic episode, and how far from that a bundle may be."""

import gc
import math
import time
from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from functools import partial
from typing import NamedTuple

import numpy as np
import psutil
import torch
from lerobot.policies.praxis.praxis_core import layers
from tqdm import tqdm

from export_tools.checkpoint import Checkpoint
from export_tools.checkpoint.stored import Shape
from export_tools.common.options import Format
from export_tools.common.progress import log
from export_tools.quantization.quantize import is_routed, rounded
from export_tools.targets.target import Target, device_for
from export_tools.verify.cpu_products import CpuProducts
from export_tools.verify.episodes import open_episode
from export_tools.verify.reference import LeRobotPolicy, Precision
from export_tools.verify.streaming import StreamedWeights
from praxis_ros.bundle import manifest
from praxis_ros.bundle.manifest import PolicySettings
from praxis_ros.checks.self_test import errors_by_value
from praxis_ros.errors import PraxisError
from praxis_ros.policy.playback import Rows, iterate_chunks
from praxis_ros.rigs import get_rig

# A float32 bundle is held to its largest error. Rounding gives about 1e-5; the rest allows for a
# router's near tie that falls the other way.
FLOAT32_TOLERANCE = 1e-3
# In bfloat16 many such ties fall the other way and the largest error says little, for LeRobot too.
# That bundle is held to its mean error, at this multiple of bfloat16 LeRobot's own.
BFLOAT16_FACTOR = 2.0
# The cost of quantizing depends on the checkpoint, so it is measured: LeRobot runs again on the
# rounded weights. The bundle rounds as many activations, which makes 1.4 times that error, and it
# gets the same factor of two on top.
QUANTIZED_FACTOR = 3.0
# But no more than twice the format's whole mean error as published for trained weights (0.9 and
# 1.16 times 0.069). Beyond that the format is unsuitable for the checkpoint.
MAX_QUANTIZING_ALLOWANCE = {Format.FP8: 0.12, Format.NVFP4: 0.16, Format.MIXED: 0.16}
# A chunk's rows err together, so one value's mean rests on a few samples and needs a wider limit.
VALUE_FACTOR = 2.0
GIVEN_VALUE_FACTOR = 3.0  # with `--tolerance`, where no run tells which values err most

GPU_WORKING_BYTES = 16 << 30  # for all but the experts; what is free beyond it holds experts
CPU_SPARE_BYTES = 1 << 30  # the page cache holds the rest, if there is room
HOST_BYTES_PER_WEIGHT = 8  # outside the routed experts; it includes the activations

type Runs = dict[str, list[list[list[float]]]]  # the chunks of each finished run of LeRobot


class Expectation(NamedTuple):
    chunks: list[Rows]  # float32 LeRobot's
    reference: manifest.Reference


def chunk_count(settings: PolicySettings) -> int:
    return settings.max_context_chunks + 2  # each depth of history, then a moved window


def choose_device(target: Target, shapes: Mapping[str, Shape]) -> str:
    """Where LeRobot will run. Refuses a machine on which it cannot."""
    if device_for(target.gpu) == "cuda":
        try:  # one of its Triton kernels, which needs a C compiler and Python's headers
            layers._expert_swiglu(torch.ones(16, 64, dtype=torch.bfloat16, device="cuda")).cpu()
            return "cuda"
        except Exception as error:  # from PyTorch, Triton or the compiler
            reason = (str(error).strip() or type(error).__name__).splitlines()[0]
            log(f"LeRobot cannot use this GPU ({reason}), so the check will use the CPU.")
    held = sum(math.prod(shape) for name, shape in shapes.items() if not is_routed(name))
    needed, free = HOST_BYTES_PER_WEIGHT * held, psutil.virtual_memory().available
    if needed > free:
        raise PraxisError(
            f"the check against LeRobot needs {needed / 2**30:.0f} GiB of memory, and "
            f"{free / 2**30:.0f} GiB are free. Free some, or export with --no-check."
        )
    return "cpu"


class LeRobot:
    """Plays one task in several ways. What `runs` already holds is not played again."""

    def __init__(self, task: str, device: str, runs: Runs) -> None:
        self._task, self._device, self._runs = task, device, runs
        self._weights: tuple[str, StreamedWeights] | None = None

    def play(
        self, checkpoint: Checkpoint, precision: Precision, rounded_for: Target | None = None
    ) -> list[Rows]:
        sampler = checkpoint.settings.sampler
        rounding = f" on the weights of {rounded_for.precision}" if rounded_for else ""
        title = f"{precision} LeRobot{rounding}"
        name = f"{title}, {sampler}"
        while name not in self._runs:
            try:
                weights = self._weights_for(checkpoint, rounding, rounded_for)
                chunks = self._run(title, checkpoint, precision, weights)
                self._runs[name] = [chunk.tolist() for chunk in chunks]
            except torch.OutOfMemoryError:
                if self._device == "cpu":
                    raise
                log("LeRobot does not fit this GPU, so the check goes on with the CPU.")
                self._device, self._weights, weights = "cpu", None, None
        return [np.array(chunk, np.float32) for chunk in self._runs[name]]

    def _weights_for(self, source: Checkpoint, key: str, target: Target | None) -> StreamedWeights:
        if self._weights is None or self._weights[0] != key:
            self._weights = None
            release_memory()
            spare = CPU_SPARE_BYTES
            if self._device == "cuda":
                spare = torch.cuda.mem_get_info()[0] - GPU_WORKING_BYTES
            self._weights = key, StreamedWeights(source, self._device, spare)
            if target:
                self._weights[1].rounding = partial(rounded, target=target)
        return self._weights[1]

    def _run(
        self, title: str, checkpoint: Checkpoint, precision: Precision, weights: StreamedWeights
    ) -> list[Rows]:
        release_memory()
        place = "CPU" if self._device == "cpu" else "GPU"
        log(f"Running {title} on the {place}.")
        started, count = time.monotonic(), chunk_count(checkpoint.settings)
        policy = LeRobotPolicy(
            checkpoint, self._task, precision, self._device, weights=weights.tensors()
        )
        chunks = iterate_chunks(policy, open_episode(checkpoint.settings), count)
        bar = tqdm(chunks, f"Checking: {title}", count, unit="chunk", disable=None, leave=False)
        for name, block in policy.blocks():
            block.register_forward_pre_hook(lambda *_, name=name: bar.set_postfix_str(name))
        with CpuProducts() if self._device == "cpu" else nullcontext():  # type: ignore[no-untyped-call]
            played = list(bar)
        log(f"Ran {title} on the {place} in {time.monotonic() - started:.0f} s.")
        return played


def expectation(
    lerobot: LeRobot,
    checkpoint: Checkpoint,
    target: Target,
    tolerance: float | None = None,
    published: Checkpoint | None = None,
) -> Expectation:
    """`published` is the checkpoint with its own sampler, if the export changes that."""
    expected, rig = lerobot.play(checkpoint, "float32"), get_rig(checkpoint.settings.rig)

    def errors(chunks: Iterable[Rows]) -> np.ndarray:
        found = errors_by_value(rig, np.concatenate(list(chunks)), np.concatenate(expected))
        if not np.isfinite(found).all():
            raise PraxisError(
                "LeRobot's actions are not finite. Check that the checkpoint runs in LeRobot."
            )
        return found

    allowed = errors(expected) + FLOAT32_TOLERANCE
    sampler_error = quantization_error = None
    if published is not None and published.settings != checkpoint.settings:
        sampler_error = float(errors(lerobot.play(published, "float32")).mean())
    if tolerance is None and target.dtype != torch.float32:
        allowed = BFLOAT16_FACTOR * errors(lerobot.play(checkpoint, "bfloat16"))
    if narrowest := target.experts or target.dense:
        costs = errors(lerobot.play(checkpoint, "float32", target))
        quantization_error = float(costs.mean())
        most = MAX_QUANTIZING_ALLOWANCE[narrowest]
        allowed += costs * most / max(quantization_error, most / QUANTIZED_FACTOR)

    mean = float(allowed.mean()) if tolerance is None else tolerance
    if target.precision == "float32":
        limits = np.full_like(allowed, mean)
    elif tolerance is None:
        limits = VALUE_FACTOR * np.maximum(allowed, mean)
    else:
        limits = np.full_like(allowed, GIVEN_VALUE_FACTOR * mean)
    reference = manifest.Reference(
        description="float32 LeRobot on synthetic frames",
        chunks=len(expected),
        mean_tolerance=mean,
        tolerances=tuple(limits.tolist()),
        quantization_error=quantization_error,
        sampler_error=sampler_error,
    )
    return Expectation(expected, reference)


def release_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()  # does nothing without a GPU
