"""`praxis compare`: two evaluations or, given a bundle or a server, two policies on one bag."""

import argparse
from pathlib import Path

from praxis_ros.errors import PraxisError
from praxis_ros.evaluation.comparison import Scores, compare, verdict
from praxis_ros.replay.commands import compare as on_a_bag
from praxis_ros.replay.commands import options

EXAMPLE = f"""
{on_a_bag.EXAMPLE}
praxis compare monday --against tuesday --output change    # exits with 1 if tuesday is worse
"""
BAG_ONLY = {name: f"--{name}" for name in ("config", "set", "namespace", "task", "seed")}
BAG_ONLY |= {measure: flag for measure, (flag, *_) in on_a_bag.THRESHOLDS.items()}

add_arguments = on_a_bag.add_arguments


def run(arguments: argparse.Namespace) -> int:
    if arguments.bundle or arguments.server:
        return on_a_bag.run(arguments)
    first, second = Scores.read(arguments.bag), Scores.read(Path(arguments.against))
    for name, flag in BAG_ONLY.items():
        if getattr(arguments, name) not in (None, "", []):
            raise PraxisError(f"{flag} is for a bag. Leave it out to compare two evaluations")
    summary = compare(first, second, arguments.output.expanduser())
    options.print_warnings(summary["notices"])
    print("{}. {}\nReport: {}".format(*verdict(summary), arguments.output / "report.html"))
    return int(summary["verdict"] == "worse")
