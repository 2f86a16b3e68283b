"""The HTML report of an evaluation."""

import base64
from collections.abc import Mapping, Sequence
from html import escape
from typing import Any

from praxis_ros.evaluation.episodes import EpisodeResult, guard_stops, summarize
from praxis_ros.report.page import Page

MAX_ROWS = 1000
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
    stops = guard_stops(summary)
    successes, interval, median = _cells(summary)
    page.figures(
        [
            (successes, "successes", "good" if summary["success_rate"] == 1 else ""),
            (interval, "success rate, 95% interval", ""),
            (median, "median time to success", ""),
            (stops or "none", "stops", "bad" if stops else "good"),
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


def gallery(jpegs: Sequence[tuple[str, bytes]]) -> str:
    """Pictures, each with its caption."""
    figures = "".join(
        f'<figure><img alt="" style="width: 100%; border-radius: 6px" '
        f'src="{_inline("image/jpeg", jpeg)}"><figcaption>{escape(caption)}</figcaption></figure>'
        for caption, jpeg in jpegs
    )
    columns = "repeat(auto-fill, minmax(260px, 1fr))"
    return (
        f'<div style="display: grid; gap: 12px; grid-template-columns: {columns}">{figures}</div>'
    )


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
