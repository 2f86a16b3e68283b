"""Options that `replay`, `compare` and `doctor` share."""

import argparse
import math
import signal
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from praxis_ros.errors import PraxisError
from praxis_ros.replay.feed import SettingsOptions
from praxis_ros.settings.parameters import is_ros_name

MAX_SECONDS = 86_400


def add_settings_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--config", type=Path, metavar="YAML", help="Read the node's parameters from this file."
    )
    parser.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="Override one parameter, such as schedule.mode=overlap. May be repeated.",
    )
    parser.add_argument(
        "--namespace", default="", help="Resolve relative topic names in this ROS namespace."
    )


def add_policy_options(parser: argparse.ArgumentParser, verb: str, *, required: bool) -> None:
    policy = parser.add_mutually_exclusive_group(required=required)
    policy.add_argument("--bundle", type=Path, metavar="DIR", help=f"{verb} this bundle.")
    served = f"{verb} the bundle of the `praxis serve` at this address, such as ws://gpu:8000."
    policy.add_argument("--server", metavar="URL", help=served)


def add_run_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "bag",
        type=Path,
        metavar="BAG",
        help="Read this bag (a folder, its metadata.yaml or one file) or recording of the node.",
    )
    add_policy_options(parser, "Run", required=True)
    parser.add_argument(
        "--output",
        type=Path,
        required=True,
        metavar="DIR",
        help="Write the report and the results to this folder, which must not hold earlier ones.",
    )
    add_settings_options(parser)
    parser.add_argument(
        "--task",
        metavar="TEXT",
        help="Run this task of the bundle (default: the config's or recording's, else the first).",
    )
    parser.add_argument(
        "--seed",
        type=int,
        metavar="N",
        help="Seed the policy's noise (default: the config's or recording's, else the bundle's).",
    )


def read_choices(arguments: argparse.Namespace) -> SettingsOptions:
    overrides = dict(_parse_assignment(text) for text in arguments.set)
    for name in ("task", "seed"):
        if (value := getattr(arguments, name, None)) is not None:
            overrides[name] = value
    if (namespace := arguments.namespace.strip("/")) and not is_ros_name(f"/{namespace}"):
        raise PraxisError(f"--namespace must be a ROS name such as /left, not {namespace!r}")
    return SettingsOptions(arguments.config, overrides, arguments.namespace)


def not_negative(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 <= value < math.inf:
        raise argparse.ArgumentTypeError(f"give a number of 0 or more, such as 0.5, not {text!r}")
    return value


def seconds(text: str) -> float:
    if (value := not_negative(text)) > MAX_SECONDS:
        raise argparse.ArgumentTypeError(f"give at most {MAX_SECONDS} seconds, not {text!r}")
    return value


@contextmanager
def tidy_when_terminated() -> Iterator[None]:
    """Unwind on SIGTERM, as on Ctrl-C: a CI's time limit must not leave unpacked bags behind."""
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():  # no other may set a handler
            before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
            stack.callback(signal.signal, signal.SIGTERM, before)
        yield


def print_warnings(warnings: Iterable[str]) -> None:
    for warning in warnings:
        print(f"warning: {warning}", file=sys.stderr)


def _parse_assignment(text: str) -> tuple[str, object]:
    name, equals, value = text.partition("=")
    if not equals:
        raise PraxisError(f"--set takes NAME=VALUE, such as guard.max_speed=0.5, not {text!r}")
    name = name.removesuffix(":").strip()  # ROS users type name:=value
    return name, value  # each parameter converts text to its own type
