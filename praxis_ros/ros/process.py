"""The node's process: its signals, its launcher and its scheduling priority."""

import itertools
import os
import signal
from contextlib import suppress
from pathlib import Path

ENDING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
LAUNCH_PID = "PRAXIS_LAUNCH_PID"  # set by the launch file, whose process may have died already


def _status(pid: int) -> tuple[str, int]:
    """A process's state, as a letter, and its parent."""
    state, parent, *_ = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b") ")[2].split()
    return state.decode(), int(parent)


def _has_ended(pid: int) -> bool:
    try:
        return _status(pid)[0] == "Z"
    except (FileNotFoundError, ProcessLookupError):
        return True


def _launchers() -> list[int]:
    """Each `ros2 launch` and `ros2 run` above this process. Killed, they leave it running."""
    found = [int(os.environ.pop(LAUNCH_PID))] if LAUNCH_PID in os.environ else []
    pid = os.getppid()
    with suppress(OSError):  # another user's processes may be hidden
        while pid:
            words = Path(f"/proc/{pid}/cmdline").read_bytes().split(b"\0")
            calls = itertools.pairwise(map(os.path.basename, words[:3]))  # after Python, or not
            if {(b"ros2", b"launch"), (b"ros2", b"run")} & set(calls):
                found.append(pid)
            pid = _status(pid)[1]
    return found


class Signals:
    """Only sets flags, so that the arm can be stopped first. rclpy's handler would close ROS."""

    def __init__(self) -> None:
        self.suspending = False  # Ctrl-Z
        self._told_to_end = self._continued = False
        self._launchers = _launchers()
        for number in (*ENDING, signal.SIGTSTP, signal.SIGCONT):
            if (number, signal.getsignal(number)) != (signal.SIGHUP, signal.SIG_IGN):  # nohup
                signal.signal(number, self._note)

    @property
    def ending(self) -> bool:
        return self._told_to_end or any(map(_has_ended, self._launchers))

    def suspend(self) -> None:
        """Do what Ctrl-Z asked for. Returns when the process is continued."""
        self.suspending = False
        signal.signal(signal.SIGTSTP, signal.SIG_DFL)
        if not (self._continued or self.ending):
            signal.raise_signal(signal.SIGTSTP)
        signal.signal(signal.SIGTSTP, self._note)

    def _note(self, number: int, _: object) -> None:
        self._told_to_end |= number in ENDING
        self.suspending |= number == signal.SIGTSTP
        self._continued = number == signal.SIGCONT


def set_realtime_priority(priority: int) -> bool:
    """For this thread, and for no thread or process that it starts. False: not in effect."""
    policy = os.SCHED_FIFO if priority else os.SCHED_OTHER
    try:
        os.sched_setscheduler(0, policy | os.SCHED_RESET_ON_FORK, os.sched_param(priority))
    except OSError:  # not permitted
        return False
    return priority > 0
