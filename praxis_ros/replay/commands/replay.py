"""`praxis replay`"""

import argparse
from contextlib import closing

from praxis_ros.bags import Bag
from praxis_ros.inference.endpoint import InProcess
from praxis_ros.inference.opening import open_endpoint
from praxis_ros.replay.commands import options
from praxis_ros.replay.feed import Feed
from praxis_ros.replay.replay import FILES, replay

EXAMPLE = "praxis replay my_bag --bundle bundle --config robot.yaml --output results"
PRINTED_STOPS = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_run_options(parser, FILES)
    parser.add_argument(
        "--latency",
        type=options.seconds,
        metavar="SECONDS",
        help="Delay each chunk this long on the bag's clock, as a slower computer would "
        "(default: 0, or as recorded).",
    )
    parser.add_argument(
        "--ignore-limits",
        action="store_true",
        help="Play on past the workspace, joint, speed and following limits, and count what would "
        "have stopped the arm. Inputs are still checked.",
    )
    parser.add_argument(
        "--strict",
        action="store_true",
        help="Exit with 1 if a limit was exceeded, the guard stopped the arm, or no target "
        "was checked. A recording that replays differently exits with 1 in any case.",
    )


@options.tidy_when_terminated()
def run(arguments: argparse.Namespace) -> int:
    latency, output = arguments.latency, arguments.output
    with closing(open_endpoint(arguments.bundle, arguments.server, latency or 0.0)) as endpoint:
        options.print_warnings(endpoint.description.notices)
        feed = Feed(Bag(arguments.bag), endpoint.description, options.read_choices(arguments))
        recorded = feed.recording.run if feed.recording else None
        if recorded and recorded.ran(endpoint.description) and isinstance(endpoint, InProcess):
            endpoint.tune_as_recorded(recorded.tuning)
        summary = replay(
            feed, endpoint, output, latency=latency, ignore_limits=arguments.ignore_limits
        )
    options.print_warnings(summary["warnings"])
    stops = sum(summary["stop_counts"].values())
    print(
        f"{summary['duration_s']:.1f} s replayed in {summary['wall_s']:.1f} s: "
        f"{summary['actions']} actions, {summary['chunks']} chunks, {stops} stops"
    )
    for stop in summary["stops"][:PRINTED_STOPS]:
        print(f"  {stop['elapsed_s']:7.2f} s  {stop['cause']}: {stop['message']}")
    if stops > PRINTED_STOPS:
        print(f"  and {stops - PRINTED_STOPS} more")
    for limit in (limit for limit in summary["limits"] if limit["exceeded"]):
        print(
            f"  {limit['name']} ({limit['limit']:g}) was exceeded: the worst was "
            f"{limit['worst']:.4g} {limit['unit']} at {limit['elapsed_s']:.2f} s"
        )
    print(summary["verdict"])
    if summary["matches_recording"] and (difference := summary["largest_difference"]):
        print(
            f"Every action is the live run's within rounding (up to {difference:.2g}): the "
            "recording does not name this processor and version."
        )
    elif summary["matches_recording"]:
        print("Every action is exactly the live run's.")
    print(f"Report: {output / 'report.html'}")
    return int(
        summary["matches_recording"] is False or (arguments.strict and not summary["passed"])
    )
