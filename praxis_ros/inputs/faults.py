"""What is wrong with an input, as values. Nothing may depend on the wording of a message."""

from enum import StrEnum
from typing import NamedTuple

from praxis_ros.errors import PraxisError, with_fix


class InputCheck(StrEnum):
    """The check that found a fault. Recordings store the values."""

    UNUSABLE = "unusable"  # a message arrived and cannot be decoded or used
    STOP_TOPIC = "stop_topic"
    RANGE = "range"
    JUMP = "jump"
    DUPLICATE_PUBLISHER = "rivals"
    DUPLICATE_GRIPPER_PUBLISHER = "gripper_rivals"
    DISAGREEMENT = "sources"  # between two sources of the same quantity


class InputFault(NamedTuple):
    """Recordings store the fields by position, so a new one goes last and has a default."""

    check: InputCheck
    group: str  # of an implausible value: the arm's group of settings, or the camera's view
    message: str  # this and the rest are as in `Stop`
    sources: tuple[str, ...] = ()
    setting: str = ""
    fix: str = ""

    def __str__(self) -> str:
        return with_fix(self.message, self.fix)


class InputSource(NamedTuple):
    label: str  # for people: "/joint_states", "TF (fr3_link8)"
    topics: tuple[str, ...]


class InputError(PraxisError):
    """A message cannot be used. `Inputs.read` turns this into the reading's `problem`."""

    def __init__(self, message: str, fix: str = "", *sources: str, setting: str = "") -> None:
        super().__init__(message, fix)
        self.fault = InputFault(InputCheck.UNUSABLE, "", message, sources, setting, fix)


def damaged(message: str, fix: str, *sources: str) -> InputError:
    """An error that `guard.check_damage` turns off."""
    setting = "guard.check_damage"
    return InputError(message, f"{fix} ({setting})", *sources, setting=setting)


def on_topic(topic: str, error: PraxisError) -> InputError:
    """The error of a decoder, which does not know the topic that its message came from."""
    setting = error.fault.setting if isinstance(error, InputError) else ""
    return InputError(f"{topic}: {error.message}", error.fix, topic, setting=setting)


def implausible(
    check: InputCheck, group: str, sources: tuple[str, ...], message: str, fix: str
) -> InputFault:
    """A fresh and well-formed value that cannot be true. Its setting turns the check off."""
    switches = {InputCheck.RANGE: "guard.check_range", InputCheck.JUMP: "guard.check_jumps"}
    setting = switches.get(check, "guard.check_sources")
    return InputFault(check, group, message, sources, setting, f"{fix} ({setting})")
