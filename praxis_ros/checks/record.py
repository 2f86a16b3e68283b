"""Remembers that a bundle's kernels passed on this machine, and which actions its self-test gave.

A record holds for one GPU, driver, tuning and set of packages. After a change, the checks run anew.
"""

import functools
import hashlib
import importlib.metadata
import logging
import os
import platform
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from praxis_ros.bundle.folder import Bundle
from praxis_ros.bundle.tuning import Tuning, program_digests
from praxis_ros.local_state import read_state, state_file, write_state
from praxis_ros.machine import cpu_info
from praxis_ros.runtime import driver, gpu
from praxis_ros.runtime.opening import loader_for

# Of this package: a change to their code may change the bits of an action, or a check's verdict.
COMPUTING_PARTS = ("checks", "policy", "rigs", "runtime")


class PassedKernels(NamedTuple):
    tuning: dict[str, int]
    failures: tuple[str, ...]  # of the kernels that portable ones replace in it


class CheckRecord:
    """The `store` methods warn, and return False, if the state folder cannot be written."""

    def __init__(self, bundle: Bundle) -> None:
        self._tuning = bundle.tuning
        setup = (bundle.tuning, _machine(bundle))
        self._kernels = state_file("kernels", program_digests(bundle.manifest), *setup)
        self._actions = state_file("actions", bundle.digest, *setup)

    def passed_kernels(self) -> PassedKernels | None:
        return read_state(self._kernels, PassedKernels)

    def store_kernels(self, failures: tuple[str, ...] = (), tuning: Tuning | None = None) -> bool:
        """They passed, as the bundle selects them or, after `failures`, as `tuning` does."""
        return _store(self._kernels, PassedKernels(dict(tuning or self._tuning), failures))

    def forget_kernels(self) -> None:
        with suppress(OSError):  # then nothing could be stored there either
            self._kernels.unlink()

    def actions_digest(self) -> str | None:
        return read_state(self._actions, str)

    def store_actions(self, digest: str) -> bool:
        return _store(self._actions, digest)


def _store(path: Path, content: object) -> bool:
    try:
        write_state(path, content)
    except OSError as error:
        logging.getLogger("praxis_ros").warning(
            "%s cannot be written (%s), so every load verifies the bundle afresh. "
            "Set PRAXIS_STATE to a folder that can.",
            path.parent,
            error.strerror,
        )
        return False
    return True


def _machine(bundle: Bundle) -> list[object]:
    # Libraries choose their routines by the processor's model and instruction sets.
    processor = sorted(cpu_info("model name", "flags", "CPU part", "Features"))
    facts: list[object] = [_own_code(), processor, platform.libc_ver()]
    facts += [np.__version__, cv2.__version__]
    with suppress(importlib.metadata.PackageNotFoundError):  # opening the runtime reports it
        facts += map(importlib.metadata.version, loader_for(bundle).packages)
    if bundle.manifest.backend == "cpu":
        return [*facts, len(os.sched_getaffinity(0))]  # the thread count changes the order of sums
    found = gpu.find_gpu()
    return [*facts, found.name, found.identity, driver.release()]


@functools.cache
def _own_code() -> str:
    root = Path(__file__).parents[1]
    files = sorted(path for part in COMPUTING_PARTS for path in (root / part).rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()
