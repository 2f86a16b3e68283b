"""The node's process: its signals and its scheduling priority."""

import os
import signal

ENDING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)


class Signals:
    """Only sets flags, so that the arm can be stopped first. rclpy's handler would close ROS."""

    def __init__(self) -> None:
        self.ending = False
        self.suspending = False  # Ctrl-Z
        self._continued = False
        for number in ENDING:
            signal.signal(number, self._note)
        signal.signal(signal.SIGTSTP, self._note)
        signal.signal(signal.SIGCONT, self._note)

    def suspend(self) -> None:
        """Do what Ctrl-Z asked for. Returns when the process is continued."""
        self.suspending = False
        signal.signal(signal.SIGTSTP, signal.SIG_DFL)
        if not (self._continued or self.ending):
            signal.raise_signal(signal.SIGTSTP)
        signal.signal(signal.SIGTSTP, self._note)

    def _note(self, number: int, _: object) -> None:
        self.ending |= number in ENDING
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
