"""The target that keeps an arm where it is when its episode stops playing."""

from praxis_ros.control.motion_guard import position_of, separation
from praxis_ros.inputs import Values
from praxis_ros.settings import Settings


def hold_target(settings: Settings, target: Values, state: Values, blocked: bool) -> Values | None:
    """The last target with each arm's measured position in its place, or None if none is needed.

    An arm within the dead band keeps its target. A compliant arm rests a little below its target,
    and would sag by that much again. Grippers keep theirs, so that nothing is dropped.
    """
    row, guard, is_needed = target.copy(), settings.guard, False
    for _, arm, layout in settings.arm_layouts:
        distance, angle = separation(position_of(layout, target), position_of(layout, state))
        is_far = distance > guard.hold_distance or angle > guard.hold_angle
        if arm.command.release_when_blocked if blocked else is_far:
            columns = layout.pose or layout.joints
            row[columns], is_needed = state[columns], True
    return row if is_needed else None
