"""Times candidate tiles on this GPU at the full-size DROID shapes, for `targets/chips.py`.

    python benchmarks/tune_tiles.py [PREFIX ...]

Each line is a candidate, then the microseconds of each kernel that it launches. The candidates
are Triton's. On Hopper a last line, `default`, times the hand-written kernel that replaces them.
"""

import contextlib
import multiprocessing
import sys
from dataclasses import replace

import torch

from export_tools.kernels import launch
from export_tools.kernels.attention import Pattern, attention
from export_tools.kernels.convolution import convolve
from export_tools.kernels.experts import Experts, mix_experts
from export_tools.kernels.linear import linear
from export_tools.kernels.quantized_experts import QuantizedExperts
from export_tools.quantization.quantize import quantize_experts
from export_tools.targets.backends import EXECUTORCH_CUDA
from export_tools.targets.chips import Tile
from export_tools.targets.target import Target, local_chip

MATMULS = [
    Tile(128, 256, 64, 8, 4, 1),
    Tile(128, 256, 64, 8, 3, 1),
    Tile(128, 256, 64, 8, 4, 0),
    Tile(128, 128, 64, 4, 3, 0),
    Tile(128, 128, 64, 4, 3, 2),
    Tile(128, 128, 64, 8, 5, 1),
    Tile(256, 128, 64, 8, 4, 1),
]
GROUPED = [*MATMULS, Tile(64, 256, 64, 4, 5, 1), Tile(64, 128, 64, 4, 4, 0)]
FP8 = [
    Tile(128, 256, 128, 8, 4, 1),
    Tile(128, 256, 128, 8, 4, 0),
    Tile(128, 256, 64, 8, 8, 1),
    Tile(128, 128, 128, 4, 3, 0),
    Tile(128, 128, 128, 4, 3, 2),
    Tile(128, 128, 128, 8, 3, 2),
    Tile(64, 256, 128, 4, 2, 2),
    Tile(64, 256, 128, 4, 5, 1),
]
NVFP4 = [
    Tile(128, 256, 128, 8, 3, 1),
    Tile(128, 256, 128, 8, 4, 1),
    Tile(128, 256, 128, 8, 4, 0),
    Tile(128, 256, 128, 16, 3, 1),
    Tile(128, 128, 128, 4, 2, 0),
    Tile(128, 128, 128, 4, 2, 2),
    Tile(128, 128, 128, 8, 2, 0),
    Tile(64, 256, 128, 4, 3, 0),
]
THIN = [
    Tile(16, 32, 256, 4, 4),
    Tile(16, 32, 128, 2, 8),
    Tile(16, 64, 128, 4, 6),
    Tile(16, 32, 256, 2, 6),
]
ATTENTION = [
    Tile(128, 128, 0, 8, 3),
    Tile(128, 64, 0, 4, 2),
    Tile(128, 64, 0, 8, 3),
    Tile(64, 64, 0, 4, 2),
    Tile(64, 64, 0, 4, 3),
    Tile(64, 128, 0, 4, 1),
    Tile(256, 64, 0, 8, 3),
    Tile(256, 64, 0, 16, 3),
]
CONVOLUTIONS = [
    Tile(128, 160, 64, 4, 3),
    Tile(128, 160, 32, 4, 5),
    Tile(256, 160, 64, 8, 4),
    Tile(128, 160, 64, 8, 4),
]
WIDE = [Tile(128, 320, 64, 8, 4), Tile(128, 128, 64, 4, 3)]


def linear_case(rows, inputs, outputs, gate=None):
    return lambda new: (linear, new(rows, inputs), new(outputs, inputs, scale=0.02)), {"gate": gate}


def experts_case(tokens, quantize=None):
    def make(new):
        experts = Experts(
            new(128, 3072, scale=0.02),
            new(128, scale=0.005).float(),
            new(129, 2560, 3072, scale=0.02),
            new(129, 3072, 1280, scale=0.02),
        )
        if quantize:
            quantized = (quantize_experts(stack[:-1], quantize) for stack in experts[2:4])
            shared = (stack[-1:].clone() for stack in experts[2:4])
            experts = Experts(*experts[:2], *shared, QuantizedExperts(*quantized))
        return mix_experts, new(tokens, 3072), new(tokens, 3072), experts, 8, 2.5

    return make, {}


def attention_case(pattern, queries, keys, width=128, heads=24, key_heads=8):
    def make(new):
        branches = pattern.branches
        rows = new(branches * queries, heads * width), new(branches * keys, 2 * key_heads * width)
        return attention, *rows, pattern, width

    return make, {}


def convolution_case(frames, height, width, channels):
    def make(new):
        weight = new(channels, 3, 3, 3, channels, scale=0.02).half()
        return convolve, new(frames, height, width, channels).half(), weight, new(channels).float()

    return make, {"missing": 2}


# name (its first word is the kind of tile that it sets) -> operation, candidates
CASES = {
    "linear decoder qkv": (linear_case(8744, 3072, 5184), MATMULS),
    "linear encoder qkv": (linear_case(4868, 3072, 5184), MATMULS),
    "linear encoder out": (linear_case(4868, 3072, 3072), MATMULS),
    "linear dense up": (linear_case(4868, 3072, 23040, "silu"), MATMULS[:4]),
    "linear later qkv": (linear_case(1092, 3072, 5184), MATMULS),
    "linear later out": (linear_case(1092, 3072, 3072), MATMULS),
    "linear taps": (linear_case(2184, 3072, 1024), MATMULS),
    "linear actions up": (linear_case(15, 1024, 8192, "gelu"), THIN),
    "linear actions down": (linear_case(15, 4096, 1024), THIN),
    "experts decoder": (experts_case(8744), GROUPED[:-2]),
    "experts encoder": (experts_case(4868), GROUPED),
    "experts later": (experts_case(1092), GROUPED),
    **{
        f"{quantize} {name}": (experts_case(tokens, quantize), candidates)
        for quantize, candidates in (("fp8", FP8), ("nvfp4", NVFP4))
        for name, tokens in (("decoder", 8744), ("encoder", 4868), ("later", 1092))
    },
    "router encoder": (
        experts_case(4868),
        [
            Tile(64, 0, 128, 4, 4),
            Tile(64, 0, 128, 8, 4),
            Tile(32, 0, 128, 4, 4),
            Tile(16, 0, 128, 4, 5),
        ],
    ),
    "convolution 160": (convolution_case(21, 112, 416, 160), CONVOLUTIONS),
    "convolution 320": (convolution_case(21, 56, 208, 320), CONVOLUTIONS + WIDE),
    "convolution 640": (convolution_case(11, 28, 104, 640), CONVOLUTIONS + WIDE),
    "convolution last": (convolution_case(6, 14, 52, 640), CONVOLUTIONS + WIDE),
    "attention actions": (
        attention_case(Pattern(1, 0, 15), 15, 2434, 64, 16, 16),
        [
            Tile(16, 128, 0, 4, 3),
            Tile(16, 256, 0, 4, 3),
            Tile(64, 256, 0, 4, 3),
            Tile(64, 128, 0, 4, 4),
        ],
    ),
    "attention decoder": (attention_case(Pattern(2, 4, 4368), 4372, 4372), ATTENTION),
    "attention encoder": (attention_case(Pattern(2, 250, 1092), 2434, 2434), ATTENTION),
    "attention later": (attention_case(Pattern(1, 0, 1092), 1092, 2434), ATTENTION),
}


def prepare(name, device):
    def new(*shape, scale=1.0):
        return torch.randn(shape, dtype=torch.bfloat16, device=device).mul_(scale)

    make, options = CASES[name][0]
    operation, *arguments = make(new)
    return lambda: operation(*arguments, **options)


def run(name, tile, operation, launcher):
    target, kind = Target.of(local_chip()), name.split()[0]
    if tile:  # under ExecuTorch every kernel is Triton's
        tile = tile._replace(block_scaled=dict(target.tiles)["nvfp4.up"].block_scaled)
        tiles = tuple((work, tile if work.startswith(kind) else own) for work, own in target.tiles)
        target = replace(target, tiles=tiles, backend=EXECUTORCH_CUDA)
    with launch.kernels_for(target, launcher):
        return operation()


def precompile(job):
    with contextlib.suppress(Exception):  # reported when it is timed
        run(*job, prepare(job[0], "meta"), launch.compile_only)


def microseconds(call):
    """Replays a graph for about 60 ms, long enough for the card's power limit to take effect."""
    graph, launches = torch.cuda.CUDAGraph(), 5
    graph.capture_begin()
    for _ in range(launches):
        launch.run_now(call)
    graph.capture_end()

    def replay(times):
        start, stop = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        for _ in range(times):
            graph.replay()
        stop.record()
        stop.synchronize()
        return start.elapsed_time(stop) / times

    return 1000 * replay(min(20, 1 + int(60 / replay(1)))) / launches


def measure(name):
    print(name)
    operation, first = prepare(name, "cuda"), None
    for tile in [*CASES[name][1], None]:
        calls, label = [], tuple(tile) if tile else "default"
        try:
            result = run(
                name, tile, operation, lambda c, calls=calls: (calls.append(c), launch.run_now(c))
            )
        except Exception as error:
            print(f"  {label}: {str(error)[-80:]!r}")
            continue
        first = result.float() if first is None else first
        difference = ((result - first).norm() / first.norm()).item()
        # In reverse order, because replaying the router changes counts that later kernels read.
        times = [microseconds(call) for call in reversed(calls)][::-1]
        figures = " ".join(f"{time:.0f}" for time in times)
        print(
            f"  {label}: {figures}"
            + (f"  DIFFERS {difference:.1e}" if not difference < 1e-2 else ""),
            flush=True,
        )


def main(prefixes):
    names = [name for name in CASES if name.startswith(tuple(prefixes) or "")]
    with multiprocessing.get_context("fork").Pool(12) as pool:
        pool.map(precompile, [(name, tile) for name in names for tile in CASES[name][1]], 1)
    print(torch.cuda.get_device_name())
    with torch.cuda.stream(torch.cuda.Stream()):
        for name in names:
            measure(name)


if __name__ == "__main__":
    main(sys.argv[1:])
