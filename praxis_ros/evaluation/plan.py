"""The plan and the progress of an evaluation on a real cell. `summary.json` stores both."""

import itertools
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from praxis_ros.errors import PraxisError
from praxis_ros.evaluation.episodes import EpisodeResult, episodes_csv

SEED_STEP = 1000  # chunk k adds k, so episodes of under 1,000 chunks share no noise


class EvaluationPlan(msgspec.Struct, kw_only=True):
    """The fields are named as the command's options."""

    episodes: int = 20
    tasks: list[str] = []
    seed: int = 0
    seconds: float = 60.0
    set: dict[str, Any] = {}
    record: bool = False

    def task(self, number: int) -> str:
        return self.tasks[(number - 1) % len(self.tasks)]

    def seed_of(self, number: int) -> int:
        return self.seed + SEED_STEP * (number - 1)


class SavedProgress(msgspec.Struct, kw_only=True):
    plan: EvaluationPlan
    bundle_digest: str = ""
    rows: list[EpisodeResult] = []
    awaits_mark: bool = False  # the operator has not judged the last row yet


def resume(folder: Path, overrides: Mapping[str, Any]) -> SavedProgress:
    """Only the number of episodes may differ from the saved plan."""
    path = folder / "summary.json"
    try:
        saved = msgspec.json.decode(path.read_bytes(), type=SavedProgress)
    except (FileNotFoundError, NotADirectoryError, msgspec.DecodeError):
        raise PraxisError(
            f"{folder} holds no evaluation through the node. Give the --output of one, "
            "or leave out --resume"
        ) from None
    saved.plan.episodes = overrides.get("episodes", saved.plan.episodes)
    for name, value in overrides.items():
        if value != (planned := getattr(saved.plan, name)):
            option = "--task" if name == "tasks" else f"--{name}"
            raise PraxisError(
                f"this evaluation began with {option} {planned!r}. Leave that option out, "
                "or choose another --output"
            )
    return saved


def keep_edited_table(folder: Path, saved: SavedProgress) -> Path | None:
    """Copy an `episodes.csv` that was edited by hand, before it is rewritten from the summary."""
    table = folder / "episodes.csv"
    if not table.is_file() or table.read_bytes() == episodes_csv(saved.rows).encode():
        return None
    copies = (folder / f"episodes-edited-{number}.csv" for number in itertools.count(1))
    return Path(shutil.copy(table, next(path for path in copies if not path.exists())))
