"""Runs the real node and the simulated drivers as child processes."""

import ctypes
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from praxis_ros.errors import PraxisError
from praxis_ros.inference.worker import PR_SET_PDEATHSIG
from praxis_ros.settings import dump_settings, make_settings

# The same as config/synthetic.yaml, which an installed package may not have beside it.
SYNTHETIC_LIMITS = {
    "arm.workspace_min": (-2.0, -2.0, -2.0),
    "arm.workspace_max": (2.0, 2.0, 2.0),
    "guard.max_camera_age": 2.0,
    "guard.max_state_age": 2.0,
    "guard.max_tick_gap": 2.0,
    "guard.frozen_time": 3.0,
    "guard.max_speed": 15.0,
    "guard.max_turn_speed": 50.0,
    "guard.max_following_distance": 1.0,
    "guard.max_following_angle": 3.0,
    "guard.inference_timeout": 30.0,
}
LOOPBACK = {"ROS_AUTOMATIC_DISCOVERY_RANGE": "LOCALHOST", "ROS_STATIC_PEERS": ""}
FIRST_ACTION_TIMEOUT = 300.0  # s
EXIT_TIMEOUT = 20.0


def cell_namespace() -> str:
    """One of its own, so that no real controller can be listening to the cell's commands."""
    return f"/praxis_demo_{os.getpid()}"


@contextmanager
def running_node(
    bundle: Path, output: Path, values: Mapping[str, object]
) -> Iterator["subprocess.Popen[bytes]"]:
    """The node starts by itself once its inputs are good. `values` are over the defaults."""
    output.mkdir(parents=True, exist_ok=True)
    config = output / "config.yaml"
    config.write_text(dump_settings(make_settings(values)), "utf-8")
    arguments = ["--ros-args", "-r", f"__ns:={cell_namespace()}", "-p", "autostart:=true"]
    arguments += ["-r", "/clock:=clock", "-r", "/diagnostics:=diagnostics"]
    for name, path in (("config", config), ("bundle", bundle), ("output", output)):
        quoted = str(path.absolute()).replace("'", "''")
        arguments += ["-p", f"{name}:='{quoted}'"]
    with _child(["praxis_ros.ros.main", *arguments]) as node:
        yield node


@contextmanager
def running_cell(
    bundle: Path, output: Path, values: Mapping[str, object], drivers: Sequence[Sequence[str]]
) -> Iterator["subprocess.Popen[bytes]"]:
    """Yields the node once it has published an action. `drivers`: each driver's arguments."""
    with ExitStack() as children:
        for arguments in drivers:
            command = ["export_tools.demo.drivers", "--namespace", cell_namespace(), *arguments]
            children.enter_context(_child(command))
        node = children.enter_context(running_node(bundle, output, {**SYNTHETIC_LIMITS, **values}))
        wait_for_lines(node, output / "actions.csv", 2)
        yield node


def wait_for_lines(node: "subprocess.Popen[bytes]", actions: Path, count: int) -> None:
    """The file exists once the bundle has loaded, and for an instant before, when the node tries
    its paths. The first line is the header."""
    deadline = time.monotonic() + FIRST_ACTION_TIMEOUT
    while not (actions.exists() and actions.read_bytes().count(b"\n") >= count):
        if time.monotonic() > deadline:
            raise PraxisError("the node published no action; its messages above say why")
        check_alive(node)
        time.sleep(0.01)


def check_alive(node: "subprocess.Popen[bytes]") -> None:
    if (status := node.poll()) is not None:
        raise PraxisError(f"the node ended early with status {status}; its messages above say why")


@contextmanager
def _child(command: list[str]) -> Iterator["subprocess.Popen[bytes]"]:
    prctl = ctypes.CDLL(None).prctl
    process = subprocess.Popen(
        [sys.executable, "-m", *command],
        env=os.environ | LOOPBACK,
        process_group=0,  # Ctrl-C comes here first, so that the node stops before its inputs do
        preexec_fn=lambda: prctl(PR_SET_PDEATHSIG, signal.SIGTERM),
    )
    try:
        yield process
    finally:
        process.terminate()
        try:
            process.wait(EXIT_TIMEOUT)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()
