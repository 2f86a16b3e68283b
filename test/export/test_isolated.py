import importlib
import os
from pathlib import Path

import pytest

from export_tools.isolated import run_isolated
from praxis_ros.errors import PraxisError


def job(ending):
    yield os.getpid()
    if ending == "refuse":
        raise PraxisError("say so")
    if ending == "die":
        os._exit(3)
    try:
        importlib.import_module("torch")
    except ModuleNotFoundError:
        yield "no torch"


def run(ending, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent), prepend=os.pathsep)
    return run_isolated("test_isolated:job", with_torch=False, ending=ending)


def test_a_job_runs_elsewhere_without_torch(monkeypatch):
    process, answer = run("finish", monkeypatch)
    assert (process != os.getpid(), answer) == (True, "no torch")


@pytest.mark.parametrize(("ending", "message"), [("refuse", "^say so$"), ("die", "status 3")])
def test_results_arrive_before_a_failure_does(monkeypatch, ending, message):
    results = run(ending, monkeypatch)
    assert next(results) > 0
    with pytest.raises(PraxisError, match=message):
        next(results)
