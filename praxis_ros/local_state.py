"""Stores this machine's tunings and check results outside the bundles, which may be read-only."""

import hashlib
import logging
import os
from pathlib import Path

import msgspec


def state_folder() -> Path:
    usual = Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state", "praxis_ros")
    return Path(os.path.expanduser(os.environ.get("PRAXIS_STATE") or usual))  # noqa: PTH111


def state_file(kind: str, *subject: object) -> Path:
    return state_folder() / kind / f"{short_digest(subject, 32)}.json"


def short_digest(value: object, length: int) -> str:
    return hashlib.sha256(msgspec.json.encode(value, order="sorted")).hexdigest()[:length]


def read_state[Content](path: Path, kind: type[Content]) -> Content | None:
    try:
        return msgspec.json.decode(path.read_bytes(), type=kind)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, msgspec.DecodeError) as error:
        logging.getLogger("praxis_ros").warning("%s is ignored: %s", path, error)
        return None


def write_state(path: Path, content: object) -> None:
    """Replaces the file atomically."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(f".{os.getpid()}")
    draft.write_bytes(msgspec.json.encode(content))
    draft.replace(path)
