"""Keeps the work of an export whose check failed or was interrupted, for the next one to take up.

The folder lies beside the output. It has no manifest, so it never loads as a bundle.
"""

import shutil
from pathlib import Path

import msgspec

from export_tools.verify.expectation import Runs
from praxis_ros.bundle.files import hash_files
from praxis_ros.bundle.manifest import Manifest
from praxis_ros.bundle.manifest_file import read_manifest
from praxis_ros.bundle.writer import BundleWriter
from praxis_ros.errors import PraxisError

RECORD_FILE, CAUSE_FILE = "work.json", "cause.txt"


class _Record(msgspec.Struct):
    network_key: str  # all that decides the programs and the weights
    manifest: Manifest
    runs_key: str  # all that decides LeRobot's actions, besides what a run's name says
    runs: Runs


class KeptWork:
    def __init__(self, writer: BundleWriter) -> None:
        self._writer = writer
        self.folder = writer.output.with_name(f"{writer.output.name}.failed")
        self._record: _Record | None = None
        if not self.folder.exists():
            return
        if not (self.folder / CAUSE_FILE).is_file() or not (self.folder / RECORD_FILE).is_file():
            raise PraxisError(
                f"{self.folder} is where a failed export keeps its work, and it holds something "
                "else. Move it, or choose another output."
            )
        try:
            content = (self.folder / RECORD_FILE).read_bytes()
            self._record = msgspec.json.decode(content, type=_Record)
        except msgspec.DecodeError:  # cut short, or of another version: the work is done again
            pass

    @property
    def size(self) -> int:
        """Bytes that `take_network` reuses or frees."""
        return sum(path.stat().st_size for path in self.folder.glob("*/**/*") if path.is_file())

    def runs(self, key: str) -> Runs:
        return self._record.runs if self._record and self._record.runs_key == key else {}

    def take_network(self, key: str) -> Manifest | None:
        """Moves the files to the writer if they are whole and `key` made them, or deletes them."""
        manifest = self._record.manifest if self._record else None
        if manifest and self._record and self._record.network_key == key:
            listed = {self.folder / name: file for name, file in manifest.files.items()}
            if all(map(Path.is_file, listed)) and hash_files(list(listed)) == listed:
                for name in manifest.files:
                    (self.folder / name).rename(self._writer.path(name))
                return manifest
        for path in self.folder.glob("*/"):
            shutil.rmtree(path)
        return None

    def keep(self, cause: str, network_key: str, manifest: Manifest, key: str, runs: Runs) -> None:
        with self._writer.preview(manifest) as staged:
            manifest, _ = read_manifest(staged)  # now with every file's digest
        self.discard()
        self.folder.mkdir()
        (self.folder / CAUSE_FILE).write_text(f"{cause}\n", "utf-8")
        record = _Record(network_key, manifest, key, runs)
        (self.folder / RECORD_FILE).write_bytes(msgspec.json.encode(record))
        for name in manifest.files:
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            (self._writer.folder / name).rename(self.folder / name)

    def discard(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)
