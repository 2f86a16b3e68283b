"""`praxis add-task`: add tasks to a bundle without recompiling."""

import argparse

from export_tools.common.options import clean_tasks
from praxis_ros.bundle.folder import Bundle, same_task

EXAMPLE = 'praxis add-task bundle --task "Close the drawer" --task "Wipe the table"'


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        f"{parser.description}.\n\nIt adds all of the tasks or none, and needs the text encoder "
        "but no checkpoint.\nA running node or server finds the new tasks without a reload."
    )
    add = parser.add_argument
    add("bundle", metavar="BUNDLE", help="The folder of the bundle to add the tasks to.")
    task = "An instruction, of up to the export's --max-task-tokens. Repeat the option for more."
    add("--task", action="append", required=True, metavar="TEXT", help=task)
    encoder = "The text encoder's folder or repository id, if it has moved since the export."
    add("--text-encoder", metavar="DIR", help=encoder)


def run(arguments: argparse.Namespace) -> int:
    tasks = clean_tasks(arguments.task)
    bundle = Bundle.open(arguments.bundle)
    known = [task.text for task in bundle.manifest.tasks]
    if new := [task for task in tasks if not any(same_task(task, text) for text in known)]:
        from export_tools.pipeline.tasks import add_tasks  # imports torch, which is slow

        add_tasks(bundle, new, arguments.text_encoder)
    for task in tasks:
        print(f"{'Added' if task in new else 'Already there'}: {task}")
    return 0
