"""Trains the demo's policy from scratch, while the other cores generate demonstrations."""

import argparse
import multiprocessing
import os
import signal
import sys
from pathlib import Path
from queue import SimpleQueue

from training.demonstrations import Demonstration, demonstrate

EXAMPLE = "example:\n  python -m training trained"
MAX_EPISODES = 8000


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m training",
        description=__doc__,
        epilog=EXAMPLE,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("output", type=Path, help="Write checkpoint/ and state.pt in this new folder.")
    add("--seconds", type=float, default=200, help="Train for this long (default: 200).")
    add("--batch", type=int, default=192, help="Take this many samples a step (default: 192).")
    add("--resume", type=Path, metavar="STATE", help="Start from an earlier run's state.pt.")
    options = parser.parse_args()
    if not (options.seconds > 0 and options.batch > 0):
        parser.error("--seconds and --batch must be above 0")
    if options.output.exists():
        parser.error(f"{options.output} exists already. Choose another folder")
    if options.resume and not options.resume.is_file():
        parser.error(f"{options.resume} is not a file. Give the state.pt of an earlier run")
    options.output.mkdir(parents=True)

    os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"
    arriving: SimpleQueue[Demonstration] = SimpleQueue()
    workers = max(len(os.sched_getaffinity(0)) - 1, 1)
    with multiprocessing.get_context("spawn").Pool(workers, os.nice, (10,)) as pool:
        signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
        for number in range(MAX_EPISODES):
            pool.apply_async(demonstrate, (number,), callback=arriving.put, error_callback=print)
        from training.train import train  # slow, so the workers start first

        train(arriving, options.output, options.seconds, options.batch, options.resume)
    print(f"Wrote {options.output / 'checkpoint'}")


if __name__ == "__main__":
    main()
