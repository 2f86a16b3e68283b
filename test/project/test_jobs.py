import os
import signal
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import pytest
from support.jobs import job

from praxis_ros.errors import PraxisError
from praxis_ros.jobs import Job, JobCrashed, JobTimedOut, run_side_by_side
from praxis_ros.runtime.no_torch import block_torch

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
either_start = pytest.mark.parametrize("fork", [False, True])


def assert_ends(pid):
    for _ in range(3000):
        try:
            if ") Z" in Path(f"/proc/{pid}/stat").read_text():
                return
        except (FileNotFoundError, ProcessLookupError):
            return
        time.sleep(0.01)
    pytest.fail(f"process {pid} still runs")


@either_start
def test_a_job_runs_in_another_process_with_its_environment(fork):
    pid, greeting = job("finish", fork=fork, environment={"GREETING": "hello"}).run()
    assert (pid != os.getpid(), greeting) == (True, "hello")


@either_start
@pytest.mark.parametrize(
    ("ending", "kind", "message"),
    [
        ("refuse", PraxisError, "^say so$"),
        ("raise", JobCrashed, "the job failed with KeyError"),
        ("exit", JobCrashed, "exit status 3. Its last output:\nsome output$"),
        ("kill", JobCrashed, "lack of memory"),
    ],
)
def test_values_arrive_before_a_failure(fork, ending, kind, message):
    values = job(ending, fork=fork, capture_output=True).run()
    assert next(values) > 0
    with pytest.raises(PraxisError, match=message) as caught:
        next(values)
    assert caught.type is kind


def test_the_initializer_runs_before_a_job_given_by_name():
    named = replace(job("import", initializer=block_torch), function="support.jobs:work")
    with pytest.raises(JobCrashed, match="torch is blocked"):
        list(named.run())


def test_a_timeout_kills_the_job_and_its_children():
    pids = []
    with pytest.raises(JobTimedOut, match="did not finish in 2 s"):
        pids.extend(job("hang", fork=True, timeout_s=2).run())
    assert len(pids) == 2
    for pid in pids:
        assert_ends(pid)


@either_start
def test_a_job_and_its_children_die_with_the_parent(fork):
    script = (
        f"import sys; sys.path[:] = {sys.path}\nfrom support import jobs\n"
        f"for pid in jobs.Job('outer', jobs.run_nested, fork={fork}).run(): print(pid)"
    )
    with subprocess.Popen([sys.executable, "-uc", script], stdout=subprocess.PIPE) as parent:
        pids = [int(parent.stdout.readline()) for _ in range(3)]
        parent.kill()
    for pid in pids:
        assert_ends(pid)


def test_side_by_side_jobs_all_finish():
    values = list(run_side_by_side([job("finish", fork=True)] * 3, limit=2))
    assert len(set(values) - {None}) == values.count(None) == 3


def test_one_failure_kills_the_jobs_beside_it():
    def failing():
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
        yield -os.getpid()
        signal.sigwait([signal.SIGUSR1])
        raise PraxisError("say so")

    values = run_side_by_side([job("hang", fork=True), Job("failing", failing, fork=True)], 2)
    failing_pid, *hanging_pids = sorted(next(values) for _ in range(3))
    os.kill(-failing_pid, signal.SIGUSR1)
    with pytest.raises(PraxisError, match="say so"):
        next(values)
    for pid in hanging_pids:
        assert_ends(pid)
