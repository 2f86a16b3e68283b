"""Saves the work of an export whose check failed or was interrupted, so that the next resumes it.

The folder is `OUTPUT.failed`. It has no manifest, so it never loads as a bundle.
"""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec

from export_tools.common.progress import log
from export_tools.verify.expectation import Runs
from praxis_ros.bundle.files import hash_files
from praxis_ros.bundle.manifest import Manifest
from praxis_ros.bundle.manifest_file import read_manifest
from praxis_ros.bundle.writer import BundleWriter
from praxis_ros.errors import PraxisError

STATE_FILE, CAUSE_FILE = "work.json", "cause.txt"


class SavedWork(msgspec.Struct):
    network_key: str = ""  # everything that affects the programs and the weights
    runs_key: str = ""  # everything that affects LeRobot's actions and is not in a run's name
    manifest: Manifest | None = None
    runs: Runs = {}


class ResumeFolder:
    def __init__(self, writer: BundleWriter) -> None:
        self._writer, self._saved = writer, SavedWork()
        self.path = writer.output.with_name(f"{writer.output.name}.failed")
        if not self.path.exists():
            return
        if not (self.path / CAUSE_FILE).is_file() or not (self.path / STATE_FILE).is_file():
            raise PraxisError(
                f"{self.path} is where a failed export saves its work, and it holds something "
                "else. Move it, or choose another output."
            )
        with suppress(msgspec.DecodeError):  # truncated, or of another version: start again
            self._saved = msgspec.json.decode((self.path / STATE_FILE).read_bytes(), type=SavedWork)

    @property
    def size(self) -> int:
        """Bytes that `restore` reuses or frees."""
        return sum(path.stat().st_size for path in self.path.glob("*/**/*") if path.is_file())

    def restore(self, network_key: str, runs_key: str) -> SavedWork:
        """What is intact and has these keys. Its files move to the writer; others are deleted."""
        saved = self._saved
        work = SavedWork(
            network_key, runs_key, runs=saved.runs if saved.runs_key == runs_key else {}
        )
        if saved.manifest and saved.network_key == network_key:
            listed = {self.path / name: file for name, file in saved.manifest.files.items()}
            if all(map(Path.is_file, listed)) and hash_files(list(listed)) == listed:
                log(f"Resuming from {self.path}.")
                work.manifest = saved.manifest
                for name in saved.manifest.files:
                    (self.path / name).rename(self._writer.path(name))
        for path in self.path.glob("*/"):
            shutil.rmtree(path)
        return work

    @contextmanager
    def saving_on_failure(self, work: SavedWork) -> Iterator[None]:
        try:
            yield
        except (Exception, KeyboardInterrupt) as error:
            cause = str(error) if isinstance(error, PraxisError) else repr(error)
            note = (
                f"No bundle was written. The work so far is in {self.path}: the next export to "
                "this output resumes it, unless you delete it."
            )
            try:
                self._save(work, cause)
            except OSError as save_error:  # it must not hide the cause
                self.delete()
                note = f"No bundle was written, and the work could not be saved ({save_error})."
            if isinstance(error, PraxisError):
                raise PraxisError(f"{cause} {note}") from error
            log(note)
            raise

    def delete(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)

    def _save(self, work: SavedWork, cause: str) -> None:
        assert work.manifest is not None
        with self._writer.preview(work.manifest) as staged:
            work.manifest, _ = read_manifest(staged)  # now with every file's digest
        self.delete()
        self.path.mkdir()
        (self.path / CAUSE_FILE).write_text(f"{cause}\n", "utf-8")
        (self.path / STATE_FILE).write_bytes(msgspec.json.encode(work))
        for name in work.manifest.files:
            (self.path / name).parent.mkdir(parents=True, exist_ok=True)
            (self._writer.folder / name).rename(self.path / name)
