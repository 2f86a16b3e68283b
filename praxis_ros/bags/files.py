"""Finds a bag's storage files from the path that the user gave."""

import glob
import re
from pathlib import Path, PureWindowsPath

import yaml

from praxis_ros.bags.storage import Warn
from praxis_ros.errors import PraxisError

METADATA = "metadata.yaml"
STORAGE_NAME = re.compile(
    r"(?P<bag>.*?)(?:_(?P<part>\d+))?\.(?:mcap|db3|bag)(?P<packed>\.zstd?)?", re.IGNORECASE
)
# A long recording `run.mcap` goes on in `run.part2.mcap`, `run.part3.mcap` and so on.
FURTHER_NAME = re.compile(r"(?P<stem>.+)\.part(?P<number>[0-9]+)(?P<suffix>(?:\.[^.]+)?)")


def further_file(first: Path, number: int) -> Path:
    return first.with_name(f"{first.stem}.part{number}{first.suffix}")


def further_files(first: Path) -> list[Path]:
    """The files that continue this one, in order."""
    numbers = {
        file: int(match["number"])
        for file in first.parent.glob(f"{glob.escape(first.stem)}.part*")
        if (match := FURTHER_NAME.fullmatch(file.name))
    }
    found = [file for file, number in numbers.items() if file == further_file(first, number)]
    return sorted(found, key=numbers.__getitem__)


def first_file(file: Path) -> Path:
    """The file that this one continues, if that is there, or else this one."""
    match = FURTHER_NAME.fullmatch(file.name)
    first = file.with_name(match["stem"] + match["suffix"]) if match else file
    return first if first.is_file() else file


def storage_files(path: Path, warn: Warn) -> list[Path]:
    """The files of the bag at `path`: a folder, its `metadata.yaml`, or one storage file.

    Any file of a recording stands for all of its files.
    """
    if not path.exists():
        raise PraxisError(f"there is no bag at {path}. Give a bag's folder or one of its files.")
    if path.is_dir():
        folder = path
    elif path.name == METADATA:
        folder = path.parent
    else:
        first = first_file(path)
        return [first, *further_files(first)]

    listed = _listed_names(folder / METADATA, warn)
    parts: dict[str, dict[int, Path]] = {}
    # `ros2 bag play` and an interrupted compression leave a part both packed and unpacked. The
    # later one in this order wins: the one that the metadata names, or else the unpacked one.
    for file in sorted(folder.iterdir(), key=lambda f: (f.name in listed, -len(f.name), f.name)):
        match = STORAGE_NAME.fullmatch(file.name)
        if match and file.is_file() and not file.name.startswith(".") and first_file(file) == file:
            parts.setdefault(match["bag"], {})[int(match["part"] or -1)] = file
    if not parts:
        inner = sorted(str(found.parent) for found in folder.glob(f"*/{METADATA}"))
        hint = f" It holds these bags; give one: {', '.join(inner[:10])}" if inner else ""
        raise PraxisError(f"{folder} has no .mcap, .db3 or .bag file, so it is not a bag.{hint}")

    named = {bag for bag in parts if any(file.name in listed for file in parts[bag].values())}
    if not named and len(parts) > 1:
        examples = sorted(files[min(files)].name for files in parts.values())
        raise PraxisError(
            f"{folder} holds the files of several bags ({', '.join(examples[:10])}). "
            "Give one file, or move each bag's files to a folder of their own."
        )
    files = [parts[bag][part] for bag in sorted(named or parts) for part in sorted(parts[bag])]
    present = {_unpacked_name(file.name) for file in files}
    if missing := [name for name in listed if _unpacked_name(name) not in present]:
        warn(f"{METADATA} lists files that are not there: {', '.join(missing)}")
    return [each for file in files for each in (file, *further_files(file))]


def _unpacked_name(name: str) -> str:
    return name.removesuffix(".zstd").removesuffix(".zst")


def _listed_names(metadata: Path, warn: Warn) -> list[str]:
    """Only the file names are taken from the metadata: its times and counts are often wrong."""
    if not metadata.is_file():
        warn(f"{METADATA} is missing; the storage files were read without it")
        return []
    try:
        tree = yaml.load(metadata.read_bytes(), yaml.BaseLoader)
        information = tree["rosbag2_bagfile_information"]
        return [PureWindowsPath(name).name for name in information["relative_file_paths"]]
    except (yaml.YAMLError, LookupError, TypeError, ValueError, RecursionError):
        warn(f"{METADATA} cannot be read; the storage files were read without it")
        return []
