"""`praxis eval`"""

import argparse
from contextlib import closing
from functools import partial

from praxis_ros.errors import PraxisError, needs_extra
from praxis_ros.evaluation import reset
from praxis_ros.evaluation.plan import EvaluationPlan
from praxis_ros.evaluation.results import FILES, Results
from praxis_ros.evaluation.sim_settings import simulation_settings
from praxis_ros.inference.opening import open_endpoint
from praxis_ros.replay.commands import options
from praxis_ros.replay.feed import SettingsOptions
from praxis_ros.replay.output import claimed
from praxis_ros.settings.files import check_rig
from praxis_ros.sim.command import add_arm_option, require_ros
from praxis_ros.sim.scene import SEEDS

EXAMPLE = """
praxis eval --task "Open the drawer" --task "Wipe the table" --record --output monday
praxis eval --output monday --resume
praxis eval --episodes 200 --home --reset ./reset_scene.sh --output night
praxis eval --sim --episodes 20 --output scores
praxis eval --sim --episodes 20 --output slow --latency 0.6 --set schedule.mode=overlap
"""
MAX_EPISODES = 10_000
VERDICT_SECONDS = 3.0
SIM_ONLY = ("bundle", "server", "config", "latency", "mislead", "arm")
NODE_ONLY = ("record", "resume", "home", "reset")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--episodes", type=int, metavar="N", help="Play this many episodes (default: 20).")
    options.add_output_option(parser, ", ".join(FILES))
    add(
        "--task",
        action="append",
        dest="tasks",
        metavar="TEXT",
        help="Play this task; repeat it for several in turn (default: each of the bundle's). "
        "--sim takes one, which must name red, green or blue (default: each cube in turn).",
    )
    add(
        "--seed",
        type=int,
        metavar="N",
        help="The first episode's noise seed; each later one adds 1,000. With --sim, the first "
        "scene; the rest count up (default: 0).",
    )
    add(
        "--seconds",
        type=options.seconds,
        help="Each episode's time limit (default: 60, or 20 with --sim).",
    )
    options.add_settings_options(parser)

    add = parser.add_argument_group("through the running node").add_argument
    add(
        "--record",
        action="store_true",
        help="Have the node record each episode into recordings/ of the output folder, at that "
        "path on its own machine.",
    )
    add(
        "--resume",
        action="store_true",
        help="Continue the evaluation in the output folder, with its options, node and bundle. "
        "--episodes may change. It is unattended only if you give --reset again.",
    )
    add("--home", action="store_true", help="Send the arm to arm.home before each episode.")
    add(
        "--reset",
        metavar="COMMAND",
        help="Run unattended: this shell command resets the scene before each episode, and THE ARM "
        "THEN STARTS BY ITSELF. It gets PRAXIS_EPISODE, PRAXIS_TASK and PRAXIS_SEED, and up to "
        f"{reset.MAX_SECONDS} s. Your detector judges through the node's service ~/finish.",
    )
    add(
        "--verdict-seconds",
        type=options.seconds,
        metavar="SECONDS",
        help="With --reset: how long to wait for a verdict after an episode has ended. Without "
        f"one it is a failure (default: {VERDICT_SECONDS:g}).",
    )

    group = parser.add_argument_group("in simulation, where --config also applies")
    add = group.add_argument
    add("--sim", action="store_true", help="Play in the simulated cell, without ROS or the node.")
    options.add_policy_options(group, "Instead of the demo's policy, run", required=False)
    add(
        "--latency",
        type=options.seconds,
        default=0.0,
        metavar="SECONDS",
        help="Delay each chunk this long, as a slower computer would (default: one tick).",
    )
    add_arm_option(group)
    add("--mislead", action="store_true", help="As a control, name the wrong cube to the policy.")


@options.tidy_when_terminated()
def run(arguments: argparse.Namespace) -> int:
    if arguments.episodes is not None and not 0 < arguments.episodes <= MAX_EPISODES:
        raise PraxisError(f"--episodes must be from 1 to {MAX_EPISODES}")
    if arguments.seconds == 0:
        raise PraxisError("--seconds must be above 0")
    if arguments.reset is not None and not arguments.reset.strip():
        raise PraxisError("--reset is empty. Give a command, or `true` if nothing needs a reset")
    if arguments.verdict_seconds is not None and not arguments.reset:
        raise PraxisError("--verdict-seconds needs --reset")
    for name in NODE_ONLY if arguments.sim else SIM_ONLY:
        if getattr(arguments, name):
            raise PraxisError(
                f"--{name} is for an evaluation through the node. Leave it out, or --sim"
                if arguments.sim
                else f"--{name} needs --sim. Without that, the running node has its own settings"
            )
    # `--seed` numbers the episodes here, and must not set the parameter `seed`.
    given = options.read_choices(argparse.Namespace(**vars(arguments) | {"seed": None}))
    arguments.output = arguments.output.expanduser()
    with claimed(arguments.output):
        results = (_simulate if arguments.sim else _through_node)(arguments, given)
    if results.episodes:
        print(f"{results.verdict()}\nReport: {results.folder / 'report.html'}")
    return 0


def _through_node(arguments: argparse.Namespace, given: SettingsOptions) -> Results:
    require_ros()
    from praxis_ros.evaluation.cell import Evaluation, evaluate
    from praxis_ros.evaluation.unattended import UnattendedEvaluation

    chosen = vars(arguments) | {"set": given.overrides or None}
    chosen |= {"record": arguments.record or None, "home": arguments.home or None}
    chosen["namespace"] = options.read_namespace(arguments) if arguments.namespace else None
    overrides = {
        name: chosen[name] for name in EvaluationPlan.__struct_fields__ if chosen[name] is not None
    }
    wait = VERDICT_SECONDS if arguments.verdict_seconds is None else arguments.verdict_seconds
    unattended = partial(UnattendedEvaluation, reset=arguments.reset, wait=wait)
    kind = unattended if arguments.reset else Evaluation
    return evaluate(arguments.output, overrides, kind, resumes=arguments.resume)


def _simulate(arguments: argparse.Namespace, given: SettingsOptions) -> Results:
    first = arguments.seed or 0
    seeds = range(first, first + (arguments.episodes or 20))
    if seeds.start < 0 or seeds.stop > SEEDS:
        raise PraxisError(f"--seed must be from 0 to {SEEDS - len(seeds)}")
    if len(tasks := arguments.tasks or []) > 1:
        raise PraxisError("--sim takes one --task, or none for each cube in turn")
    with needs_extra("sim"):
        from praxis_ros.evaluation.simulated import Scenario, evaluate

    chosen = {"task": next(iter(tasks), None), "max_episode_time": arguments.seconds}
    chosen |= {"bundle": arguments.bundle, "server": arguments.server}
    arm = arguments.arm or "franka"
    settings, seconds = simulation_settings(given, chosen, arm)
    results = Results(arguments.output, "Evaluation in simulation")
    bundle = settings.bundle or (None if settings.server else arguments.demo_bundle())
    with closing(open_endpoint(bundle, settings.server, arguments.latency)) as endpoint:
        description = endpoint.description
        check_rig("droid", description.policy.rig)
        results.notes = list(description.notices)
        if arguments.mislead:
            results.notes.append("The policy was told another cube than the one that counts.")
        results.subtitle = (
            f"Scenes {seeds[0]} to {seeds[-1]} on the {arm}, played by {description.name} "
            f"({description.backend}, {description.precision}). Schedule: {settings.schedule.mode}"
            f", with {arguments.latency:g} s of latency."
        )
        results.details = {
            "bundle_digest": description.digest,
            "precision": description.precision,
            "arm": arm,
            "seed": seeds.start,
            "schedule": settings.schedule.mode,
            "latency_s": arguments.latency,
            "time_limit_s": seconds,
            "misled": arguments.mislead,
            "overrides": given.overrides,
            "notices": description.notices,
        }
        scenario = Scenario(settings, description.policy.views, seconds, arguments.mislead)
        evaluate(scenario, endpoint, seeds, results, arm)
    return results
