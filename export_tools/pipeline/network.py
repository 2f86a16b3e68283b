"""Turns a checkpoint's network into a bundle's programs, schedules and weight files."""

import shutil
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor

import msgspec
import torch
from msgspec.structs import replace
from torch import Tensor
from tqdm import tqdm

from export_tools.backends.compiler import compile_stages
from export_tools.backends.graph.workspace import in_place_stages, plan_workspace
from export_tools.backends.tensorrt.engines import Builder
from export_tools.checkpoint import Checkpoint
from export_tools.common.arrays import to_numpy
from export_tools.model import text
from export_tools.model.graph import Stage
from export_tools.model.schedules import trace
from export_tools.model.sizes import Read, Weights
from export_tools.pipeline.tasks import project_task
from export_tools.targets.target import Target, device_for
from export_tools.verify.kernels import kernel_checks
from praxis_ros.bundle.launch_list import read_launch_list
from praxis_ros.bundle.manifest import FORMAT_VERSION, Manifest, Program
from praxis_ros.bundle.writer import BundleWriter

TEXT_PROJECTION_FILE = "weights/text_projection.safetensors"
KERNEL_CHECKS_FILE = "kernel_checks.json"
SUFFIXES = {"executorch": (".pte", ".ptd"), "graph": (".json", ".cubins")}  # program, data
WRITERS = 3  # files being made, hashed and written at once


def build_network(
    checkpoint: Checkpoint,
    writer: BundleWriter,
    target: Target,
    tasks: Mapping[str, Tensor],
    max_task_tokens: int,
) -> Manifest:
    """Compiles the programs while it writes the weights. `tasks` holds each one's encoded text."""
    graph = trace(checkpoint, target, max_task_tokens)
    device = "cpu" if target.elsewhere else device_for(target.gpu)  # ours may be any GPU
    stages, schedules, tensorrt = graph.stages, graph.schedules, None
    programs: dict[str, Program] = {}
    if target.gpu and target.uses_engines:  # first, while the GPU is idle: TensorRT times kernels
        from export_tools.backends.tensorrt.pieces import lower  # it needs onnx

        (models, stages, schedules), builder = lower(graph), Builder(target.gpu)
        tensorrt = builder.tensorrt
        for name, (model, inputs, outputs) in tqdm(models.items(), "engines", disable=None):
            file = f"programs/{name}.engine"
            shutil.copyfile(builder.engine(name, model), writer.path(file))
            programs[name] = Program(runtime="tensorrt", file=file, inputs=inputs, outputs=outputs)
    elif target.uses_graphs:
        stages = in_place_stages(graph)
    files = {f"weights/{group}.safetensors": make for group, make in graph.weight_groups()}
    blank = checkpoint.encode_text([checkpoint.blank_caption])[0]
    checkpoint.release_text_encoder()

    def write(file: str, make: Callable[[Read], Weights]) -> None:
        weights = make(lambda name: checkpoint.tensor(name, device))
        writer.write_tensors(file, {name: to_numpy(tensor) for name, tensor in weights.items()})

    jobs = files | {TEXT_PROJECTION_FILE: lambda r: text.projection_weights(r, blank, target.dtype)}
    pool = ThreadPoolExecutor(WRITERS)
    try:
        with tqdm(desc="weights", total=len(jobs), unit="file", position=1, disable=None) as bar:
            writes = [pool.submit(write, *job) for job in jobs.items()]
            for future in writes:
                future.add_done_callback(lambda _: bar.update())
            programs |= _add_programs(stages, target, writer)
            for future in writes:
                future.result()
    finally:
        pool.shutdown(cancel_futures=True)
    torch.cuda.empty_cache()
    projection = writer.folder / TEXT_PROJECTION_FILE
    encoded = (project_task(projection, *task, max_task_tokens) for task in tasks.items())
    manifest = Manifest(
        format_version=FORMAT_VERSION,
        backend=target.backend,
        precision=target.precision,
        gpu=target.gpu,
        tensorrt=tensorrt,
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
    if not target.uses_graphs:
        return manifest
    lists = {name: read_launch_list(writer.folder / p.file) for name, p in programs.items()}
    workspace = plan_workspace(graph, {name: x.scratch_bytes for name, x in lists.items()})
    writer.path(KERNEL_CHECKS_FILE).write_bytes(msgspec.json.encode(kernel_checks(graph, device)))
    return replace(manifest, workspace=workspace, kernel_checks_file=KERNEL_CHECKS_FILE)


def _add_programs(
    stages: Mapping[str, Stage], target: Target, writer: BundleWriter
) -> dict[str, Program]:
    programs = {}
    compiled, (suffix, data_suffix) = compile_stages(stages, target), SUFFIXES[target.runtime]
    for name, folder in tqdm(compiled, "programs", len(stages), position=0, disable=None):
        copies = {file.suffix: f"programs/{name}{file.suffix}" for file in folder.iterdir()}
        for file in folder.iterdir():
            shutil.copyfile(file, writer.path(copies[file.suffix]))
        stage = stages[name]
        programs[name] = Program(
            runtime=target.runtime,
            file=copies[suffix],
            data_file=copies.get(data_suffix),
            inputs=stage.inputs,
            outputs=stage.outputs,
        )
    return dict(sorted(programs.items()))
