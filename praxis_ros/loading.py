"""`Policy`: a bundle that has been loaded and has passed its checks on this machine."""

import logging
from pathlib import Path
from typing import Self

from praxis_ros.bundle.folder import Bundle
from praxis_ros.checks.kernels import require_right_kernels
from praxis_ros.checks.self_test import require_same_actions, run_self_test
from praxis_ros.checks.stages import require_right_stages
from praxis_ros.policy.bundle_player import BundlePlayer
from praxis_ros.policy.tasks import Tasks


class Policy(BundlePlayer):
    """Praxis-1 without PyTorch. Use it from one thread.

    policy = Policy.load("bundle")
    policy.observe({"exterior": exterior_rgb, "wrist": wrist_rgb}, state)
    actions = policy.predict()
    """

    def __init__(self, bundle: Bundle, task: str | None = None) -> None:
        tasks, task = Tasks(bundle), task or bundle.task().text
        tasks.prepare(task)  # refuses a bad task before the weights are read
        bundle = require_right_kernels(bundle)
        super().__init__(bundle, tasks)
        if bundle.manifest.self_test is not None:
            require_right_stages(self)
            require_same_actions(bundle, run_self_test(self))
        self.set_task(task)

    @classmethod
    def load(cls, bundle: str | Path | Bundle, task: str | None = None) -> Self:
        """Verifies, loads and self-tests a bundle, set to `task` or to its first one."""
        opened = bundle if isinstance(bundle, Bundle) else Bundle.open(bundle)
        policy = cls(opened, task)
        for notice in policy.bundle.notices():
            logging.getLogger("praxis_ros").warning(notice)
        return policy
