"""Projects a chunk's time on boards that we cannot measure, from counted arithmetic and bytes."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from export_tools.bench.profile_costs import Cost, Costs


class Board(NamedTuple):
    """A board's published, measured rates."""

    tflop_per_s: Mapping[str, float]  # by the format of a product's factors
    gigabytes_per_s: float
    sources: str


BOARDS = {
    "Jetson Thor": Board(
        {"bfloat16": 110, "fp8": 240, "nvfp4": 400},
        225,
        "zzc0721/torch-performance-test-data issue 151, mlc-ai/TIRx-kernels PR 160, FlashRT "
        "and its issue 153, ApxInf PR 78; NVFP4 rests on one report",
    ),
    "DGX Spark": Board(
        {"bfloat16": 85, "fp8": 200, "nvfp4": 200},
        232,
        "public reports, with 152 to 246 in FP8; NVFP4 has none and is given FP8's rate",
    ),
}
FORMATS = {  # `--quantize` and `--dense`
    "bfloat16": (None, None),
    "fp8": ("fp8", None),
    "nvfp4": ("nvfp4", None),
    "fp8+dense-fp8": ("fp8", "fp8"),
    "mixed+dense-fp8": ("mixed", "fp8"),
    "nvfp4+dense-fp8": ("nvfp4", "fp8"),
}
EFFICIENCY = 0.7  # floor time over measured time, for an H100 with Triton kernels


def floor_ms(costs: Iterable["Cost"], board: Board) -> float:
    """A lower bound: each launch takes the longer of its arithmetic's and its memory's time."""
    return 1000 * sum(
        max(
            cost.operations / 1e12 / board.tflop_per_s[cost.operands],
            cost.bytes / 1e9 / board.gigabytes_per_s,
        )
        for cost in costs
    )


def reaction_ms(ahead_ms: float, finish_ms: float, rate_hz: float) -> float:
    """The last frames' encoding and the plan start one tick before the last observation."""
    return max(0.0, ahead_ms - 1000 / rate_hz) + finish_ms


def _figures(costs: "Costs", depth: int, rate_hz: float) -> dict[str, Any]:
    from export_tools.bench.profile_costs import chunk_schedules

    chunk, in_groups = costs.of(chunk_schedules(depth)), chunk_schedules(depth, in_groups=True)
    ahead, finish = costs.of(in_groups[-3:-1]), costs.of(in_groups[-1:])
    if not depth:  # a cold start waits for the newest frame
        ahead, finish = [], chunk
    return {
        "tflop": sum(cost.operations for cost in chunk) / 1e12,
        "gigabytes": sum(cost.bytes for cost in chunk) / 1e9,
        "gigabytes_in_groups": sum(cost.bytes for cost in costs.of(in_groups)) / 1e9,
        "floor_ms": {name: floor_ms(chunk, board) for name, board in BOARDS.items()},
        "reaction_ms": {
            name: reaction_ms(floor_ms(ahead, board), floor_ms(finish, board), rate_hz)
            for name, board in BOARDS.items()
        },
    }


def run_projection(checkpoint: str, text_tokens: int, options: Sequence[str] = ()) -> Iterator[Any]:
    """Runs in a child process. It uses only shapes, and needs no GPU."""
    from export_tools.bench.profile_costs import Costs
    from export_tools.checkpoint import Checkpoint
    from export_tools.model.schedules import trace
    from export_tools.targets.target import Target
    from praxis_ros.bundle.chips import TARGETS

    source = Checkpoint.as_exported(checkpoint, options)
    settings, formats = source.settings, {}
    for name, (quantize, dense) in FORMATS.items():
        target = Target.of(TARGETS["thor"], quantize).with_dense(dense)  # Spark's are similar
        guided, unguided = (
            _figures(
                Costs(trace(sampled, target, text_tokens)),
                settings.max_context_chunks,
                settings.rate_hz,
            )
            for sampled in (source, source.with_sampler(None, 1.0))
        )
        formats[name] = guided | {"no_video_guidance": unguided}
    boards = {name: board._asdict() for name, board in BOARDS.items()}
    yield "projection", {"formats": formats, "efficiency": EFFICIENCY, "boards": boards}


def table(projection: Mapping[str, Any]) -> list[str]:
    def line(label: str, row: Mapping[str, Any]) -> str:
        times = (f"{row['floor_ms'][b]:12.0f}{row['reaction_ms'][b]:10.0f}" for b in BOARDS)
        return f"{label:26}{row['tflop']:8.1f}{row['gigabytes']:8.1f}" + "".join(times)

    lines = [
        f"{'PROJECTION, not measured':42}" + "".join(f"{name + ' (ms)':>22}" for name in BOARDS),
        f"{'':26}{'TFLOP':>8}{'GB':>8}" + f"{'floor':>12}{'reaction':>10}" * len(BOARDS),
    ]
    for name, row in projection["formats"].items():
        lines += [line(name, row), line("  without video guidance", row["no_video_guidance"])]
    lines += [
        "A floor takes each launch at the rates that others measured on the board. Real kernels "
        f"are slower: an H100 reached about {projection['efficiency']:.0%} of its floor's speed.",
    ]
    for name, (rates, bandwidth, sources) in BOARDS.items():
        products = ", ".join(f"{rate} in {kind}" for kind, rate in rates.items())
        lines.append(f"{name}: TFLOP/s {products}; {bandwidth} GB/s ({sources}).")
    return lines
