"""The bundle of the demo's checkpoint, which is exported once and kept."""

import fcntl
import shutil
import subprocess
import sys
from pathlib import Path

from export_tools.common.cache import ROOT, cache_folder, source_digest
from praxis_ros.bundle.folder import Bundle
from praxis_ros.errors import PraxisError
from praxis_ros.sim.scene import TASKS

CHECKPOINT = Path(__file__).with_name("checkpoint")
# The folder's name hashes the exporter's source, so that an upgrade exports the bundle again.
UNUSED = ("demo", "bench", "commands", "__pycache__")
EXPORTER = [path for path in (ROOT / "export_tools").iterdir() if path.name not in UNUSED]


def demo_bundle() -> Path:
    """Building happens in child processes, so this one never imports PyTorch."""
    folder = cache_folder() / f"demo-{source_digest([*EXPORTER, CHECKPOINT])[:12]}"
    folder.mkdir(parents=True, exist_ok=True)
    bundle = folder / "bundle"
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # a second demo waits, and reuses the bundle
        try:
            return Bundle.open(bundle).path
        except PraxisError:  # missing, or damaged
            shutil.rmtree(bundle, ignore_errors=True)
        print(
            f"First run: exporting the demo's policy to {bundle}. This takes minutes.", flush=True
        )
        tasks = (f"--task={task}" for task in TASKS)
        _praxis("export", str(CHECKPOINT), "--output", str(bundle), "--backend=cpu", *tasks)
    return bundle


def _praxis(*words: str) -> None:
    if subprocess.run([sys.executable, "-m", "praxis_ros", *words], check=False).returncode:
        raise PraxisError(f"`praxis {words[0]}` failed; its message above says why")
