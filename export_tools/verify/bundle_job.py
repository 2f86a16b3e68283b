"""The child process in which an export runs its bundle as a robot does, without PyTorch."""

from collections.abc import Iterator
from pathlib import Path

from export_tools.verify.episodes import open_episode
from praxis_ros import Policy
from praxis_ros.bundle.folder import Bundle
from praxis_ros.checks.kernels import require_right_kernels
from praxis_ros.checks.stages import Results, verify_stages
from praxis_ros.policy.bundle_player import BundlePlayer
from praxis_ros.policy.playback import Rows, iterate_chunks


def play_bundle(folder: Path, chunks: int) -> Iterator[Rows]:
    """The bundle's first task on the synthetic episode."""
    policy = Policy(Bundle.open(folder))  # `load` would warn that it is unchecked
    return iterate_chunks(policy, open_episode(policy.settings), chunks)


def check_stages(folder: Path) -> Iterator[Results]:
    yield verify_stages(BundlePlayer(require_right_kernels(Bundle.open(folder))))
