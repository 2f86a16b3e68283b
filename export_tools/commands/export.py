"""`praxis export`: turn a checkpoint into a bundle."""

import argparse
import sys
from typing import get_args

from export_tools import options
from praxis_ros.bundle.manifest import Backend
from praxis_ros.bundle.writer import BundleWriter


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "checkpoint", metavar="CHECKPOINT", help="a LeRobot folder or a Hugging Face repository id"
    )
    parser.add_argument("--output", required=True, metavar="DIR", help="must not exist yet")
    parser.add_argument(
        "--task",
        action="append",
        required=True,
        metavar="TEXT",
        help="an instruction to encode; repeat it for more, the first is the default",
    )
    parser.add_argument(
        "--backend", choices=get_args(Backend), help="default: cuda if there is a GPU, else cpu"
    )
    check = parser.add_mutually_exclusive_group()
    check.add_argument(
        "--tolerance",
        type=options.tolerance,
        metavar="T",
        help="allowed error against float32 LeRobot, as a fraction of the action range: the "
        "largest error on cpu (default 0.001), the mean on cuda (default: twice bfloat16 "
        "LeRobot's)",
    )
    check.add_argument(
        "--no-check", action="store_true", help="skip that comparison; the bundle will say so"
    )
    parser.add_argument(
        "--max-task-tokens",
        type=options.whole_number(1, options.MOST_TASK_TOKENS),
        default=options.DEFAULT_TASK_TOKENS,
        metavar="N",
        help="the longest task that can be added later (default %(default)s, grown to fit --task)",
    )


def run(arguments: argparse.Namespace) -> int:
    tasks = options.clean_tasks(arguments.task)
    BundleWriter(arguments.output)  # refuses an existing output before seconds of imports
    from export_tools.export import export_bundle

    bundle = export_bundle(
        arguments.checkpoint,
        arguments.output,
        tasks,
        arguments.backend,
        tolerance=arguments.tolerance,
        checked=not arguments.no_check,
        max_task_tokens=arguments.max_task_tokens,
    )
    size = sum(file.size for file in bundle.manifest.files.values())
    print(f"Wrote {bundle.path} ({size / 1e6:,.0f} MB).")
    if check := bundle.manifest.check:
        print(
            f"Error against float32 LeRobot over {check.chunks} chunks: largest "
            f"{check.max_error:.2g}, mean {check.mean_error:.2g} of the action range."
        )
    for notice in bundle.notices():
        print(notice, file=sys.stderr)
    return 0
