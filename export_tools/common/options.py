"""Validates command-line options. It needs no torch, so a mistake is reported at once."""

import argparse
import math
from collections.abc import Callable, Sequence
from enum import StrEnum

from praxis_ros.bundle.folder import same_task
from praxis_ros.errors import PraxisError

DEFAULT_TASK_TOKENS = 64
MOST_TASK_TOKENS = 512
MOST_STEPS = 50


class Format(StrEnum):
    FP8 = "fp8"
    NVFP4 = "nvfp4"
    MIXED = "mixed"  # NVFP4, with the sensitive products in FP8


def clean_tasks(texts: Sequence[str]) -> list[str]:
    """The distinct texts in order, without the white space or byte-order mark around them."""
    tasks: list[str] = []
    for text in (text.removeprefix("\ufeff").strip() for text in texts):
        if not any(same_task(text, task) for task in tasks):
            tasks.append(text)
    if not tasks or "" in tasks:
        raise PraxisError('a task is empty. Say what to do, as in --task "Open the drawer".')
    for task in tasks:
        try:
            task.encode()
        except UnicodeEncodeError:
            raise PraxisError(f"the task {task!r} is not UTF-8 text. Type it again.") from None
    return tasks


def require_sampler(steps: int | None, video_guidance: float | None) -> None:
    if steps is not None and not 1 <= steps <= MOST_STEPS:
        raise PraxisError(f"--steps is {steps}. Give a whole number from 1 to {MOST_STEPS}.")
    if video_guidance is not None and not 0 <= video_guidance < math.inf:
        raise PraxisError(f"--video-guidance is {video_guidance}. Give 0 or more; 1 turns it off.")


def whole_number(lowest: int, highest: int) -> Callable[[str], int]:
    """An argparse type."""

    def parse(word: str) -> int:
        if not (word.strip().isdecimal() and lowest <= int(word) <= highest):
            raise argparse.ArgumentTypeError(f"give a whole number from {lowest} to {highest}")
        return int(word)

    return parse


def tolerance(word: str) -> float:
    """An argparse type."""
    try:
        value = float(word)
    except ValueError:
        value = math.nan
    if not 0 <= value < math.inf:
        raise argparse.ArgumentTypeError("give a fraction of the action range, such as 0.001")
    return value
