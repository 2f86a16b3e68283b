"""Where the shipped configs are, so that advice can name a file that exists."""

from pathlib import Path


def shipped_config(name: str) -> Path:
    """In a clone, or under the prefix of a pip or colcon install."""
    here = Path(__file__).resolve()
    folders = [here.parents[2], *(parent / "share/praxis_ros" for parent in here.parents)]
    paths = (folder / "config" / name for folder in folders)
    return next((path for path in paths if path.is_file()), Path("config", name))
