"""The plan and the progress of an evaluation on a real cell. `summary.json` stores both."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from praxis_ros.errors import PraxisError
from praxis_ros.evaluation.episodes import EpisodeResult
from praxis_ros.evaluation.results import FILES
from praxis_ros.replay.output import refuse_taken
from praxis_ros.settings.declaration import MAX_SEED

SEED_STEP = 1000  # chunk k adds k, so episodes of under 1,000 chunks share no noise
OWN_OPTIONS = {"task": "--task", "seed": "--seed", "max_episode_time": "--seconds"}


class EvaluationPlan(msgspec.Struct, kw_only=True):
    """The fields are named as the command's options."""

    episodes: int = 20
    tasks: list[str] = []
    seed: int = 0
    seconds: float = 60.0
    set: dict[str, Any] = {}
    record: bool = False
    home: bool = False
    namespace: str | None = None

    def check(self) -> None:
        highest = MAX_SEED - SEED_STEP * self.episodes
        if not 0 <= self.seed <= highest:
            raise PraxisError(f"--seed must be from 0 to {highest}")
        for name in self.set.keys() & OWN_OPTIONS.keys():
            raise PraxisError(f"an evaluation sets {name} itself. Give {OWN_OPTIONS[name]}")
        if self.record and "record" in self.set:
            raise PraxisError("--record chooses where to record. Leave out --set record")

    def task(self, number: int) -> str:
        return self.tasks[(number - 1) % len(self.tasks)]

    def seed_of(self, number: int) -> int:
        return self.seed + SEED_STEP * (number - 1)


class SavedProgress(msgspec.Struct, kw_only=True):
    plan: EvaluationPlan
    bundle_digest: str = ""
    ros_domain_id: str | None = None
    rows: list[EpisodeResult] = []
    awaits_mark: bool = False  # the operator has not judged the last row yet


def begin(folder: Path, options: Mapping[str, Any], *, resumes: bool) -> SavedProgress:
    """A new evaluation, or the folder's. `options` are the plan's fields that the user gave."""
    try:
        saved = msgspec.json.decode((folder / "summary.json").read_bytes(), type=SavedProgress)
    except (FileNotFoundError, msgspec.DecodeError):
        saved = None
    if resumes and saved is None:
        raise PraxisError(
            f"{folder} holds no evaluation through the node. Give the --output of one, "
            "or leave out --resume"
        )
    if saved is None:
        refuse_taken(folder, (*FILES, "pictures"))
    elif resumes:
        _take_options(saved.plan, options)
    elif saved.rows:
        raise PraxisError(
            f"{folder} holds results already. Add --resume, or choose another --output"
        )
    if saved is None or not resumes:
        saved = SavedProgress(plan=EvaluationPlan(**options))
    saved.plan.check()
    saved.plan.namespace = saved.plan.namespace or "/"
    domain = os.environ.get("ROS_DOMAIN_ID") or "0"
    if saved.ros_domain_id not in (None, domain):  # the same name there is another robot
        raise PraxisError(
            f"this evaluation began with ROS_DOMAIN_ID={saved.ros_domain_id}, and it is {domain} "
            "now. Set it again, or choose another --output"
        )
    saved.ros_domain_id = domain
    return saved


def _take_options(plan: EvaluationPlan, options: Mapping[str, Any]) -> None:
    """Only the number of episodes may differ from the saved plan, and homing may be added."""
    for name, value in options.items():
        if name not in ("episodes", "home") and (planned := getattr(plan, name)) not in (
            None,
            value,
        ):
            option = "--task" if name == "tasks" else f"--{name}"
            raise PraxisError(
                f"this evaluation began with {option} {planned!r}. Leave that option out, "
                "or choose another --output"
            )
        setattr(plan, name, value)
