"""The report of a replay or of a recorded run."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from praxis_ros.bags import Bag
from praxis_ros.control import RATE_HZ
from praxis_ros.recording.exact_replay import ROUNDING_TOLERANCE, ExactReplay
from praxis_ros.recording.journal import Run
from praxis_ros.recording.reader import Recording
from praxis_ros.recording.writer import configured_chains
from praxis_ros.report.differences import display_units
from praxis_ros.report.page import Line, Page, TableCell
from praxis_ros.report.safety import (
    episodes_section,
    limits_section,
    path_section,
    value_bounds,
)
from praxis_ros.report.trace import Trace
from praxis_ros.report.verdict import Verdict, verdict_of


def report_recording(recording_path: str | Path, report_path: str | Path) -> None:
    """Write the report of a recorded run as it happened. It needs no bundle."""
    recording = Recording(Bag(recording_path))
    trace = Trace(recording.settings, recording.run.policy)
    chains = configured_chains(recording.settings)
    # A recording lacks the guard's measurements, so its chunks go through the guard again.
    guarded = ExactReplay(recording.settings, None, recording.run, ROUNDING_TOLERANCE)
    for entry in recording.entries():
        entry.tick.findings = guarded.repeat(entry).findings
        trace.add_entry(entry, entry.tick, chains)
    warnings = list(recording.bag.warnings)
    if guarded.differing_ticks:
        warnings.append(
            f"This version's guard decides {guarded.differing_ticks} ticks differently from the "
            "recorded one. The table of limits is this version's."
        )
    html = run_page(trace, recording.run, f"Recorded run {recording.bag.path.name}", warnings)
    with Path(report_path).open("x", encoding="utf-8", errors="replace") as file:
        file.write(html)


def run_page(trace: Trace, run: Run, source: str, warnings: Sequence[str]) -> str:
    stops = trace.ticks.times()[np.isfinite(trace.ticks.column("stop")[0])].tolist()
    play = f"{trace.settings.schedule.mode} play" + ", fell back to synchronous" * bool(
        trace.fallbacks
    )
    tasks = list(dict.fromkeys(episode.task for episode in trace.episodes.listed if episode.task))
    title = f"{len(tasks)} tasks" if len(tasks) > 1 else (*tasks, run.task)[0]
    page = Page(title, f"{source} · {trace.settings.rig.name} · {play}", trace.seconds, stops)
    verdict = verdict_of(trace)
    page.verdict(verdict.status, verdict.headline, verdict.detail)
    page.figures(_figures(trace, verdict))
    worst = next(iter(trace.limits.ranked()), None)
    if worst is not None and worst.measure.exceeded:
        page.open_at(worst.time)
    page.notes([*run.notices, *warnings])
    limits_section(page, trace)
    page.section(
        "What the policy saw",
        "The canvas after cropping and scaling. Move over any chart to follow it.",
        body=page.pictures(trace.pictures.items, trace.views),
        side=True,
    )
    path_section(page, trace)
    _seams(page, trace)
    _motion(page, trace)
    trace.joints.add_section(page, trace.ticks)
    episodes_section(page, trace)
    _inputs(page, trace)
    _events(page, trace)
    _timing(page, trace)
    facts = [
        ("Bundle digest", run.bundle_digest),
        ("Backend", f"{run.backend}, {run.precision}"),
        ("praxis_ros and processor", f"{run.praxis_ros_version} {run.processor}"),
        ("First seed", str(run.seed)),
        ("Time 0 on the bag's clock", f"{trace.start_ns / 1e9:.3f} s"),
        *((name, str(value)) for name, value in run.settings.items()),
    ]
    page.section(
        "Set-up", "The bundle, and every setting as the run began.", body=page.table((), facts)
    )
    return page.html()


def _figures(trace: Trace, verdict: Verdict) -> Iterator[tuple[str, str, str]]:
    statistics = trace.statistics
    yield f"{trace.seconds:.1f} s", "duration", ""
    yield f"{statistics.actions:,}", f"actions in {statistics.chunks:,} chunks", ""
    stops, waived = trace.guard_stops.total(), trace.limits.waived.total()
    if waived:
        yield f"{waived:,}", "would have stopped", "bad"
    if stops or not waived:
        status = "bad" if stops else "good" if verdict.status == "good" else ""
        yield f"{stops:,}", "guard stop" + "s" * (stops != 1), status
    if trace.fallbacks:
        yield f"{trace.fallbacks:,}", f"fallback{'s' * (trace.fallbacks != 1)} from overlap", "warn"
    measure, unit = _main_measure(trace)
    if (lead := trace.stats[f"lead {measure}"]).count:
        yield f"{lead.mean:.1f} {unit}", "mean gap to the arm", ""
    if (step := trace.stats[f"any {measure}"]).count:
        is_over = np.isfinite(trace.ticks.column(f"over {measure}")).any()
        yield f"{step.largest:.1f} {unit}", "largest step", "bad" if is_over else ""
    if (compute := trace.stats["compute"]).count:
        yield f"{compute.mean:.0f} ms", "mean chunk compute", ""


def _main_measure(trace: Trace) -> tuple[str, str]:
    return ("millimetres", "mm") if trace.has_positions else ("degrees", "°")


def _motion(page: Page, trace: Trace) -> None:
    rig, bounds = trace.settings.rig, value_bounds(trace)
    stopped = [
        (name, colour)
        for name, colour in (("withheld", 2), ("refused", "bad"))
        if np.isfinite(trace.ticks.column(f"{name} 0")).any()
    ]
    others = [
        (name, colour)
        for name, colour in (("sent", 4), ("person", 3))
        if np.isfinite(trace.ticks.column(f"{name} 0")).any()
    ]
    charts = []
    for index, (name, (unit, scale)) in enumerate(
        zip(rig.value_names, display_units(rig), strict=True)
    ):
        lines = [
            Line("recorded", f"recorded {index}", 0),
            Line("predicted", f"predicted {index}", 1),
            *(Line(kind, f"{kind} {index}", colour) for kind, colour in others),
            *(Line(kind, f"{kind} {index}", colour, dots=True) for kind, colour in stopped),
        ]
        ends = [scale * end for end in bounds.get(index, ())]
        charts.append(page.chart(f"{name} ({unit})", trace.ticks, lines, bounds=ends))
    lead = "Drag across a chart to zoom, and double-click to see all. Dashed lines are limits."
    if trace.guard_stops or trace.limits.waived:
        lead += " Red marks along the top are where the guard stopped the arm, or would have."
    if stopped:
        lead += " A refused target broke a limit; withheld ones were planned when a stop came."
    if trace.ticks.stride > 1:
        lead += f" Each point spans the lowest and highest of {trace.ticks.stride} ticks."
    page.section("Predicted against recorded motion", lead, charts=charts)


def _seams(page: Page, trace: Trace) -> None:
    def limit_of(name: str) -> float:
        return trace.limits.limit(f"guard.{name}") or float(getattr(trace.settings.guard, name))

    has_poses = trace.settings.rig.arms[0].pose is not None
    turn_limit = np.degrees(limit_of("max_turn_speed" if has_poses else "max_joint_speed"))
    measures = [("degrees", "°", float(turn_limit))]
    if trace.has_positions:
        measures.insert(
            0, ("millimetres", "mm", 1000 * limit_of("max_speed") if has_poses else np.inf)
        )
    charts = [
        page.chart(
            f"Step between targets ({unit})",
            trace.ticks,
            [
                Line("in a chunk", f"step {name}", 1),
                Line("seam", f"seam {name}", 2, dots=True),
                Line("too fast", f"over {name}", "bad", dots=True),
            ],
            from_zero=True,
            limit=limit / RATE_HZ,
        )
        for name, unit, limit in measures
    ]
    seams = sorted(trace.seams, reverse=True)
    rows = [
        (
            f"{seam.time:.2f} s",
            str(seam.chunk),
            *(f"{seam.step.get(name, np.nan):.1f} {unit}" for name, unit, _ in measures),
            f"{seam.step['gripper']:.2f}",
        )
        for seam in seams
    ]
    columns = ("Largest seams", "Into chunk", *(name.title() for name, *_ in measures), "Gripper")
    lead = (
        "Each step that the guard judged; an episode's first is from the arm. A seam is the step "
        "from one chunk to the next. The dashed line is the speed limit."
    )
    table = page.table(columns, rows, [seam.time for seam in seams])
    page.section("Steps and seams", lead, charts=charts, body=table)


def _inputs(page: Page, trace: Trace) -> None:
    guard = trace.settings.guard
    charts = []
    for title, cameras, limit in (
        ("Camera age (ms)", True, guard.max_camera_age),
        ("Joint and pose age (ms)", False, guard.max_state_age),
    ):
        names = [name for name, ages in trace.streams.items() if ages.is_camera == cameras]
        lines = [Line(name, f"age {name}", index + 1) for index, name in enumerate(names)]
        charts.append(page.chart(title, trace.ticks, lines, from_zero=True, limit=1000 * limit))
    rows = [
        (
            name,
            f"{ages.age.mean:.0f} ms",
            f"{ages.age.largest:.0f} ms",
            f"{ages.message_gap.largest:.0f} ms, at {ages.message_gap.largest_at:.2f} s",
            str(ages.gaps),
        )
        for name, ages in trace.streams.items()
    ]
    columns = (
        "Input",
        "Mean age",
        "Oldest",
        "Longest silence before a tick",
        "Times over the limit",
    )
    lead = "How old each input was at each tick. The dashed line is the guard's limit."
    page.section("Input ages and gaps", lead, charts=charts, body=page.table(columns, rows))


def _events(page: Page, trace: Trace) -> None:
    counts = trace.statistics.stop_counts.most_common()
    found = [f"{cause}: {count:,}" for cause, count in counts]
    found += [f"{cause} would have: {n:,}" for cause, n in trace.limits.waived.most_common()]
    lead = ", ".join(found) or "No stop"
    if trace.event_count > len(trace.events):
        lead += f". The first {len(trace.events)} of {trace.event_count:,} events are listed"
    rows: list[Sequence[str | TableCell]] = [
        (f"{e.time:.2f} s", str(e.episode), TableCell(e.kind, status="bad" * e.is_stop), e.message)
        for e in trace.events
    ]
    columns = ("Time", "Episode", "Cause", "What happened")
    table = page.table(columns, rows, [event.time for event in trace.events])
    page.section("Guard events", f"{lead}.", body=table)


def _timing(page: Page, trace: Trace) -> None:
    lines = [
        Line("computing", "compute", 1, dots=True),
        Line("request to use", "wait", 2, dots=True),
    ]
    charts = [
        page.chart("Chunk time (ms)", trace.chunks, lines, from_zero=True),
        page.chart(
            "Tick lateness (ms)", trace.ticks, [Line("late by", "lateness", 1)], from_zero=True
        ),
    ]
    statistics = trace.statistics
    lead = (
        f"{statistics.ticks:,} ticks, {statistics.missed_ticks:,} missed. In a replay, computing "
        "is this machine's time, and the time from request to use follows --latency."
    )
    page.section("Timing", lead, charts=charts)
