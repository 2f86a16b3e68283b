"""Where compiled programs and the demo's bundle are kept between runs."""

import hashlib
import os
from collections.abc import Iterable
from pathlib import Path

ROOT = Path(__file__).parents[2]


def cache_folder() -> Path:
    return Path(os.environ.get("PRAXIS_CACHE") or Path.home() / ".cache" / "praxis_ros")


def source_digest(sources: Iterable[Path]) -> str:
    """A hash of these files, and of every file in these folders."""
    paths = sorted(path for source in sources for path in (source, *source.rglob("*")))
    files = (path for path in paths if path.is_file() and path.parent.name != "__pycache__")
    return hashlib.sha256(b"\0".join(file.read_bytes() for file in files)).hexdigest()
