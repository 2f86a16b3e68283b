"""Options and helpers that several commands share."""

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
NO_OVERWRITE = "Earlier results are never replaced"


def add_settings_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--config",
        type=Path,
        metavar="YAML",
        help="Read the node's parameters from this file (default: the built-in ones).",
    )
    add(
        "--set",
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="Override one parameter, such as schedule.mode=overlap. May be repeated.",
    )
    add(
        "--namespace",
        default="",
        help="The node's ROS namespace, for relative topic names. To remap a topic, --set it.",
    )


def add_policy_options(parser: argparse._ActionsContainer, verb: str, *, required: bool) -> None:
    policy = parser.add_mutually_exclusive_group(required=required)
    policy.add_argument("--bundle", type=Path, metavar="DIR", help=f"{verb} this bundle.")
    served = f"{verb} the bundle of the `praxis serve` at this address, such as ws://gpu:8000."
    policy.add_argument("--server", metavar="URL", help=served)


def add_output_option(
    parser: argparse.ArgumentParser, files: str, rule: str = NO_OVERWRITE
) -> None:
    text = f"Write {files} to this folder. {rule}."
    parser.add_argument("--output", type=Path, required=True, metavar="DIR", help=text)


def add_run_options(
    parser: argparse.ArgumentParser, files: Iterable[str], *, or_evaluation: bool = False
) -> None:
    add = parser.add_argument
    bag = "An MCAP, SQLite or ROS 1 bag (a folder, its metadata.yaml or one file), or a recording."
    bag += " Without --bundle and --server, the output folder of `praxis eval`." * or_evaluation
    add("bag", type=Path, metavar="BAG" + "|EVALUATION" * or_evaluation, help=bag)
    add_policy_options(parser, "Run", required=not or_evaluation)
    add_output_option(parser, ", ".join(files))
    add_settings_options(parser)
    default = "default: the config's or recording's, else the bundle's"
    add("--task", metavar="TEXT", help=f"Run this task ({default} first).")
    add("--seed", type=int, metavar="N", help=f"Seed the policy's noise ({default}).")


def read_choices(arguments: argparse.Namespace) -> SettingsOptions:
    overrides = dict(_parse_assignment(text) for text in arguments.set)
    for name in ("task", "seed"):
        if (value := getattr(arguments, name, None)) is not None:
            overrides[name] = value
    read_namespace(arguments)
    return SettingsOptions(arguments.config, overrides, arguments.namespace)


def read_namespace(arguments: argparse.Namespace) -> str:
    """Check `--namespace`, and return it as an absolute name."""
    if (namespace := arguments.namespace.strip("/")) and not is_ros_name(f"/{namespace}"):
        raise PraxisError(f"--namespace must be a ROS name such as /left, not {namespace!r}")
    return f"/{namespace}"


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
    """Turn a kill or a closed terminal into `SystemExit`, to tidy up as after Ctrl-C."""
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():  # only it may set a handler
            for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):
                if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                    before = signal.signal(number, lambda number, _: sys.exit(128 + number))
                    stack.callback(signal.signal, number, before)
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
