"""Each step's GPU time in a chunk, and its lower limit from arithmetic and memory traffic."""

import logging
import time
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from difflib import SequenceMatcher
from pathlib import Path
from statistics import mean
from typing import TYPE_CHECKING, Any, NamedTuple
from unittest import mock

from export_tools.common.options import Format
from export_tools.verify.episodes import open_episode
from praxis_ros.errors import PraxisError
from praxis_ros.policy.playback import time_chunks

if TYPE_CHECKING:
    from export_tools.bench.profile_costs import Cost

WARM_UP_CHUNKS = 5
CHUNKS = 5
TICKS_PER_CHUNK = 24
HOST = "Host"
COPIES = "layout copies"
GAPS = "launch gaps"
UPLOADS = ("Memcpy HtoD", "resize")  # of frames, on streams of their own
LONGEST_GAP_MS = 0.05  # a longer gap is the GPU waiting for the host


class Row(NamedTuple):
    stage: str
    step: str
    ms: float
    limit_ms: float  # per launch, the longer of its arithmetic's and its memory traffic's time
    tflop: float
    gigabytes: float


def run_profile(bundle: Path, checkpoint: str, task: str, data: Path | None) -> Iterator[Any]:
    """Runs in a child process. ExecuTorch loads before PyTorch, so it runs as on a robot."""
    from praxis_ros import Policy
    from praxis_ros.runtime.opening import loader_for

    logging.getLogger("praxis_ros").setLevel(logging.ERROR)
    policy = Policy.load(bundle, task)
    episode = open_episode(policy.settings, data)

    # PyTorch and its tracer slow the host, so chunks and ExecuTorch's calls are timed before that.
    calls: list[tuple[str, float]] = []
    runner: Any = getattr(loader_for(policy.bundle), "runner", None)  # a graph bundle has none
    plain_call = runner and runner.call

    def timed_call(self: Any, program: str, inputs: Sequence[Any]) -> Any:
        started = time.perf_counter()
        results = plain_call(self, program, inputs)
        calls.append((program, 1000 * (time.perf_counter() - started)))
        return results

    def play(chunk: int) -> float:
        ticks = [episode[chunk * TICKS_PER_CHUNK + tick] for tick in range(TICKS_PER_CHUNK)]
        started = time.perf_counter()
        for tick in ticks:
            policy.observe(*tick)
        policy.predict()
        return 1000 * (time.perf_counter() - started)

    time_chunks(policy, episode, WARM_UP_CHUNKS, 0)
    with mock.patch.object(runner, "call", timed_call) if runner else nullcontext():
        chunk_ms = mean(map(play, range(CHUNKS)))

    import torch

    from export_tools.bench.profile_costs import OPERATORS, chunk_costs, stage_of
    from export_tools.bench.profile_probes import card_rates, fusion_savings
    from export_tools.checkpoint import Checkpoint
    from export_tools.kernels.by_pointer import SUFFIX
    from export_tools.model.schedules import trace
    from export_tools.targets.backends import backend_of
    from export_tools.targets.target import Target, local_chip

    kernels = []
    for chunk in range(CHUNKS):
        tracer: Any = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA])
        with tracer:
            play(chunk)
        events = [event for event in tracer.events() if event.device_type.name == "CUDA"]
        spans = [(e.time_range.start / 1000, e.time_range.end / 1000, e.name) for e in events]
        timeline = with_gaps([span for span in spans if not span[2].startswith(UPLOADS)])
        kernels += [
            (n, ms) for n, ms in timeline if n != GAPS or (not calls and ms < LONGEST_GAP_MS)
        ]

    manifest = policy.bundle.manifest
    target = Target.of(local_chip(), manifest.quantize).with_dense(manifest.dense)
    target = replace(target, backend=backend_of(manifest))
    source = Checkpoint.as_exported(checkpoint, manifest.origin.options or ())
    graph = trace(source, target, manifest.max_task_tokens)
    in_graph = target.backend.launch_lists
    costs = chunk_costs(graph, manifest.policy.max_context_chunks, in_groups=in_graph)
    costs = [cost for cost in costs if in_graph or cost.kernel not in OPERATORS]
    rates = card_rates(with_fp8=any(cost.operands == Format.FP8 for cost in costs))
    kernels = [(name.removesuffix(SUFFIX), ms) for name, ms in kernels]
    stages = [(stage_of(program), ms) for program, ms in calls]
    rows = attribute(costs * CHUNKS, kernels, stages, rates, CHUNKS)
    host_ms = chunk_ms - sum(row.ms for row in rows)
    rows.append(Row(HOST, "what the GPU waits for", host_ms, 0, 0, 0))
    result: dict[str, Any] = rates | {"rows": [row._asdict() for row in rows], "fusions": {}}
    if decoder := graph.stages.get("step_video.0"):
        result["fusions"] = fusion_savings(target, decoder.arguments[0])
    yield "profile", result


def with_gaps(spans: Sequence[tuple[float, float, str]]) -> Iterator[tuple[str, float]]:
    """From each kernel's start, end and name: the kernels in order, and the idle time between."""
    busy_until = min(spans)[0]
    for start, end, name in sorted(spans):
        yield GAPS, max(0.0, start - busy_until)
        yield name, max(0.0, end - max(start, busy_until))
        busy_until = max(busy_until, end)


def attribute(
    costs: Sequence["Cost"],
    kernels: Sequence[tuple[str, float]],
    calls: Sequence[tuple[str, float]],
    rates: Mapping[str, float],
    chunks: int,
) -> list[Row]:
    """One chunk's rows, from several chunks' kernels (name, ms) and calls (stage, ms).

    Kernels without a cost are copies and casts. With ExecuTorch, a gap is a call's time minus its
    kernels' time. A CUDA graph has no calls, so its gaps are entries of `kernels`.
    """
    ours = {cost.kernel for cost in costs}
    launched = [name for name, _ in kernels if name in ours]
    sums: dict[tuple[str, str], list[float]] = defaultdict(lambda: [0.0] * 4)

    def add(stage: str, step: str, *values: float) -> None:
        for index, value in enumerate(values):
            sums[stage, step][index] += value / chunks

    expected, stage = iter(_in_launched_order(costs, launched)), costs[0].stage
    for name, ms in kernels:
        if name in ours:
            stage, step, _, operations, size, operands = next(expected)
            tflop, gigabytes = operations / 1e12, size / 1e9
            rate = rates["fp8_tflop_per_s" if operands == Format.FP8 else "tflop_per_s"]
            limit = 1000 * max(tflop / rate, gigabytes / rates["gigabytes_per_s"])
            add(stage, step, ms, limit, tflop, gigabytes)
        else:
            add(stage, GAPS if name == GAPS else COPIES, ms)
        if calls:
            add(stage, GAPS, -ms)
    for stage, ms in calls:
        add(stage, GAPS, ms)
    stages = list(dict.fromkeys(cost.stage for cost in costs))
    rows = [Row(*key, *values) for key, values in sums.items()]
    return sorted(rows, key=lambda row: (stages.index(row.stage), -row.ms))


def _in_launched_order(costs: Sequence["Cost"], launched: Sequence[str]) -> list["Cost"]:
    """Reorders `costs`, as Inductor postpones a few launches. Those are matched by kernel name."""
    expected = [cost.kernel for cost in costs]
    if sorted(expected) != sorted(launched):
        raise PraxisError(
            "the bundle launches other kernels than this version of praxis_ros would. "
            "Export it again to profile it."
        )
    runs = SequenceMatcher(None, expected, launched, autojunk=False).get_matching_blocks()
    unmoved = {run.b + step: run.a + step for run in runs for step in range(run.size)}
    moved: dict[str, deque[Cost]] = defaultdict(deque)
    for index in sorted(set(range(len(costs))) - set(unmoved.values())):
        moved[expected[index]].append(costs[index])
    return [
        costs[unmoved[place]] if place in unmoved else moved[name].popleft()
        for place, name in enumerate(launched)
    ]


def table(profile: Mapping[str, Any]) -> list[str]:
    rows = [Row(**row) for row in profile["rows"]]
    lines = [f"{'':36}{'ms':>8}{'limit':>8}{'TFLOP':>8}{'GB':>8}"]

    def line(label: str, parts: Sequence[Row]) -> str:
        columns = zip(*(row[2:] for row in parts), strict=True)
        return f"{label:36}" + "".join(f"{sum(column):8.2f}" for column in columns)

    for stage in dict.fromkeys(row.stage for row in rows):
        steps = [row for row in rows if row.stage == stage]
        lines += [line(stage, steps), *(line(f"  {row.step}", [row]) for row in steps)]
    lines += [
        line("Chunk", rows),
        f"Limits at this card's {profile['tflop_per_s']:.0f} TFLOP/s and "
        f"{profile['gigabytes_per_s']:.0f} GB/s, measured in the same process.",
    ]
    if rate := profile.get("fp8_tflop_per_s"):
        lines.append(f"FP8 products are held against {rate:.0f} TFLOP/s, measured likewise.")
    lines += [
        f"Fused {name} takes {fusion['fused_ms']:.2f} ms a decoder block, and "
        f"{fusion['unfused_ms']:.2f} ms as PyTorch operations; "
        f"{'bit-identical' if fusion['bit_identical'] else 'THE RESULTS DIFFER'}."
        for name, fusion in profile["fusions"].items()
    ]
    return lines
