"""`praxis dataset`: turn the node's recordings into a LeRobot dataset."""

import argparse
import importlib.util
from pathlib import Path

from export_tools.dataset.recordings import scan_recordings
from praxis_ros.control import RATE_HZ
from praxis_ros.errors import PraxisError
from praxis_ros.replay.commands.options import (
    add_output_option,
    print_warnings,
    tidy_when_terminated,
)
from praxis_ros.replay.output import refuse_inside, staged

EXAMPLE = "praxis dataset monday.mcap tuesday.mcap --output my_dataset"
FOLDERS = ("videos", "data", "meta")  # `meta` moves last, since it marks a complete dataset
PACKAGES = ("lerobot", "datasets", "av")
TRAINING_WINDOW = 93  # frames; LeRobot draws a window only from an episode that is longer


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "recordings",
        type=Path,
        nargs="+",
        metavar="RECORDING",
        help="A recording of the node, or a folder of them. All need the same rig and tile size, "
        "and all must be real or all simulated.",
    )
    add_output_option(parser, "the dataset", "It must be new or empty")
    parser.add_argument(
        "--only",
        choices=("successes", "interventions", "all"),
        help="Keep the episodes that are marked as a success, those in which a person took over, "
        "or all whole ones. Only `all` keeps slow episodes, and failures that nobody took over.",
    )
    parser.add_argument(
        "--skip-damaged",
        action="store_true",
        help="Do not refuse a recording that is cut short or has lost frames: write its complete "
        "episodes, and name the others.",
    )


@tidy_when_terminated()
def run(arguments: argparse.Namespace) -> int:
    output = arguments.output.expanduser()
    if missing := [name for name in PACKAGES if importlib.util.find_spec(name) is None]:
        raise PraxisError(
            f"this command needs {missing[0]}, for LeRobot's writer. In a clone of praxis_ros, "
            'run: pip install ".[dataset]"'
        )
    if output.is_file() or any(output.glob("[!.]*")):
        raise PraxisError(f"{output} exists and is not an empty folder. Choose another --output.")
    sources, warnings = scan_recordings(
        arguments.recordings, arguments.skip_damaged, arguments.only
    )
    for source in sources:
        refuse_inside(source.recording.bag, output)
    with staged(output, FOLDERS, sources[0].recording.bag) as folder:
        from export_tools.dataset.writer import write_dataset  # takes seconds to import

        write_dataset(sources, folder / "dataset")
        for name in FOLDERS:
            (folder / "dataset" / name).rename(folder / name)

    episodes = [episode for source in sources for episode in source.episodes.values()]
    if short := sum(episode.frames <= TRAINING_WINDOW for episode in episodes):
        warnings.append(
            f"Praxis-1's training draws nothing from an episode of {TRAINING_WINDOW} frames "
            f"({TRAINING_WINDOW / RATE_HZ:.1f} s) or fewer: {short} of the {len(episodes)} here."
        )
    print_warnings(warnings)
    marks = [episode.success for episode in episodes]
    if sources[0].is_simulated:
        print("These recordings are of a simulated cell.")
    print(
        f"Episodes: {len(episodes)} ({marks.count(True)} succeeded, {marks.count(False)} failed, "
        f"{marks.count(None)} unmarked). Frames: {sum(each.frames for each in episodes)} "
        f"({sum(each.frames_by_person for each in episodes)} driven by a person).\n"
        f"Dataset: {output}"
    )
    return 0
