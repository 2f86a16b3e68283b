"""A bundle's tasks: those exported, those added since, and any sentence if it has free text."""

import unicodedata
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from threading import Lock
from typing import Any

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from praxis_ros.bundle.folder import Bundle, same_task
from praxis_ros.bundle.lineage import base_digest
from praxis_ros.bundle.manifest_file import MANIFEST_NAME, read_manifest
from praxis_ros.bundle.reading import load_tensors
from praxis_ros.errors import PraxisError
from praxis_ros.runtime.text_encoder import TextEncoder

CACHED_SENTENCES = 64


class Encoding(Struct, frozen=True):
    """A sentence that is not among the bundle's tasks, as the network reads it.

    Another processor rounds it differently, so it is sent and recorded in this form.
    """

    text: str
    rows: bytes  # (tokens, width) in the bundle's precision, last token first


type Task = str | Encoding  # one of the bundle's tasks by its text, or an encoded sentence


def spelled(text: str) -> str:
    """In Unicode NFC, without a byte order mark or white space around it."""
    return unicodedata.normalize("NFC", text.removeprefix("\ufeff").strip())


def finished[Value](value: Value) -> Future[Value]:
    future: Future[Value] = Future()
    future.set_result(value)
    return future


class Tasks:
    def __init__(self, bundle: Bundle) -> None:
        self.bundle = bundle  # with every task that has been found so far
        self._encoder = TextEncoder(bundle) if bundle.manifest.free_text else None
        self._cache: dict[str, Encoding] = {}
        self._background = ThreadPoolExecutor(1, "tasks")
        self._manifest_read: tuple[int, int] | None = None  # its inode and modification time
        self._refresh_lock = Lock()  # or a slow reader could put an older manifest back
        self._refreshing: Future[None] = finished(None)

    def warm_up(self) -> None:
        """Load the tokenizer, so that `prepare` is quick. If that fails, `prepare` will say so."""
        if self._encoder is not None:
            with suppress(PraxisError):
                self._encoder.tokenize(self.bundle.task().text)

    def refresh(self) -> None:
        """Read what `praxis add-task` has added. Another bundle in the folder is ignored."""
        with self._refresh_lock:
            bundle, version = self.bundle, self._manifest_version()
            if version != self._manifest_read:
                with suppress(OSError, PraxisError):
                    manifest, digest = read_manifest(bundle.path)
                    is_new = digest != bundle.digest
                    if is_new and base_digest(manifest) == base_digest(bundle.manifest):
                        self.bundle = replace(bundle, manifest=manifest, digest=digest)
                self._manifest_read = version

    def refresh_soon(self) -> None:
        """`refresh`, on another thread."""
        if self._refreshing.done() and self._manifest_version() != self._manifest_read:
            self._refreshing = self._background.submit(self.refresh)

    def prepare(self, text: str | None) -> Future[Encoding | None]:
        """Refuse a task at once, or encode it in the background. None for a stored task."""
        text = spelled(text or "")
        if not (text and self._is_new(text)):
            return finished(None)
        if self._encoder is None:
            self.bundle.task(text)  # refuses it, and lists the tasks
            return finished(None)
        if cached := self._cache.get(text):
            return finished(cached)
        return self._background.submit(self._encode, text, self._encoder.tokenize(text))

    def read(self, task: str | Encoding) -> tuple[str, dict[str, NDArray[Any]]]:
        """The task's spelling and the network's tensors for it. May wait for the encoder."""
        if isinstance(task, str):
            encoding = self.prepare(task).result()
            if encoding is None:
                entry = self.bundle.task(spelled(task))
                return entry.text, load_tensors(self.bundle, entry.file)
            task = encoding
        tensors = load_tensors(self.bundle, self.bundle.task().file)  # for its blank caption
        text, padding = tensors["text"][0], tensors["padding"]
        tokens, rest = divmod(len(task.rows), text[0].nbytes)
        if rest or not 0 < tokens <= len(text):
            raise PraxisError(f"the encoding of {task.text!r:.200} is for another bundle.")
        padding[0] = len(text) - tokens
        text[:] = 0
        text[padding[0] :] = np.frombuffer(task.rows, text.dtype).reshape(tokens, -1)
        if not np.isfinite(text).all():
            raise PraxisError(f"the encoding of {task.text!r:.200} holds NaN or infinity.")
        return task.text, tensors

    def close(self) -> None:
        self._background.shutdown(wait=False, cancel_futures=True)

    def _manifest_version(self) -> tuple[int, int] | None:
        try:
            status = (self.bundle.path / MANIFEST_NAME).stat()
        except OSError:
            return None
        return status.st_ino, status.st_mtime_ns

    def _is_new(self, text: str) -> bool:
        def is_listed() -> bool:
            return any(same_task(task.text, text) for task in self.bundle.manifest.tasks)

        if not is_listed():
            self.refresh()
        return not is_listed()

    def _encode(self, text: str, tokens: list[int]) -> Encoding | None:
        assert self._encoder is not None
        encoding = self._cache.get(text) or Encoding(text, self._encoder.encode(tokens))
        self._cache[text] = encoding
        if len(self._cache) > CACHED_SENTENCES:
            del self._cache[next(iter(self._cache))]
        return encoding
