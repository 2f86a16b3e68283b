"""Runs a bundle on a bag or a recording, and writes the results."""

import dataclasses
import time
from pathlib import Path
from typing import Any

from praxis_ros.control import Cause, Controller, RunLog
from praxis_ros.inference.endpoint import Description, Endpoint
from praxis_ros.recording import journal
from praxis_ros.recording.exact_replay import ROUNDING_TOLERANCE, ExactReplay
from praxis_ros.recording.writer import RunWriter
from praxis_ros.replay.driver import run_freely
from praxis_ros.replay.feed import Feed
from praxis_ros.replay.output import staged
from praxis_ros.report import Trace, run_page
from praxis_ros.report.verdict import verdict_of

FILES = ("actions.csv", "outputs.mcap", "report.html", "summary.json")


def replay(
    feed: Feed,
    endpoint: Endpoint,
    output: Path,
    *,
    latency: float | None = None,
    ignore_limits: bool = False,
) -> dict[str, Any]:
    """Write `FILES` to `output` and return the summary.

    A recording is repeated exactly unless something was changed; then it is played as a bag.
    The endpoint must answer after exactly `latency` seconds of the bag's clock.
    """
    settings, description = feed.settings, endpoint.description
    notes = []
    with staged(output, FILES, feed.bag) as folder:
        endpoint.load(lambda: False)
        changes = _changes(feed, description, latency, ignore_limits)
        exact = None
        if feed.recording is not None and not changes:
            recorded = feed.recording.run
            tolerance = 0.0 if recorded.same_platform(description) else ROUNDING_TOLERANCE
            exact = ExactReplay(settings, endpoint, recorded, tolerance)
            controller = exact.controller
            ticks = exact.ticks(feed.recording.entries())
        else:
            if changes:
                notes.append(f"The live run is not repeated exactly: {', '.join(changes)}.")
            tick_inputs = feed.tick_inputs(description.policy)
            if ignore_limits:
                notes.append(
                    "Targets were measured against their limits and played regardless "
                    "(--ignore-limits). The node would have stopped at the first that broke one."
                )
            # A recorded arm and gripper ignore every target.
            guard = dataclasses.replace(settings.guard, check_response=False, check_gripper=False)
            controller = Controller(
                dataclasses.replace(settings, guard=guard),
                endpoint,
                enforce_limits=not ignore_limits,
                bundle_seed=description.policy.seed,
                instant_answers=not latency and settings.schedule.mode == "synchronous",
            )
            ticks = run_freely(controller, tick_inputs)

        run = journal.Run.of(feed.settings, description, has_frames=False)
        log = RunLog(folder, settings.rig)
        trace = Trace(settings, description.policy)
        writer = RunWriter(folder / "outputs.mcap", run, feed.settings, resolve=feed.resolve)
        started = time.perf_counter()
        try:
            for number, tick in enumerate(feed.watch(ticks, controller, "replay")):
                log.add(tick)
                entry = run.entry(number, tick, controller.task)
                entry.calls = exact.calls if exact else ()
                trace.add_entry(entry, tick, feed.chains)
                writer.write(entry, feed.chains)
            if exact is None:
                notes += _hints(trace, description)
            if fallback := log.statistics.summary()["overlap_fallback"]:
                notes.append(f"Overlap fell back: {fallback}.")
            notes += _differences(exact) if exact else []
            verdict = verdict_of(trace)
            extra = {
                "verdict": f"{verdict.headline} {verdict.detail}".strip(),
                "passed": verdict.passed,
                **trace.limits.summary(),
                "torch_loaded": endpoint.health().torch_loaded,
                "synthetic_weights": description.synthetic,
                "bag": str(feed.bag.path),
                "bundle_digest": description.digest,
                "task": run.task,
                "seed": run.seed,
                "latency_s": None if exact else latency or 0.0,
                "start_time": trace.start_ns / 1e9,
                "duration_s": round(trace.seconds, 3),
                "wall_s": round(time.perf_counter() - started, 3),
                "inference_s": round(trace.stats["compute"].total / 1000, 3),
                "matches_recording": exact and exact.matches,
                "largest_difference": exact and exact.largest_difference,
                "notices": run.notices,
                "warnings": [*feed.bag.warnings, *feed.settings_warnings(), *notes],
            }
        except BaseException:
            log.close()
            raise
        finally:
            writer.close()
        summary = log.close(**extra)
        source = f"Replay of {feed.bag.path.resolve().name}"
        if latency:
            source += f" with {latency:g} s of inference latency"
        html = run_page(trace, run, source, summary["warnings"])
        (folder / "report.html").write_text(html, encoding="utf-8", errors="replace")
    return summary


def _changes(
    feed: Feed, description: Description, latency: float | None, ignore_limits: bool
) -> list[str]:
    if feed.recording is None:
        return []
    run = feed.recording.run
    changes = {
        "the bundle is not the recorded one": not run.ran(description),
        "its tuning is not the recorded one": description.tuning != run.tuning,
        "--latency was given": latency is not None,
        "--ignore-limits was given": ignore_limits,
    }
    given = [text for text, applies in changes.items() if applies]
    return given + [f"{name} differs" for name in feed.changed]


def _hints(trace: Trace, description: Description) -> list[str]:
    reasons, stop_counts = [], trace.guard_stops + trace.limits.waived
    if stop_counts[Cause.NOT_FOLLOWING]:
        reasons.append(
            "A recorded arm cannot follow, so not_following only means that the policy moved "
            "differently."
        )
    if stop_counts[Cause.SPEED] and description.synthetic:
        reasons.append("Synthetic weights scatter their targets, which breaks the speed limit.")
    advice = "" if trace.limits.waived else " --ignore-limits plays on, and counts those stops."
    return [reason + advice for reason in reasons]


def _differences(exact: ExactReplay) -> list[str]:
    found = []
    if exact.differing_ticks:
        found.append(
            f"{exact.differing_ticks} ticks differ from the live run, by up to "
            f"{exact.largest_difference:.3g} in a value. Replay on the same kind of "
            "processor, with the same version of praxis_ros."
        )
    if exact.copied_chunks:
        found.append(
            f"The recorder lost frames, so {exact.copied_chunks} chunks were copied from "
            "the recording and not computed again."
        )
    return found
