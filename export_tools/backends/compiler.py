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
from dataclasses import replace
from multiprocessing.process import BaseProcess
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from export_tools.common.cache import ROOT, cache_folder, source_digest
from export_tools.model.graph import Stage
from export_tools.targets.target import Target
from praxis_ros.errors import PraxisError

type Job = tuple[str, Stage, Target, Path]

DONE = "compiled: "
LOG_TAIL_LINES = 25


class Compiler(NamedTuple):
    module: str  # of `backends`, with `compile_stage`
    packages: tuple[str, ...]  # whose versions the programs depend on, besides PyTorch's
    sources: tuple[str, ...]  # that their code comes from, besides the model and the kernels
    starts_cuda: bool = False  # on import, which no fork survives


_CUDA = Compiler("cuda", ("executorch", "triton"), ("export_tools/backends/cuda.py",), True)
_GRAPH_SOURCES = ("export_tools/backends/graph", "praxis_ros/bundle/launch_list.py")
_EXPERT_SOURCES = (*_CUDA.sources, "export_tools/backends/tensorrt/pieces.py")
COMPILERS = {
    ("cpu", "executorch"): Compiler("cpu", ("executorch",), ("export_tools/backends/cpu.py",)),
    ("cuda", "graph"): Compiler("graph.program", ("triton",), _GRAPH_SOURCES),
    ("cuda", "executorch"): _CUDA,
    ("tensorrt", "executorch"): _CUDA._replace(sources=_EXPERT_SOURCES),
}


def compile_stages(stages: Mapping[str, Stage], target: Target) -> Iterator[tuple[str, Path]]:
    """Yields each stage's name and the folder with its files, as they become ready."""
    # A stage's inputs show its formats, so one that no format touches is shared by all.
    target = replace(target, experts=None, dense=None)
    programs = cache_folder() / "programs"
    programs.mkdir(parents=True, exist_ok=True)
    key = cache_key(target)
    folders = {name: programs / _digest(key, stage) for name, stage in stages.items()}
    missing = [name for name, folder in folders.items() if not folder.is_dir()]
    yield from ((name, folder) for name, folder in folders.items() if name not in missing)
    if missing:
        missing.sort(key=lambda name: -len(stages[name].inputs))  # the slowest start first
        jobs = [(name, stages[name], target, folders[name]) for name in missing]
        yield from ((name, folders[name]) for name in _run_compilers(jobs))


def cache_key(target: Target) -> str:
    """All that decides a program, besides its stage."""
    _, packages, own_sources, _ = COMPILERS[target.backend, target.runtime]
    versions = [importlib.metadata.version(package) for package in ("torch", *packages)]
    sources = (ROOT / path for path in ("export_tools/model", "export_tools/kernels", *own_sources))
    processor = None if target.uses_graphs else platform.machine()  # a graph has no host code
    return repr((target, versions, processor, source_digest(sources)))


def _digest(key: str, stage: Stage) -> str:
    described = repr((key, stage.function.__qualname__, stage.arguments, stage.replaces))
    return hashlib.sha256(described.encode()).hexdigest()[:32]


def _run_compilers(jobs: list[Job]) -> Iterator[str]:
    """A fresh interpreter forks the compilers, because this one may have started CUDA."""
    paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = dict(os.environ, PYTHONPATH=paths, OMP_NUM_THREADS="1", TRITON_INTERPRET="0")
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
    name, stage, target, folder = job
    scratch = Path(tempfile.mkdtemp(dir=folder.parent, prefix="unfinished-"))
    # Inductor deletes object files that a compiler beside it, sharing its folder, still needs.
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = inductor = tempfile.mkdtemp(prefix="praxis-inductor-")
    try:
        _backend(target).compile_stage(stage, scratch, target)
        try:
            scratch.rename(folder)
        except OSError:
            if not folder.is_dir():  # or another export got there first
                raise
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
        shutil.rmtree(inductor, ignore_errors=True)
    print(f"\n{DONE}{name}", flush=True)


def _backend(target: Target) -> ModuleType:
    name = COMPILERS[target.backend, target.runtime].module
    return importlib.import_module(f"export_tools.backends.{name}")


def _main() -> None:
    waiting: list[Job] = pickle.load(sys.stdin.buffer)
    _, _, target, _ = waiting[0]
    if not COMPILERS[target.backend, target.runtime].starts_cuda:
        _backend(target)  # once, for all the forks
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
