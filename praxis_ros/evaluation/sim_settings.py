"""The settings of `praxis eval --sim`: each one that the user gives is applied or refused."""

from collections.abc import Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from praxis_ros.errors import PraxisError
from praxis_ros.replay.feed import SettingsOptions
from praxis_ros.settings import Settings, make_settings
from praxis_ros.settings.changes import changed
from praxis_ros.settings.files import read_values
from praxis_ros.settings.parameters import flatten
from praxis_ros.settings.shipped import shipped_config
from praxis_ros.sim.robots import ARMS

DEFAULT_SECONDS = 20.0
# The simulated cell runs the node's inputs and controller. It has no topics, files or outputs.
APPLIED = (
    *("guard.*", "schedule.*", "cameras.*", "arm.workspace_m??", "arm.joint_m??"),
    *("arm.command.release_when_blocked", "bundle", "server", "task", "seed", "seed_step"),
    *("max_episode_time", "max_rest_time", "dry_run", "simulated_robot"),
    *("arm.command.response", "arm.command.max_*", "arm.table_height", "arm.finger_length"),
    *("arm.posture", "arm.box*", "arm.allowed_contacts"),
)
NOT_APPLIED = (
    *("guard.stop_topic", "guard.heartbeat_*", "guard.link_timeout", "guard.start_timeout"),
    "guard.check_other_commands",
)


def simulation_settings(
    given: SettingsOptions, options: Mapping[str, Any], arm: str = "franka"
) -> tuple[Settings, float]:
    """The settings, and an episode's time limit in s. `options` are by parameter, None if absent.

    An option wins over the config. Beside a `--set` of the same parameter, it is refused.
    """
    chosen = {name: str(v) if isinstance(v, Path) else v for name, v in options.items() if v}
    if chosen.keys() & {"bundle", "server"}:
        chosen = {"bundle": "", "server": ""} | chosen
    for name in chosen.keys() & given.overrides.keys():
        raise PraxisError(f"another option sets {name} already. Leave out --set {name}")
    overrides = {**given.overrides, **chosen}
    cell = read_values(shipped_config(ARMS[arm].config))
    settings = SettingsOptions(given.config, overrides, given.namespace).settings("droid", cell)
    _refuse_unapplied(settings, overrides, flatten(make_settings(cell)))
    if settings.bundle and settings.server:
        raise PraxisError("both bundle and server are set. Leave one of them out")
    seconds = settings.max_episode_time
    if "max_episode_time" not in overrides and seconds in (0.0, Settings.max_episode_time):
        seconds = DEFAULT_SECONDS
    if not seconds:
        raise PraxisError("an evaluation's episodes need a time limit. Give --seconds")
    return changed(settings, {"simulated_robot": True, "max_episode_time": 0.0}), seconds


def _refuse_unapplied(
    settings: Settings, overrides: Mapping[str, object], cell: Mapping[str, object]
) -> None:
    cameras = {value for name, value in cell.items() if fnmatchcase(name, "cameras.*.topic")}

    def is_applied(name: str, value: object) -> bool:
        if fnmatchcase(name, "cameras.*.topic"):
            return str(value).lstrip("/") in cameras
        if name == "simulated_robot":
            return bool(value) or name not in overrides
        return value == cell[name] or (_matches(name, APPLIED) and not _matches(name, NOT_APPLIED))

    if names := [name for name, value in flatten(settings).items() if not is_applied(name, value)]:
        raise PraxisError(
            f"--sim cannot apply {', '.join(names)}: its cell is fixed, and no node runs",
            "Leave those out, give their --arm, or evaluate a node that commands `praxis sim`",
        )


def _matches(name: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)
