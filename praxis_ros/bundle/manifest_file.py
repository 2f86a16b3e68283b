"""`manifest.json` on disk: a `Manifest`, plus the key `sha256` with a digest of all the rest.

The digest catches accidents, not forgery: anyone can compute a new one.
"""

import hashlib
import json
import os
from pathlib import Path, PurePosixPath
from typing import Any

import msgspec

from praxis_ros.bundle.manifest import FIRST_FORMAT_VERSION, FORMAT_VERSION, Manifest, Workspace
from praxis_ros.bundle.workspace import WorkspaceTracker
from praxis_ros.errors import PraxisError

MANIFEST_NAME = "manifest.json"
MAX_MANIFEST_BYTES = 64 << 20
RESTORE = "Copy the bundle again, or export it again."


def read_manifest(folder: Path) -> tuple[Manifest, str]:
    """The verified manifest and its digest."""
    path = folder / MANIFEST_NAME
    content = _read_json(path)
    # Before anything else: another version may differ in every other respect.
    version = content.get("format_version")
    if not isinstance(version, int):
        raise PraxisError(
            f"{path} is not the manifest of a bundle. Give a folder that `praxis export` wrote."
        )
    if not FIRST_FORMAT_VERSION <= version <= FORMAT_VERSION:
        fix = "Update praxis_ros" if version > FORMAT_VERSION else "Export the bundle again"
        raise PraxisError(
            f"{folder} has format version {version}, which is "
            f"{'newer' if version > FORMAT_VERSION else 'older'} than this praxis_ros reads "
            f"({FIRST_FORMAT_VERSION} to {FORMAT_VERSION}). {fix}."
        )
    recorded, digest = content.pop("sha256", None), content_digest(content)
    if recorded != digest:
        raise PraxisError(f"{path} was edited or damaged: its digest does not match. {RESTORE}")
    try:
        manifest = msgspec.convert(content, Manifest)
        _check_consistency(manifest)
    except (msgspec.ValidationError, ValueError) as error:
        raise PraxisError(f"{path} is not valid: {error}. Export the bundle again.") from error
    return manifest, digest


def write_manifest(folder: Path, manifest: Manifest) -> None:
    """Replaces the file atomically."""
    content = json.loads(msgspec.json.encode(manifest))
    text = msgspec.json.format(json.dumps({"sha256": content_digest(content), **content}), indent=1)
    draft = folder / f".{MANIFEST_NAME}.new"
    try:
        with draft.open("w", encoding="utf-8") as file:
            file.write(text + "\n")
            file.flush()
            os.fsync(file.fileno())
        draft.replace(folder / MANIFEST_NAME)
    finally:
        draft.unlink(missing_ok=True)


def small_files(manifest: Manifest) -> list[str]:
    """The files of the programs, the tasks, the self-test and the kernel checks."""
    names = [name for each in manifest.programs.values() for name in (each.file, each.data_file)]
    names += [each.file for each in (*manifest.tasks, manifest.self_test) if each is not None]
    return [name for name in (*names, manifest.kernel_checks_file) if name]


def _read_json(path: Path) -> dict[str, Any]:
    if path.stat().st_size > MAX_MANIFEST_BYTES:
        raise PraxisError(f"{path} is over {MAX_MANIFEST_BYTES >> 20} MiB. {RESTORE}")
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise PraxisError(f"{path} is cut short or damaged ({error}). {RESTORE}") from error
    return content if isinstance(content, dict) else {}


def content_digest(content: dict[str, Any]) -> str:
    """Hashes the values, so that line endings and indentation do not matter."""
    canonical = json.dumps(content, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(canonical.encode()).hexdigest()


def _check_consistency(manifest: Manifest) -> None:
    for name in manifest.files:
        path = PurePosixPath(name)
        _require(
            not path.is_absolute() and ".." not in path.parts and "\0" not in name,
            f"the path {name!r} leaves the bundle",
        )
    used = [*small_files(manifest), *manifest.weight_files, manifest.text_projection_file]
    for name in used + (manifest.free_text.files if manifest.free_text else []):
        _require(name in manifest.files, f"it uses {name!r}, which is not among the bundle's files")

    for schedule, calls in manifest.schedules.items():
        for call in calls:
            where = f"schedule {schedule!r} calls program {call.program!r}"
            _require(call.program in manifest.programs, f"{where}, which the bundle does not have")
            program = manifest.programs[call.program]
            _require(
                (len(call.inputs), len(call.outputs))
                == (len(program.inputs), len(program.outputs)),
                f"{where} with the wrong number of inputs or outputs",
            )

    _require(bool(manifest.tasks), "it has no task")
    for task in manifest.tasks:
        _require(
            0 < task.tokens <= manifest.max_task_tokens,
            f"task {task.text!r} has {task.tokens} tokens, not 1 to {manifest.max_task_tokens}",
        )
    _require(not manifest.reference or bool(manifest.self_test), "its reference has no episode")
    _require(not manifest.stage_checks or bool(manifest.self_test), "its stages have no episode")
    for group in manifest.stage_checks.groups if manifest.stage_checks else ():
        calls = manifest.schedules.get(group.schedule, ())[group.call :]
        _require(bool(calls) and group.output in calls[0].outputs, f"no call gives {group.output}")
    _require(manifest.backend == "cpu" or manifest.gpu is not None, "it names no GPU")
    has_engines = any(program.runtime == "tensorrt" for program in manifest.programs.values())
    _require(
        (manifest.backend == "tensorrt") == (manifest.tensorrt is not None) == has_engines,
        "its backend, its programs and its TensorRT version do not go together",
    )

    graphs = {program.runtime == "graph" for program in manifest.programs.values()}
    _require(graphs <= {bool(manifest.workspace)}, "its programs and its workspace do not match")
    if manifest.workspace:
        _check_workspace(manifest, manifest.workspace)

    statistics = manifest.policy.normalization
    width = len(statistics.action_q01)
    others = (statistics.action_q99, statistics.proprio_mean, statistics.proprio_std)
    _require(
        all(len(values) == width for values in others)
        and all(0 <= dimension < width for dimension in statistics.q99_dims),
        "its normalisation statistics differ in length",
    )


def _check_workspace(manifest: Manifest, workspace: Workspace) -> None:
    _require(
        manifest.backend == "cuda"
        and workspace.scratch.keys() == manifest.programs.keys()
        and all(program.data_file for program in manifest.programs.values()),
        "its programs and its workspace do not match",
    )
    for name, span in (*workspace.buffers.items(), *workspace.scratch.items()):
        _require(0 <= span.offset <= workspace.size - span.size, f"{name!r} leaves the workspace")
    for call in (call for calls in manifest.schedules.values() for call in calls):
        tensors = manifest.programs[call.program].tensors
        for name, spec in zip(call.inputs + call.outputs, tensors, strict=True):
            place = workspace.buffers.get(name)
            fits = spec.nbytes <= place.size if place else name not in call.outputs
            _require(fits, f"the workspace has too little space for {name!r}")
    WorkspaceTracker(
        manifest, workspace
    )  # refuses a schedule that overwrites what it has yet to read


def _require(condition: bool, problem: str) -> None:
    if not condition:
        raise ValueError(problem)
