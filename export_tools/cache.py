"""Where compiled programs and the demo's bundle are kept between runs."""

import os
from pathlib import Path


def cache_folder() -> Path:
    return Path(os.environ.get("PRAXIS_CACHE") or Path.home() / ".cache" / "praxis_ros")
