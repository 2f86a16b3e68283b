"""From a checkpoint to a bundle: validate, encode the tasks, compile, check, and commit."""

import math
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from export_tools.backends.compiler import cache_key
from export_tools.checkpoint import Checkpoint
from export_tools.checkpoint.fields import setup_warnings
from export_tools.checkpoint.reader import CheckpointSummary
from export_tools.common.cache import ROOT, source_digest
from export_tools.common.options import (
    DEFAULT_TASK_TOKENS,
    MOST_TASK_TOKENS,
    Format,
    clean_tasks,
    require_sampler,
)
from export_tools.common.progress import log
from export_tools.pipeline import preflight
from export_tools.pipeline.network import build_network
from export_tools.pipeline.resume import ResumeFolder
from export_tools.targets.target import Target, choose_target, local_chip
from export_tools.verify import check
from export_tools.verify.expectation import LeRobot, choose_device, chunk_count, expectation
from export_tools.verify.self_test import tolerance_for, write_self_test
from export_tools.verify.stages import stage_checks
from praxis_ros.bundle.folder import Bundle
from praxis_ros.bundle.manifest import Backend, Manifest, Runtime
from praxis_ros.bundle.writer import BundleWriter
from praxis_ros.errors import PraxisError


def export_bundle(
    source: str | Path,
    output: str | Path,
    tasks: Sequence[str],
    backend: Backend | None = None,
    *,
    quantize: str | None = None,
    dense: str | None = None,
    tolerance: float | None = None,
    checked: bool = True,
    max_task_tokens: int = DEFAULT_TASK_TOKENS,
    runtime: Runtime | None = None,
    target: str | None = None,
    steps: int | None = None,
    video_guidance: float | None = None,
    views: int | None = None,
    history_chunks: int | None = None,
    vae: str | None = None,
    text_encoder: str | None = None,
    free_text: bool = False,
) -> Bundle:
    """Write a bundle at `output`, or nothing.

    It is for the chip that `target` names, or else for this machine: `cuda` if it has a GPU.
    If the check fails, the work is saved in `output` + `.failed`, and the next call resumes it.
    """
    tasks = clean_tasks(tasks)
    require_sampler(steps, video_guidance)
    if tolerance is not None and not checked:
        raise PraxisError("--tolerance sets the check, and --no-check skips it. Leave one out.")
    chosen = choose_target(backend, runtime, quantize, target).with_dense(dense)
    preflight.require_tools(chosen, free_text)
    # The flags that no other manifest field records. Only `build_flags` affect the bundle's files.
    build_flags = _flags(target=target, steps=steps, video_guidance=video_guidance)
    build_flags += _flags(views=views, history_chunks=history_chunks)
    build_flags += _flags(vae=vae, text_encoder=text_encoder, free_text=free_text)
    flags = build_flags + _flags(tolerance=tolerance, no_check=not checked)

    with BundleWriter(output) as writer:
        resume, device = ResumeFolder(writer), None

        def before_download(summary: CheckpointSummary) -> None:
            nonlocal device
            preflight.require_gpu_memory(summary.shapes, chosen)
            preflight.require_disk_space(summary, chosen, writer.folder.parent, resume.size)
            device = choose_device(chosen, summary.shapes) if checked else None
            if chosen.experts == Format.NVFP4 and "nvfp4" not in str(source).lower():
                log(
                    "A checkpoint that was not trained for NVFP4 loses accuracy in it. Runway "
                    f"trained runwayml/praxis-1-{summary.rig}-nvfp4 for it: prefer that one."
                )
            if summary.download_bytes:
                log(f"Downloading {summary.download_bytes / 1e9:.1f} GB.")

        published = Checkpoint.open(
            source,
            vae=vae,
            text_encoder=text_encoder,
            views=views,
            history_chunks=history_chunks,
            before_download=before_download,
        )
        for warning in setup_warnings(published.config):
            log(warning)
        checkpoint = published.with_sampler(steps, video_guidance)
        states = dict(zip(tasks, checkpoint.encode_text(tasks), strict=True))
        max_task_tokens = _task_capacity(max_task_tokens, max(map(len, states.values())))
        chip = f"the {chosen.chip.name}" if chosen.chip and target else chosen.backend.name
        log(f"Exporting {source} ({checkpoint.settings.rig}) for {chip}.")

        runs_key = repr((published.fingerprint, tasks[0], source_digest([ROOT / "export_tools"])))
        network_key = (runs_key, chosen, cache_key(chosen), build_flags, tasks, max_task_tokens)
        work = resume.restore(repr(network_key), runs_key)
        if work.manifest is None:
            work.manifest = build_network(checkpoint, writer, chosen, states, max_task_tokens)
            if free_text:
                from export_tools.free_text.writer import add_free_text  # imports ExecuTorch

                log("Compiling the text encoder.")
                work.manifest = add_free_text(writer, work.manifest, checkpoint.text_encoder)
                checkpoint.release_text_encoder()

        manifest = replace(work.manifest, origin=replace(work.manifest.origin, options=flags))
        lerobot = LeRobot(tasks[0], device, work.runs, chunk_count(manifest)) if device else None
        with resume.saving_on_failure(work):
            manifest = _tested(writer, manifest, checkpoint, chosen, lerobot, tolerance, published)
        gpu = chosen.chip
        if chosen.cross_compiling:  # then only LeRobot may have used this machine's GPU
            gpu = local_chip() if device == "cuda" else None
        bundle = writer.commit(manifest, gpu_used=gpu.name if gpu else None)
        resume.delete()
        return bundle


def _tested(
    writer: BundleWriter,
    manifest: Manifest,
    checkpoint: Checkpoint,
    target: Target,
    lerobot: LeRobot | None,
    tolerance: float | None,
    published: Checkpoint,
) -> Manifest:
    """The manifest with its check and its self-test, which share one run of the bundle."""
    own_actions = expected = None
    if not target.cross_compiling and (lerobot or not target.backend.third_party_kernels):
        log("Running the bundle.")
        with writer.preview(manifest) as folder:
            own_actions = check.play(folder, manifest)
    tensors, is_exact = {}, target.precision == "float32"
    if lerobot:
        log("Running LeRobot for the check.")
        exact = lerobot.stages(checkpoint, manifest)  # in this order, weights are rounded once
        expected = expectation(lerobot, checkpoint, target, tolerance, published)
        rounded = exact if is_exact else lerobot.stages(checkpoint, manifest, target, exact)
        stages = stage_checks(manifest, exact, rounded, accept_losses=tolerance is not None)
        manifest, tensors = replace(manifest, stage_checks=stages), exact.tensors
        lerobot.release()  # the bundle needs the GPU's memory
    log("Writing the self-test.")
    manifest = write_self_test(writer, manifest, checkpoint, target, own_actions, expected, tensors)
    if not (expected and own_actions and manifest.self_test):
        return manifest
    record, test = None, manifest.self_test
    try:
        record = check.check_bundle(own_actions, manifest, expected)
    finally:  # a failed stage says more than the actions do; float32 actions that pass suffice
        if record is None or not is_exact:
            log("Checking the bundle's stages.")
            with writer.preview(manifest) as folder:
                check.check_stages(folder)
    manifest = replace(manifest, check=record)
    return replace(manifest, self_test=replace(test, tolerance=tolerance_for(manifest)))


def _flags(**options: object) -> tuple[str, ...]:
    """The options in command-line form. None and False are left out."""
    return tuple(
        f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}")
        for name, value in options.items()
        if value is not None and value is not False
    )


def _task_capacity(wanted: int, longest: int) -> int:
    if longest > MOST_TASK_TOKENS:
        raise PraxisError(
            f"a task has {longest} tokens, and the limit is {MOST_TASK_TOKENS}. Shorten it."
        )
    return wanted if longest <= wanted else math.ceil(longest / 16) * 16
