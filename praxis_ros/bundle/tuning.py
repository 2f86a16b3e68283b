"""The kernel variants that `praxis tune` chose for a bundle on this machine."""

from collections.abc import Mapping
from pathlib import Path

from praxis_ros.bundle.manifest import Manifest
from praxis_ros.local_state import read_state, short_digest, state_file

type Tuning = Mapping[str, int]  # an operation's key -> its variant, where that is not 0
PORTABLE = 100  # the variant without the chip's own instructions, after all others


def program_digests(manifest: Manifest) -> list[str]:
    """Identifies a bundle's kernels, whatever its tasks and weights."""
    names = [name for each in manifest.programs.values() for name in (each.file, each.data_file)]
    return [manifest.files[name].sha256 for name in (*names, manifest.kernel_checks_file) if name]


def tuning_file(manifest: Manifest) -> Path:
    return state_file("tuning", program_digests(manifest))


def read_tuning(manifest: Manifest) -> Tuning:
    return read_state(tuning_file(manifest), dict[str, int]) or {}


def tuning_name(tuning: Tuning) -> str:
    return short_digest(tuning, 8) if tuning else "default"
