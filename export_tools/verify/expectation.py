"""What float32 LeRobot does on the synthetic episode, and how far from that a bundle may be."""

import gc
import math
import time
from collections.abc import Callable, Mapping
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
from export_tools.common.progress import log
from export_tools.quantization.quantize import is_routed, rounded
from export_tools.targets.target import Target, device_for
from export_tools.verify.cpu_products import CpuProducts
from export_tools.verify.episodes import open_episode
from export_tools.verify.reference import LeRobotPolicy, Precision
from export_tools.verify.rounding import DenseRounding, round_expert_rows
from export_tools.verify.stages import StageRun, run_stages
from export_tools.verify.streaming import StreamedWeights
from praxis_ros.bundle import manifest
from praxis_ros.bundle.manifest import PolicySettings
from praxis_ros.checks.self_test import against_lerobot, errors_by_value
from praxis_ros.errors import PraxisError
from praxis_ros.policy.playback import Rows, iterate_chunks
from praxis_ros.rigs import get_rig

# A float32 bundle is held to its largest error. Rounding gives about 1e-5; the rest allows for a
# router's near tie that falls the other way.
FLOAT32_TOLERANCE = 1e-3
# In bfloat16 many such ties fall the other way and the largest error says little, for LeRobot too.
# Such a bundle is held to its mean error, at this multiple of LeRobot's when it rounds the same
# weights and activations to the same formats.
ROUNDING_FACTOR = 2.0
# But at most this: over three times any format's mean error as published for trained weights
# (0.069 in bfloat16, and up to 1.16 times that). Beyond it the format does not suit the checkpoint.
MAX_TOLERANCE = 0.3
# Actions must be nearer to LeRobot's than to holding still, if rounding leaves that much to spare.
STILL_MARGIN = 0.8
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
    still: Rows | None  # the actions of holding still, if a bundle's must be further from those


def chunk_count(bundle: manifest.Manifest) -> int:
    """Each depth of history. A GPU's other way of encoding, or a limit on a mean, needs another."""
    return (
        bundle.policy.max_context_chunks + 1 + (bool(bundle.gpu) or bundle.precision != "float32")
    )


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

    def __init__(self, task: str, device: str, runs: Runs, chunks: int) -> None:
        self._task, self._device, self._runs, self._chunks = task, device, runs, chunks
        self._weights: tuple[Target | None, StreamedWeights] | None = None

    def play(self, checkpoint: Checkpoint, like: Target | None = None) -> list[Rows]:
        """In float32, or rounding its weights and activations as a bundle for that target does."""
        name = f"{_title(like)}, {checkpoint.settings.sampler}, {self._chunks} chunks"
        if name not in self._runs:
            chunks = self._where_it_fits(checkpoint, like, partial(self._run, _title(like)))
            self._runs[name] = [chunk.tolist() for chunk in chunks]
        return [np.array(chunk, np.float32) for chunk in self._runs[name]]

    def stages(
        self,
        checkpoint: Checkpoint,
        bundle: manifest.Manifest,
        like: Target | None = None,
        first: StageRun | None = None,
    ) -> StageRun:
        log(f"Running the stages of {_title(like)}.")
        return self._where_it_fits(checkpoint, like, lambda x, *_: run_stages(x, bundle, first))

    def release(self) -> None:
        self._weights = None

    def _where_it_fits[R](
        self,
        checkpoint: Checkpoint,
        like: Target | None,
        run: Callable[[LeRobotPolicy, PolicySettings, DenseRounding | None], R],
    ) -> R:
        precision: Precision = "bfloat16" if like and like.dtype != torch.float32 else "float32"
        while True:
            try:
                weights = self._weights_for(checkpoint, like).tensors()
                policy = LeRobotPolicy(
                    checkpoint, self._task, precision, self._device, weights=weights
                )
                dense = DenseRounding(policy, like) if like and like.dense else None
                with CpuProducts() if self._device == "cpu" else nullcontext():  # type: ignore[no-untyped-call]
                    return run(policy, checkpoint.settings, dense)
            except torch.OutOfMemoryError:
                if self._device == "cpu":
                    raise
                log("LeRobot does not fit this GPU, so the check goes on with the CPU.")
                self._device, self._weights = "cpu", None
                weights = policy = dense = None  # type: ignore[assignment]

    def _weights_for(self, source: Checkpoint, target: Target | None) -> StreamedWeights:
        key = target if target and (target.experts or target.dense) else None
        if self._weights and self._weights[0] != key:
            self._weights = None
        release_memory()
        if self._weights is None:
            spare = CPU_SPARE_BYTES
            if self._device == "cuda":
                spare = torch.cuda.mem_get_info()[0] - GPU_WORKING_BYTES
            self._weights = key, StreamedWeights(source, self._device, spare)
            if key:
                self._weights[1].rounding = partial(rounded, target=key)
                self._weights[1].row_rounding = partial(round_expert_rows, target=key)
        return self._weights[1]

    def _run(
        self,
        title: str,
        policy: LeRobotPolicy,
        settings: PolicySettings,
        dense: DenseRounding | None,
    ) -> list[Rows]:
        place = "CPU" if self._device == "cpu" else "GPU"
        log(f"Running {title} on the {place}.")
        started, count, played = time.monotonic(), self._chunks, []
        chunks = iterate_chunks(policy, open_episode(settings), count)
        bar = tqdm(chunks, f"Checking: {title}", count, unit="chunk", disable=None, leave=False)
        for name, block in policy.blocks():
            block.register_forward_pre_hook(lambda *_, name=name: bar.set_postfix_str(name))
        for chunk in bar:
            played.append(chunk)
            worst = f" {dense.require_small_losses()}" if dense else ""
        log(f"Ran {title} on the {place} in {time.monotonic() - started:.0f} s.{worst}")
        return played


def _title(like: Target | None) -> str:
    return f"{like.precision if like else 'float32'} LeRobot"


def expectation(
    lerobot: LeRobot,
    checkpoint: Checkpoint,
    target: Target,
    tolerance: float | None = None,
    published: Checkpoint | None = None,
) -> Expectation:
    """`published` is the checkpoint with its own sampler, if the export changes that."""
    chunks, rig = lerobot.play(checkpoint), get_rig(checkpoint.settings.rig)
    expected = np.concatenate(chunks)

    def errors(actions: Rows) -> np.ndarray:
        found = errors_by_value(rig, actions, expected)
        if not np.isfinite(found).all():
            raise PraxisError(
                "LeRobot's actions are not finite. Check that the checkpoint runs in LeRobot."
            )
        return found

    sampler_error = None
    if published is not None and published.settings != checkpoint.settings:
        sampler_error = float(errors(np.concatenate(lerobot.play(published))).mean())
    like_bundle = np.concatenate(lerobot.play(checkpoint, target))
    costs = errors(like_bundle)
    allowed = ROUNDING_FACTOR * costs + (FLOAT32_TOLERANCE if target.dtype == torch.float32 else 0)
    allowed *= MAX_TOLERANCE / max(allowed.mean(), MAX_TOLERANCE)

    mean = float(allowed.mean()) if tolerance is None else tolerance
    if target.precision == "float32":
        limits = np.full_like(allowed, mean)
    elif tolerance is None:
        limits = VALUE_FACTOR * np.maximum(allowed, mean)
    else:
        limits = np.full_like(allowed, GIVEN_VALUE_FACTOR * mean)
    reference = manifest.Reference(
        description="float32 LeRobot on synthetic frames",
        chunks=len(chunks),
        mean_tolerance=mean,
        tolerances=tuple(limits.tolist()),
        quantization_error=float(costs.mean()) if target.experts or target.dense else None,
        sampler_error=sampler_error,
    )

    episode, lengths = open_episode(checkpoint.settings), [len(chunk) for chunk in chunks]
    starts = np.cumsum([0, *lengths[:-1]])
    still = np.repeat([episode[start].state for start in starts], lengths, axis=0)
    decisive = costs.mean() < STILL_MARGIN * errors_by_value(rig, like_bundle, still).mean()
    judge = partial(against_lerobot, rig, expected=expected, reference=reference)
    judge = partial(judge, still=still if decisive else None)
    wrong = {"holds still": still, "moves in reverse": still - rig.difference(expected, still)}
    problems = [f"pass a bundle that {what}" for what, x in wrong.items() if not judge(x)]
    if tolerance is None and judge(like_bundle):
        problems.append("refuse a right bundle")
    if problems:
        problem = (
            f"the limits on the actions would {problems[0]}: {target.precision} changes them by "
            f"{costs.mean():.2g} of their range, and they move by {errors(still).mean():.2g}"
        )
        if tolerance is None:
            raise PraxisError(
                f"{problem}. Choose a wider format, or a first --task that moves the arm more. To "
                "rely on the check of each stage instead, give a --tolerance."
            )
        log(f"With this --tolerance, {problem}. Each stage is still checked.")
    return Expectation(chunks, reference, still if decisive else None)


def release_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()  # does nothing without a GPU
