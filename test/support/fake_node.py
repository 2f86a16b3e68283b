"""The real node and inference process around `FakePolicy`. Run it with `python -m`."""

import os
import sys
import time
import zlib
from contextlib import suppress
from pathlib import Path

from support.fake_policy import FakePolicy

from praxis_ros.errors import PraxisError
from praxis_ros.inference import worker
from praxis_ros.policy.tasks import Encoding
from praxis_ros.rigs import get_rig
from praxis_ros.ros import main

WORKER = "support.fake_node"


class BundledFakePolicy(FakePolicy):
    def __init__(self, bundle):
        manifest = bundle.manifest
        self.tasks = tuple(task.text for task in manifest.tasks)
        super().__init__(get_rig(manifest.policy.rig))

    def set_task(self, task):
        is_encoded = isinstance(task, Encoding)
        self.encoding_checksum = zlib.crc32(task.rows) % 10_000 if is_encoded else 0
        super().set_task(self.tasks[0] if is_encoded else task)

    def observe(self, frames, state):
        if any(frame.shape[0] > frame.shape[1] for frame in frames.values()):
            raise PraxisError("the frame is upright")
        self.brightness = [frame.mean() for frame in frames.values()]
        super().observe(frames, state)

    def predict(self):
        time.sleep(float(os.environ.get("FAKE_CHUNK_SECONDS", 0)))
        rows = super().predict()
        if os.environ.get("FAKE_ECHO"):  # tells a test what has reached the policy
            rows[0, :5] = (*self.brightness, self.ticks, self.seed, self.encoding_checksum)
        return rows


def participant_ends():
    """One that is left to the process's exit can abort it. Fast DDS names its event thread."""
    for _ in range(1000):
        with suppress(OSError):  # a thread has just ended
            if not any("dds.ev" in f.read_text() for f in Path("/proc/self/task").glob("*/comm")):
                return True
        time.sleep(0.01)
    return False


if __name__ == "__main__":
    if "--ros-args" in sys.argv:
        status = main.main(WORKER)
        assert status or participant_ends(), "the DDS participant outlives the node"
        sys.exit(status)
    worker.main(BundledFakePolicy)
