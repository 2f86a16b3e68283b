"""Names each kernel launch of a chunk, and counts its arithmetic and the bytes it must move."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from export_tools.backends.graph.record import record, tensors_of
from export_tools.backends.graph.workspace import in_place_stages
from export_tools.kernels.launch import ceil_div
from export_tools.kernels.linear import CACHED_BYTES
from export_tools.model.graph import Graph
from praxis_ros.bundle.launch_list import Address
from praxis_ros.bundle.manifest import Call
from praxis_ros.runtime import network

STAGES = {
    "encode_frames": "VAE",
    "encode_window": "Encoder, first step",
    "step_video": "Decoder",
    "encode_chunk": "Encoder, later steps",
    "step_actions": "Action expert",
}
STEPS = {  # by kernel
    "attention": "attention",
    "frame_attention": "attention",
    "rotary": "QK norm and RoPE",
    "convolution": "convolution",
    "norm": "norm",
    "expert_inputs": "norm",
    "route": "router",
    "place": "router",
    "pixels": "layout copies",
    "pool": "layout copies",
    "elementwise": "layout copies",
    "sum": "layout copies",
    "gate_add": "gate-add and norm",
    "fp8_pack": "packing activations",
    "nvfp4_pack": "packing activations",
    "mxfp8_pack": "packing activations",
    "narrow_scales": "packing activations",
}
OPERATORS = ("elementwise_kernel", "sum_kernel")  # ExecuTorch has kernels of its own for these
NVFP4_PRODUCTS = ("nvfp4_matmul", "block_scaled")
PRODUCTS = {  # by the last word of the weight's name
    "attention_in": "QKV",
    "attention_out": "output projection",
    "modulator": "modulation",
    "up": "dense feed-forward",
    "down": "dense feed-forward",
}


class Cost(NamedTuple):
    stage: str
    step: str
    kernel: str
    operations: int  # a multiply-add is two
    bytes: int  # each tensor once, except weights that are read again for each band of rows
    operands: str = "bfloat16"  # or "fp8" or "nvfp4"; float16 counts as bfloat16


def stage_of(program: str) -> str:
    return STAGES[program.partition(".")[0]]


def chunk_schedules(depth: int, in_groups: bool = False) -> list[str]:
    """A chunk's schedules with `depth` chunks of history, encoded as one clip or in groups."""
    groups = range(max(1, depth * network.LATENTS_PER_CHUNK))
    encode = [*map(network.group_schedule, groups)]
    encode = [network.clip_schedule(depth)] if depth and not in_groups else encode
    return [*encode, network.plan_schedule(depth), network.finish_schedule(depth)]


class Costs:
    def __init__(self, graph: Graph) -> None:
        self._graph, self._stages = graph, in_place_stages(graph)
        self._programs: dict[str, list[Cost]] = {}

    def of(self, schedules: Sequence[str]) -> list[Cost]:
        """The cost of each launch of these schedules, in launch order."""
        calls = [call for schedule in schedules for call in self._graph.schedules[schedule]]
        for call in calls:
            if call.program not in self._programs:
                self._programs[call.program] = list(self._count(call))
        return [cost for call in calls for cost in self._programs[call.program]]

    def _count(self, call: Call) -> Iterator[Cost]:
        target = replace(self._graph.target, variants=(), portable=False)
        recording = record(self._stages[call.program], target)
        names = dict(enumerate(call.inputs))
        capacity = filled = 0  # rows of the experts' buffers, which are sized for the worst case
        for launch, addresses in zip(recording.launches, recording.addresses, strict=True):
            kernel = launch.kernel.fn.__name__
            kind = kernel.removeprefix("hopper_").removesuffix("_kernel")
            given: dict[str, Any] = launch.arguments | dict(tensors_of(launch))
            if kind == "place":
                capacity = given["TILES"] * given["TILE_ROWS"]
                filled = given["TOKENS"] * (given["CHOSEN"] + (given["SHARED_TILES"] > 0))
            weight = names.get(addresses["factor_weight"].tensor, "") if "BAND" in given else ""
            mixture = weight.rpartition(".")[0] + ".router" in call.inputs
            in_fp8 = "factor_weight" in given and given["factor_weight"].dtype == torch.uint8
            yield Cost(
                stage_of(call.program),
                _step(kind, given, weight.rpartition(".")[2], mixture),
                kernel,
                2 * _multiply_adds(kind, given, filled),
                _bytes(kind, given, addresses, capacity, filled),
                "nvfp4" if kind in NVFP4_PRODUCTS else "fp8" if in_fp8 else "bfloat16",
            )


def chunk_costs(graph: Graph, depth: int, in_groups: bool = False) -> list[Cost]:
    return Costs(graph).of(chunk_schedules(depth, in_groups))


def _is_grouped(kind: str, given: Mapping[str, Any]) -> bool:
    """Whether the launch multiplies rows by their routed experts' matrices."""
    return kind in NVFP4_PRODUCTS or bool(given.get("GROUPED"))


def _step(kind: str, given: Mapping[str, Any], weight: str, mixture: bool) -> str:
    if _is_grouped(kind, given):
        gated = given.get("GATED") or given.get("GATE")
        return "expert up-projection and SwiGLU" if gated else "expert down-projection"
    if mixture and weight in ("up", "down"):
        return "shared expert"
    return STEPS.get(kind) or PRODUCTS.get(weight, "other projections")


def _bytes(
    kind: str, given: Mapping[str, Any], at: Mapping[str, Address], capacity: int, filled: int
) -> int:
    """Counts each address once, since an unused parameter points at another argument's tensor."""
    if kind == "rotary":  # reads only the columns that it writes
        return int(2 * given["out"].nbytes)
    parts = given.get("PARTS", 1)
    shares = {"factor_weight": 1 / parts}
    if kind == "gate_add":  # a part of the columns; with the norm, it reads back the others
        shares = dict.fromkeys(("residual", "shared_results", "out"), 1 / parts)
        shares["out"] = 2 - 1 / parts if given["NORM"] else 1 / parts
    elif "BAND" in given and not given.get("GROUPED"):
        bands = ceil_div(given["ROWS"], given["BAND"] * given["TILE_ROWS"])
        shares["factor_weight"] = bands if given["factor_weight"].nbytes > CACHED_BYTES else 1

    def size(name: str, tensor: Tensor) -> float:
        if tensor.shape[:1] == (capacity,):
            return tensor.nbytes * filled / capacity
        distinct = math.prod(
            n for n, step in zip(tensor.shape, tensor.stride(), strict=True) if step
        )
        return float(distinct * tensor.element_size() * shares.get(name, 1))

    names = {at[name]: name for name in sorted(at, key=shares.__contains__)}
    return round(sum(size(name, given[name]) for name in names.values()))


def _multiply_adds(kind: str, given: Mapping[str, Any], expert_rows: int) -> int:
    match kind:
        case "matmul" | "heads" | "experts" | "nvfp4_matmul" | "block_scaled":
            rows = expert_rows if _is_grouped(kind, given) else given["ROWS"]
            return int(rows * given["OUTPUTS"] * given["INPUTS"])
        case "route":
            return int(given["TOKENS"] * given["EXPERTS"] * given["WIDTH"])
        case "convolution":
            frames, missing = given["FRAMES"], 0 if given["PAST"] else given["MISSING"]
            taps = frames * given["TAPS_IN_TIME"] - sum(max(0, missing - f) for f in range(frames))
            pixels = given["HEIGHT"] * given["WIDTH"] // given["STRIDE"] ** 2
            return int(taps * given["TAPS"] ** 2 * pixels * given["INPUTS"] * given["OUTPUTS"])
        case "frame_attention":
            return int(2 * given["out"].numel() * given["PIXELS"])
        case "attention":
            length, lead, run = given["QUERIES"], given["LEAD"], given["RUN"]
            earlier = given["KEYS"] - length
            pairs = lead * (earlier + lead)
            pairs += sum(run * (earlier + stop) for stop in range(lead + run, length + 1, run))
            return int(2 * pairs * given["out"].numel() // length)
    return 0
