"""`praxis demo`: the real node, in a closed loop with the simulated cell."""

import argparse
import json
import os
import time
from datetime import datetime
from pathlib import Path

from export_tools.demo import cell
from export_tools.demo.cache import demo_bundle
from praxis_ros.bundle.folder import Bundle
from praxis_ros.errors import PraxisError
from praxis_ros.evaluation.report import video
from praxis_ros.evaluation.results import Results
from praxis_ros.report import report_recording
from praxis_ros.settings.files import check_rig
from praxis_ros.sim.command import check_seed, require_packages
from praxis_ros.sim.scene import TASKS

EXAMPLE = "praxis demo --seconds 30 --output demo"
DEFAULT_SECONDS, MAX_SECONDS = 15.0, 3600
FILM_LEAD = "On the right, what the policy sees. Waits for a chunk are cut short: watch the clock."
OTHER_FILES = ("actions.csv", "run.mcap", "run.html", "config.yaml", "video.webm")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--seconds",
        type=float,
        help="How long the arm moves (default: until it has picked up two cubes, or 15 s with a "
        "bundle that has other tasks).",
    )
    add("--output", type=Path, help="The folder for the results (default: praxis-demo-DATE-TIME).")
    add("--bundle", type=Path, help="A DROID bundle to run in place of the small trained one.")
    add("--seed", type=int, default=0, metavar="N", help="Lay out this scene (default: 0).")


def run(arguments: argparse.Namespace) -> int:
    launched, seconds = time.time(), arguments.seconds
    if seconds is not None and not 0 < seconds <= MAX_SECONDS:
        raise PraxisError(f"--seconds must be above 0 and at most {MAX_SECONDS}")
    check_seed(arguments.seed)
    require_packages()
    folder = arguments.output or Path(f"praxis-demo-{datetime.now():%Y%m%d-%H%M%S}")
    results = Results(folder, "praxis_ros demo", OTHER_FILES)
    output, bundle = results.folder, Bundle.open(arguments.bundle or demo_bundle())
    check_rig("droid", bundle.manifest.policy.rig)
    tasks, synthetic = (
        [task.text for task in bundle.manifest.tasks],
        bundle.manifest.origin.synthetic,
    )
    picks_cubes = set(TASKS) <= set(tasks) and not synthetic
    values = {"task": TASKS[0]} if picks_cubes else cell.SYNTHETIC_LIMITS
    limits = f"the limits of config/{'droid' if picks_cubes else 'synthetic'}.yaml"
    if synthetic:
        print("The weights are synthetic: the loop is real, but the motion means nothing.")

    print(f"Starting the node with {limits}, a simulated FR3 and two cameras.", flush=True)
    os.environ.update(cell.LOOPBACK)
    with cell.running_node(bundle.path, output, {**values, "record": "run.mcap"}) as node:
        # Only now, so that MuJoCo and ROS load while the node does.
        from export_tools.demo.film import write_film
        from export_tools.demo.story import Story
        from praxis_ros.sim.drivers import open_drivers

        with open_drivers("praxis_sim", cell.cell_namespace(), arguments.seed) as drivers:
            drivers.add_arm()
            for view in ("exterior", "wrist"):
                drivers.add_camera(view)
            story = Story(drivers, node, arguments.seed)
            cell.wait_for_lines(node, output / "actions.csv", 0)  # the cell would slow the load
            if picks_cubes:
                story.tell(story.pick_cubes(seconds), launched)
            else:
                story.tell(story.just_move(tasks[0], seconds or DEFAULT_SECONDS), launched)
    if node.returncode != 0:
        raise PraxisError(f"the node ended with status {node.returncode}; see its messages above")

    summary = results.details = json.loads((output / "summary.json").read_text("utf-8"))
    figures = (
        f"{summary['actions']} actions in {summary['chunks']} chunks, at "
        f"{summary['rate_hz']:.2f} Hz while moving. PyTorch was "
        f"{'' if summary['torch_loaded'] else 'not '}loaded."
    )
    print(f"{figures}\nDrawing the video.", flush=True)
    report_recording(output / "run.mcap", output / "run.html")
    write_film(output / "video.webm", story.shots)
    film = video((output / "video.webm").read_bytes())
    film += '<p><a href="run.html">The same run as the node recorded it, tick by tick</a></p>'
    results.subtitle = f"The real node over DDS, with {limits}, and a Franka in MuJoCo. {figures}"
    results.notes, results.episodes = bundle.notices(), story.episodes
    results.sections = [("The run", FILM_LEAD, film)]
    if story.went_wrong:
        results.banner = ("bad", "Not all went as planned. The episodes below say what happened.")
    elif picks_cubes:
        results.banner = ("good", "A camera was pulled on purpose, and the guard stopped the arm.")
    results.write()
    print(f"Open {output / 'report.html'}")
    return int(story.went_wrong)
