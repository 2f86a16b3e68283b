"""Builds one HTML file that needs no network. All text that is passed in is escaped."""

import base64
import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from html import escape
from importlib import resources
from typing import Any

import msgspec
import numpy as np

from praxis_ros.report.samples import Envelope

LONG_TEXT = 30  # characters; such a cell wraps anywhere, but keeps a readable width


@dataclass(frozen=True)
class Line:
    name: str
    column: str  # of the chart's envelope
    colour: int | str  # 0 to 5, or "bad"; see page.css
    dots: bool = False


@dataclass(frozen=True)
class Path3d:
    name: str
    colour: int
    points: list[list[float] | None]  # time, x, y, z; None breaks the line


@dataclass(frozen=True)
class Box:
    name: str
    corners: list[list[float]]  # eight; bits 0, 1 and 2 of the index choose the far x, y and z


@dataclass(frozen=True)
class TableCell:
    text: str
    note: str = ""  # in small print below
    status: str = ""  # "good", "warn" or "bad"


@dataclass(frozen=True)
class Bar:
    text: str
    share: float  # of the bar that is filled
    status: str = ""


class Page:
    """`chart`, `table`, `pictures` and `space` give HTML to pass to `section`, in that order."""

    def __init__(self, title: str, subtitle: str, seconds: float, stops: Iterable[float]) -> None:
        self._title, self._subtitle = title, subtitle
        self._head: list[str] = []
        self._sections: list[str] = []
        self._envelopes: list[Envelope] = []
        self._data: dict[str, Any] = {
            "seconds": seconds,
            "stops": [round(time, 3) for time in stops],
            "clocks": [],
            "charts": [],
            "pictures": [],
            "space": None,
            "cursor": None,
        }

    def verdict(self, status: str, headline: str, detail: str = "") -> None:
        """A banner above the figures. The status is "good", "warn" or "bad"."""
        self._head.append(
            f'<div class="verdict {status}" role="status"><b>{escape(headline)}</b>'
            f"{escape(detail)}</div>"
        )

    def open_at(self, time: float) -> None:
        self._data["cursor"] = round(time, 3)

    def figures(self, figures: Iterable[tuple[str, str, str]]) -> None:
        """Headline numbers: value, label, and "good", "warn", "bad" or ""."""
        tiles = "".join(
            f'<div class="figure {status}"><b>{escape(value)}</b>{escape(name)}</div>'
            for value, name, status in figures
        )
        self._head.append(f'<div class="figures">{tiles}</div>')

    def notes(self, notes: Sequence[str]) -> None:
        if notes:
            self._head.append(f'<ul class="notes">{_each("li", notes)}</ul>')

    def section(
        self,
        title: str,
        lead: str,
        *,
        charts: Iterable[str] = (),
        body: str = "",
        side: bool = False,
    ) -> None:
        self._sections.append(
            f'<section class="{"side" if side else ""}"><h2>{escape(title)}</h2>'
            f'<p>{escape(lead)}</p><div class="charts">{"".join(charts)}</div>{body}</section>'
        )

    def chart(
        self,
        title: str,
        envelope: Envelope,
        lines: Iterable[Line],
        *,
        from_zero: bool = False,
        limit: float | None = None,
        bounds: Sequence[float] = (),
    ) -> str:
        """A `limit` is always in view, and `bounds` only when the lines come near them."""
        if envelope not in self._envelopes:
            self._envelopes.append(envelope)
            times = np.round(envelope.times(), 3).tolist()
            self._data["clocks"].append({"times": times, "gap": envelope.gap})
        drawn = []
        for line in lines:
            low, high = map(_numbers, envelope.column(line.column))
            colour = line.colour if isinstance(line.colour, str) else f"c{line.colour % 6}"
            style = {"name": line.name, "colour": colour, "dots": line.dots}
            drawn.append({**style, "low": low, "high": None if high == low else high})
        clock = self._envelopes.index(envelope)
        limit = limit if limit is not None and np.isfinite(limit) else None
        self._data["charts"].append(
            {
                "clock": clock,
                "lines": drawn,
                "from_zero": from_zero,
                "limit": limit,
                "bounds": [float(bound) for bound in bounds],
            }
        )
        return (
            f'<figure class="chart"><figcaption><b>{escape(title)}</b></figcaption>'
            f'<canvas role="img" aria-label="{escape(title)} over time"></canvas></figure>'
        )

    def table(
        self,
        columns: Sequence[str],
        rows: Iterable[Sequence[str | TableCell | Bar]],
        times: Sequence[float] = (),
        *,
        whole: bool = False,
    ) -> str:
        """A click on a row zooms the charts to its time. A long table scrolls, unless `whole`."""
        body = ""
        for number, row in enumerate(rows):
            link = f' data-time="{times[number]:.3f}" tabindex="0"' if times else ""
            body += f"<tr{link}>{''.join(map(_cell, row))}</tr>"
        head = f"<tr>{_each('th', columns)}</tr>" if columns else ""
        style = "rows whole" if whole else "rows"
        return f'<div class="{style}"><table>{head}{body}</table></div>' if body else ""

    def pictures(self, jpegs: Sequence[tuple[float, bytes]], views: Sequence[str]) -> str:
        if not jpegs:
            return "<p>No tick had a frame from every camera.</p>"
        self._data["pictures"] = [
            (round(time, 3), "data:image/jpeg;base64," + base64.b64encode(jpeg).decode())
            for time, jpeg in jpegs
        ]
        return (
            f'<img id="picture" alt="The camera canvas" src="{self._data["pictures"][0][1]}">'
            f'<div class="views">{_each("span", views)}</div><div class="scrub">'
            '<input id="time" type="range" min="0" aria-label="Time"><output></output></div>'
        )

    def space(
        self,
        axes: Sequence[str],
        unit: str,
        paths: Sequence[Path3d],
        boxes: Sequence[Box] = (),
        steps: Sequence[Sequence[list[float]]] = (),
    ) -> str:
        """Each of `steps` is two points of a path, to be marked as a fault; the worst first."""
        paths = [path for path in paths if any(path.points)]
        if not paths:
            return "<p>No tick had a pose.</p>"
        self._data["space"] = {
            "axes": axes,
            "unit": unit,
            "paths": paths,
            "boxes": boxes,
            "steps": steps,
        }
        switch = '<label><input id="whole" type="checkbox" checked> Fit the whole box</label>'
        return (
            '<figure><figcaption></figcaption><canvas id="space" role="img" '
            f'aria-label="The path in 3D"></canvas>{switch if boxes else ""}</figure>'
        )

    def html(self) -> str:
        assets = resources.files(__package__)
        script = assets.joinpath("page.js").read_text("utf-8")
        digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
        rules = (
            "default-src 'none'; img-src data:; media-src data:; style-src 'unsafe-inline'; "
            f"script-src 'sha256-{digest}'"
        )
        data = msgspec.json.encode(self._data).decode().replace("<", "\\u003c")
        return (
            '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
            f'<meta http-equiv="Content-Security-Policy" content="{rules}">'
            '<meta name="viewport" content="width=device-width, initial-scale=1">'
            f'<link rel="icon" href="data:,"><title>{escape(self._title)}</title>'
            f"<style>{assets.joinpath('page.css').read_text('utf-8')}</style></head><body>"
            f"<h1>{escape(self._title)}</h1><p>{escape(self._subtitle)}</p>{''.join(self._head)}"
            f"<main>{''.join(self._sections)}</main>"
            f'<script id="data" type="application/json">{data}</script>'
            f"<script>{script}</script></body></html>\n"
        )


def _cell(cell: str | TableCell | Bar) -> str:
    if isinstance(cell, str):
        return f"<td{' class="long"' * (len(cell) > LONG_TEXT)}>{escape(cell)}</td>"
    if isinstance(cell, Bar):
        below = f'<div class="bar"><div style="width:{min(cell.share, 1):.0%}"></div></div>'
    else:
        below = f"<small>{escape(cell.note)}</small>" if cell.note else ""
    return f'<td class="{cell.status}">{escape(cell.text)}{below}</td>'


def _each(tag: str, texts: Iterable[str]) -> str:
    return "".join(f"<{tag}>{escape(text)}</{tag}>" for text in texts)


def _numbers(values: np.ndarray) -> list[float | None]:
    return [float(f"{value:.5g}") if np.isfinite(value) else None for value in values]
