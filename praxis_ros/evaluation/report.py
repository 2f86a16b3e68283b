"""The HTML report of an evaluation."""

import base64
import os
from collections.abc import Mapping, Sequence
from html import escape
from pathlib import Path
from typing import Any
from urllib.parse import quote

from praxis_ros.control import Cause
from praxis_ros.evaluation.episodes import EpisodeResult, summarize
from praxis_ros.report.page import Page

MAX_ROWS, MAX_PICTURES = 1000, 200
VERDICTS = {True: "success", False: "failure", None: "not judged"}


def episodes_page(
    title: str,
    subtitle: str,
    episodes: Sequence[EpisodeResult],
    notes: Sequence[str] = (),
    sections: Sequence[tuple[str, str, str]] = (),
    banner: tuple[str, str] | None = None,
) -> str:
    """`sections` precede the tables: each is a heading, a sentence and HTML, such as `video`."""
    summary, page = summarize(episodes), Page(title, subtitle, 0.0, ())
    if banner is not None:
        page.verdict(*banner)
    faults = {cause: n for cause, n in summary["stop_counts"].items() if Cause(cause).is_fault}
    count = sum(faults.values())
    stops = ", ".join(f"{n}\N{NO-BREAK SPACE}{cause}" for cause, n in faults.items())
    successes, interval, median = _cells(summary)
    page.figures(
        [
            (successes, "successes", "good" if summary["success_rate"] == 1 else ""),
            (interval, "success rate, 95% interval", ""),
            (median, "median time to success", ""),
            (
                str(count),
                f"stop{'s' * (count != 1)}" + f": {stops}" * bool(count),
                "bad" if count else "good",
            ),
        ]
    )
    page.notes(notes)
    for heading, lead, body in sections:
        page.section(heading, lead, body=body)
    by_task = [(task, *_cells(score)) for task, score in summary["tasks"].items()]
    columns = ("Task", "Successes", "95% interval", "Median time")
    page.section("Tasks", "The intervals are Wilson's.", body=page.table(columns, by_task))
    rows = [
        (
            *(str(each.episode), each.task, "" if each.seed is None else str(each.seed)),
            *(f"{each.duration_s:.1f} s", _verdict(each), each.cause, each.detail),
        )
        for each in episodes[:MAX_ROWS]
    ]
    headings = ("Episode", "Task", "Seed", "Duration", "Verdict", "Ended by", "Detail")
    lead = f"Up to {MAX_ROWS} are shown; episodes.csv has all."
    page.section("Episodes", lead, body=page.table(headings, rows))
    return page.html()


def video(webm: bytes) -> str:
    return (
        '<video autoplay controls loop muted playsinline style="display: block; margin: auto; '
        f'width: 100%; max-width: 960px; border-radius: 6px" src="{_inline("video/webm", webm)}">'
        "</video>"
    )


def picture_path(folder: Path, episode: EpisodeResult) -> Path:
    return folder / "pictures" / f"{episode.episode}.jpg"


def endings(folder: Path, episodes: Sequence[EpisodeResult]) -> list[tuple[str, str, str]]:
    """The section with each episode's last pictures and a link to its recording, if any has one."""
    figures, root = [], folder.resolve()
    for each in episodes[:MAX_ROWS]:
        picture, jpeg = picture_path(root, each), b""
        files = {"recording": Path(each.recording)} if each.recording else {}
        if picture.is_file() and each.episode <= MAX_PICTURES:
            jpeg = picture.read_bytes()
        elif picture.is_file():
            files["pictures"] = picture
        links = "".join(
            f' <a href="{quote(os.fsencode(os.path.relpath(path, root)))}">{name}</a>'
            for name, path in files.items()
        )
        if jpeg or links:
            caption = f"{each.episode}. {each.task}: {_verdict(each)} ({each.cause})"
            figures.append(_figure(caption, jpeg, links))
    lead = "What the policy saw at the end of each episode."
    return [("Endings", lead, _grid(figures))] if figures else []


def gallery(jpegs: Sequence[tuple[str, bytes]]) -> str:
    """Pictures, each with its caption."""
    return _grid([_figure(caption, jpeg) for caption, jpeg in jpegs])


def _figure(caption: str, jpeg: bytes, links: str = "") -> str:
    style = "width: 100%; border-radius: 6px"
    image = f'<img alt="" style="{style}" src="{_inline("image/jpeg", jpeg)}">' if jpeg else ""
    return f"<figure>{image}<figcaption>{escape(caption)}{links}</figcaption></figure>"


def _grid(figures: Sequence[str]) -> str:
    columns = "repeat(auto-fill, minmax(260px, 1fr))"
    style = f"display: grid; gap: 12px; grid-template-columns: {columns}"
    return f'<div style="{style}">{"".join(figures)}</div>'


def _inline(kind: str, content: bytes) -> str:
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"


def _verdict(episode: EpisodeResult) -> str:
    helped = f", a person drove for {episode.person_s:.1f} s" * bool(episode.person_s)
    return VERDICTS[episode.success] + helped


def _cells(score: Mapping[str, Any]) -> tuple[str, str, str]:
    (low, high), median = score["success_interval_95"], score["median_time_to_success_s"]
    helped = score["assisted_successes"]
    return (
        f"{score['successes']} of {score['judged']}" + f" ({helped} with help)" * bool(helped),
        f"{low:.0%} to {high:.0%}",
        "none" if median is None else f"{median:.1f} s",
    )
