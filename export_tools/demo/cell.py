"""Runs the real node as a child process, on loopback and in a namespace of its own."""

import ctypes
import os
import signal
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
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
    "guard.check_response": False,
    "guard.check_gripper": False,
    "guard.inference_timeout": 30.0,
}
LOOPBACK = {"ROS_AUTOMATIC_DISCOVERY_RANGE": "LOCALHOST", "ROS_STATIC_PEERS": ""}
LOAD_TIMEOUT, EXIT_TIMEOUT = 300.0, 20.0  # s

type Process = subprocess.Popen[bytes]


def cell_namespace() -> str:
    """Unique, so that no real controller can be subscribed to the simulated cell's commands."""
    return f"/praxis_demo_{os.getpid()}"


@contextmanager
def running_node(bundle: Path, output: Path, values: Mapping[str, object]) -> Iterator[Process]:
    """The node starts by itself once its inputs are good. `values` override the defaults."""
    output.mkdir(parents=True, exist_ok=True)
    config = output / "config.yaml"
    config.write_text(dump_settings(make_settings(values)), "utf-8")
    arguments = ["--ros-args", "-r", f"__ns:={cell_namespace()}", "-p", "autostart:=true"]
    arguments += ["-p", "simulated_robot:=true"]
    arguments += ["-r", "/clock:=clock", "-r", "/diagnostics:=diagnostics"]
    for name, path in (("config", config), ("bundle", bundle), ("output", output)):
        quoted = str(path.absolute()).replace("'", "''")
        arguments += ["-p", f"{name}:='{quoted}'"]
    with running_python("-m", "praxis_ros.ros.main", *arguments) as node:
        yield node


def check_alive(node: Process) -> None:
    if (status := node.poll()) is not None:
        raise PraxisError(f"the node ended early with status {status}; its messages above say why")


@contextmanager
def running_python(*arguments: str) -> Iterator[Process]:
    prctl = ctypes.CDLL(None).prctl
    process = subprocess.Popen(
        [sys.executable, *arguments],
        env=os.environ | LOOPBACK,
        process_group=0,  # Ctrl-C reaches only the parent, which ends its children in order
        preexec_fn=lambda: prctl(PR_SET_PDEATHSIG, signal.SIGTERM),
    )
    try:
        yield process
    finally:
        terminate(process)


def terminate(process: Process) -> None:
    process.terminate()
    try:
        process.wait(EXIT_TIMEOUT)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()
