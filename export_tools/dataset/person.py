"""A person's actions during a takeover: their commands, or else where they moved the arm."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from praxis_ros.inputs import Values
from praxis_ros.rigs import Rig

# A recorded command holds the measured value wherever nothing was commanded, up to rounding.
ROUNDING = 1e-9
# An arm (m or rad) or a gripper (of its travel) that moves this far away from an unchanged command
# is not following it.
ARM_DEPARTURE, GRIPPER_DEPARTURE = 0.01, 0.1


class PersonTick(NamedTuple):
    state: Values
    command: Values  # the newest that was recorded, or the state if there is none
    next_state: Values


def person_actions(rig: Rig, ticks: Sequence[PersonTick]) -> Values:
    """A row for each tick. Each arm and each gripper is judged by itself.

    Its action is its command while it has one, and its next state while it is guided by hand.
    """
    states, commands, next_states = np.array(ticks).swapaxes(0, 1)
    gaps = np.abs(rig.difference(commands, states))
    guided = gaps < ROUNDING
    for arm in rig.arms:
        if arm.pose is not None:  # a pose is commanded as a whole, and joints one by one
            guided[:, arm.pose] = guided[:, arm.pose].all(axis=1, keepdims=True)
        gripper = slice(arm.gripper, arm.gripper + 1)
        for part, limit in ((arm.pose or arm.joints, ARM_DEPARTURE), (gripper, GRIPPER_DEPARTURE)):
            guided[_abandoned(commands[:, part], gaps[:, part], limit), part] = True
    return np.asarray(np.where(guided, next_states, commands))


def _abandoned(commands: Values, gaps: Values, limit: float) -> NDArray[np.bool_]:
    """The ticks at which the newest command no longer says where the part is going.

    A command stays in the recording after the person has ceased to send it. If the part then
    moves away, the command is abandoned from the tick at which the part was nearest to it.
    """
    abandoned = np.zeros(len(commands), bool)
    changes = np.flatnonzero(np.diff(commands, axis=0).any(axis=1)) + 1
    for unchanged in np.split(np.arange(len(commands)), changes):
        gap = gaps[unchanged]
        is_away = (gap > np.minimum.accumulate(gap) + limit).any(axis=1)
        if is_away.any():
            nearest = np.linalg.norm(gap[: is_away.argmax()], axis=1).argmin()
            abandoned[unchanged[nearest:]] = True
    return abandoned
