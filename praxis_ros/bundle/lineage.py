"""The digests that a bundle had before `praxis add-task` appended tasks to it."""

import json

import msgspec

from praxis_ros.bundle.manifest import Manifest
from praxis_ros.bundle.manifest_file import content_digest

MAX_LINEAGE = 32  # each digest takes milliseconds


def lineage(manifest: Manifest, length: int = MAX_LINEAGE) -> tuple[str, ...]:
    """The digests of the manifest with its first task alone, with its first two, and so on."""
    content = json.loads(msgspec.json.encode(manifest))
    digests = []
    for count in range(1, min(len(manifest.tasks), length) + 1):
        later = {task.file for task in manifest.tasks[count:]}
        files = {name: file for name, file in content["files"].items() if name not in later}
        earlier = content | {"tasks": content["tasks"][:count], "files": files}
        digests.append(content_digest(earlier))
    return tuple(digests)


def base_digest(manifest: Manifest) -> str:
    """A digest that adding tasks does not change."""
    return lineage(manifest, 1)[0]
