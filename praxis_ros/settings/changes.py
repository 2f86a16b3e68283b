"""The settings that can change while the arm is stopped, without loading the policy again."""

from collections.abc import Mapping
from fnmatch import fnmatchcase

from praxis_ros.settings.declaration import Settings
from praxis_ros.settings.parameters import flatten, make_settings

CHANGEABLE = (
    *("guard.*", "*arm.workspace_m??", "*arm.joint_m??", "schedule.*"),
    *("seed", "seed_step", "max_episode_time", "dry_run", "record", "record_limit_mb"),
)
# Exceptions: the subscriptions, the decoders and the link are built from these.
FIXED = (
    *("guard.stop_topic", "guard.heartbeat_topics", "guard.link_timeout"),
    *("guard.use_stamps", "guard.check_damage", "guard.check_config"),
)


def can_change(name: str) -> bool:
    return name not in FIXED and any(fnmatchcase(name, pattern) for pattern in CHANGEABLE)


def changed(settings: Settings, values: Mapping[str, object]) -> Settings:
    """The settings with these dotted names replaced, checked as a whole."""
    return make_settings({**flatten(settings), **values}) if values else settings
