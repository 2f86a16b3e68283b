"""Operating-system settings that keep ticks on time."""

import os


def set_realtime_priority(priority: int) -> bool:
    """For this thread, and for no thread or process that it starts. False: not in effect."""
    policy = os.SCHED_FIFO if priority else os.SCHED_OTHER
    try:
        os.sched_setscheduler(0, policy | os.SCHED_RESET_ON_FORK, os.sched_param(priority))
    except OSError:  # not permitted
        return False
    return priority > 0
