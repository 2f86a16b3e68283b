"""Compares the bytes that the projection counts with a GPU's DRAM counters, kernel by kernel.

    ncu --profile-from-start off --cache-control none --clock-control none --print-units base \\
        --metrics dram__bytes_read.sum,dram__bytes_write.sum --csv --log-file counters.csv \\
        python benchmarks/dram_counters.py play BUNDLE
    python benchmarks/dram_counters.py compare counters.csv CHECKPOINT [QUANTIZE [DENSE]]

`compare` counts for an H100, and needs no GPU.
"""

import csv
import sys
from collections import Counter
from pathlib import Path


def play(bundle):
    import cupy

    from export_tools.verify.episodes import open_episode
    from praxis_ros import Policy

    policy = Policy.load(bundle)
    episode, ticks = open_episode(policy.settings), 0
    policy.work_ahead(0)  # so that `predict` encodes the whole history, as the projection does
    rows = 1
    for chunk in range(policy.settings.max_context_chunks + 1):
        for tick in range(ticks, ticks + rows):
            policy.observe(*episode[tick])
        if chunk == policy.settings.max_context_chunks:
            cupy.cuda.runtime.profilerStart()
        ticks, rows = ticks + rows, len(policy.predict())
    cupy.cuda.runtime.profilerStop()


def compare(counters, checkpoint, quantize=None, dense=None):
    from export_tools.bench.profile_costs import chunk_costs
    from export_tools.checkpoint import Checkpoint
    from export_tools.model.schedules import trace
    from export_tools.targets.target import Target
    from praxis_ros.bundle.chips import TARGETS

    measured, counted, source = Counter(), Counter(), Checkpoint.open(checkpoint)
    lines = (line for line in Path(counters).read_text().splitlines() if line.startswith('"'))
    for row in csv.DictReader(lines):
        measured[row["Kernel Name"].partition("(")[0]] += int(row["Metric Value"].replace(",", ""))
    graph = trace(source, Target.of(TARGETS["h100"], quantize).with_dense(dense), 64)
    for cost in chunk_costs(graph, source.settings.max_context_chunks):
        counted[cost.kernel] += cost.bytes
    rows = [(kernel, size, measured[kernel]) for kernel, size in counted.most_common()]
    print(f"{'':28}{'counted GB':>12}{'DRAM GB':>10}{'ratio':>8}")
    for kernel, ours, theirs in [*rows, ("all", counted.total(), measured.total())]:
        print(f"{kernel:28}{ours / 1e9:12.2f}{theirs / 1e9:10.2f}{theirs / ours:8.2f}")


if __name__ == "__main__":
    {"play": play, "compare": compare}[sys.argv[1]](*sys.argv[2:])
