"""The episode that a bundle replays when it is loaded."""

import shutil

import numpy as np
import pytest
from msgspec.structs import replace

from export_tools.verify import self_test
from praxis_ros import Policy
from praxis_ros.bundle.folder import Bundle
from praxis_ros.errors import PraxisError
from praxis_ros.runtime.executorch import CpuRunner


@pytest.fixture(scope="module")
def bundle(tiny_bundle):
    return Bundle.open(tiny_bundle)


@pytest.fixture(autouse=True)
def first_load(tmp_path, monkeypatch):
    monkeypatch.setenv("PRAXIS_STATE", str(tmp_path / "state"))


def corrupt(monkeypatch, program, change):
    """As a bad driver might: one program gives wrong numbers, and no error."""
    call = CpuRunner.call

    def corrupted(runner, name, inputs):
        results = call(runner, name, inputs)
        return [change(result) for result in results] if name == program else results

    monkeypatch.setattr(CpuRunner, "call", corrupted)


def test_the_self_test_calls_every_program_and_leaves_the_policy_reset(bundle, monkeypatch):
    called, call = set(), CpuRunner.call
    monkeypatch.setattr(CpuRunner, "call", lambda *args: called.add(args[1]) or call(*args))
    second = bundle.manifest.tasks[1].text
    policy = Policy(bundle, second)
    assert called == set(bundle.manifest.programs)
    assert policy.task == second
    with pytest.raises(PraxisError, match="needs a tick"):
        policy.predict()


@pytest.mark.parametrize("schedule", ["group.3", "plan.1", "finish.0"])
def test_a_program_that_miscomputes_stops_the_load(bundle, monkeypatch, schedule):
    corrupt(monkeypatch, bundle.manifest.schedules[schedule][0].program, np.negative)
    with pytest.raises(PraxisError, match=r"failed its self-test.*differ from those it gave"):
        Policy(bundle)


def test_a_program_that_gives_nan_stops_the_load(bundle, monkeypatch):
    corrupt(monkeypatch, bundle.manifest.schedules["finish.1"][0].program, lambda x: x * np.nan)
    with pytest.raises(PraxisError, match=r"failed its self-test.*not finite"):
        Policy(bundle)


def test_another_processors_rounding_passes(bundle, monkeypatch):
    program = bundle.manifest.schedules["group.0"][0].program
    corrupt(monkeypatch, program, lambda x: x * np.float32(1 + 1e-5))
    assert Policy(bundle).task == bundle.task().text


def test_a_damaged_episode_is_reported_as_damaged(bundle, tmp_path):
    copy = shutil.copytree(bundle.path, tmp_path / "copy")
    file = copy / bundle.manifest.self_test.file
    file.write_bytes(file.read_bytes()[:-4] + b"oops")
    with pytest.raises(PraxisError, match=r"self_test.safetensors was edited or damaged"):
        Policy.load(copy)


@pytest.mark.parametrize(
    ("precision", "mean_error", "expected"),
    [
        ("float32", 1e-6, 1e-3),
        ("float32", None, 1e-3),
        ("bfloat16", 0.02, 0.04),
        ("bfloat16", None, 0.14),
    ],
)
def test_the_limit_follows_the_measured_rounding(bundle, precision, mean_error, expected):
    check = mean_error and replace(bundle.manifest.check, mean_error=mean_error)
    manifest = replace(bundle.manifest, precision=precision, check=check)
    assert self_test.tolerance_for(manifest) == expected
