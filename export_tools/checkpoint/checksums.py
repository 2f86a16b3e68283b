"""Verifies a checkpoint's files against its `SHA256SUMS`, each on first use.

A shard is hashed just before its first tensor is read, so it is read from disk only once.
"""

import hashlib
import re
import threading
from collections.abc import Iterable
from pathlib import Path

from praxis_ros.errors import PraxisError

FILE = "SHA256SUMS"
LINE = re.compile(r"(?P<digest>[0-9a-fA-F]{64})\s+\*?(\./)?(?P<name>.+)")
IF_EDITED = f"If you changed the weights on purpose, delete {FILE}."


class Checksums:
    """Every file matches if there is no `SHA256SUMS`. Thread-safe."""

    def __init__(self, folder: Path, shards: Iterable[Path]) -> None:
        self._file = folder / FILE
        self._listed = self._read() if self._file.is_file() else {}
        self._locks = {path: threading.Lock() for path in self._listed}
        self._matches: dict[Path, bool] = {}
        unlisted = [shard for shard in shards if shard not in self._listed]
        if unlisted and self._file.is_file():
            raise PraxisError(
                f"{self._file} does not list {unlisted[0].name}. Download it again. {IF_EDITED}"
            )

    def matches(self, path: Path) -> bool:
        if path not in self._listed:
            return True
        with self._locks[path]:
            if path not in self._matches:
                with path.open("rb", buffering=0) as file:
                    digest = hashlib.file_digest(file, "sha256").hexdigest()
                self._matches[path] = digest == self._listed[path]
        return self._matches[path]

    def require(self, shard: Path) -> None:
        if not self.matches(shard):
            raise PraxisError(  # in the Hub's cache a shard is a link, so name its target
                f"{shard.name} is damaged: its digest is not the one in {self._file}. Delete "
                f"{shard.resolve()}, and copy or download it again. {IF_EDITED}"
            )

    def _read(self) -> dict[Path, str]:
        listed = {}
        lines = self._file.read_text("utf-8-sig", errors="replace").splitlines()
        for line in filter(None, map(str.strip, lines)):
            if (match := LINE.fullmatch(line)) is None:
                raise PraxisError(
                    f"{self._file} has a line that is no checksum: {line[:80]!r}. "
                    "Copy or download it again."
                )
            listed[self._file.parent / match["name"]] = match["digest"].lower()
        return listed
