"""The settings that can change while the arm is stopped, without loading the policy again."""

from collections.abc import Mapping
from fnmatch import fnmatchcase

from praxis_ros.errors import PraxisError
from praxis_ros.settings.declaration import Settings
from praxis_ros.settings.parameters import flatten, make_settings

CHANGEABLE = (
    *("guard.*", "*arm.workspace_m??", "*arm.joint_m??", "schedule.*"),
    *("seed", "seed_step", "max_episode_time", "max_rest_time"),
    *("dry_run", "record", "record_limit_mb"),
)
# Exceptions: the subscriptions, the decoders, the link and a replay are built from these.
FIXED = (
    *("guard.stop_topic", "guard.heartbeat_topics", "guard.link_timeout"),
    *("guard.use_stamps", "guard.check_damage", "guard.check_config", "guard.check_collisions"),
)


def can_change(name: str) -> bool:
    return name not in FIXED and any(fnmatchcase(name, pattern) for pattern in CHANGEABLE)


def changes_in(
    settings: Settings, values: Mapping[str, object], stopped: bool
) -> dict[str, object]:
    """The values that differ from the settings. Refuses what a configured node cannot follow."""
    now = flatten(settings)
    changes = {name: value for name, value in values.items() if value != now[name]}
    if fixed := [name for name in changes if not can_change(name)]:
        raise PraxisError(f"{fixed[0]} is read at configure. Clean the node up first, or relaunch")
    if changes and not stopped:
        raise PraxisError(f"stop the node before changing {', '.join(changes)}")
    if "seed" in values and stopped:  # setting the same seed restarts the sequence of `seed_step`
        changes["seed"] = values["seed"]
    return changes


def changed(settings: Settings, values: Mapping[str, object]) -> Settings:
    """The settings with these dotted names replaced, checked as a whole."""
    return make_settings({**flatten(settings), **values}) if values else settings
