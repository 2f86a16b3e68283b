"""`praxis compare` on a bag."""

import argparse

from praxis_ros.bags import Bag
from praxis_ros.inference.opening import open_endpoint
from praxis_ros.replay.commands import options
from praxis_ros.replay.compare import FILES, compare
from praxis_ros.replay.feed import Feed

EXAMPLE = "praxis compare my_bag --bundle bundle --against bundle-fp8 --output comparison"
THRESHOLDS = {
    "millimetres": ("--max-mm", 10.0, "positions differ by more millimetres"),
    "degrees": ("--max-degrees", 2.0, "angles differ by more degrees"),
    "gripper": ("--max-gripper", 0.05, "gripper closures (0 to 1) differ by more"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_run_options(parser, FILES, or_evaluation=True)
    parser.add_argument(
        "--against",
        required=True,
        metavar="DIR|URL",
        help="Run this second bundle, or server (ws://...), on the same observations and noise. "
        "It needs the same rig, views and chunk length, and is loaded after the first is closed. "
        "Or the second evaluation.",
    )
    for measure, (flag, default, excess) in THRESHOLDS.items():
        parser.add_argument(
            flag,
            dest=measure,
            type=options.not_negative,
            metavar="LIMIT",
            help=f"Exit with 1 if two actions' {excess} than this (default: {default:g}).",
        )


@options.tidy_when_terminated()
def run(arguments: argparse.Namespace) -> int:
    first, against = open_endpoint(arguments.bundle, arguments.server), arguments.against
    second = open_endpoint(server=against) if "://" in against else open_endpoint(against)
    feed = Feed(Bag(arguments.bag), first.description, options.read_choices(arguments))
    thresholds = {
        measure: default if (given := getattr(arguments, measure)) is None else given
        for measure, (_, default, _) in THRESHOLDS.items()
    }
    summary = compare(feed, first, second, arguments.output, thresholds)
    options.print_warnings(summary["notices"] + summary["warnings"])
    print(f"{'':12} {'largest':>10} {'mean':>10} {'threshold':>10}")
    for measure, found in summary["differences"].items():
        cells = " ".join(f"{found[name]:10.4g}" for name in ("max", "mean", "threshold"))
        print(f"{measure:12} {cells}{'' if found['passed'] else '  over'}")
    if summary["rows_not_finite"]:
        print(f"{summary['rows_not_finite']} rows hold NaN or infinity")
    verdict = "Passed" if summary["passed"] else "Failed"
    print(f"{verdict} on {summary['chunks']} chunks. Report: {arguments.output / 'report.html'}")
    return 0 if summary["passed"] else 1
