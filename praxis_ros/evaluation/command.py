"""`praxis eval`. It is here because its default bundle is the demo's. It needs no PyTorch."""

import argparse
from contextlib import closing
from pathlib import Path

from export_tools.demo.cache import demo_bundle
from praxis_ros.errors import PraxisError, needs_extra
from praxis_ros.evaluation.results import Results
from praxis_ros.inference.opening import open_endpoint
from praxis_ros.replay.commands import options
from praxis_ros.replay.feed import SettingsOptions
from praxis_ros.replay.sources import resolver
from praxis_ros.settings import NODE_NAME
from praxis_ros.settings.files import check_rig
from praxis_ros.sim.command import require_ros
from praxis_ros.sim.scene import SEEDS

EXAMPLE = """
praxis eval --task "Open the drawer" --task "Wipe the table" --record --output monday
praxis eval --output monday --resume
praxis eval --sim --episodes 20 --output scores
praxis eval --sim --episodes 20 --output slow --latency 0.6 --set schedule.mode=overlap
"""
MOST_EPISODES = 10_000
SIM_ONLY, NODE_ONLY = ("bundle", "server", "config", "latency", "mislead"), ("record", "resume")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--sim",
        action="store_true",
        help="Play in the simulated cell, without ROS, and not through the running node.",
    )
    add("--episodes", type=int, metavar="N", help="Play this many episodes (default: 20).")
    add(
        "--output",
        type=Path,
        required=True,
        metavar="DIR",
        help="Write the report and the results to this folder, which must not hold earlier ones.",
    )
    add(
        "--task",
        action="append",
        dest="tasks",
        metavar="TEXT",
        help="Play this task; repeat it for several in turn (default: each of the bundle's).",
    )
    add(
        "--record",
        action="store_true",
        help="Have the node record each episode into recordings/ in the output folder.",
    )
    add(
        "--resume",
        action="store_true",
        help="Go on with the evaluation through the node that the output folder holds.",
    )
    options.add_policy_options(parser, "With --sim, in place of the demo's, run", required=False)
    add(
        "--seed",
        type=int,
        metavar="N",
        help="Begin with this seed of the noise, or with --sim of the scene (default: 0).",
    )
    add(
        "--latency",
        type=options.seconds,
        default=0.0,
        metavar="SECONDS",
        help="With --sim, delay each chunk this long, as a slower computer would.",
    )
    add(
        "--seconds",
        type=options.seconds,
        help="End an episode after this many seconds (default: 60, or 20 with --sim).",
    )
    add(
        "--mislead",
        action="store_true",
        help="With --sim, as a control, tell the policy another cube than the one that counts.",
    )
    options.add_settings_options(parser)


@options.tidy_when_terminated()
def run(arguments: argparse.Namespace) -> int:
    if arguments.episodes is not None and not 0 < arguments.episodes <= MOST_EPISODES:
        raise PraxisError(f"--episodes must be from 1 to {MOST_EPISODES}")
    if arguments.seconds == 0:
        raise PraxisError("--seconds must be above 0")
    for name in NODE_ONLY if arguments.sim else SIM_ONLY:
        if getattr(arguments, name):
            raise PraxisError(
                f"--{name} is for an evaluation through the node. Leave it out, or --sim"
                if arguments.sim
                else f"--{name} needs --sim. Without that, the running node has its own settings"
            )
    # `--seed` is not the parameter of that name.
    given = options.read_choices(argparse.Namespace(**vars(arguments) | {"seed": None}))
    results = (_simulate if arguments.sim else _through_node)(arguments, given)
    if results.episodes:
        print(f"{results.verdict()}\nReport: {results.folder / 'report.html'}")
    return 0


def _through_node(arguments: argparse.Namespace, given: SettingsOptions) -> Results:
    require_ros()
    from praxis_ros.evaluation.cell import evaluate

    asked = {
        "episodes": arguments.episodes,
        "tasks": arguments.tasks,
        "seed": arguments.seed,
        "seconds": arguments.seconds,
        "set": dict(given.overrides) or None,
        "record": arguments.record or None,
    }
    wishes = {name: value for name, value in asked.items() if value is not None}
    node = resolver(given.namespace)(NODE_NAME)
    return evaluate(node, arguments.output, wishes, resumes=arguments.resume)


def _simulate(arguments: argparse.Namespace, given: SettingsOptions) -> Results:
    first, seconds = arguments.seed or 0, arguments.seconds or 20.0
    seeds = range(first, first + (arguments.episodes or 20))
    if seeds.start < 0 or seeds.stop > SEEDS:
        raise PraxisError(f"--seed must be from 0 to {SEEDS - len(seeds)}")
    if len(tasks := arguments.tasks or []) > 1:
        raise PraxisError("--sim takes one --task, or none for each cube in turn")
    with needs_extra("sim"):
        from praxis_ros.evaluation.simulated import Scenario, evaluate

    overrides = {**given.overrides, **({"task": tasks[0]} if tasks else {})}
    settings = SettingsOptions(given.config, overrides).settings("droid")
    results = Results(arguments.output, "Evaluation in simulation")
    bundle = arguments.bundle or (None if arguments.server else settings.bundle or demo_bundle())
    with closing(open_endpoint(bundle, arguments.server, arguments.latency)) as endpoint:
        description = endpoint.description
        check_rig("droid", description.policy.rig)
        results.notes = list(description.notices)
        if arguments.mislead:
            results.notes.append("The policy was told another cube than the one that counts.")
        results.subtitle = (
            f"Scenes {seeds[0]} to {seeds[-1]}, played by {description.name} "
            f"({description.backend}, {description.precision}). Schedule: {settings.schedule.mode}"
            f", with {arguments.latency:g} s of latency."
        )
        results.details = {
            "bundle_digest": description.digest,
            "precision": description.precision,
            "seed": seeds.start,
            "schedule": settings.schedule.mode,
            "latency_s": arguments.latency,
            "time_limit_s": seconds,
            "misled": arguments.mislead,
            "overrides": given.overrides,
            "notices": description.notices,
        }
        scenario = Scenario(settings, description.policy.views, seconds, arguments.mislead)
        evaluate(scenario, endpoint, seeds, results)
    return results
