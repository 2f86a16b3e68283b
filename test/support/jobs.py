"""Jobs for tests, in a module that a child process can import."""

import os
import signal
import subprocess
import time

from praxis_ros.errors import PraxisError
from praxis_ros.jobs import Job


def work(ending):
    yield os.getpid()
    os.write(2, b"some output\n")
    match ending:
        case "refuse":
            raise PraxisError("say so")
        case "raise":
            raise KeyError("lost")
        case "exit":
            os._exit(3)
        case "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        case "hang":
            yield subprocess.Popen(["sleep", "600"]).pid
            time.sleep(600)
        case "import":
            import torch  # noqa: F401
    yield os.environ.get("GREETING")


def job(ending, **options):
    return Job("the job", work, {"ending": ending}, **options)


def run_nested():
    yield os.getpid()
    yield from job("hang", fork=True).run()
