"""The `praxis` command. A subcommand's module is imported only when it is called."""

import argparse
import importlib
import io
import sys
import textwrap
from collections.abc import Sequence
from typing import NoReturn

from praxis_ros import __version__
from praxis_ros.credentials import without_secrets
from praxis_ros.errors import PraxisError

# name -> (module with `EXAMPLE`, `add_arguments(parser)` and `run(arguments)`, one line of help)
COMMANDS = {
    "demo": ("export_tools.commands.demo", "watch a small policy pick up cubes in simulation"),
    "sim": ("praxis_ros.sim.command", "run the simulated cell alone, on ROS topics"),
    "eval": ("praxis_ros.evaluation.command", "count a policy's successes over many episodes"),
    "synth": ("export_tools.commands.synth", "write a checkpoint with synthetic weights"),
    "export": ("export_tools.commands.export", "turn a checkpoint into a bundle"),
    "add-task": ("export_tools.commands.add_task", "add tasks to a bundle without recompiling"),
    "inspect": ("praxis_ros.bundle.inspect", "verify a bundle and describe it"),
    "verify": ("praxis_ros.checks.verify", "check a bundle's kernels and actions on this machine"),
    "tune": ("praxis_ros.checks.tune", "choose a bundle's fastest kernels on this machine"),
    "serve": ("praxis_ros.server.command", "serve a bundle to other machines"),
    "replay": ("praxis_ros.replay.commands.replay", "run a bundle on a recorded bag"),
    "compare": ("praxis_ros.evaluation.compare_command", "compare two bundles, or two evaluations"),
    "dataset": ("export_tools.commands.dataset", "turn recordings into a LeRobot dataset"),
    "doctor": ("praxis_ros.doctor.command", "check a bundle, a config and a bag or live graph"),
    "bench": ("export_tools.commands.bench", "measure speed and accuracy beside LeRobot"),
}
# pathlib raises a bare RuntimeError for these two mistakes in a path.
PATH_MISTAKES = {
    "Could not determine home": "a path begins with ~NAME, and there is no such user. Write ~/NAME",
    "Symlink loop": "{error}: the link leads back to itself. Give another path",
}
EXPORT_PACKAGES = {"torch", "lerobot", "transformers", "triton", "safetensors", "huggingface_hub"}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(without_secrets(message))


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    parser = _Parser(
        prog="praxis",
        description="Praxis-1 on a ROS 2 robot.",
        epilog="Begin with `praxis demo`. `praxis COMMAND --help` has an example of each command.",
    )
    parser.add_argument("--version", action="version", version=f"praxis {__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    parsers = {
        name: subparsers.add_parser(name, help=summary, description=summary)
        for name, (_, summary) in COMMANDS.items()
    }
    name = parser.parse_args(words[:1]).command
    if isinstance(sys.stdout, io.TextIOWrapper):  # a file's name need not be valid text
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        return _run(name, parsers[name], words[1:])
    except (PraxisError, OSError) as error:
        print(without_secrets(f"praxis {name}: {error}"), file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130


def _demo_bundle() -> object:
    """For `eval --sim` without a bundle. Only this module may import `export_tools`."""
    return importlib.import_module("export_tools.demo.cache").demo_bundle()


def _run(name: str, parser: argparse.ArgumentParser, words: list[str]) -> int:
    try:
        module = importlib.import_module(COMMANDS[name][0])
        parser.formatter_class = argparse.RawDescriptionHelpFormatter
        parser.epilog = "example:\n" + textwrap.indent(module.EXAMPLE.strip(), "  ")
        module.add_arguments(parser)
        parser.set_defaults(demo_bundle=_demo_bundle)
        return int(module.run(parser.parse_args(words)))
    except RuntimeError as error:
        for start, message in PATH_MISTAKES.items():
            if str(error).startswith(start):
                raise PraxisError(message.format(error=error)) from None
        raise
    except ModuleNotFoundError as error:
        if error.name not in EXPORT_PACKAGES:
            raise
        raise PraxisError(
            f"this command needs {error.name}, which a robot's install leaves out. "
            'In a clone of praxis_ros, run: pip install ".[export]"'
        ) from error
