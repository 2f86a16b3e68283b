"""The report's sections on limits: the table, the path in its workspace, and the episodes."""

import itertools
from collections.abc import Iterator

import numpy as np

from praxis_ros.control import RATE_HZ
from praxis_ros.report.limits import KINDS, Worst, amount, key_of, label_of, share_used
from praxis_ros.report.page import Bar, Box, Page, Path3d, TableCell
from praxis_ros.report.trace import Trace
from praxis_ros.rigs import pose
from praxis_ros.settings.declaration import NO_OFFSET

COLUMNS = ("Worst", "Limit", "Margin", "When")


def limits_section(page: Page, trace: Trace) -> None:
    shown = list(_one_row_per_range(trace.limits.worst()))
    tables = []
    for title, groups in (("Motion", ("target", "following")), ("Inputs and timing", ("inputs",))):
        rows = [worst for worst in shown if KINDS[key_of(worst.measure)].group in groups]
        rows.sort(key=lambda worst: not worst.measure.exceeded)
        times = [worst.time for worst in rows]
        tables.append(page.table((title, *COLUMNS), map(_limit_row, rows), times, whole=True))
    lead = (
        "As the guard measured them, at every tick of every episode. A full bar is the limit. "
        "Click a row to zoom to its time."
    )
    if trace.guard_stops:
        lead += " Rows that a stop withheld were measured only if commands are smoothed."
    if missing := trace.limits.not_checked():
        lead += f" Not checked in this run: {', '.join(missing)}."
    page.section("Limits", lead, body=f'<div class="limits">{"".join(tables)}</div>')


def _one_row_per_range(limits: list[Worst]) -> Iterator[Worst]:
    """Of a range's two bounds, those that were exceeded, or else the nearer one."""
    ranges: dict[str, list[Worst]] = {}
    for worst in limits:
        name = worst.measure.name.replace("_min.", ".", 1).replace("_max.", ".", 1)
        ranges.setdefault(name, []).append(worst)
    for ends in ranges.values():
        passed = [end for end in ends if end.measure.exceeded]
        yield from passed or [min(ends, key=lambda end: end.measure.margin)]


def _limit_row(worst: Worst) -> list[str | TableCell | Bar]:
    measure = worst.measure
    status = "bad" if measure.exceeded else ""
    subject = "" if measure.subject in ("", "arm") else f" · {measure.subject}"
    over = f"over at {worst.ticks_over:,} tick{'s' * (worst.ticks_over != 1)}"
    moved = measure.exceeded or abs(measure.value) >= 5e-4 or measure.full_margin != measure.limit
    return [
        TableCell(label_of(measure), measure.name + subject, status),
        TableCell(amount(measure, measure.value), status=status),
        amount(measure, measure.limit),
        Bar(amount(measure, measure.margin), share_used(measure), status),
        TableCell(f"{worst.time:.2f} s" if moved else "", over if worst.ticks_over else ""),
    ]


def episodes_section(page: Page, trace: Trace) -> None:
    episodes, total = trace.episodes.listed, trace.episodes.count
    if total < 2:
        return
    rows: list[list[str | TableCell | Bar]] = []
    for episode in episodes:
        tightest, nearest = episode.tightest, TableCell("")
        if tightest is not None:
            text = f"{label_of(tightest)} {amount(tightest, tightest.value)}"
            nearest = TableCell(text, status="bad" if tightest.exceeded else "")
        is_fault = episode.cause in trace.guard_stops
        rows.append(
            [
                str(episode.number),
                TableCell(episode.task, _by_person(episode.ticks_by_person)),
                "" if episode.seed is None else str(episode.seed),
                f"{episode.start:.2f} s",
                f"{episode.end - episode.start:.2f} s",
                f"{episode.actions:,}",
                TableCell(
                    episode.cause or "end of the run",
                    episode.mark and f"marked {episode.mark}",
                    status="bad" if is_fault else "",
                ),
                nearest,
            ]
        )
    columns = ("Episode", "Task", "Seed", "Start", "Duration", "Actions", "Ended by", "Worst limit")
    lead = f"The first {len(episodes)} of {total:,}." if total > len(episodes) else f"All {total}."
    table = page.table(columns, rows, [episode.start for episode in episodes])
    page.section("Episodes", lead, body=table)


def _by_person(ticks: int) -> str:
    return f"a person drove for {ticks / RATE_HZ:.1f} s" if ticks else ""


def path_section(page: Page, trace: Trace) -> None:
    arms = trace.settings.rig.arms
    paths = []
    for kind, colours in (("recorded", (0, 3)), ("predicted", (1, 2))):
        lines: list[list[list[float] | None]] = [[] for _ in arms]
        episode = 0
        for rows in trace.rows.items:
            row = getattr(rows, kind)
            for line, point in zip(
                lines, [] if row is None else trace.points_3d(row), strict=False
            ):
                if kind == "predicted" and rows.episode != episode:
                    line.append(None)
                line.append(_point(rows.time, point))
            episode = episode if row is None else rows.episode
        for index, (arm, line) in enumerate(zip(arms, lines, strict=True)):
            name = kind if len(arms) == 1 else f"{arm.name} {kind}"
            paths.append(Path3d(name, colours[index % 2], line))
    steps = [
        [_point(violation.time, trace.points_3d(row)[violation.arm]) for row in violation.step]
        for violation in sorted(trace.violations, key=lambda violation: -violation.share)
    ]
    lead = "Drag to turn it."
    if steps:
        worst = "The worst steps" if trace.violation_count > len(steps) else "Steps"
        lead += f" {worst} that broke a limit are red; the thickest exceeded it most."
    if trace.has_positions:
        body = page.space(("x", "y", "z"), "mm", paths, list(_workspaces(trace)), steps)
    else:
        lead = f"The first three joints; a URDF in the config gives the tool. {lead}"
        ends = np.array([value_bounds(trace).get(index, (np.nan,) * 2) for index in range(3)])
        boxes = [] if np.isnan(ends).any() else [Box("joint limits", _corners(*np.degrees(ends.T)))]
        body = page.space(trace.settings.rig.value_names[:3], "°", paths, boxes, steps)
    page.section("Path in 3D", lead, body=body, side=True)


def value_bounds(trace: Trace) -> dict[int, tuple[float, float]]:
    """The guard's lower and upper bound for each column of the rig's values that has both."""
    bounds, settings = {}, trace.settings
    for (group, arm), layout in zip(settings.arms.items(), settings.rig.arms, strict=True):
        if layout.joints is not None:
            setting, parts, start = "joint", arm.joints, layout.joints.start
        elif layout.pose is not None and arm.base_offset == NO_OFFSET:
            setting, parts, start = "workspace", ("x", "y", "z"), layout.pose.start
        else:
            continue
        for column, part in enumerate(parts, start):
            low, high = (
                trace.limits.limit(f"{group}.{setting}_{e}.{part}") for e in ("min", "max")
            )
            if low is not None and high is not None:
                zero = float(arm.joint_zeros[column - start]) if arm.joint_offsets else 0.0
                bounds[column] = low - zero, high - zero
    return bounds


def _workspaces(trace: Trace) -> Iterator[Box]:
    """In the frame of the path, which is the policy's."""
    settings = trace.settings
    for (group, arm), layout in zip(settings.arms.items(), settings.rig.arms, strict=True):
        ends = np.array([arm.workspace_min, arm.workspace_max])
        for (row, end), (column, axis) in itertools.product(
            enumerate(("min", "max")), enumerate("xyz")
        ):
            if (limit := trace.limits.limit(f"{group}.workspace_{end}.{axis}")) is not None:
                ends[row, column] = limit
        if layout.pose is not None and np.isfinite(ends).all():
            base = pose.pose_to_transform(arm.base_offset)
            corners = np.array(_corners(*ends)) @ base[:3, :3].T + base[:3, 3]
            yield Box("workspace", np.round(1000 * corners, 1).tolist())


def _corners(low: np.ndarray, high: np.ndarray) -> list[list[float]]:
    return [np.where([n & 1, n & 2, n & 4], high, low).tolist() for n in range(8)]


def _point(time: float, place: np.ndarray) -> list[float]:
    return [round(time, 3), *np.round(place, 1).tolist()]
