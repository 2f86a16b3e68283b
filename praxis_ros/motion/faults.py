"""What is wrong with a planned path, as a value."""

from typing import Literal, NamedTuple


class PathFault(NamedTuple):
    cause: Literal["workspace", "joint_limit", "unreachable", "singularity", "collision"]
    row: float  # of the plan, at which it would happen
    message: str  # to be followed by the time, as in "... would hit the table" + " in 0.8 s"
    setting: str = ""
    fix: str = ""
