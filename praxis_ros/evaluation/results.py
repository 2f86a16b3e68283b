"""An evaluation's folder. Its files are rewritten after every episode, so Ctrl-C loses none."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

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
        self.notes: list[str] = []
        self.sections: list[tuple[str, str, str]] = []  # see `episodes_page`
        self.banner: tuple[str, str] | None = None  # a status and a headline, above the figures
        self.details: Mapping[str, Any] = {}  # further keys of the summary

    @property
    def summary(self) -> dict[str, Any]:
        return summarize(self.episodes) | dict(self.details)

    def add(self, episode: EpisodeResult) -> None:
        self.episodes.append(episode)
        self.write()

    def write(self) -> None:
        page = episodes_page(
            self.title, self.subtitle, self.episodes, self.notes, self.sections, self.banner
        )
        texts = (episodes_csv(self.episodes), json.dumps(self.summary, indent=2) + "\n", page)
        for name, text in zip(FILES, texts, strict=True):
            partial = self.folder / f".{name}.partial"
            partial.write_text(text, encoding="utf-8", errors="replace", newline="")
            partial.replace(self.folder / name)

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
