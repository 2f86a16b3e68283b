"""What a check reports."""

from typing import Literal, NamedTuple

from praxis_ros.errors import PraxisError

Level = Literal["ok", "warning", "error"]


class Finding(NamedTuple):
    level: Level
    subject: str
    text: str
    fix: str = ""  # every warning and error has one


def ok(subject: str, text: str) -> Finding:
    return Finding("ok", subject, text)


def warning(subject: str, text: str, fix: str) -> Finding:
    return Finding("warning", subject, text, fix)


def error(subject: str, text: str, fix: str) -> Finding:
    return Finding("error", subject, text, fix)


def from_error(subject: str, failure: PraxisError, default_fix: str) -> Finding:
    return error(subject, failure.message, failure.fix.rstrip(".") or default_fix)
