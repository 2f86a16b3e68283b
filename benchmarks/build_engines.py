"""Builds a checkpoint's TensorRT engines, uncached, and prints their build time and size.

    python benchmarks/build_engines.py CHECKPOINT [--capability 80|121]

It needs `tensorrt-rtx` and no GPU. No weight is read, so a full-size synthetic checkpoint will do.
"""

import argparse
import resource
import time
from collections import defaultdict

from export_tools.backends.tensorrt.engines import EngineBuilder
from export_tools.backends.tensorrt.pieces import split_graph
from export_tools.checkpoint import Checkpoint
from export_tools.common.options import DEFAULT_TASK_TOKENS
from export_tools.model.schedules import trace
from export_tools.targets.target import Target
from praxis_ros.bundle.chips import Chip
from praxis_ros.bundle.manifest import Gpu

CHIPS = {80: Chip(80, 108), 121: Chip(121, 48)}  # A100 and DGX Spark


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint")
    parser.add_argument("--capability", type=int, choices=CHIPS, default=121)
    arguments = parser.parse_args()
    chip, checkpoint = CHIPS[arguments.capability], Checkpoint.open(arguments.checkpoint)

    started = time.process_time()
    lowered = split_graph(trace(checkpoint, Target.of(chip), DEFAULT_TASK_TOKENS))
    print(f"Lowered to ONNX in {time.process_time() - started:.1f} s of processor time.")
    print(f"Programs for the experts, not built here: {len(lowered.experts)}")
    print("Calls:", {name: len(calls) for name, calls in lowered.schedules.items()}, flush=True)

    gpu = Gpu(name="an absent GPU", compute_capability=chip.capability)
    builder = EngineBuilder(gpu, ("tensorrt_rtx",))
    stages: dict[str, list[tuple[float, int]]] = defaultdict(list)
    for name, program in lowered.models.items():
        started = time.process_time()
        size = len(builder.build(name, program.model))
        stages[name.partition(".")[0]].append((time.process_time() - started, size))
    stages["all"] = [build for builds in stages.values() for build in builds]

    print(f"{builder.tensorrt.package} {builder.tensorrt.version}, SM {chip.capability}")
    print(f"{'stage':16}{'engines':>8}{'CPU s':>8}{'MB':>8}")
    for stage, builds in stages.items():
        seconds, size = map(sum, zip(*builds, strict=True))
        print(f"{stage:16}{len(builds):8}{seconds:8.1f}{size / 1e6:8.1f}")
    print(f"Peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.1f} GiB")


if __name__ == "__main__":
    main()
