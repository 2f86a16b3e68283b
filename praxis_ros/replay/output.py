"""An output folder that gets all of its files or none."""

import contextlib
import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from praxis_ros.bags import Bag
from praxis_ros.bags.files import METADATA
from praxis_ros.errors import PraxisError


def refuse_inside(bag: Bag, path: Path) -> None:
    folder = bag.files[0].resolve().parent
    is_bag_folder = bag.path.is_dir() or (folder / METADATA).exists()
    if is_bag_folder and path.resolve().is_relative_to(folder):
        raise PraxisError(
            f"{path} is inside the bag, which is never changed. Choose another place."
        )


@contextlib.contextmanager
def staged(output: Path, names: Sequence[str], bag: Bag) -> Iterator[Path]:
    """A folder to write `names` in. They move to `output` if the block ends without an error."""
    output = output.expanduser()
    refuse_inside(bag, output)
    with claimed(output):
        refuse_taken(output, names)
        staging = Path(tempfile.mkdtemp(prefix=".partial-", dir=output))
        try:
            yield staging
            refuse_taken(output, names)  # again: the node and NFS clients take no lock
            for name in names:
                (staging / name).rename(output / name)
        finally:
            shutil.rmtree(staging, ignore_errors=True)


@contextlib.contextmanager
def claimed(output: Path) -> Iterator[None]:
    """Create the folder and keep other runs out of it. Remove a new one that stays empty."""
    refuse_taken(output, ())
    created = [folder for folder in (output, *output.parents) if not folder.exists()]
    output.mkdir(parents=True, exist_ok=True)
    with _locked(output):
        try:
            yield
        finally:
            for folder in created:
                with contextlib.suppress(OSError):
                    folder.rmdir()


def refuse_taken(output: Path, names: Sequence[str]) -> None:
    if output.exists() and not output.is_dir():
        raise PraxisError(f"{output} is a file. Give a folder as --output.")
    if taken := [name for name in names if os.path.lexists(output / name)]:
        raise PraxisError(f"{output} already holds {taken[0]}. Choose another --output.")


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """The lock ends with the process, so a run that was killed blocks no later one."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # NFS cannot lock a folder
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise PraxisError(
                    f"another run is writing to {folder}. Choose another --output."
                ) from None
        yield
    finally:
        os.close(descriptor)
