"""Can this machine run this bundle? No weights are loaded to find out."""

import importlib
import importlib.metadata
import shlex
from collections.abc import Iterator
from contextlib import suppress

from praxis_ros.bundle.folder import Bundle
from praxis_ros.bundle.tuning import tuning_file, tuning_name
from praxis_ros.doctor.findings import Finding, error, from_error, ok, warning
from praxis_ros.doctor.jetson import check_jetson
from praxis_ros.errors import PraxisError
from praxis_ros.runtime import gpu
from praxis_ros.runtime.host_memory import available_memory
from praxis_ros.runtime.opening import loader_for
from praxis_ros.runtime.text_encoder import TextEncoder

GIB = 2**30
CPU_RUNTIME_PACKAGES = ("executorch",)
PACKAGES = ("numpy", "ml-dtypes", "rosbags", "mcap")
ROS_MODULES = (
    "rclpy",
    "sensor_msgs.msg",
    "geometry_msgs.msg",
    "diagnostic_msgs.msg",
    "nav_msgs.msg",
)


def check_machine(bundle: Bundle | None, *, is_client: bool = False) -> Iterator[Finding]:
    # The text encoder runs on the CPU runtime. Without a bundle, so might the policy.
    needs_cpu_runtime = bundle.manifest.free_text if bundle else not is_client
    packages = loader_for(bundle).packages if bundle else ()
    yield from _packages({*packages, *(CPU_RUNTIME_PACKAGES if needs_cpu_runtime else ())})
    yield from check_jetson()
    if bundle is None:
        return
    manifest = bundle.manifest
    kind = f"{manifest.policy.rig}, {manifest.backend}, {manifest.precision}"
    yield ok("bundle", f"{bundle.path} is intact: {kind}; tasks: {len(manifest.tasks)}")
    for notice in bundle.notices():
        yield warning("bundle", notice, "For a real arm, export a real checkpoint with its check")
    try:
        if manifest.backend != "cpu":
            found = gpu.find_gpu()
            bundle.require_gpu(found.compute_capability, found.name)
            yield ok("gpu", f"{found.name} is the kind that the bundle was compiled for")
            yield _memory(bundle, found.name, found.free_bytes)
        else:
            yield _memory(bundle, "this machine", available_memory())
    except PraxisError as failure:
        yield from_error("gpu", failure, "Export the bundle again on this machine")
        return
    loader = loader_for(bundle)
    for check in loader.install_checks():
        try:
            yield ok("packages", check())
        except PraxisError as failure:
            yield from_error("packages", failure, "Export the bundle again on this machine")
    with suppress(PraxisError):  # a program that cannot be read has been reported above
        if loader.has_variants():
            yield _tuning(bundle)
    if manifest.free_text:
        try:
            TextEncoder(bundle).tokenize(bundle.task().text)
        except PraxisError as failure:
            yield from_error("packages", failure, 'In a clone, run: pip install ".[free-text]"')


def _tuning(bundle: Bundle) -> Finding:
    if tuning_file(bundle.manifest).exists():
        return ok("bundle", f"it has been tuned here: {tuning_name(bundle.tuning)}")
    text = "it has kernels to choose from, and this user has not tuned it here"
    return warning("bundle", text, f"Run: praxis tune {shlex.quote(str(bundle.path))}")


def _memory(bundle: Bundle, owner: str, free: int) -> Finding:
    needed = bundle.manifest.weight_bytes
    text = f"the weights take {needed / GIB:.2f} GiB, and {owner} has {free / GIB:.1f} GiB free"
    if free >= needed + loader_for(bundle).working_bytes():
        return ok("memory", text)
    fix = "Stop what else uses the memory, or use a machine with more"
    return (error if free < needed else warning)("memory", text, fix)


def _packages(runtime_packages: set[str]) -> Iterator[Finding]:
    versions = []
    for name in (*sorted(runtime_packages), *PACKAGES):
        try:
            versions.append(f"{name} {importlib.metadata.version(name)}")
        except importlib.metadata.PackageNotFoundError:
            flags = "--no-deps " if name in runtime_packages else ""  # or it installs PyTorch
            yield error("packages", f"{name} is not installed", f"Run: pip install {flags}{name}")
    yield ok("packages", ", ".join(versions))
    try:
        for module in ROS_MODULES:
            importlib.import_module(module)
        yield ok("packages", "rclpy and the message packages can be imported")
    except ImportError as failure:
        yield warning(
            "packages",
            f"ROS 2 cannot be imported ({failure}); replay works without it, the node does not",
            "Run: source /opt/ros/jazzy/setup.bash",
        )
