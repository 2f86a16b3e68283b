"""A bundle on disk, verified before anything reads it."""

import os
import shlex
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from praxis_ros.bundle.chips import target_for
from praxis_ros.bundle.files import UNFINISHED_MARKER, hash_files, is_locked
from praxis_ros.bundle.lerobot_bundle import refuse_lerobot_bundle
from praxis_ros.bundle.lineage import base_digest
from praxis_ros.bundle.manifest import Manifest, Task
from praxis_ros.bundle.manifest_file import MANIFEST_NAME, RESTORE, read_manifest, small_files
from praxis_ros.bundle.tuning import PORTABLE, Tuning, read_tuning, tuning_name
from praxis_ros.errors import PraxisError

# Besides programs and tasks, opening hashes this many bytes, smallest files first: about a second.
QUICK_HASH_BYTES = 1 << 30


@dataclass(frozen=True)
class Bundle:
    path: Path  # absolute
    manifest: Manifest
    digest: str  # SHA-256 of the manifest's content, which holds the digest of every other file
    tuning: Tuning = field(default_factory=dict)  # what `praxis tune` chose on this machine
    kernel_failures: tuple[str, ...] = ()  # for which the checks put portable kernels in `tuning`

    @classmethod
    def open(cls, path: str | Path, *, verify_all: bool = False) -> "Bundle":
        """Verify the manifest, every file's size and, unless the weights are large, every digest.

        `verify_all` hashes large weights too, which loading does in any case as it reads them.
        """
        try:
            folder = _find_folder(path)
            manifest, digest = read_manifest(folder)
            bundle = cls(folder, manifest, digest, read_tuning(manifest))
            bundle._verify_sizes()
            bundle._verify_digests(verify_all)
        except OSError as error:
            raise PraxisError(
                f"cannot read {error.filename or path}: {error.strerror}. "
                "Check the path and the permissions of the bundle's files."
            ) from error
        return bundle

    @property
    def identity(self) -> str:
        """Identifies what determines the actions for a task: the files and, if any, the tuning."""
        digest = base_digest(self.manifest)
        return f"{digest}+{tuning_name(self.tuning)}" if self.tuning else digest

    def task(self, text: str | None = None) -> Task:
        """The task with this text. None: the first task."""
        tasks = self.manifest.tasks
        return tasks[find_task([task.text for task in tasks], text, f"the bundle {self.path}")]

    def notices(self) -> list[str]:
        """Warnings for the user who loads this bundle."""
        notices = []
        if self.manifest.origin.synthetic:
            notices.append(
                "This bundle has synthetic weights: its actions mean nothing. "
                "Do not let it move a real arm."
            )
        if self.manifest.origin.notice:
            notices.append(self.manifest.origin.notice)
        if self.manifest.check is None and not self.manifest.reference:
            notices.append(
                "This bundle is unchecked: its export never compared its actions with LeRobot's."
            )
        if self.manifest.backend_status:
            notices.append(
                f"The {self.manifest.backend} backend is {self.manifest.backend_status}. "
                "Compare this bundle with a cuda one (`praxis compare`) before it moves an arm."
            )
        if portable := list(self.tuning.values()).count(PORTABLE):
            cause = f", because {'; '.join(self.kernel_failures)}" * bool(self.kernel_failures)
            notices.append(
                f"The slower, portable kernels run {portable} of this bundle's operations{cause}."
            )
        return notices

    def export_command(self, target: str | None = None) -> str:
        """The command that rebuilds this bundle beside it. `target` replaces its `--target`."""
        manifest = self.manifest
        words = ["praxis", "export", manifest.origin.checkpoint, "--output", f"{self.path}-rebuilt"]
        words += [f"--task={task.text}" for task in manifest.tasks]
        words += ["--backend", manifest.backend, "--max-task-tokens", str(manifest.max_task_tokens)]
        if manifest.quantize:
            words += ["--quantize", manifest.quantize]
        if manifest.dense:
            words += ["--dense", manifest.dense]
        if manifest.backend == "cuda" and manifest.runtime != "graph":
            words += ["--runtime", manifest.runtime]
        options = list(manifest.origin.options or ())
        if target:
            options = [f"--target={target}", *(o for o in options if not o.startswith("--target="))]
        return shlex.join(words + options)

    def require_gpu(self, compute_capability: int, name: str) -> None:
        """Refuse a GPU that cannot run the programs. `compute_capability` is major * 10 + minor."""
        built_for = self.manifest.gpu
        if built_for is not None and built_for.compute_capability != compute_capability:
            target = target_for(compute_capability, name) if self.manifest.workspace else None
            where = "for this one, on any machine" if target else "on this kind of GPU"
            raise PraxisError(
                f"the bundle {self.path} was compiled for another GPU: {built_for.name} (compute "
                f"capability {built_for.compute_capability / 10}), and this one is {name} "
                f"({compute_capability / 10})",
                f"Rebuild it {where}: {self.export_command(target)}",
            )

    def _verify_sizes(self) -> None:
        for name, file in self.manifest.files.items():
            size = _file_inside(self.path, name).stat().st_size
            if size != file.size:
                raise PraxisError(
                    f"{self.path / name} is {'truncated' if size < file.size else 'too long'}: "
                    f"it has {size:,} bytes instead of {file.size:,}. {RESTORE}"
                )

    def _verify_digests(self, verify_all: bool) -> None:
        files, names = self.manifest.files, set(small_files(self.manifest))
        total = 0
        for name in sorted(files.keys() - names, key=lambda name: (files[name].size, name)):
            total += files[name].size
            if verify_all or total <= QUICK_HASH_BYTES:
                names.add(name)
        found = hash_files([self.path / name for name in names])
        for name in sorted(names):
            if found[self.path / name] != files[name]:
                raise PraxisError(
                    f"{self.path / name} was edited or damaged: its digest does not match. "
                    + RESTORE
                )


def find_task(tasks: Sequence[str], text: str | None, owner: str) -> int:
    for index, task in enumerate(tasks):
        if text is None or same_task(task, text):
            return index
    raise PraxisError(
        f"{owner} has no task {text!r}. "
        f"Choose one of {', '.join(map(repr, tasks))}, add it with `praxis add-task`, or "
        "export with --free-text."
    )


def same_task(text: str, other: str) -> bool:
    """Equal but for white space around them, and for how a keyboard composes accents."""
    return len({unicodedata.normalize("NFC", each.strip()) for each in (text, other)}) == 1


def _find_folder(path: str | Path) -> Path:
    if not str(path).strip():
        raise PraxisError("no bundle was given. Give a folder that `praxis export` wrote.")
    folder = Path(os.path.realpath(Path(path).expanduser()))
    if not folder.is_dir():
        problem = "is a file, not a bundle" if folder.exists() else "does not exist"
        raise PraxisError(f"{path} {problem}. Give a folder that `praxis export` wrote.")
    marker = folder / UNFINISHED_MARKER
    if marker.is_file() and not is_locked(marker):
        raise PraxisError(
            f"{path} is what an interrupted export left behind. Delete it and export again."
        )
    if not os.path.lexists(folder / MANIFEST_NAME):
        refuse_lerobot_bundle(folder)
        if (folder / "config.json").exists():
            raise PraxisError(
                f"{path} has no {MANIFEST_NAME}: it looks like a checkpoint, not a bundle. "
                "Turn it into one with `praxis export`."
            )
        raise PraxisError(
            f"{path} is not a bundle: {MANIFEST_NAME} is missing. "
            "Give a folder that `praxis export` wrote."
        )
    _file_inside(folder, MANIFEST_NAME)
    return folder


def _file_inside(folder: Path, name: str) -> Path:
    target = Path(os.path.realpath(folder / name))
    if not target.is_relative_to(folder):
        raise PraxisError(
            f"{folder / name} is a link that leaves the bundle. "
            "Copy the bundle with `cp -rL`, so that it holds its own files."
        )
    if not target.is_file():
        raise PraxisError(f"{folder / name} is missing. {RESTORE}")
    return target
