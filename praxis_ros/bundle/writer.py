"""Writes a bundle, or adds tasks to one, so that a reader never sees it half written."""

import fcntl
import hashlib
import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple, Self

from msgspec.structs import replace
from numpy.typing import NDArray

from praxis_ros import __version__
from praxis_ros.bundle.files import UNFINISHED_MARKER, hash_files
from praxis_ros.bundle.folder import Bundle, same_task
from praxis_ros.bundle.manifest import File, MadeBy, Manifest, Task
from praxis_ros.bundle.manifest_file import MANIFEST_NAME, read_manifest, write_manifest
from praxis_ros.bundle.weights import write_tensors
from praxis_ros.errors import PraxisError
from praxis_ros.machine import processor_name


class EncodedTask(NamedTuple):
    text: str
    tokens: int
    tensors: Mapping[str, NDArray[Any]]  # what the task's file holds

    def entry(self) -> Task:
        name = hashlib.sha256(self.text.encode()).hexdigest()[:16]
        return Task(text=self.text, tokens=self.tokens, file=f"tasks/{name}.safetensors")


class BundleWriter:
    """Stages a bundle in `folder`, a hidden sibling of `output`, and renames it when complete.

        with BundleWriter(output) as writer:
            writer.path("programs/block.json").write_bytes(launch_list)
            writer.write_tensors("weights/block.safetensors", tensors)
            with writer.preview(manifest) as folder:
                check = compare_with_reference(folder)
            bundle = writer.commit(replace(manifest, check=check))

    Every file in `folder` becomes part of the bundle: the writer fills in `manifest.files`.
    Leaving the block without `commit` deletes the folder. What a killed export leaves never loads,
    and the next export to the same output deletes it.
    """

    def __init__(self, output: str | Path) -> None:
        self.output = Path(output).expanduser().absolute()
        self._refuse_existing_output()
        self.folder = self.output.with_name(f".{self.output.name}.partial")
        self._known: dict[Path, tuple[File, int]] = {}  # digest, and modification time then
        self._cleanup = ExitStack()
        self._committed = False

    def __enter__(self) -> Self:
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            marker = (self.folder / UNFINISHED_MARKER).open("ab")
        except OSError as error:
            raise PraxisError(
                f"cannot write to {self.output.parent}: {error.strerror}. Choose another output."
            ) from error
        self._cleanup.enter_context(marker)
        # A forked worker that outlives a killed export must not keep the lock alive.
        os.register_at_fork(after_in_child=marker.close)
        try:
            fcntl.flock(marker, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            marker.close()
            raise PraxisError(
                f"another export is writing {self.output}. Wait for it, or choose another output."
            ) from None
        self._empty_folder()
        return self

    def __exit__(self, *exception: object) -> None:
        with self._cleanup:
            if not self._committed:
                (self.folder / MANIFEST_NAME).unlink(missing_ok=True)
                shutil.rmtree(self.folder, ignore_errors=True)

    def path(self, name: str) -> Path:
        """Where to write the file `name` of the bundle. Its folder exists."""
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def write_tensors(self, name: str, tensors: Mapping[str, NDArray[Any]]) -> None:
        """Keeps the digest from the writing, so that the file is not read again."""
        path = self.path(name)
        self._known[path] = write_tensors(path, tensors), path.stat().st_mtime_ns

    def write_task(self, task: EncodedTask) -> Task:
        entry = task.entry()
        self.write_tensors(entry.file, task.tensors)
        return entry

    @contextmanager
    def preview(self, manifest: Manifest) -> Iterator[Path]:
        """A folder that any process can load as a bundle, inside this block only."""
        self._write_manifest(manifest)
        try:
            yield self.folder
        finally:
            (self.folder / MANIFEST_NAME).unlink()

    def commit(self, manifest: Manifest, gpu_used: str | None = None) -> Bundle:
        """Records this version and this machine in the manifest, and renames the folder."""
        made_by = MadeBy(version=__version__, processor=processor_name(), gpu=gpu_used)
        manifest, digest = self._write_manifest(replace(manifest, made_by=made_by))
        self._refuse_existing_output()
        # If the output appears after that check, renaming fails unless it is an empty folder.
        self.folder.rename(self.output)
        self._committed = True
        (self.output / UNFINISHED_MARKER).unlink()
        return Bundle(self.output.resolve(), manifest, digest)

    def _refuse_existing_output(self) -> None:
        if os.path.lexists(self.output):
            raise PraxisError(f"{self.output} already exists. Choose another output, or remove it.")

    def _empty_folder(self) -> None:
        (self.folder / MANIFEST_NAME).unlink(missing_ok=True)
        for path in self.folder.iterdir():
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            elif path.name != UNFINISHED_MARKER:
                path.unlink()

    def _write_manifest(self, manifest: Manifest) -> tuple[Manifest, str]:
        own = {self.folder / UNFINISHED_MARKER, self.folder / MANIFEST_NAME}
        paths = sorted(
            path for path in self.folder.rglob("*") if path.is_file() and path not in own
        )
        for path, file in hash_files([path for path in paths if not self._is_known(path)]).items():
            self._known[path] = file, path.stat().st_mtime_ns
        files = {path.relative_to(self.folder).as_posix(): self._known[path][0] for path in paths}
        write_manifest(self.folder, replace(manifest, files=files))
        return read_manifest(self.folder)

    def _is_known(self, path: Path) -> bool:
        if path not in self._known:
            return False
        (file, modified), status = self._known[path], path.stat()
        return (file.size, modified) == (status.st_size, status.st_mtime_ns)


def add_tasks(path: str | Path, tasks: Sequence[EncodedTask]) -> Bundle:
    """Add all of the tasks or none. A text that the bundle already has is left as it is.

    The new files count only once the manifest is replaced, so the bundle loads at every moment.
    """
    folder = Bundle.open(path).path
    with ExitStack() as lock, ExitStack() as undo:
        lock.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        manifest, _ = read_manifest(folder)  # again: another writer may have come first
        entries, files = list(manifest.tasks), dict(manifest.files)
        for task in tasks:
            if any(same_task(entry.text, task.text) for entry in entries):
                continue
            if not 0 < task.tokens <= manifest.max_task_tokens:
                raise PraxisError(
                    f"the task {task.text!r} has {task.tokens} tokens, and this bundle takes 1 to "
                    f"{manifest.max_task_tokens}. Reword it, or export a bundle with this task."
                )
            entries.append(task.entry())
            target = folder / entries[-1].file
            target.parent.mkdir(exist_ok=True)
            target.unlink(missing_ok=True)  # left by a run that was killed
            undo.callback(target.unlink, missing_ok=True)
            files[entries[-1].file] = write_tensors(target, task.tensors)
        undo.pop_all()  # a stray file is harmless; one that the manifest lists must stay
        write_manifest(folder, replace(manifest, tasks=tuple(entries), files=files))
        return Bundle(folder, *read_manifest(folder))
