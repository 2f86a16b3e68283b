"""The lab's command that resets the scene. As a job, it ends when the evaluation does."""

import subprocess
import time
from collections.abc import Iterator, Mapping

from praxis_ros.errors import PraxisError
from praxis_ros.jobs import Job

MAX_SECONDS, POLL_SECONDS = 600, 0.05


def reset_job(command: str, environment: Mapping[str, str]) -> Job:
    """It yields regularly while the command runs, so that its caller can give up."""
    return Job("the --reset command", _run, {"command": command}, environment=environment)


def _run(command: str) -> Iterator[None]:
    process, deadline = subprocess.Popen(command, shell=True), time.monotonic() + MAX_SECONDS
    while process.poll() is None:
        if time.monotonic() > deadline:
            raise PraxisError(f"the --reset command did not end within {MAX_SECONDS} s")
        time.sleep(POLL_SECONDS)
        yield
    if process.returncode:
        raise PraxisError(f"the --reset command failed with exit status {process.returncode}")
