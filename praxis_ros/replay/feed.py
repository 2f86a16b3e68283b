"""A bag or a recording, with the settings to run a bundle on it."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tqdm import tqdm

from praxis_ros.bags import Bag
from praxis_ros.bundle.manifest import PolicySettings
from praxis_ros.control import PERIOD, Cause, Controller, Stop, Tick
from praxis_ros.errors import PraxisError
from praxis_ros.inference.endpoint import Description
from praxis_ros.inputs import SECOND, Values
from praxis_ros.inputs.memory import reuse_frame_memory
from praxis_ros.recording.reader import Recording, is_recording
from praxis_ros.recording.writer import Chains, configured_chains
from praxis_ros.replay.sources import (
    OTHER_CLOCK_FIX,
    BagSource,
    TickInput,
    recorded_tick_inputs,
    resolver,
    with_tiles,
)
from praxis_ros.settings import NODE_NAME, Settings, flatten, load_settings
from praxis_ros.settings.files import read_values
from praxis_ros.settings.rules import settings_warnings

# Settings that cannot change what a recording's ticks lead to.
IRRELEVANT = (
    "bundle",
    "server",
    "link_timeout",
    "autostart",
    "record",
    "record_limit_mb",
    "output",
    "urdf",
    "topic",
)
# ROS's stamps end in 2038, and those of a plan lie a little ahead of its tick.
LAST_TIME = (2**31 - 60) * SECOND
UNSET = (("task", ""), ("seed", -1))


@dataclass(frozen=True)
class SettingsOptions:
    """What the user gave besides the bag and the bundle."""

    config: Path | None = None
    overrides: Mapping[str, object] = field(default_factory=dict)
    namespace: str = ""

    def settings(self, rig: str | None, recorded: Mapping[str, object] | None = None) -> Settings:
        """The overrides, over the config, over what a recording ran with, over the defaults."""
        values = dict(recorded or {})
        if self.config is not None:
            node = resolver(self.namespace)(NODE_NAME) if self.namespace else None
            given = read_values(self.config, node)
            values |= {name: value for name, value in given.items() if (name, value) not in UNSET}
        try:
            return load_settings(None, rig, {**values, **self.overrides})
        except PraxisError as error:
            if self.config is not None:
                raise PraxisError(f"{self.config}: {error}") from None
            raise


class Feed:
    def __init__(self, bag: Bag, description: Description, options: SettingsOptions) -> None:
        self.bag = bag
        self.resolve = resolver(options.namespace)
        self.recording = Recording(bag) if is_recording(bag) else None
        self._policy = description.policy
        recorded: dict[str, Any] = {}
        if self.recording is not None:
            run = self.recording.run
            recorded = {**flatten(self.recording.settings), "task": run.task, "seed": run.seed}
            if missing := set(self._policy.views) - set(run.policy.views):
                raise PraxisError(
                    f"the bundle needs the view {min(missing)}, which {bag.path} lacks. "
                    f"Give a bundle for the rig {run.policy.rig}."
                )
        self.settings = options.settings(self._policy.rig, recorded)
        description.task(self.settings.task)

        self.changed: list[str] = []  # settings that differ from the recording's
        if self.recording is None:
            self._source()  # refuses a bag that lacks a topic, before any bundle is loaded
        else:
            before = flatten(load_settings(None, None, recorded))
            self.changed = [
                name
                for name, value in flatten(self.settings).items()
                if value != before[name] and name.rpartition(".")[2] not in IRRELEVANT
            ]
        self._chains = configured_chains(self.settings)
        self._joint_limits: Values | None = None
        self._bag_source: BagSource | None = None

    @property
    def chains(self) -> Chains:
        """A URDF on a topic is known only once its message has been read."""
        return (
            [arm.chain for arm in self._bag_source.inputs.arms]
            if self._bag_source
            else self._chains
        )

    def tick_inputs(self, policy: PolicySettings) -> Iterator[TickInput]:
        """From the start, with frames at the size of this policy's tiles."""
        reuse_frame_memory()
        if self.recording is None:
            self._bag_source = self._source()
            tick_inputs = self._bag_source.tick_inputs()
        else:
            tick_inputs = recorded_tick_inputs(
                self.recording, follow_tasks="task" not in self.changed
            )
        return with_tiles(self._within_stamp_range(tick_inputs), policy)

    def settings_warnings(self) -> list[str]:
        """After a run: a URDF on a topic has limits only once it has been read."""
        return settings_warnings(self.settings, self._joint_limits)

    def _within_stamp_range(self, tick_inputs: Iterable[TickInput]) -> Iterator[TickInput]:
        for tick_input in tick_inputs:
            self._joint_limits = tick_input.reading.joint_limits
            if 0 <= tick_input.time < LAST_TIME:
                yield tick_input
            else:
                self.bag.warn(
                    "times before 1970 or after 2038, which ROS cannot stamp, were skipped"
                )

    def watch(self, ticks: Iterable[Tick], controller: Controller, label: str) -> Iterator[Tick]:
        """Show progress, and fail if no tick had inputs to ask the policy with."""
        asked, reason = False, None
        bar = "{desc}: {percentage:3.0f}%|{bar}| {n:.0f} of {total:.0f} s [{elapsed}<{remaining}]"
        total = max(self.bag.seconds, 1.0)
        with tqdm(desc=label, total=total, bar_format=bar, leave=False, disable=None) as progress:
            for tick in ticks:
                asked |= tick.request is not None
                reason = controller.input_fault or tick.veto or reason
                progress.update(min(PERIOD / SECOND, total - progress.n))
                yield tick
        if not asked:
            raise PraxisError(self._why_nothing_ran(reason))

    def _why_nothing_ran(self, stop: Stop | None) -> str:
        why = stop.text if stop else "it has no tick with a message from every input"
        if self.recording is not None:
            why = "the node never began an episode" + (f" ({stop.text})" if stop else "")
        elif stop and stop.cause is Cause.OTHER_CLOCK:
            why = f"{stop.message}. {OTHER_CLOCK_FIX}"
        notes = "".join(f" Note that {warning}." for warning in self.bag.warnings[:3])
        return (
            f"the policy could not run on {self.bag.path}: {why.rstrip('.')}.{notes} "
            "`praxis doctor --bag BAG` checks every input."
        )

    def _source(self) -> BagSource:
        return BagSource(self.bag, self.settings, self._policy.views, self.resolve)
