"""Tiny checkpoints and their bundles, kept between test runs until the sources change."""

import fcntl
import functools
import hashlib
import importlib.metadata
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from support.episode import TASK

TASKS = (TASK, "Open the drawer")
ROOT = Path(__file__).parents[2]
KEPT_SECONDS = 24 * 3600
# Small cameras keep the other rigs quick, and their settings cover what DROID's leave out.
OVERRIDES = {
    "droid": {},
    "yam": {"tile": (32, 64), "camera": (40, 64), "max_context_chunks": 2, "cfg_scale": 3.0},
    "so101": {"camera": (64, 96)},
}
CHECKPOINT_SOURCES = ("export_tools/synthetic", "test/support/built.py")
BUNDLE_SOURCES = (
    *CHECKPOINT_SOURCES,
    "export_tools",
    *("praxis_ros/bundle", "praxis_ros/runtime", "praxis_ros/policy", "praxis_ros/checks"),
)


@functools.cache
def checkpoint(rig):
    def build(folder):
        from export_tools.synthetic.writer import synthesize

        synthesize(folder, rig, **OVERRIDES[rig])

    return _cached(f"checkpoint-{rig}", CHECKPOINT_SOURCES, build)


def ready_bundle(rig):
    """`PRAXIS_TEST_BUNDLES` may name a folder of bundles, one a rig, exported from `checkpoint`."""
    folder = os.environ.get("PRAXIS_TEST_BUNDLES")
    return Path(folder, rig) if folder and Path(folder, rig).is_dir() else None


@functools.cache
def bundle(rig):
    if ready := ready_bundle(rig):
        return ready
    source = checkpoint(rig)

    def build(folder):
        tasks = [word for task in TASKS for word in ("--task", task)]
        command = ["export", str(source), "--output", str(folder), "--backend", "cpu", *tasks]
        subprocess.run([sys.executable, "-m", "praxis_ros", *command], check=True, cwd=ROOT)

    return _cached(f"bundle-{rig}", BUNDLE_SOURCES, build)


def _cached(name, sources, build):
    cache = Path(tempfile.gettempdir()) / f"praxis-tests-{os.getuid()}"
    cache.mkdir(exist_ok=True)
    folder = cache / f"{name}-{_digest(sources)}"
    with (cache / f"{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # test runs side by side build it once
        for old in cache.glob(f"{name}-*"):
            if old != folder and time.time() - old.stat().st_mtime > KEPT_SECONDS:
                shutil.rmtree(old)
        if not folder.exists():
            build(folder)
    return folder


@functools.cache
def _digest(sources):
    names = ("torch", "lerobot", "executorch", "ros-rclpy")  # a robot's install lacks some
    versions = [
        each.version for name in names for each in importlib.metadata.distributions(name=name)
    ]
    digest = hashlib.sha256(" ".join(versions).encode())
    for source in sources:
        for path in sorted([ROOT / source, *(ROOT / source).rglob("*.py")]):
            if path.is_file() and not {"bench", "demo"} & set(path.relative_to(ROOT).parts):
                digest.update(path.read_bytes())
    return digest.hexdigest()[:16]
