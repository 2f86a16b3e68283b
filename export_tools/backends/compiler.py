"""Compiles stages in parallel child processes, and caches the programs."""

import hashlib
import importlib
import os
import platform
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from export_tools.backends.protocol import open_backend
from export_tools.common.cache import ROOT, cache_folder, source_digest
from export_tools.common.cores import core_count
from export_tools.model.graph import Stage
from export_tools.targets.target import Target
from praxis_ros.jobs import Job, run_side_by_side

TIMEOUT_S = 3600.0  # without any program finishing
# The code that every backend's programs are traced from.
TRACED_SOURCES = (
    "export_tools/kernels",
    "export_tools/model",
    "export_tools/quantization",
    "export_tools/targets/target.py",
    "praxis_ros/bundle/launch_list.py",
)


def compile_stages(stages: Mapping[str, Stage], target: Target) -> Iterator[tuple[str, Path]]:
    """Yields each stage's name and the folder with its files, as they become ready."""
    # A stage's input types already show its formats, so unquantized stages are shared by all.
    target = replace(target, experts=None, dense=None)
    programs = cache_folder() / "programs"
    programs.mkdir(parents=True, exist_ok=True)
    key = cache_key(target)
    folders = {name: programs / _digest(key, stage) for name, stage in stages.items()}
    missing = [name for name, folder in folders.items() if not folder.is_dir()]
    yield from ((name, folder) for name, folder in folders.items() if name not in missing)
    if missing:
        missing.sort(key=lambda name: -len(stages[name].inputs))  # the slowest start first
        environment = open_backend(target).compiler_environment()
        yield from Job(
            "the compiler",
            _compile_all,
            {"target": target, "work": [(name, stages[name], folders[name]) for name in missing]},
            timeout_s=TIMEOUT_S,
            environment=environment | {"OMP_NUM_THREADS": "1", "TRITON_INTERPRET": "0"},
            capture_output=True,
        ).run()


def cache_key(target: Target) -> str:
    """Everything that affects a compiled program, except its stage."""
    backend = open_backend(target)
    sources = source_digest(ROOT / path for path in (*TRACED_SOURCES, *backend.sources))
    processor = None if target.backend.launch_lists else platform.machine()
    return repr((target, backend.tool_versions(), processor, sources))


def _digest(key: str, stage: Stage) -> str:
    described = repr((key, stage.function.__qualname__, stage.arguments, stage.replaces))
    return hashlib.sha256(described.encode()).hexdigest()[:32]


def _compile_all(target: Target, work: list[tuple[str, Stage, Path]]) -> Iterator[tuple[str, Path]]:
    """Forks a child for each stage. The export's own process cannot: it may have started CUDA."""
    backend = open_backend(target)
    if not backend.compiler_starts_cuda:
        importlib.import_module(backend.compiler)  # once, for all the children

    def compile_one(name: str, stage: Stage, folder: Path) -> Iterator[tuple[str, Path]]:
        with (
            tempfile.TemporaryDirectory(prefix="unfinished-", dir=folder.parent) as scratch,
            tempfile.TemporaryDirectory(prefix="praxis-inductor-") as inductor,
        ):
            # In a shared folder, Inductor deletes object files that another compiler still needs.
            os.environ["TORCHINDUCTOR_CACHE_DIR"] = inductor
            importlib.import_module(backend.compiler).compile_stage(stage, Path(scratch), target)
            try:
                Path(scratch).rename(folder)
            except OSError:
                if not folder.is_dir():  # otherwise another export has just cached this program
                    raise
        yield name, folder

    jobs = [
        Job(
            f"the compiler of {name}",
            compile_one,
            {"name": name, "stage": stage, "folder": folder},
            capture_output=True,
            fork=True,
        )
        for name, stage, folder in work
    ]
    return run_side_by_side(jobs, core_count())
