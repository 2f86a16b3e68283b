"""Which tests run, and fixtures that every area shares. Treat their folders as read-only."""

import os
import signal
from pathlib import Path

import pytest

# Read when Triton is imported: without a GPU, the kernels run in its interpreter.
os.environ.setdefault("TRITON_INTERPRET", "0" if Path("/dev/nvidiactl").exists() else "1")
# Idle OpenMP threads would spin on the core that the other test worker needs.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
# A shell starts a background job with SIGINT ignored, and the tests of Ctrl-C would inherit that.
if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)
# Likewise under `nohup`. A child does not inherit a handler.
if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
    signal.signal(signal.SIGHUP, lambda *_: None)

# `colcon test` runs these alone: they are quick, and need only a robot's install.
ROBOT_TESTS = (
    "bundle/test_folder.py",
    "control/test_scheduling.py",
    "inputs/test_*.py",
    "outputs/test_*.py",
    "settings/test_*.py",
)
IN_COLCON = "COLCON" in os.environ


def pytest_addoption(parser):
    parser.addoption(
        "--expected-skips", type=Path, help="fail on a skip whose reason this file does not list"
    )


@pytest.hookimpl(tryfirst=True)
def pytest_cmdline_main(config):
    """Two workers unless `-n` is given. A robot lacks xdist, so `addopts` cannot say it."""
    wanted = config.pluginmanager.hasplugin("xdist") and not IN_COLCON
    if wanted and config.option.numprocesses is None and not hasattr(config, "workerinput"):
        config.option.numprocesses, config.option.dist = 2, "loadfile"


def pytest_ignore_collect(collection_path):
    if IN_COLCON and collection_path.name.startswith("test_"):
        return not any(map(collection_path.match, ROBOT_TESTS)) or None
    return None


def pytest_sessionfinish(session):
    listed = session.config.option.expected_skips
    if listed is None or hasattr(session.config, "workerinput"):
        return
    expected = listed.read_text().splitlines()
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    for report in reporter.stats.get("skipped", []):
        reason = report.longrepr[2].removeprefix("Skipped: ")
        if reason not in expected:
            reporter.write_line(f"\n{report.nodeid} skipped, and {listed} does not list: {reason}")
            session.exitstatus = pytest.ExitCode.TESTS_FAILED


@pytest.fixture(scope="module", autouse=True)
def _own_state(tmp_path_factory):
    """No test finds the proofs or tunings of the user, or of another file's tests."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PRAXIS_STATE", str(tmp_path_factory.mktemp("state")))
        yield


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
