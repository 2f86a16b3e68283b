"""Builds interface packages with colcon on the ROS wheels, and keeps them between test runs."""

import contextlib
import ctypes
import functools
import importlib
import importlib.util
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import numpy as np
from support.built import ROOT, _cached

SOURCES = (
    "interfaces/action/RunTask.action",
    "interfaces/CMakeLists.txt",
    "interfaces/package.xml",
)
PYTHON = f"python{sys.version_info.major}.{sys.version_info.minor}"
GRIPPER = "float64 position\nfloat64 effort\nbool stalled\nbool reached_goal\n"
# Packages that come with a ROS installation and not as wheels: the types that the node uses,
# with their published fields.
DEFINITIONS = {
    "control_msgs": {
        "msg/GripperCommand.msg": "float64 position\nfloat64 max_effort\n",
        "action/GripperCommand.action": f"GripperCommand command\n---\n{GRIPPER}---\n{GRIPPER}",
        "action/ParallelGripperCommand.action": (
            "sensor_msgs/JointState command\n---\n"
            "sensor_msgs/JointState state\nbool stalled\nbool reached_goal\n---\n"
            "sensor_msgs/JointState state\n"
        ),
    },
    "moveit_msgs": {
        "srv/ServoCommandType.srv": (
            "int8 JOINT_JOG=0\nint8 TWIST=1\nint8 POSE=2\nint8 command_type\n---\nbool success\n"
        ),
    },
    "tf2_msgs": {"msg/TFMessage.msg": "geometry_msgs/TransformStamped[] transforms\n"},
}


def underlay(folder):
    """The environment's ROS, without the paths of the machine that its wheels were built on."""
    if "ROS_DISTRO" in os.environ:
        return dict(os.environ)
    shutil.copytree(Path(sys.prefix, "share"), folder / "share")
    for name in "lib", "include", "bin":
        (folder / name).symlink_to(Path(sys.prefix, name))
    for path in folder.glob("share/*/cmake/*.cmake"):
        text = re.sub(r'/opt/python/[^";]*numpy[^";]*', np.get_include(), path.read_text())
        path.write_text(re.sub(r'/opt/python/[^";]*', sysconfig.get_path("include"), text))
    search = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    prefixes = dict.fromkeys(("AMENT_PREFIX_PATH", "CMAKE_PREFIX_PATH"), str(folder))
    return os.environ | prefixes | {"PATH": search, "VIRTUAL_ENV": sys.prefix}


def _built(name, sources, write_sources):
    def build(folder):
        staging = folder.with_name(f"{folder.name}-partial")
        shutil.rmtree(staging, ignore_errors=True)
        write_sources(staging / "src")
        env = underlay(staging / ".underlay")
        command = [sys.executable, "-m", "colcon", "build", "--base-paths", "src"]
        result = subprocess.run(command, cwd=staging, env=env, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr
        staging.rename(folder)

    return _cached(name, (*sources, "test/support/interfaces.py"), build)


@functools.cache
def workspace():
    """A clone and the link to its interfaces, built by the commands of docs/episodes.md."""

    def write_sources(src):
        clone = src / "praxis_ros"
        for name in "praxis_ros", "export_tools", "launch", "config", "resource", "interfaces":
            shutil.copytree(ROOT / name, clone / name, ignore=shutil.ignore_patterns("__pycache__"))
        for name in "package.xml", "setup.py", "setup.cfg", "pyproject.toml":
            shutil.copy(ROOT / name, clone)
        (src / "praxis_ros_interfaces").symlink_to("praxis_ros/interfaces")

    return _built("interfaces", SOURCES, write_sources)


def _write_package(src, package):
    """With the build files of `interfaces/`."""
    files = DEFINITIONS[package]
    needed = sorted(set(re.findall(r"(\w+)/", "".join(files.values()))))
    cmake = (ROOT / "interfaces/CMakeLists.txt").read_text()
    found = "".join(f"find_package({name} REQUIRED)\n" for name in needed)
    cmake = cmake.replace("rosidl_generate_interfaces", f"{found}rosidl_generate_interfaces")
    cmake = cmake.replace("action/RunTask.action", " ".join([*files, "DEPENDENCIES", *needed]))
    manifest = (ROOT / "interfaces/package.xml").read_text()
    for name, text in (files | {"CMakeLists.txt": cmake, "package.xml": manifest}).items():
        path = src / package / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text.replace("praxis_ros_interfaces", package))


def _with_prefix(env, prefix):
    added = {"PYTHONPATH": f"lib/{PYTHON}/site-packages", "LD_LIBRARY_PATH": "lib"}
    return env | {
        name: os.pathsep.join([str(prefix / path), *filter(None, [env.get(name)])])
        for name, path in added.items()
    }


@functools.cache
def _load(prefix):
    """Into this process, which began without the package's libraries on its path."""
    libraries = list(prefix.glob("lib/*.so"))
    for _ in libraries:  # each loads once those that it needs have
        for library in libraries:
            with contextlib.suppress(OSError):
                ctypes.CDLL(str(library))
    sys.path.append(str(prefix / "lib" / PYTHON / "site-packages"))


@functools.cache
def _prefix(package):
    """None if a ROS installation has the package."""
    if importlib.util.find_spec(package):
        return None
    write_sources = functools.partial(_write_package, package=package)
    return _built(package, SOURCES, write_sources) / "install" / package


def provide(graph, package):
    """Make one of `DEFINITIONS` importable here, and in the processes that the graph starts."""
    if prefix := _prefix(package):
        _load(prefix)
        graph.environment = _with_prefix(graph.environment, prefix)


def environment(env):
    """`env`, with the interface package alone added."""
    return _with_prefix(env, workspace() / "install/praxis_ros_interfaces")


def action_type():
    _load(workspace() / "install/praxis_ros_interfaces")
    return importlib.import_module("praxis_ros_interfaces.action").RunTask
