"""The target that keeps an arm where it is when its episode stops playing."""

from praxis_ros.control.events import Tick
from praxis_ros.control.input_guard import frozen_arms
from praxis_ros.control.motion_guard import position_of, separation
from praxis_ros.inputs import Values
from praxis_ros.settings import Settings


def hold_target(settings: Settings, target: Values, tick: Tick, blocked: bool) -> Values | None:
    """The last target with each arm's measured position in its place, or None if none is needed.

    An arm within the dead band keeps its target. A compliant arm rests a little below its target,
    and would sag by that much again. Grippers keep theirs, so that nothing is dropped. An arm whose
    state is untrusted or may be frozen keeps it too, since it may be somewhere else.
    """
    row, guard, state, is_needed = target.copy(), settings.guard, tick.reading.known_state, False
    assert state is not None
    for group, arm, layout in settings.arm_layouts:
        if group in (*tick.untrusted_arms, *frozen_arms(settings, tick.reading)):
            continue
        distance, angle = separation(position_of(layout, target), position_of(layout, state))
        is_far = distance > guard.hold_distance or angle > guard.hold_angle
        if arm.command.release_when_blocked if blocked else is_far:
            columns = layout.pose or layout.joints
            row[columns], is_needed = state[columns], True
    return row if is_needed else None
