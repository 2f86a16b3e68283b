"""The episodes of one recording, and their frames. Needs neither LeRobot nor PyTorch."""

import hashlib
import itertools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from tqdm import tqdm

from export_tools.dataset.person import PersonTick, person_actions
from praxis_ros.control import Cause, Phase, Tick
from praxis_ros.errors import PraxisError
from praxis_ros.inference.endpoint import tell_of_stand_in
from praxis_ros.inputs import Frame, Values
from praxis_ros.outputs.messages import GRIPPER_TYPES
from praxis_ros.policy.tasks import spelled
from praxis_ros.recording.journal import Entry, encode
from praxis_ros.recording.reader import Recording
from praxis_ros.recording.writer import CLOSING_RESERVE
from praxis_ros.settings.changes import changed


class DatasetFrame(NamedTuple):
    episode: int  # the node's number
    tiles: dict[str, Frame]
    state: Values
    action: Values
    by_person: bool


@dataclass
class DatasetEpisode:
    number: int  # the node's, as in its log and in `episodes.csv`
    task: str
    seed: int | None
    slowdown: int
    frames: int = 0
    frames_by_person: int = 0
    success: bool | None = None  # None: never marked
    cause: Cause | None = None  # of its stop; None after a reset, or a shutdown of 0.1.0

    @property
    def failed(self) -> bool:
        """A mark decides. Without one, an episode that the guard had to stop has failed."""
        if self.success is None:
            return self.cause is not None and self.cause.is_fault
        return not self.success


class ScannedRecording:
    """A recording after a first pass, which is needed because a mark follows its episode."""

    def __init__(self, recording: Recording) -> None:
        self.recording = recording
        self.episodes: dict[int, DatasetEpisode] = {}  # by number; remove those not to be written
        # By episode: of the header, and of each frame's time, state and action. A copy's is equal.
        self.digests: dict[int, bytes] = {}
        self.dry_runs: set[int] = set()
        self.lost_frames: set[int] = set()
        self.cut: int | None = None  # the episode whose end is not in the recording
        self.ticks_outside = 0  # at which a person drove outside any episode
        self._driven: set[int] = set()  # the numbers of the ticks that are frames of an episode
        self._person_ticks = defaultdict[int, list[PersonTick]](list)  # by episode
        self._scan()

    @property
    def is_simulated(self) -> bool:
        run, settings = self.recording.run, self.recording.settings
        # Formats 1 and 2 have no `simulated_robot`.
        stand_in = run.format_version < 3 and tell_of_stand_in(run.notices)
        return settings.simulated_robot or settings.use_sim_time or stand_in

    def samples(self) -> Iterator[DatasetFrame]:
        by_person = {
            number: iter(person_actions(self.recording.settings.rig, ticks))
            for number, ticks in self._person_ticks.items()
            if number in self.episodes
        }
        for entry in itertools.islice(self.recording.entries(), max(self._driven, default=-1) + 1):
            tick, reading = entry.tick, entry.tick.reading
            if tick.episode in self.episodes and entry.number in self._driven:
                assert reading.state is not None
                action = tick.action.values if tick.action else next(by_person[tick.episode])
                yield DatasetFrame(
                    tick.episode, reading.frames, reading.state, action, tick.action is None
                )

    def _scan(self) -> None:
        episodes, settings = self.episodes, self.recording.settings
        running: DatasetEpisode | None = None
        command: Values | None = None  # the newest of that episode, the policy's or a person's
        for entry, following in itertools.pairwise(itertools.chain(self._entries(), [None])):
            assert entry is not None
            tick, settings = entry.tick, changed(settings, entry.tick.changes)
            for call in entry.calls:
                if call.name == "mark" and call.episode in episodes:
                    episodes[call.episode].success = call.argument == "success"
            if running and tick.stop:
                running.cause, running = tick.stop.cause, None  # homing may follow at once
            if entry.task is not None and tick.episode not in episodes:
                task = spelled(entry.task) or self.recording.run.first_task
                running = episodes[tick.episode] = DatasetEpisode(
                    tick.episode, task, entry.seed, settings.schedule.slowdown
                )
                self.digests[tick.episode], command = encode(self.recording.run).encode(), None
                if settings.dry_run:
                    self.dry_runs.add(tick.episode)
            if tick.phase in (Phase.STOPPED, Phase.STARTING):
                running = None
            if running and _is_driven(tick):
                self._driven.add(entry.number)
                row = tick.action.values if tick.action else tick.command
                self.digests[running.number] = _with_frame(self.digests[running.number], tick, row)
                if row is not None:
                    command = row
                self._count_frame(running, tick, following.tick if following else None, command)
            self.ticks_outside += tick.taken_over and running is None
        if running and not self._ends_with_unrecorded_stop():
            self.cut = running.number

    def _entries(self) -> Iterator[Entry]:
        bag, entries = self.recording.bag, self.recording.entries()
        try:
            yield from tqdm(entries, bag.path.name, unit=" ticks", leave=False, disable=None)
        except PraxisError as error:
            bag.warn(str(error).rstrip("."))

    def _count_frame(
        self, episode: DatasetEpisode, tick: Tick, after: Tick | None, newest: Values | None
    ) -> None:
        episode.frames += 1
        if not tick.reading.frames:
            self.lost_frames.add(episode.number)
        if tick.action is None:
            episode.frames_by_person += 1
            state = next_state = tick.reading.state
            assert state is not None and next_state is not None
            # The state at a stop may be the fault that caused it.
            if after and after.episode == tick.episode and not after.stop:
                next_state = state if after.reading.state is None else after.reading.state
            command = state.copy() if tick.command is None else tick.command
            for _, arm, layout in self.recording.settings.arm_layouts:
                # Fingers that hold something read less closed than their command, which stands.
                if newest is not None and arm.gripper.type in (*GRIPPER_TYPES, "with_arm"):
                    command[layout.gripper] = newest[layout.gripper]
            self._person_ticks[episode.number].append(PersonTick(state, command, next_state))

    def _ends_with_unrecorded_stop(self) -> bool:
        """Formats 1 and 2 lack the stop of a shutdown, which leaves an intact file.

        So does `record_limit_mb`, but then the file has no room for one more tick.
        """
        run, bag = self.recording.run, self.recording.bag
        if run.format_version >= 3 or bag.warnings:
            return False
        canvas_bytes = 3 * run.policy.tile_height * run.policy.tile_width * len(run.policy.views)
        # The writer counted up to 2% more than it wrote.
        size = 1.02 * bag.files[0].stat().st_size + CLOSING_RESERVE
        return size + canvas_bytes < self.recording.settings.record_limit_mb * 1e6


def _with_frame(digest: bytes, tick: Tick, action: Values | None) -> bytes:
    values = b"".join(row.tobytes() for row in (tick.reading.state, action) if row is not None)
    return hashlib.sha256(digest + b"%d" % tick.time + values).digest()


def _is_driven(tick: Tick) -> bool:
    """False while the arm waits for a chunk, so that training does not learn those pauses."""
    return tick.action is not None or tick.phase is Phase.TAKEN_OVER
