"""`praxis synth`: write a checkpoint with synthetic weights."""

import argparse

from praxis_ros.rigs import RIGS

EXAMPLE = "praxis synth checkpoint --rig droid --size tiny"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", metavar="DIR", help="A new or empty folder to write the checkpoint in.")
    add("--rig", choices=list(RIGS), default="droid", help="The policy's robot (default: droid).")
    size = (
        "The network's size (default: tiny, which is 64 wide with 5 blocks and 8 experts). full "
        "has the published shapes. Its 54 GB are generated when read, so LeRobot cannot load it."
    )
    add("--size", choices=["tiny", "full"], default="tiny", help=size)
    add("--seed", type=int, default=0, metavar="N", help="The seed of the weights (default: 0).")
    outliers = "Give some channels, tokens and hidden units the very large values of trained ones."
    add("--outliers", action="store_true", help=outliers)


def run(arguments: argparse.Namespace) -> int:
    from export_tools.synthetic.writer import synthesize  # imports torch, which is slow

    folder = synthesize(
        arguments.folder, arguments.rig, arguments.size, arguments.seed, outliers=arguments.outliers
    )
    print(f"Wrote a {arguments.size} {arguments.rig} checkpoint to {folder}.")
    print("Its weights are synthetic: its actions mean nothing. Never run it on a real arm.")
    return 0
