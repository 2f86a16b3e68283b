"""Which episodes of which recordings go into a dataset, and why the others do not."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from export_tools.dataset.episodes import DatasetEpisode, ScannedRecording
from praxis_ros.bags import Bag
from praxis_ros.bags.files import first_file
from praxis_ros.errors import PraxisError
from praxis_ros.recording.reader import Recording

MIN_FRAMES = 2  # LeRobot takes no statistics of a video with one
MAX_LISTED = 10


def scan_recordings(
    paths: Sequence[Path], skip_damaged: bool, only: str | None
) -> tuple[list[ScannedRecording], list[str]]:
    """The recordings that have episodes to write, and what was left out. Writes nothing."""
    sources: list[ScannedRecording] = []
    warnings: list[str] = []
    taken: dict[bytes, Path] = {}  # by an episode's digest: the recording that gave it
    for path in _files(paths):
        try:
            source = ScannedRecording(Recording(Bag(path)))
        except PraxisError as error:
            if not (skip_damaged and path.is_file()):
                raise
            warnings.append(f"Left out: {error}")
            continue
        notes = _damage(source, skip_damaged) + _select(source, only, taken)
        warnings += [f"{path}: {note}." for note in notes]
        if source.episodes:
            _check_alike(sources[0] if sources else source, source)
            sources.append(source)
            taken |= {source.digests[number]: path for number in source.episodes}
    if not sources:
        raise PraxisError(
            f"no episode is left, so there are no frames to write. {_listed(warnings, ' ')} "
            "Give a recording of whole episodes in which the arm was driven."
        )
    return sources, warnings


def _files(paths: Sequence[Path]) -> list[Path]:
    """Each recording's first file, once. A folder stands for the recordings in it."""
    files: dict[Path, Path] = {}
    for path in map(Path.expanduser, paths):
        found = sorted(path.glob("[!.]*.mcap")) if path.is_dir() else [path]
        if not found:
            raise PraxisError(f"{path} holds no .mcap file. Give what the node's `record` wrote.")
        for file in map(first_file, found):
            files.setdefault(file.resolve(), file)
    return list(files.values())


def _damage(source: ScannedRecording, skip_damaged: bool) -> list[str]:
    bag = source.recording.bag
    damage = bag.warnings[:1]
    if source.lost_frames and not damage:
        damage = [f"the recorder lost frames of episode {_listed(sorted(source.lost_frames))}"]
    if damage and not skip_damaged:
        raise PraxisError(
            f"{bag.path} is damaged: {damage[0]}. --skip-damaged writes its whole episodes."
        )
    return [f"it is damaged: {text}" for text in damage]


def _select(source: ScannedRecording, only: str | None, taken: Mapping[bytes, Path]) -> list[str]:
    """Remove the episodes that stay out, and say which."""
    notes = [] if source.episodes else ["it has no episode"]
    left_out = defaultdict[str, list[int]](list)
    for number, episode in list(source.episodes.items()):
        reason = _why_unusable(source, episode) or _why_unwanted(episode, only)
        if not reason and (earlier := taken.get(source.digests[number])):
            reason = f"already given in {earlier}"
        if reason:
            left_out[reason].append(number)
            del source.episodes[number]
    notes += [f"episode {_listed(numbers)} left out ({why})" for why, numbers in left_out.items()]
    if ticks := source.ticks_outside:
        notes.append(f"{ticks} ticks in which a person drove outside any episode were left out")
    return notes


def _why_unusable(source: ScannedRecording, episode: DatasetEpisode) -> str | None:
    if episode.number in source.dry_runs:
        return "a dry run, whose actions never reached the arm"
    if episode.number == source.cut:
        return "cut: the recording ended before it did"
    if episode.number in source.lost_frames:
        return "frames were lost"
    return "ended before it moved" if episode.frames < MIN_FRAMES else None


def _why_unwanted(episode: DatasetEpisode, only: str | None) -> str | None:
    if only == "all":
        return None
    if only == "successes" and not episode.success:
        return "not marked as a success"
    if only == "interventions" and not episode.frames_by_person:
        return "nobody took over"
    if episode.slowdown > 1:
        return "slow mode; --only all keeps it"
    if episode.failed and not episode.frames_by_person:
        how = "marked as a failure" if episode.success is False else "stopped by the guard"
        return f"{how}, and nobody took over; --only all keeps it"
    return None


def _listed(items: Sequence[object], separator: str = ", ") -> str:
    more = f" and {len(items) - MAX_LISTED} more" * (len(items) > MAX_LISTED)
    return separator.join(map(str, items[:MAX_LISTED])) + more


def _check_alike(first: ScannedRecording, other: ScannedRecording) -> None:
    def cell(source: ScannedRecording) -> str:
        policy, kind = source.recording.run.policy, "simulated" if source.is_simulated else "real"
        size = f"{policy.tile_width}x{policy.tile_height}"
        return f"a {kind} {policy.rig} with {', '.join(policy.views)} at {size}"

    if cell(first) != cell(other):
        raise PraxisError(
            f"{first.recording.bag.path} is of {cell(first)}, and {other.recording.bag.path} "
            f"of {cell(other)}. Make a dataset of each."
        )
