"""Recognises a folder that `lerobot-export` wrote, and suggests the command that rebuilds it."""

import json
import shlex
import unicodedata
from pathlib import Path
from typing import Any

from praxis_ros.errors import PraxisError

MANIFEST_NAME = "export.json"
POLICY_CONFIG_NAME = "policy_config.json"
MAX_BYTES = 16 << 20

# That tool's `--backend.type` -> our backend for the same hardware.
BACKENDS = {
    "executorch_xnnpack": "cpu",
    "executorch_cuda": "cuda",
    "executorch_tensorrt": "tensorrt",
}


def refuse_lerobot_bundle(folder: Path) -> None:
    """Its programs need patched runtimes, and hold the weights in a form we cannot read back."""
    manifest = _read(folder / MANIFEST_NAME)
    if not {"backend", "programs"} <= manifest.keys():
        return
    config = _read(folder / POLICY_CONFIG_NAME)
    if (kind := _text(config, "type")) not in (None, "praxis"):
        raise PraxisError(
            f"{folder} was written by lerobot-export, for a policy of type {kind!r}. "
            "praxis_ros runs only Praxis-1: run this one with lerobot-rollout."
        )
    checkpoint = _text(config, "pretrained_path") or "CHECKPOINT"
    words = ["praxis", "export", checkpoint, "--output", f"{folder.absolute()}-praxis"]
    words.append(f"--task={_text(manifest, 'task') or 'TASK'}")
    if backend := BACKENDS.get(_text(manifest, "backend") or ""):
        words += ["--backend", backend]
    raise PraxisError(
        f"{folder} was written by lerobot-export, and only that tool's patched runtimes can run "
        f"it. Rebuild it from the checkpoint that it came from: {shlex.join(words)}"
    )


def _read(path: Path) -> dict[str, Any]:
    try:
        small = path.is_file() and path.stat().st_size <= MAX_BYTES
        content = json.loads(path.read_bytes()) if small else None
    except (OSError, ValueError, RecursionError):
        return {}
    return content if isinstance(content, dict) else {}


def _text(content: dict[str, Any], key: str) -> str | None:
    """The value, if it is text without control characters."""
    value = content.get(key)
    text = value.strip() if isinstance(value, str) else ""
    unsafe = any(unicodedata.category(letter) in ("Cc", "Cs") for letter in text)
    return None if unsafe else text or None
