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
VIDEO_LEAD = "The insets show what the policy sees. Waits for a chunk are shortened."
OTHER_FILES = ("actions.csv", "run.mcap", "run.html", "config.yaml", "video.webm")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--seconds",
        type=float,
        help=f"Pick up one cube after another for this long, at most {MAX_SECONDS}, then unplug a "
        "camera (default: two cubes). The video keeps the first minute.",
    )
    add("--output", type=Path, metavar="DIR", help="Write here (default: praxis-demo-DATE-TIME).")
    add(
        "--bundle",
        type=Path,
        metavar="DIR",
        help="Run this DROID bundle. One with synthetic weights or without the three cube tasks "
        "plays its first task, by default for 15 s, under the limits of config/synthetic.yaml.",
    )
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
    tasks = [task.text for task in bundle.manifest.tasks]
    synthetic = bundle.manifest.origin.synthetic
    picks_cubes = set(TASKS) <= set(tasks) and not synthetic
    values = {"task": TASKS[0]} if picks_cubes else cell.SYNTHETIC_LIMITS
    limits = "the default limits" if picks_cubes else "the limits of config/synthetic.yaml"
    if synthetic:
        print("The weights are synthetic: the loop is real, but the motion means nothing.")

    print(f"Starting the node with {limits}, a simulated FR3 and two cameras.", flush=True)
    os.environ.update(cell.LOOPBACK)
    with cell.running_node(bundle.path, output, {**values, "record": "run.mcap"}) as node:
        from export_tools.demo.script import open_script  # MuJoCo and ROS load while the node does

        with open_script(node, arguments.seed) as script:
            script.wait_for_first_action()
            print(f"First action after {time.time() - launched:.1f} s.", flush=True)
            if picks_cubes:
                script.pick_cubes(seconds)
            else:
                script.run_task(tasks[0], seconds or DEFAULT_SECONDS)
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
    script.video.write(output / "video.webm")
    player = video((output / "video.webm").read_bytes())
    player += '<p><a href="run.html">The same run as the node recorded it, tick by tick</a></p>'
    results.subtitle = f"The real node over DDS, with {limits}, and a Franka in MuJoCo. {figures}"
    results.notes, results.episodes = bundle.notices(), script.episodes
    results.sections = [("The run", VIDEO_LEAD, player)]
    if script.failed:
        results.banner = ("bad", "A pick failed, or the guard stopped the arm: see the episodes.")
    elif picks_cubes:
        results.banner = ("good", "A camera was pulled on purpose, and the guard stopped the arm.")
    results.write()
    print(f"Open {output / 'report.html'}")
    return int(script.failed)
