"""Compiles stages side by side in processes of their own, and keeps the results for next time."""

import hashlib
import importlib
import importlib.metadata
import multiprocessing.connection
import os
import pickle
import platform
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from multiprocessing.process import BaseProcess
from pathlib import Path
from types import ModuleType

from export_tools.cache import cache_folder
from export_tools.kernels.launch import Chip
from export_tools.model.graph import Stage
from praxis_ros.bundle.manifest import Runtime
from praxis_ros.errors import PraxisError

type Job = tuple[str, Stage, Chip | None, Runtime, Path]

SOURCES = ("model", "kernels", "backends")  # all that a program's code comes from
DONE = "compiled: "
LOG_TAIL_LINES = 25


def compile_stages(
    stages: Mapping[str, Stage], chip: Chip | None, runtime: Runtime = "executorch"
) -> Iterator[tuple[str, Path]]:
    """Yields each stage's name and the folder with its files, as they become ready.

    With a `chip` the programs are for CUDA, without one for the CPU.
    """
    programs = cache_folder() / "programs"
    programs.mkdir(parents=True, exist_ok=True)
    toolchain = _toolchain_digest(chip, runtime)
    folders = {name: programs / _digest(toolchain, stage) for name, stage in stages.items()}
    missing = [name for name, folder in folders.items() if not folder.is_dir()]
    yield from ((name, folder) for name, folder in folders.items() if name not in missing)
    if missing:
        missing.sort(key=lambda name: -len(stages[name].inputs))  # the slowest start first
        jobs = [(name, stages[name], chip, runtime, folders[name]) for name in missing]
        yield from ((name, folders[name]) for name in _run_compilers(jobs))


def _toolchain_digest(chip: Chip | None, runtime: Runtime) -> bytes:
    used = {"torch": True, "executorch": runtime != "graph", "triton": chip is not None}
    versions = [importlib.metadata.version(package) for package in used if used[package]]
    digest = hashlib.sha256(repr((versions, platform.machine(), chip, runtime)).encode())
    for folder in SOURCES:
        for source in sorted((Path(__file__).parents[1] / folder).rglob("*.py")):
            digest.update(source.read_bytes())
    return digest.digest()


def _digest(toolchain: bytes, stage: Stage) -> str:
    described = repr((stage.function.__qualname__, stage.arguments, stage.replaces))
    return hashlib.sha256(toolchain + described.encode()).hexdigest()[:32]


def _run_compilers(jobs: list[Job]) -> Iterator[str]:
    """A fresh interpreter forks the compilers, because this one may have started CUDA."""
    root = str(Path(__file__).parents[2])
    paths = os.pathsep.join(filter(None, [root, os.environ.get("PYTHONPATH")]))
    environment = os.environ | {
        "PYTHONPATH": paths,
        "OMP_NUM_THREADS": "1",
        "TRITON_INTERPRET": "0",
    }
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(
            [sys.executable, "-m", __name__],
            env=environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            start_new_session=True,
        ) as process,
    ):
        assert process.stdin is not None and process.stdout is not None
        pickle.dump(jobs, process.stdin)
        process.stdin.flush()  # left open: the compilers stop when it closes
        try:
            for line in map(bytes.decode, process.stdout):
                if line.startswith(DONE):
                    yield line.removeprefix(DONE).strip()
        finally:
            process.stdin.close()
        if not all(folder.is_dir() for *_, folder in jobs):
            log.seek(0)
            tail = "".join(log.readlines()[-LOG_TAIL_LINES:])
            raise PraxisError(f"a program did not compile. The compiler's last words:\n{tail}")


def _compile(job: Job) -> None:
    name, stage, chip, runtime, folder = job
    scratch = Path(tempfile.mkdtemp(dir=folder.parent, prefix="unfinished-"))
    # Inductor deletes object files that a compiler beside it, sharing its folder, still needs.
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = inductor = tempfile.mkdtemp(prefix="praxis-inductor-")
    try:
        _backend(chip, runtime).compile_stage(stage, scratch, *([] if chip is None else [chip]))
        try:
            scratch.rename(folder)
        except OSError:
            if not folder.is_dir():  # or another export got there first
                raise
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
        shutil.rmtree(inductor, ignore_errors=True)
    print(f"\n{DONE}{name}", flush=True)


def _backend(chip: Chip | None, runtime: Runtime) -> ModuleType:
    name = "cpu" if chip is None else "graph.program" if runtime == "graph" else "cuda"
    return importlib.import_module(f"export_tools.backends.{name}")


def _main() -> None:
    waiting: list[Job] = pickle.load(sys.stdin.buffer)
    _, _, chip, runtime, _ = waiting[0]
    # Importing ExecuTorch's CUDA backend may start CUDA, which no fork survives.
    if chip is None or runtime == "graph":
        _backend(chip, runtime)
    running: list[BaseProcess] = []
    while waiting or running:
        while waiting and len(running) < len(os.sched_getaffinity(0)):
            running.append(
                multiprocessing.get_context("fork").Process(target=_compile, args=(waiting.pop(0),))
            )
            running[-1].start()
        parent = sys.stdin.fileno()
        ready = multiprocessing.connection.wait([parent, *(child.sentinel for child in running)])
        finished = [child for child in running if child.sentinel in ready]
        for child in finished:
            child.join()
            running.remove(child)
        if parent in ready or any(child.exitcode for child in finished):
            os.killpg(0, signal.SIGKILL)  # our own session: the other compilers and their tools


if __name__ == "__main__":
    _main()
