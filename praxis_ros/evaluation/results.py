"""An evaluation's folder. Its files are rewritten after every episode, so Ctrl-C loses none."""

import itertools
import json
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from praxis_ros.errors import PraxisError
from praxis_ros.evaluation.episodes import EpisodeResult, episodes_csv, guard_stops, summarize
from praxis_ros.evaluation.report import episodes_page
from praxis_ros.replay.output import refuse_taken

FILES = ("episodes.csv", "summary.json", "report.html")


class Results:
    """Its attributes may be changed until the next `add` or `write`."""

    def __init__(
        self, folder: Path, title: str, others: Sequence[str] = (), *, resumes: bool = False
    ) -> None:
        """Refuses a folder that holds one of `FILES`, or of the `others` that the caller writes."""
        self.folder = folder.expanduser()
        refuse_taken(self.folder, () if resumes else (*FILES, *others))
        self.folder.mkdir(parents=True, exist_ok=True)  # a bad path fails before any long work
        self.title, self.subtitle = title, ""
        self.episodes: list[EpisodeResult] = []
        self.written: list[EpisodeResult] = []  # those that the files hold
        self.notes: list[str] = []
        self.sections: list[tuple[str, str, str]] = []  # see `episodes_page`
        self.banner: tuple[str, str] | None = None  # a status and a headline, above the figures
        self.details: Mapping[str, Any] = {}  # further keys of the summary

    @property
    def summary(self) -> dict[str, Any]:
        rows = msgspec.to_builtins(self.episodes)
        return summarize(self.episodes) | dict(self.details) | {"rows": rows}

    def add(self, episode: EpisodeResult) -> None:
        self.episodes.append(episode)
        self.write()

    def write(self) -> None:
        """All of the files or, on a full disk, none. A table that somebody edited is kept."""
        page = episodes_page(
            self.title, self.subtitle, self.episodes, self.notes, self.sections, self.banner
        )
        table, summary = episodes_csv(self.episodes), json.dumps(self.summary, indent=2) + "\n"
        contents = (table, summary.encode(), page.encode(errors="replace"))
        drafts = [self.folder / f".{name}.partial" for name in FILES]
        try:
            for draft, content in zip(drafts, contents, strict=True):
                with draft.open("wb") as file:
                    file.write(content)
                    file.flush()
                    os.fsync(file.fileno())
            edited = self._keep_edited_table(table)
            for draft, name in zip(drafts, FILES, strict=True):
                draft.replace(self.folder / name)
        except OSError as error:
            raise PraxisError(
                f"cannot write to {self.folder}: {error.strerror}",
                "What it holds is whole. Free some space, or make it writable",
            ) from None
        finally:
            for draft in drafts:
                with suppress(OSError):
                    draft.unlink()
        self.written = list(self.episodes)
        if edited:
            print(f"episodes.csv was edited, and is rewritten. Yours is now {edited}.", flush=True)

    def _keep_edited_table(self, new: bytes) -> Path | None:
        table = self.folder / "episodes.csv"
        if not table.is_file() or table.read_bytes() in (new, episodes_csv(self.written)):
            return None
        names = (self.folder / f"episodes-edited-{number}.csv" for number in itertools.count(1))
        return table.rename(next(path for path in names if not os.path.lexists(path)))

    def verdict(self) -> str:
        summary = self.summary
        (low, high), median = summary["success_interval_95"], summary["median_time_to_success_s"]
        stops, helped = guard_stops(summary), summary["assisted_successes"]
        return (
            f"{summary['successes']} of {summary['judged']} episodes succeeded "
            f"(95% interval {low:.0%} to {high:.0%})"
            + ("" if median is None else f", in a median of {median:.1f} s")
            + f"; a person helped in {helped} of those" * bool(helped)
            + f". Stops: {stops or 'none'}."
        )
