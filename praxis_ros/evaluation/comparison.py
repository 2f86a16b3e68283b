"""Whether the success rates of two evaluations differ."""

import csv
import json
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from praxis_ros.errors import PraxisError
from praxis_ros.evaluation.episodes import wilson_interval
from praxis_ros.replay.output import claimed, refuse_taken
from praxis_ros.report.page import Page

FILES = ("summary.json", "report.html")
MARKS = {"1": True, "true": True, "0": False, "false": False, "": False}
# Keys of an evaluation's summary, or of its plan, that say how it was played.
CONDITIONS = (
    *("bundle_digest", "precision", "arm", "schedule", "latency_s", "time_limit_s", "misled"),
    *("overrides", "seconds", "set", "namespace", "home"),
)
HEADLINES = {
    "worse": ("bad", "The second is worse"),
    "better": ("good", "The second is better"),
    "alike": ("warn", "They are alike, as far as these episodes can tell"),
}


class Outcome(NamedTuple):
    task: str
    seed: str
    success: bool  # without a person's help
    is_assisted: bool  # it was marked as a success, after a takeover


@dataclass
class Scores:
    """An evaluation's judged episodes. They are read from its table, so corrected marks count."""

    folder: Path
    outcomes: list[Outcome]
    conditions: dict[str, Any]
    is_simulated: bool  # by `--sim`, where a seed stands for a scene and its task
    notes: list[str]

    @classmethod
    def read(cls, folder: Path) -> "Scores":
        folder = folder.expanduser()
        for name in ("episodes.csv", "summary.json"):
            if not (folder / name).is_file():
                raise PraxisError(
                    f"{folder} holds no {name}",
                    "Give the --output of `praxis eval`. For a bag, add --bundle or --server",
                )
        try:
            summary = msgspec.json.decode((folder / "summary.json").read_bytes(), type=dict)
            given = summary | dict(summary.get("plan", {}))
        except (ValueError, TypeError) as error:
            raise PraxisError(f"{folder / 'summary.json'} is damaged: {error}") from None
        rows = _read_table(folder / "episodes.csv")
        judged = [each for each in rows if each is not None]
        if not judged:
            raise PraxisError(f"{folder} has no judged episode")
        counts = {
            "unjudged episodes are left out": len(rows) - len(judged),
            "successes with a takeover count as failures": sum(each.is_assisted for each in judged),
        }
        return cls(
            folder,
            judged,
            {name: given[name] for name in CONDITIONS if name in given},
            "plan" not in summary,
            [f"In {folder}, {count} {text}." for text, count in counts.items() if count],
        )

    def of(self, tasks: Sequence[str]) -> list[Outcome]:
        return [each for each in self.outcomes if each.task in tasks]


def _read_table(path: Path) -> list[Outcome | None]:
    """None for an episode that is not judged."""
    rows: list[Outcome | None] = []
    fix = "Save it as CSV in UTF-8, with the columns that `praxis eval` wrote"
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            delimiter = max(",;\t", key=file.readline().count)  # a spreadsheet's choice
            file.seek(0)
            reader = csv.DictReader(file, delimiter=delimiter)
            for row in reader:
                cells = {"_".join(name.lower().split()): row[name] for name in row if name}
                if not any(text and text.strip() for text in cells.values()):
                    continue
                if None in row or None in row.values():
                    raise ValueError(f"line {reader.line_num} has not one cell for each column")
                task, seed, mark = (cells[name].strip() for name in ("task", "seed", "success"))
                seed = re.sub(r"[.,]0$|\D", "", seed)  # 1000.0 and 1,000 are 1000
                if (success := MARKS.get(re.sub(r"[.,]0$", "", mark.lower()))) is None:
                    raise ValueError(f"line {reader.line_num} has {mark!r} for 1, 0 or nothing")
                helped = float(cells["person_s"].replace(",", ".").strip() or 0) > 0
                outcome = Outcome(task, seed, success and not helped, success and helped)
                rows.append(outcome if mark else None)
    except KeyError as error:
        raise PraxisError(f"the first line of {path} names no column {error}", fix) from None
    except (ValueError, csv.Error) as error:
        raise PraxisError(f"cannot read {path}: {error}", fix) from None
    return rows


def difference_interval(
    first: Sequence[bool], second: Sequence[bool], pairs: Sequence[tuple[bool, bool]] = ()
) -> tuple[float, float, float]:
    """The second's success rate less the first's, and the ends of its 95% interval.

    Newcombe's score interval (Statistics in Medicine 17, 1998: method 10 of both papers). `pairs`
    are the episodes that the two share; their correlation counts by their share of all episodes.
    """
    (rate1, below1, above1), (rate2, below2, above2) = _rate(first), _rate(second)
    both, only1, only2, neither = (
        pairs.count((a, b)) for a in (True, False) for b in (True, False)
    )
    agreement = float(both * neither - only1 * only2)
    if agreement > 0:  # the continuity correction
        agreement = max(agreement - len(pairs) / 2, 0.0)
    margins = (both + only1) * (only2 + neither) * (both + only2) * (only1 + neither)
    correlation = agreement / math.sqrt(margins or 1)
    correlation *= len(pairs) / math.sqrt(len(first) * len(second))

    def combined(a: float, b: float) -> float:
        return math.sqrt(max(a * a - 2 * correlation * a * b + b * b, 0.0))

    change = rate2 - rate1
    return change, change - combined(below2, above1), change + combined(above2, below1)


def _rate(marks: Sequence[bool]) -> tuple[float, float, float]:
    """A success rate, and how far its Wilson interval reaches below and above."""
    rate, (low, high) = sum(marks) / len(marks), wilson_interval(sum(marks), len(marks))
    return rate, rate - low, high - rate


def _difference(first: Scores, second: Scores, tasks: Sequence[str]) -> dict[str, Any]:
    ones, twos = first.of(tasks), second.of(tasks)
    before, after = (
        {
            (scores.is_simulated, "" if scores.is_simulated else each.task, each.seed): each.success
            for each in scores.of(tasks)
            if each.seed
        }
        for scores in (first, second)
    )
    pairs = [(before[key], after[key]) for key in before.keys() & after.keys()]
    marks = [each.success for each in ones], [each.success for each in twos]
    change, low, high = difference_interval(*marks, pairs)
    return {
        "verdict": "worse" if high < 0 else "better" if low > 0 else "alike",
        "successes": [sum(each) for each in marks],
        "judged": [len(each) for each in marks],
        "difference": round(change, 4),
        "difference_interval_95": [round(low, 4), round(high, 4)],
        "pairs": len(pairs),
        "only_first_succeeded": pairs.count((True, False)),
        "only_second_succeeded": pairs.count((False, True)),
    }


def compare(first: Scores, second: Scores, output: Path) -> dict[str, Any]:
    """Writes `FILES`, and returns the summary."""
    ones, twos = (dict.fromkeys(each.task for each in s.outcomes) for s in (first, second))
    if not (tasks := [task for task in ones if task in twos]):
        raise PraxisError(f"{first.folder} and {second.folder} have no task in common")
    notes = first.notes + second.notes
    notes += [f"Only one played {t!r}, so it is left out." for t in ones | twos if t not in tasks]
    if first.is_simulated != second.is_simulated:
        notes.append("One was played with --sim, and the other through a node.")
    summary = _difference(first, second, tasks) | {
        "evaluations": [str(first.folder), str(second.folder)],
        "tasks": {task: _difference(first, second, [task]) for task in tasks},
        "differing_conditions": {
            name: values
            for name in CONDITIONS
            if (values := [first.conditions.get(name), second.conditions.get(name)]) != values[::-1]
        },
        "notices": notes,
    }
    contents = json.dumps(summary, indent=2) + "\n", _page(summary)
    with claimed(output):
        refuse_taken(output, FILES)
        for name, text in zip(FILES, contents, strict=True):
            (output / name).write_bytes(text.encode(errors="replace"))
    return summary


def verdict(summary: dict[str, Any]) -> tuple[str, str]:
    """A headline, and the figures behind it."""
    first, second, change, interval = _cells(summary)
    text = f"Successes went from {first} to {second}: {change} (95% interval {interval})."
    if pairs := summary["pairs"]:
        text += (
            f" Of {pairs} pairs with the same seed, only the first succeeded in "
            f"{summary['only_first_succeeded']}, and only the second in "
            f"{summary['only_second_succeeded']}."
        )
    return HEADLINES[summary["verdict"]][1], text


def _cells(found: dict[str, Any]) -> tuple[str, ...]:
    low, high = found["difference_interval_95"]
    return (
        *map("{} of {}".format, found["successes"], found["judged"]),
        f"{100 * found['difference']:+.1f} points",
        f"{100 * low:+.1f} to {100 * high:+.1f}",
    )


def _page(summary: dict[str, Any]) -> str:
    subtitle = "The first is {}, and the second {}.".format(*summary["evaluations"])
    page = Page("Comparison of two evaluations", subtitle, 0.0, ())
    page.verdict(HEADLINES[summary["verdict"]][0], *verdict(summary))
    page.notes(summary["notices"])
    rows = [(task, *_cells(found)) for task, found in summary["tasks"].items()]
    table = page.table(("Task", "First", "Second", "Difference", "95% interval"), rows)
    page.section("Tasks", "The intervals are Newcombe's. The verdict is on all tasks.", body=table)
    if changed := summary["differing_conditions"]:
        rows = [(name, *map(json.dumps, values)) for name, values in changed.items()]
        table = page.table(("Condition", "First", "Second"), rows)
        page.section("Conditions", "What differed between the two.", body=table)
    return page.html()
