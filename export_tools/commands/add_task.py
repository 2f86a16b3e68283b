"""`praxis add-task`: add tasks to a bundle without recompiling."""

import argparse

from export_tools.options import clean_tasks
from praxis_ros.bundle.folder import Bundle, same_task


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("bundle", metavar="BUNDLE")
    parser.add_argument(
        "--task", action="append", required=True, metavar="TEXT", help="repeat it for more"
    )
    parser.add_argument(
        "--text-encoder",
        metavar="DIR",
        help="a folder or repository id, if the encoder is no longer where the export found it",
    )


def run(arguments: argparse.Namespace) -> int:
    tasks = clean_tasks(arguments.task)
    bundle = Bundle.open(arguments.bundle)
    known = [task.text for task in bundle.manifest.tasks]
    if new := [task for task in tasks if not any(same_task(task, text) for text in known)]:
        from export_tools.tasks import add_tasks  # seconds of imports

        add_tasks(bundle, new, arguments.text_encoder)
    for task in tasks:
        print(f"{'Added' if task in new else 'Already there'}: {task}")
    return 0
