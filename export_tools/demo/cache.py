"""The tiny bundle that the demo builds once and keeps."""

import fcntl
import hashlib
import shutil
import subprocess
import sys
from pathlib import Path

import export_tools
from export_tools.cache import cache_folder
from praxis_ros.bundle.folder import Bundle
from praxis_ros.errors import PraxisError

TASK = "Move the banana to the right"


def demo_bundle() -> Path:
    """Building happens in child processes, so this one never imports PyTorch."""
    folder = cache_folder() / f"demo-{_exporter_digest()}"
    folder.mkdir(parents=True, exist_ok=True)
    checkpoint, bundle = folder / "checkpoint", folder / "bundle"
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # two demos at once build it once
        try:
            return Bundle.open(bundle).path
        except PraxisError:  # missing, or damaged
            for stale in (checkpoint, bundle):
                shutil.rmtree(stale, ignore_errors=True)
        print(f"First run: building a tiny policy in {folder}. This takes minutes.", flush=True)
        _praxis("synth", str(checkpoint), "--rig", "droid", "--size", "tiny")
        _praxis("export", str(checkpoint), "--output", str(bundle), "--task", TASK, "--backend=cpu")
    return bundle


def _praxis(*words: str) -> None:
    if subprocess.run([sys.executable, "-m", "praxis_ros", *words], check=False).returncode:
        raise PraxisError(f"`praxis {words[0]}` failed; its message above says why")


def _exporter_digest() -> str:
    """Changes with the code that makes a bundle, so that an upgrade never meets an old one."""
    root, digest = Path(export_tools.__file__).parent, hashlib.sha256()
    for path in sorted(root.rglob("*.py")):
        if path.relative_to(root).parts[0] not in ("demo", "bench", "commands"):
            digest.update(path.read_bytes())
    return digest.hexdigest()[:12]
