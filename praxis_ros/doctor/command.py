"""`praxis doctor`"""

import argparse
import dataclasses
import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from praxis_ros.bags import Bag
from praxis_ros.bundle.folder import Bundle
from praxis_ros.control.setup import STAND_IN_WEIGHTS, is_live
from praxis_ros.doctor.calibration import calibrated_values, check_calibration
from praxis_ros.doctor.cameras import canvas_picture
from praxis_ros.doctor.draft import Draft
from praxis_ros.doctor.examine import check_config, examine
from praxis_ros.doctor.findings import Finding, error, ok, warning
from praxis_ros.doctor.machine import check_machine
from praxis_ros.doctor.server import check_server
from praxis_ros.doctor.topic_source import BagTopicSource, TopicSource
from praxis_ros.errors import PraxisError
from praxis_ros.inference.endpoint import Description
from praxis_ros.inference.opening import open_endpoint
from praxis_ros.recording.reader import is_recording
from praxis_ros.replay.commands import options
from praxis_ros.replay.output import refuse_inside
from praxis_ros.replay.sources import resolver
from praxis_ros.rigs import RIGS
from praxis_ros.rigs.so101 import SO101
from praxis_ros.settings import Settings

EXAMPLE = """praxis doctor --bundle bundle --config robot.yaml --live
praxis doctor --bag my_bag --rig droid --draft robot.yaml"""
LIVE_SECONDS = 3.0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_policy_options(parser, "Check that this machine can use", required=False)
    options.add_settings_options(parser)
    sources = parser.add_mutually_exclusive_group()
    sources.add_argument("--bag", type=Path, help="Check the config against this bag.")
    sources.add_argument(
        "--live",
        action="store_true",
        help="Check the config against the running ROS graph, after 3.5 to 10 s of discovery.",
    )
    parser.add_argument(
        "--seconds",
        type=options.not_negative,
        help=f"Listen for this long (default: the whole bag, or {LIVE_SECONDS:g} s of a graph).",
    )
    parser.add_argument(
        "--canvas",
        type=Path,
        metavar="PNG",
        help="Save a picture of what the policy sees to this file (default: a temporary file).",
    )
    parser.add_argument(
        "--draft",
        type=Path,
        metavar="YAML",
        help="Write a config that fits the bag or graph to this new file, and check it.",
    )
    parser.add_argument(
        "--rig",
        choices=list(RIGS),
        help="The rig, if no bundle or config names one (default: droid).",
    )
    parser.add_argument(
        "--calibration",
        type=Path,
        metavar="JSON",
        help="Compute an SO-101's joint offsets and gripper travel from this file of "
        "lerobot-calibrate. They go into a draft, and a config is checked against them.",
    )
    parser.add_argument("--json", action="store_true", help="Print the findings as JSON.")


@options.tidy_when_terminated()
def run(arguments: argparse.Namespace) -> int:
    _check_arguments(arguments)
    bundle = Bundle.open(arguments.bundle) if arguments.bundle else None
    server = open_endpoint(server=arguments.server) if arguments.server else None
    described = Description.of(bundle) if bundle else server.description if server else None
    given = options.read_choices(arguments)
    rig = described.policy.rig if described else arguments.rig
    calibrated = calibrated_values(arguments.calibration) if arguments.calibration else {}
    if calibrated and (rig := rig or SO101.name) != SO101.name:
        raise PraxisError(f"--calibration is for an SO-101, and the rig is {rig}. Leave it out.")
    settings = None
    if not arguments.draft and (
        arguments.config or given.overrides or arguments.bag or arguments.live
    ):
        settings = given.settings(rig)
        rig = settings.rig.name
    if settings is not None and described is not None:
        described.task(settings.task)

    findings = list(check_machine(bundle, is_client=bool(server)))
    if server is not None:
        findings += check_server(server)
    if arguments.config:
        findings.append(ok("config", f"{arguments.config} is valid for the rig {rig}"))
    if arguments.bag or arguments.live:
        with _open_source(arguments) as source:
            if settings is None:
                draft = _draft(source, arguments, described, rig or Settings.rig_name, calibrated)
                settings = draft.settings
                text = f"drafted {arguments.draft}; its comments say what to edit"
                findings += [ok("config", text), *draft.warnings]
            findings += _examine(source, arguments, described, settings)
    elif settings is not None:
        findings += check_config(settings)
    findings += check_calibration(settings, calibrated) if calibrated else ()
    if described and described.stand_in and (settings is None or is_live(settings)):
        fix = "Use a real checkpoint. For a simulator, add --set simulated_robot=true"
        findings.append(error("server" if server else "bundle", STAND_IN_WEIGHTS.message, fix))
    _print(findings, arguments)
    return int(any(finding.level == "error" for finding in findings))


def _check_arguments(arguments: argparse.Namespace) -> None:
    if arguments.draft and arguments.config:
        raise PraxisError("--draft writes a new config. Leave out --config.")
    for flag, path in (("--canvas", arguments.canvas), ("--draft", arguments.draft)):
        if path and not (arguments.bag or arguments.live):
            raise PraxisError(f"{flag} needs something to look at. Add --bag BAG or --live.")
        if path and path.exists():
            raise PraxisError(f"{path} exists already. Give {flag} a new file.")
        if path and not path.parent.is_dir():
            raise PraxisError(f"the folder {path.parent} does not exist. Create it first.")


@contextmanager
def _open_source(arguments: argparse.Namespace) -> Iterator[TopicSource]:
    if arguments.bag:
        bag = Bag(arguments.bag)
        if is_recording(bag):
            raise PraxisError(
                f"{bag.path} was written by praxis_ros and holds no driver's topics. "
                "Give a bag from `ros2 bag record`, or run `praxis replay` on this one."
            )
        for path in filter(None, (arguments.canvas, arguments.draft)):
            refuse_inside(bag, path)
        yield BagTopicSource(bag, arguments.seconds)
        return
    try:
        from praxis_ros.doctor.live import open_graph
    except ImportError as error:
        raise PraxisError(
            f"--live needs ROS 2 ({error}). Run: source /opt/ros/jazzy/setup.bash"
        ) from None
    with open_graph(arguments.seconds or LIVE_SECONDS) as source:
        yield source


def _draft(
    source: TopicSource,
    arguments: argparse.Namespace,
    described: Description | None,
    rig: str,
    calibrated: dict[str, object],
) -> Draft:
    given = options.read_choices(arguments)
    given = dataclasses.replace(given, overrides={**calibrated, **given.overrides})
    views = described.policy.views if described else RIGS[rig].views
    draft = Draft(source, RIGS[rig], views, given)
    with arguments.draft.open("x", encoding="utf-8") as file:
        file.write(draft.text())
    return draft


def _examine(
    source: TopicSource,
    arguments: argparse.Namespace,
    described: Description | None,
    settings: Settings,
) -> Iterator[Finding]:
    policy = described.policy if described else None
    views = policy.views if policy else settings.rig.views
    found = examine(source, settings, views, resolver(arguments.namespace))
    yield from found.findings
    if isinstance(source, BagTopicSource):
        for text in source.bag.warnings:
            yield warning("bag", text, "Nothing, if what was read is enough; else record again")
    if found.frames:
        path = arguments.canvas or Path(tempfile.mkdtemp(prefix="praxis-doctor-"), "canvas.png")
        with path.open("xb") as picture:
            picture.write(canvas_picture(policy, settings.rig, found.frames, found.camera_topics))
        what = "what the policy sees" if policy else "the views (--bundle adds the policy's crop)"
        yield ok("canvas", f"{path} shows {what}: look for swapped cameras and colours")


def _print(findings: list[Finding], arguments: argparse.Namespace) -> None:
    if arguments.json:
        print(json.dumps([finding._asdict() for finding in findings], indent=2))
        return
    for level, subject, text, fix in findings:
        print(f"{level if level == 'ok' else level.upper():8}{subject:9}{text}")
        if fix:
            print(f"{'':8}{'fix':9}{fix}")
    levels = [finding.level for finding in findings]
    print(f"\nErrors: {levels.count('error')}. Warnings: {levels.count('warning')}.")
    if not (arguments.bundle or arguments.server):
        print("Add --bundle DIR to check a bundle against this machine.")
    if not (arguments.bag or arguments.live):
        print("Add --bag BAG or --live to check the config against a bag or the running graph.")
