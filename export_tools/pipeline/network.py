"""Turns a checkpoint's network into a bundle's programs, schedules and weight files."""

import shutil
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor

import msgspec
import torch
from msgspec.structs import replace
from torch import Tensor

from export_tools.backends.compiler import compile_stages
from export_tools.backends.protocol import ExportBackend, open_backend
from export_tools.checkpoint import Checkpoint
from export_tools.common.arrays import to_numpy
from export_tools.common.progress import log, progress
from export_tools.model import text
from export_tools.model.graph import Stage
from export_tools.model.schedules import trace
from export_tools.model.sizes import Read, Weights
from export_tools.pipeline.tasks import project_task
from export_tools.targets.target import Target, device_for
from export_tools.verify.kernels import kernel_checks
from praxis_ros.bundle.manifest import FORMAT_VERSION, Manifest, Program
from praxis_ros.bundle.writer import BundleWriter

TEXT_PROJECTION_FILE = "weights/text_projection.safetensors"
KERNEL_CHECKS_FILE = "kernel_checks.json"
WRITERS = 3  # weight files that are converted, hashed and written at once


def build_network(
    checkpoint: Checkpoint,
    writer: BundleWriter,
    target: Target,
    tasks: Mapping[str, Tensor],
    max_task_tokens: int,
) -> Manifest:
    """Compiles the programs while it writes the weights. `tasks` holds each one's encoded text."""
    graph, backend = trace(checkpoint, target, max_task_tokens), open_backend(target)
    # When cross-compiling, this machine's GPU may be too small or too old to convert weights.
    device = "cpu" if target.cross_compiling else device_for(target.gpu)
    stages, schedules, programs = backend.lower(graph, writer)
    files = {f"weights/{group}.safetensors": make for group, make in graph.weight_groups()}
    blank = checkpoint.encode_text([checkpoint.blank_caption])[0]
    checkpoint.release_text_encoder()

    def write(file: str, make: Callable[[Read], Weights]) -> None:
        weights = make(lambda name: checkpoint.tensor(name, device))
        writer.write_tensors(file, {name: to_numpy(tensor) for name, tensor in weights.items()})

    jobs = files | {TEXT_PROJECTION_FILE: lambda r: text.projection_weights(r, blank, target.dtype)}
    pool = ThreadPoolExecutor(WRITERS)
    try:
        writes = [pool.submit(write, *job) for job in jobs.items()]
        programs |= sorted(_write_programs(stages, backend, writer))
        for future in progress(writes, "Writing weight files", len(writes)):
            future.result()
    finally:
        pool.shutdown(cancel_futures=True)
    torch.cuda.empty_cache()
    projection = writer.folder / TEXT_PROJECTION_FILE
    encoded = (project_task(projection, *task, max_task_tokens) for task in tasks.items())
    manifest = Manifest(
        format_version=FORMAT_VERSION,
        backend=target.backend.name,
        precision=target.precision,
        gpu=target.gpu,
        origin=checkpoint.origin,
        policy=checkpoint.settings,
        check=None,
        max_task_tokens=max_task_tokens,
        tasks=tuple(map(writer.write_task, encoded)),
        programs=programs,
        schedules={name: tuple(calls) for name, calls in schedules.items()},
        weight_files=tuple(files),
        text_projection_file=TEXT_PROJECTION_FILE,
        files={},  # the writer lists them
    )
    if target.backend.launch_lists:  # so the robot can run and check each kernel alone
        log("Computing the kernels' expected results.")
        checks = kernel_checks(graph, device)
        writer.path(KERNEL_CHECKS_FILE).write_bytes(msgspec.json.encode(checks))
        manifest = replace(manifest, kernel_checks_file=KERNEL_CHECKS_FILE)
    return backend.finish(manifest, graph, writer.folder)


def _write_programs(
    stages: Mapping[str, Stage], backend: ExportBackend, writer: BundleWriter
) -> Iterator[tuple[str, Program]]:
    compiled, (suffix, data_suffix) = compile_stages(stages, backend.target), backend.suffixes
    for name, folder in progress(compiled, "Compiling programs", len(stages)):
        copies = {file.suffix: f"programs/{name}{file.suffix}" for file in folder.iterdir()}
        for file in folder.iterdir():
            shutil.copyfile(file, writer.path(copies[file.suffix]))
        program = Program(
            runtime=backend.target.backend.runtime,
            file=copies[suffix],
            data_file=copies.get(data_suffix),
            inputs=stages[name].inputs,
            outputs=stages[name].outputs,
        )
        yield name, program
