"""Runs the text encoder of a bundle that was exported with `--free-text`.

Each sentence is encoded in a child process, at low priority. That frees its gigabytes afterwards,
and no tick or chunk waits for the GIL behind it.
"""

import os
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from praxis_ros.bundle.folder import Bundle
from praxis_ros.bundle.manifest import FreeText
from praxis_ros.bundle.reading import load_tensors, read_file, stream_file
from praxis_ros.bundle.weights import parse_head, views_of
from praxis_ros.errors import PraxisError, needs_extra
from praxis_ros.jobs import Job, JobTimedOut

MAX_CHARACTERS = 4096  # keeps the tokenizer within a tick
MAX_SECONDS = 120
NICENESS = 10
READ_AHEAD = 6  # layers being read and hashed while one is computed
OVERREAD = 64  # floats past an input's end that XNNPACK's vector loads may touch
PIECE = 1 << 20  # values that one thread widens at a time


class TextEncoder:
    def __init__(self, bundle: Bundle) -> None:
        assert bundle.manifest.free_text
        self._bundle, self._free_text = bundle, bundle.manifest.free_text

    @cached_property
    def _tokenizer(self) -> Any:
        with needs_extra("free-text"):
            from tokenizers import Tokenizer

        file = self._free_text.tokenizer_file
        content = read_file(self._bundle, file)
        try:
            return Tokenizer.from_buffer(content)
        except ValueError as error:
            raise PraxisError(f"{file} cannot be read ({error})", "Update `tokenizers`.") from error

    def tokenize(self, text: str) -> list[int]:
        """Refuses a sentence that is too long for the bundle."""
        limit = self._bundle.manifest.max_task_tokens
        takes, fix = f"this bundle takes {limit} tokens", "Shorten it, or raise --max-task-tokens."
        if len(text) > MAX_CHARACTERS:
            raise PraxisError(f"the task has over {MAX_CHARACTERS} characters, and {takes}", fix)
        try:
            text.encode()
        except UnicodeEncodeError:
            raise PraxisError(f"the task {text!r} is not UTF-8 text", "Type it again.") from None
        tokens: list[int] = self._tokenizer.encode(text).ids
        if len(tokens) > limit:
            raise PraxisError(f"the task has {len(tokens)} tokens, and {takes}", fix)
        return tokens

    def encode(self, tokens: list[int]) -> bytes:
        """The rows of a task's `text` tensor that are not padding."""
        job = Job(
            "the text encoder",
            _encode,
            {"bundle": self._bundle, "tokens": tokens},
            timeout_s=MAX_SECONDS,
            initializer=partial(os.nice, NICENESS),
            capture_output=True,
        )
        try:
            return b"".join(job.run())
        except JobTimedOut as error:
            raise PraxisError(f"{error} Use `praxis add-task` instead.") from None


def _encode(bundle: Bundle, tokens: list[int]) -> Iterator[bytes]:
    """The encoder is causal, so the padding after a sentence does not affect it."""
    from praxis_ros.runtime.executorch import executorch_runtime  # not needed otherwise

    free_text = bundle.manifest.free_text
    assert free_text
    runtime, cores = executorch_runtime(), len(os.sched_getaffinity(0))
    from executorch.extension.pybindings import portable_lib

    # It would start a thread for each of the machine's cores, also those denied to this process.
    portable_lib._unsafe_reset_threadpool(cores)  # type: ignore[attr-defined]
    methods = {
        file: runtime.load_program(read_file(bundle, file)).load_method("forward")
        for file in {step.program_file for step in free_text.steps}
    }
    block = np.empty(0, np.float32)  # the weights are stored narrow, and widened into this
    with ThreadPoolExecutor(cores) as pool:
        states = _embed(bundle, free_text, tokens, pool)
        for step, tensors in zip(free_text.steps, _weights(bundle, free_text), strict=True):
            stored = [states, *(tensors[name] for name in step.weights)]
            if len(block) < (size := sum(array.size for array in stored) + OVERREAD):
                block = np.empty(size, np.float32)
            inputs = _widen(stored, block, pool)
            states = np.asarray(methods[step.program_file].execute(inputs)[0])
    rows = states[-len(tokens) :]  # the last step has reversed their order
    if not np.isfinite(rows).all():
        raise PraxisError("the text encoder gave NaN or infinity. Export the bundle again.")
    yield rows.astype(load_tensors(bundle, bundle.task().file)["text"].dtype).tobytes()


def _embed(
    bundle: Bundle, free_text: FreeText, tokens: list[int], pool: ThreadPoolExecutor
) -> NDArray[np.float32]:
    """(max_task_tokens, width). Of the embedding, only the files with these tokens are read."""
    parts, rows = np.divmod(tokens, free_text.embedding_rows)

    def look_up(part: int) -> NDArray[Any]:
        table = load_tensors(bundle, free_text.embedding_files[part])["embedding"]
        return np.asarray(table[rows[parts == part]])

    found = np.concatenate(list(pool.map(look_up, np.unique(parts))))
    states = np.zeros((bundle.manifest.max_task_tokens, found.shape[1]), np.float32)
    states[np.argsort(parts, kind="stable")] = found
    return states


def _weights(bundle: Bundle, free_text: FreeText) -> Iterator[dict[str, NDArray[Any]]]:
    """Each step's weights, checked against their digest. Later steps reuse their memory."""
    files = deque(step.weight_file for step in free_text.steps)
    largest = max(bundle.manifest.files[file].size for file in files)

    def read(file: str, buffer: memoryview) -> tuple[dict[str, NDArray[Any]], memoryview]:
        content = buffer[: bundle.manifest.files[file].size]
        deque(stream_file(bundle, file, content), maxlen=0)
        return views_of(content, parse_head(content, len(content), bundle.path / file)), buffer

    with ThreadPoolExecutor(READ_AHEAD) as readers:
        buffers = (np.empty(largest, np.uint8).data for _ in range(min(READ_AHEAD, len(files))))
        reads = deque(readers.submit(read, files.popleft(), buffer) for buffer in buffers)
        while reads:
            tensors, buffer = reads.popleft().result()
            yield tensors
            if files:
                reads.append(readers.submit(read, files.popleft(), buffer))


def _widen(
    arrays: list[NDArray[Any]], block: NDArray[np.float32], pool: ThreadPoolExecutor
) -> list[NDArray[np.float32]]:
    wide, copies = [], []
    for array in arrays:
        source, target, block = array.reshape(-1), block[: array.size], block[array.size :]
        for start in range(0, array.size, PIECE):
            piece = slice(start, start + PIECE)
            copies.append(pool.submit(np.copyto, target[piece], source[piece]))
        wide.append(target.reshape(array.shape))
    for copy in copies:
        copy.result()
    return wide
