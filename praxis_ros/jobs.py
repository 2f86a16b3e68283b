"""Runs a job in a child process, which may hang, crash or run out of memory without harm.

A job is a generator function. Its arguments and the values that it yields are pickled. The child
has its own process group, so Ctrl-C reaches only the parent. That group is killed when the job is
closed, and when the parent dies.
"""

import fcntl
import multiprocessing
import os
import pickle
import pkgutil
import signal
import subprocess
import sys
import traceback
from collections import deque
from collections.abc import Callable, Generator, Iterable, Mapping
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, wait
from typing import Any

from praxis_ros.errors import PraxisError

EXIT_TIMEOUT_S = 5.0  # for a finished child to run its exit handlers
OUTPUT_LINES = 25  # of captured output, in an error
# Not multiprocessing's "spawn", which would run the user's main script again.
BOOTSTRAP = f"import sys; sys.path[:] = sys.argv[2:]; import {__name__}; {__name__}._main()"


class JobCrashed(PraxisError):
    """The child died, or the job raised an unexpected exception."""


class JobTimedOut(PraxisError):
    """The job yielded nothing for `timeout_s`."""


@dataclass(frozen=True)
class Job:
    name: str  # the subject of error messages, such as "the text encoder"
    function: Callable[..., Iterable[Any]] | str  # "module:function" is imported by the child only
    arguments: Mapping[str, Any] = field(default_factory=dict)
    timeout_s: float | None = None  # for each value, and for the end
    initializer: Callable[[], object] | None = None  # runs before the function is imported
    environment: Mapping[str, str] = field(default_factory=dict)  # added to the parent's
    capture_output: bool = False  # hides what the child prints; `JobCrashed` quotes its end
    fork: bool = False  # inherits the parent's imports. CUDA cannot be used if the parent used it

    def run(self) -> Generator[Any]:
        """Yields the job's values. Its `PraxisError` or `OSError` is raised as a `PraxisError`."""
        with closing(_Child(self)) as child:
            while (values := child.receive()) is not None:
                yield from values


def run_side_by_side(jobs: Iterable[Job], limit: int) -> Generator[Any]:
    """Runs `limit` jobs at a time, and yields values as they come. A failure kills all jobs."""
    waiting, running = deque(jobs), dict[Any, _Child]()
    assert all(job.timeout_s is None for job in waiting), "put the timeout on an enclosing job"
    with ExitStack() as children:
        while waiting or running:
            while waiting and len(running) < limit:
                child = children.enter_context(closing(_Child(waiting.popleft())))
                running[child.connection] = child
            for connection in wait(list(running)):
                if (values := running[connection].receive()) is None:
                    running.pop(connection).close()
                yield from values or ()


class _Child:
    def __init__(self, job: Job) -> None:
        self._job = job
        with ExitStack() as resources, ExitStack() as child_ends:
            self.connection, theirs = multiprocessing.Pipe()
            resources.enter_context(self.connection)
            child_ends.enter_context(theirs)
            watched, self._held = os.pipe()
            resources.callback(os.close, self._held)
            child_ends.callback(os.close, watched)
            self._output = os.memfd_create("output") if job.capture_output else None
            if self._output is not None:
                resources.callback(os.close, self._output)
            self._pid = self._fork(theirs) if job.fork else self._spawn(theirs, watched)
            resources.callback(self._kill)
            # When `_held` closes, as it does if this process dies, Linux kills the child's group.
            fcntl.fcntl(watched, fcntl.F_SETOWN, -self._pid)
            fcntl.fcntl(watched, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(watched, fcntl.F_SETFL, os.O_ASYNC)
            child_ends.close()
            if not job.fork:
                with suppress(ConnectionError):  # `receive` reports the child's death
                    self.connection.send(job.initializer)
                    self.connection.send((job.function, job.arguments))
            self.close = resources.pop_all().close

    def receive(self) -> list[Any] | None:
        """The job's next value, in a list. None once the job has finished."""
        job = self._job
        if not self.connection.poll(job.timeout_s):
            raise JobTimedOut(f"{job.name} did not finish in {job.timeout_s:g} s.")
        try:
            kind, value = self.connection.recv()
        except (EOFError, OSError):
            kind, value = "died", None
        if kind == "value":
            return [value]
        status = self._wait(EXIT_TIMEOUT_S)
        if kind == "finished":
            return None
        if kind == "refused":
            raise PraxisError(*value)
        cause = f"failed with {value}" if kind == "raised" else _cause_of_death(status)
        raise JobCrashed(f"{job.name} {cause}.{self._last_output()}")

    def _spawn(self, theirs: Connection, watched: int) -> int:
        process = subprocess.Popen(
            [sys.executable, "-c", BOOTSTRAP, str(theirs.fileno()), *map(str, sys.path)],
            env={**os.environ, **self._job.environment},
            pass_fds=(theirs.fileno(), watched),
            stdin=subprocess.DEVNULL,
            stdout=self._output,
            stderr=self._output,
            process_group=0,
        )

        def wait_for_exit(timeout_s: float | None) -> int | None:
            with suppress(subprocess.TimeoutExpired):
                process.wait(timeout_s)
            return process.returncode

        self._wait = wait_for_exit
        return process.pid

    def _fork(self, theirs: Connection) -> int:
        job = self._job

        def main() -> None:
            os.setpgid(0, 0)
            os.close(self._held)
            os.environ.update(job.environment)
            if self._output is not None:
                os.dup2(self._output, 1)
                os.dup2(self._output, 2)
            _serve(theirs, job.initializer, lambda: (job.function, job.arguments))

        def wait_for_exit(timeout_s: float | None) -> int | None:
            process.join(timeout_s)
            return process.exitcode

        process = multiprocessing.get_context("fork").Process(target=main)
        process.start()
        assert process.pid is not None
        os.setpgid(process.pid, process.pid)  # here too, since either process may run first
        self._wait = wait_for_exit
        return process.pid

    def _kill(self) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self._pid, signal.SIGKILL)
        self._wait(None)

    def _last_output(self) -> str:
        if self._output is None:
            return ""
        text = os.pread(self._output, os.fstat(self._output).st_size, 0).decode(errors="replace")
        lines = text.strip().splitlines()[-OUTPUT_LINES:]
        return "\n".join([" Its last output:", *lines]) if lines else ""


def _cause_of_death(status: int | None) -> str:
    if status == -signal.SIGKILL:
        return "was killed, most likely for lack of memory"
    if status is not None and status < 0:
        return f"was ended by a signal ({signal.strsignal(-status)})"
    return f"ended early with exit status {status}"


def _serve(
    parent: Connection, initializer: Callable[[], object] | None, load: Callable[[], Any]
) -> None:
    try:
        if initializer:
            initializer()
        function, arguments = load()
        if isinstance(function, str):
            function = pkgutil.resolve_name(function)
        for value in function(**arguments):
            parent.send(("value", value))
    except PraxisError as error:
        parent.send(("refused", (error.message, error.fix)))
    except OSError as error:
        parent.send(("refused", (str(error),)))
    except Exception as error:
        traceback.print_exc()
        parent.send(("raised", repr(error)))
    else:
        parent.send(("finished", None))


def _main() -> None:
    parent = Connection(int(sys.argv[1]))
    os.set_inheritable(parent.fileno(), False)
    initializer, request = parent.recv(), parent.recv_bytes()
    _serve(parent, initializer, lambda: pickle.loads(request))
