"""The real node and inference process around `FakePolicy`. Run it with `python -m`."""

import os
import sys
import time

from support.fake_policy import FakePolicy

from praxis_ros.errors import PraxisError
from praxis_ros.inference import worker
from praxis_ros.rigs import get_rig
from praxis_ros.ros import main

WORKER = "support.fake_node"


class BundledFakePolicy(FakePolicy):
    def __init__(self, bundle):
        manifest = bundle.manifest
        self.tasks = tuple(task.text for task in manifest.tasks)
        super().__init__(get_rig(manifest.policy.rig))

    def observe(self, frames, state):
        if any(frame.shape[0] > frame.shape[1] for frame in frames.values()):
            raise PraxisError("the frame is upright")
        self.brightness = [frame.mean() for frame in frames.values()]
        super().observe(frames, state)

    def predict(self):
        time.sleep(float(os.environ.get("FAKE_CHUNK_SECONDS", 0)))
        rows = super().predict()
        if os.environ.get("FAKE_ECHO"):  # tells a test what has reached the policy
            rows[0, :4] = (*self.brightness, self.ticks, self.seed)
        return rows


if __name__ == "__main__":
    if "--ros-args" in sys.argv:
        sys.exit(main.main(WORKER))
    worker.main(BundledFakePolicy)
