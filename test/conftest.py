"""Fixtures that tests of every area share. Treat their folders as read-only."""

import os
from pathlib import Path

import pytest

# Read when Triton is imported: without a GPU, the kernels run in its interpreter.
os.environ.setdefault("TRITON_INTERPRET", "0" if Path("/dev/nvidiactl").exists() else "1")
# Idle OpenMP threads would spin on the core that the other test worker needs.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")


@pytest.fixture(scope="session")
def data_dir():
    folder = os.environ.get("PRAXIS_TEST_DATA")
    if not folder:
        pytest.skip("PRAXIS_TEST_DATA is not set, so tests on real data are skipped")
    return Path(folder)


@pytest.fixture(scope="session")
def tiny_checkpoint():
    """The folder of a tiny synthetic DROID checkpoint."""
    from support.built import checkpoint

    return checkpoint("droid")


@pytest.fixture(scope="session")
def tiny_bundle():
    """The folder of `tiny_checkpoint`'s CPU bundle, with the tasks `support.built.TASKS`."""
    from support.built import bundle

    return bundle("droid")
