"""`praxis synth`: write a checkpoint with synthetic weights."""

import argparse

from praxis_ros.rigs import RIGS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", help="a new or empty folder")
    parser.add_argument("--rig", choices=list(RIGS), default="droid")
    parser.add_argument(
        "--size",
        choices=["tiny", "full"],
        default="tiny",
        help="full has the published shapes; its 54 GB are generated when read, not stored",
    )
    parser.add_argument("--seed", type=int, default=0, metavar="N")


def run(arguments: argparse.Namespace) -> int:
    from export_tools.synthetic.writer import synthesize  # seconds of imports: not for --help

    folder = synthesize(arguments.folder, arguments.rig, arguments.size, arguments.seed)
    print(f"Wrote a {arguments.size} {arguments.rig} checkpoint to {folder}.")
    print("Its weights are synthetic: its actions mean nothing. Never run it on a real arm.")
    return 0
