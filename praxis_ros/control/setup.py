"""What forbids a start on a real arm, and not in a dry run or a simulator."""

from collections.abc import Sequence

from praxis_ros.control.events import Cause, Stop
from praxis_ros.control.input_guard import frozen_arms
from praxis_ros.errors import PraxisError
from praxis_ros.inputs import Reading, Values
from praxis_ros.inputs.plausibility import is_franka
from praxis_ros.motion.collisions import collision_model, needs_collision_checks
from praxis_ros.settings import Settings
from praxis_ros.settings.rules import Severity, find_problems

NO_CONFIG = Stop(
    Cause.BAD_SETUP,
    "no config describes this robot, so its frames, topics and limits are guesses",
    setting="config",
    fix="Give config:=FILE; `praxis doctor --live --rig RIG --draft FILE` writes one. For a "
    "simulator, set simulated_robot",
)
STAND_IN_WEIGHTS = Stop(
    Cause.BAD_SETUP,
    "the policy has random or stand-in weights, which must not move a real arm",
    setting="simulated_robot",
    fix="Use a real checkpoint's bundle, or set dry_run. For a simulator, set simulated_robot",
)


def is_live(settings: Settings) -> bool:
    """Whether commands would reach a real arm."""
    return not (settings.dry_run or settings.simulated_robot)


def setup_blockers(
    settings: Settings, joint_limits: Values | None, *, stand_in: bool, has_config: bool
) -> list[Stop]:
    """`joint_limits` is a reading's, for a URDF on a topic."""
    if not is_live(settings):
        return []
    found = [NO_CONFIG] * (not has_config) + [STAND_IN_WEIGHTS] * stand_in
    if settings.guard.check_config:
        for message, fix in find_problems(settings, Severity.REFUSED, joint_limits, live=True):
            fix += ". If it is right as it is, turn guard.check_config off"
            found.append(Stop(Cause.BAD_SETUP, message, setting="guard.check_config", fix=fix))
    return found


def dead_drivers(settings: Settings, reading: Reading) -> list[Stop]:
    """A live Franka's or force sensor's values carry noise. Other arms' may be constant at rest."""
    if not is_live(settings):
        return []
    text = "repeats identical values, as joint_state_publisher does when a Franka's driver has died"
    fix = "Check the driver, and read its own topics. For a simulator, set simulated_robot"
    found = [
        Stop(Cause.FROZEN_INPUT, f"the {group} {text}", setting="guard.check_frozen", fix=fix)
        for group in frozen_arms(settings, reading)
        if is_franka(settings.arms[group])
    ]
    for group, force in reading.forces.items():
        if settings.guard.check_frozen and not force.any():
            setting = f"{group}.force_topic"
            text = f"the {group}'s force is exactly zero, as drivers report it without a sensor"
            fix = f"Enable the sensor, or leave {setting} empty"
            found.append(Stop(Cause.FROZEN_INPUT, text, setting=setting, fix=fix))
    return found


def missing_collision_checks(settings: Settings, urdfs: Sequence[str]) -> tuple[Stop, bool] | None:
    """Why chunks cannot be checked for collisions, and whether that refuses a start."""
    if not isinstance(error := collision_model(settings, urdfs), PraxisError):
        return None
    setting, text = "guard.check_collisions", f"collisions cannot be checked: {error.message}"
    stop = Stop(Cause.BAD_SETUP, text, setting=setting, fix=f"{error.fix}, or turn {setting} off")
    return stop, is_live(settings) and needs_collision_checks(settings, urdfs)
