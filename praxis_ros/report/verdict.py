"""A run in one line, for the report, the console and `--strict`."""

from collections import Counter
from typing import NamedTuple

from praxis_ros.control import RATE_HZ
from praxis_ros.report.limits import KINDS, Worst, amount, key_of, label_of
from praxis_ros.report.trace import Trace


class Verdict(NamedTuple):
    passed: bool  # targets were checked, and nothing stopped the arm or would have
    status: str  # "good", "warn" or "bad"
    headline: str
    detail: str


def verdict_of(trace: Trace) -> Verdict:
    limits, stops = trace.limits, trace.guard_stops
    ranked = limits.ranked()
    over = [worst for worst in ranked if worst.measure.exceeded]
    reasons = []
    if limits.waived:
        reasons.append(
            f"would have stopped the arm at {counted(limits.waived.total(), 'tick')} "
            f"({_causes(limits.waived)})"
        )
    if stops:
        times = "once" if stops.total() == 1 else f"{stops.total():,} times"
        reasons.append(f"stopped the arm {times} ({_causes(stops)})")

    if reasons or over:
        status = "bad"
        why = f"the guard {', and '.join(reasons)}" if reasons else "a limit was exceeded"
        headline = f"{'Outside the limits' if over else 'Stopped'}: {why}"
        first = next((event for event in trace.events if event.is_stop), None)
        detail = f"First, at {first.time:.2f} s: {first.message.rstrip('.')}." if first else ""
        detail = f"Worst: {_described(over[0])}" if over else detail
        if limits.waived:
            detail += f" The first stop would have come at {limits.first_waived:.2f} s."
    elif not limits.targets:
        status, headline = "warn", "Nothing was checked: no target reached the guard"
        detail = "The run ended before a chunk was played. Give a longer one, or less latency."
    else:
        status = "warn" if trace.fallbacks else "good"
        headline = f"Within the limits: all {counted(limits.targets, 'target')} passed the guard"
        detail = f"Nearest to its limit: {_described(ranked[0])}"
        if trace.settings.dry_run:
            detail += " This was a dry run, so whether the arm follows was not checked."
    if trace.fallbacks:
        times = f" {trace.fallbacks:,} times" if trace.fallbacks > 1 else ""
        headline += f"; overlap fell back to synchronous play{times}"
    return Verdict(status != "bad" and limits.targets > 0, status, f"{headline}.", detail)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def _causes(counts: Counter[str]) -> str:
    if len(counts) == 1:
        return next(iter(counts))
    return ", ".join(f"{cause} {count:,}" for cause, count in counts.most_common())


def _described(worst: Worst) -> str:
    measure, label = worst.measure, label_of(worst.measure)
    kind = KINDS[key_of(measure)]
    text = f"{label[0].lower()}{label[1:]}"
    if measure.subject not in ("", "arm"):
        text += f" of {measure.subject}"
    value, limit = amount(measure, measure.value), amount(measure, measure.limit)
    relation = "just beyond" if value == limit and measure.exceeded else "against"
    text += f", {value} at {worst.time:.2f} s, {relation} a limit of {limit}"
    if kind.group == "target" and kind.unit == "m/s":
        text += f". That is a step of {1000 * measure.value / RATE_HZ:.0f} mm in one tick"
    return f"{text}."
