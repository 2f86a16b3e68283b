"""How close `praxis tune` comes to Hopper's hand-tuned kernels when it starts from poor tiles.

    python benchmarks/poor_tiles.py export CHECKPOINT BUNDLE    # needs no GPU
    python benchmarks/poor_tiles.py tune BUNDLE

The bundle's default tiles are small and have one pipeline stage. Its first variant is Triton's
kernels with their tuned tiles, and its second is what an ordinary export for an H100 holds.
"""

import sys
import time
from dataclasses import replace
from unittest import mock

HAND_TUNED = 2  # the variant's number
POOR_WORKS = ("linear", "linear.short", "experts.up", "experts.down", "attention", "convolution")


def export(checkpoint, bundle):
    from export_tools.commands.bench import SYNTHETIC_TASK
    from export_tools.export import export_bundle
    from export_tools.targets.chips import HOPPER_TWINS
    from export_tools.targets.target import choose_target

    target = choose_target(None, None, None, "h100")
    small = {"rows": 64, "columns": 64, "warps": 4, "stages": 1, "persistent": 0}
    poor = HOPPER_TWINS | {work: HOPPER_TWINS[work]._replace(**small) for work in POOR_WORKS}
    variants = (tuple(HOPPER_TWINS.items()), target.tiles)
    target = replace(target, tiles=tuple(poor.items()), variants=variants)
    with mock.patch("export_tools.export.choose_target", return_value=target):
        export_bundle(checkpoint, bundle, [SYNTHETIC_TASK], checked=False)


def tune(folder):
    from praxis_ros import Policy
    from praxis_ros.bundle.folder import Bundle
    from praxis_ros.checks.tune import chunk_ms
    from praxis_ros.cli import main
    from praxis_ros.runtime.programs import Programs

    started = time.monotonic()
    if status := main(["tune", folder]):
        sys.exit(status)
    print(f"tuning took {time.monotonic() - started:.0f} s")

    bundle = Bundle.open(folder)
    operations = (x for listed in Programs(bundle).lists.values() for x in listed.operations)
    by_hand = {x.key: HAND_TUNED for x in operations if x.variants and x.variants[HAND_TUNED - 1]}
    policy = Policy(bundle)
    for name, tuning in [("tuned", bundle.tuning), ("hand-tuned", by_hand)] * 3:
        policy.runtime.use(tuning)
        print(f"{name:12}{chunk_ms(policy):8.1f} ms a chunk")


if __name__ == "__main__":
    {"export": export, "tune": tune}[sys.argv[1]](*sys.argv[2:])
