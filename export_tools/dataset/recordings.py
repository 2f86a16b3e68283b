"""Which ticks of the recordings become a dataset's frames. Needs neither LeRobot nor PyTorch."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from tqdm import tqdm

from praxis_ros.bags import Bag
from praxis_ros.control import Phase, Tick
from praxis_ros.errors import PraxisError
from praxis_ros.inputs import Frame, Values
from praxis_ros.recording.reader import Recording

MIN_FRAMES = 2  # LeRobot takes no statistics of a video with one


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
    frames: int = 0
    frames_by_person: int = 0
    success: bool | None = None  # None: never marked
    cause: str | None = None  # of its stop; None after a reset, or if the recording ended first


@dataclass
class ScannedRecording:
    """A recording after a first pass, which is needed because a mark follows its episode."""

    recording: Recording
    episodes: dict[int, DatasetEpisode] = field(default_factory=dict)  # those to write, by number
    ticks: int = 0  # how many could be read

    def samples(self) -> Iterator[DatasetFrame]:
        ticks = (entry.tick for entry in itertools.islice(self.recording.entries(), self.ticks))
        for tick, after in itertools.pairwise(itertools.chain(ticks, [None])):
            assert tick is not None
            if tick.episode in self.episodes and _is_driven(tick):
                state = tick.reading.state
                assert state is not None
                action = _action(tick, after, state)
                yield DatasetFrame(
                    tick.episode, tick.reading.frames, state, action, tick.action is None
                )


def _is_driven(tick: Tick) -> bool:
    """False while the arm waits for a chunk, so that training does not learn those pauses."""
    return tick.action is not None or tick.phase is Phase.TAKEN_OVER


def _action(tick: Tick, after: Tick | None, state: Values) -> Values:
    if tick.action is not None:
        return tick.action.values
    if tick.command is not None:
        return tick.command
    # An arm that is guided by hand gets no command, so its action is its next state.
    if after is None or after.episode != tick.episode or after.stop or after.reading.state is None:
        return state
    return after.reading.state


def scan_recordings(
    paths: Sequence[Path], skip_damaged: bool
) -> tuple[list[ScannedRecording], list[str]]:
    """The recordings that have episodes to write, and warnings. Writes nothing."""
    sources: list[ScannedRecording] = []
    warnings: list[str] = []
    files = _files(paths)
    for path in files:
        try:
            source = ScannedRecording(Recording(Bag(path)))
        except PraxisError as error:
            if not (skip_damaged and path.is_file()):
                raise
            warnings.append(f"Left out: {error}")
            continue
        warnings += _scan(source, skip_damaged)
        if source.episodes:
            _check_same_cameras(sources[0] if sources else source, source)
            sources.append(source)
        else:
            warnings.append(f"{path} has no episode with frames, and was left out.")
    if not sources:
        given = f"{files[0]} has no" if len(files) == 1 else f"none of the {len(files)} files has a"
        raise PraxisError(
            f"{given} whole episode in which the arm was driven, so there are no frames to write. "
            "Give a recording of a run in which the node was started."
        )
    return sources, warnings


def _files(paths: Sequence[Path]) -> list[Path]:
    """A folder is replaced by the recordings in it. A file that is named twice counts once."""
    files: dict[Path, Path] = {}
    for path in map(Path.expanduser, paths):
        found = sorted(path.glob("*.mcap")) if path.is_dir() else [path]
        if not found:
            raise PraxisError(f"{path} holds no .mcap file. Give what the node's `record` wrote.")
        for file in found:
            files.setdefault(file.resolve(), file)
    return list(files.values())


def _scan(source: ScannedRecording, skip_damaged: bool) -> list[str]:
    recording, episodes = source.recording, source.episodes
    path, incomplete, outside = recording.bag.path, set(), 0
    running: DatasetEpisode | None = None
    damage = []
    try:
        for entry in tqdm(recording.entries(), path.name, unit=" ticks", leave=False, disable=None):
            tick = entry.tick
            source.ticks += 1
            for call in entry.calls:
                if call.name == "mark" and call.episode in episodes:
                    episodes[call.episode].success = call.argument == "success"
            if running and tick.stop:
                running.cause, running = str(tick.stop.cause), None
            if entry.task is not None and tick.episode not in episodes:
                running = episodes[tick.episode] = DatasetEpisode(
                    tick.episode, entry.task, entry.seed
                )
            if running and _is_driven(tick):
                running.frames += 1
                running.frames_by_person += tick.action is None
                if not tick.reading.frames:
                    incomplete.add(running.number)
            outside += tick.taken_over and running is None
    except PraxisError as error:
        damage.append(str(error))
    damage += recording.bag.warnings
    if damage and running:
        incomplete.add(running.number)
    if incomplete and not damage:
        damage.append(f"the recorder lost frames of episode {_listed(incomplete)}")
    if damage and not skip_damaged:
        raise PraxisError(
            f"{path} is damaged: {damage[0].rstrip('.')}. --skip-damaged writes the episodes "
            "that are whole."
        )

    short = {number for number, episode in episodes.items() if episode.frames < MIN_FRAMES}
    for number in short | incomplete:
        del episodes[number]
    notes = [f"it is damaged: {text.rstrip('.')}" for text in damage[:1]]
    for numbers, why in ((incomplete, "not whole"), (short - incomplete, "ended before it moved")):
        if numbers:
            notes.append(f"episode {_listed(numbers)} left out ({why})")
    if outside:
        notes.append(f"{outside} ticks in which a person drove outside any episode were left out")
    if recording.settings.dry_run:
        notes.append("it is a dry run, so its actions never reached the arm")
    return [f"{path}: {note}." for note in notes]


def _listed(numbers: set[int]) -> str:
    first = ", ".join(map(str, sorted(numbers)[:10]))
    return first if len(numbers) <= 10 else f"{first} and {len(numbers) - 10} more"


def _check_same_cameras(first: ScannedRecording, other: ScannedRecording) -> None:
    def cameras(source: ScannedRecording) -> str:
        policy = source.recording.run.policy
        size = f"{policy.tile_width}x{policy.tile_height}"
        return f"{policy.rig} with {', '.join(policy.views)} at {size}"

    if cameras(first) != cameras(other):
        raise PraxisError(
            f"{first.recording.bag.path} is of {cameras(first)}, and {other.recording.bag.path} "
            f"of {cameras(other)}. Make a dataset of each."
        )
