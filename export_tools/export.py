"""From a checkpoint to a bundle: validate, encode the tasks, compile, check, then name it."""

import math
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from msgspec.structs import replace

from export_tools.backends.compiler import cache_key
from export_tools.checkpoint import Checkpoint
from export_tools.checkpoint.reader import Outline
from export_tools.common.cache import ROOT, source_digest
from export_tools.common.options import (
    DEFAULT_TASK_TOKENS,
    MOST_TASK_TOKENS,
    Format,
    clean_tasks,
    require_sampler,
)
from export_tools.pipeline import preflight
from export_tools.pipeline.network import build_network
from export_tools.pipeline.resume import KeptWork
from export_tools.targets.target import Target, choose_target
from export_tools.verify import check
from export_tools.verify.expectation import LeRobot, choose_device, expectation
from export_tools.verify.self_test import write_self_test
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
    vae: str | None = None,
    text_encoder: str | None = None,
    free_text: bool = False,
) -> Bundle:
    """Write a bundle at `output`, or nothing.

    It is for the chip that `target` names, or else for this machine: `cuda` if it has a GPU.
    If the check fails, the work is kept in `output` + `.failed`, and the next call takes it up.
    """
    tasks = clean_tasks(tasks)
    require_sampler(steps, video_guidance)
    if tolerance is not None and not checked:
        raise PraxisError("--tolerance is the check's, and --no-check skips it. Leave one out.")
    goal = choose_target(backend, runtime, quantize, target).with_dense(dense)
    preflight.require_tools(goal, free_text)
    # What the manifest records in no other way. The first of these decide the bundle's files.
    shaping = _words(target=target, steps=steps, video_guidance=video_guidance)
    shaping += _words(vae=vae, text_encoder=text_encoder, free_text=free_text)
    options = shaping + _words(tolerance=tolerance, no_check=not checked)

    with BundleWriter(output) as writer:
        kept, device = KeptWork(writer), None

        def admit(outline: Outline) -> None:
            nonlocal device
            preflight.require_gpu_memory(outline.shapes, goal)
            preflight.require_disk_space(outline, goal, writer.folder.parent, kept.size)
            device = choose_device(goal, outline.shapes) if checked else None
            if goal.experts == Format.NVFP4 and "nvfp4" not in str(source).lower():
                _say(
                    "A checkpoint that was not trained for NVFP4 loses accuracy in it. Runway "
                    f"trained runwayml/praxis-1-{outline.rig}-nvfp4 for it: prefer that one."
                )

        published = Checkpoint.open(source, vae=vae, text_encoder=text_encoder, admit=admit)
        checkpoint = published.with_sampler(steps, video_guidance)
        states = dict(zip(tasks, checkpoint.encode_text(tasks), strict=True))
        max_task_tokens = _task_capacity(max_task_tokens, max(map(len, states.values())))

        runs_key = repr((published.fingerprint, tasks[0], source_digest([ROOT / "export_tools"])))
        network_key = repr((runs_key, goal, cache_key(goal), shaping, tasks, max_task_tokens))
        chip = f"the {goal.chip.name}" if goal.chip and goal.elsewhere else goal.backend
        _say(f"Exporting {source} ({checkpoint.settings.rig}) for {chip}.")
        if manifest := kept.take_network(network_key):
            _say(f"Taking up the work in {kept.folder}.")
        else:
            manifest = build_network(checkpoint, writer, goal, states, max_task_tokens)
            if free_text:
                from export_tools.free_text.writer import add_free_text  # it needs ExecuTorch

                manifest = add_free_text(writer, manifest, checkpoint.text_encoder)
                checkpoint.release_text_encoder()
        manifest = replace(manifest, origin=replace(manifest.origin, options=options))

        runs = kept.runs(runs_key)
        lerobot = LeRobot(tasks[0], device, runs) if device else None
        try:
            manifest = _tested(writer, manifest, checkpoint, goal, lerobot, tolerance, published)
        except (Exception, KeyboardInterrupt) as error:
            cause = str(error) if isinstance(error, PraxisError) else repr(error)
            note = (
                f"No bundle was written. The work so far is in {kept.folder}: the next export "
                "to this output takes it up, unless you delete it."
            )
            try:
                kept.keep(cause, network_key, manifest, runs_key, runs)
            except OSError as trouble:  # it must not hide the cause
                kept.discard()
                note = f"No bundle was written, and the work could not be kept ({trouble})."
            if isinstance(error, PraxisError):
                raise PraxisError(f"{cause} {note}") from error
            _say(note)
            raise
        bundle = writer.commit(manifest)
        kept.discard()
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
    if not target.elsewhere and (lerobot or not target.uses_engines):
        with writer.preview(manifest) as folder:
            own_actions = check.play(folder, manifest)
    if lerobot:
        expected = expectation(lerobot, checkpoint, target, tolerance, published)
    if expected and own_actions:
        manifest = replace(manifest, check=check.check_bundle(own_actions, manifest, expected))
    return write_self_test(writer, manifest, checkpoint, target, own_actions, expected)


def _words(**options: object) -> tuple[str, ...]:
    """As they are typed. None and False are left out."""
    flags: Mapping[str, object] = {f"--{n.replace('_', '-')}": v for n, v in options.items()}
    return tuple(
        flag if value is True else f"{flag}={value}"
        for flag, value in flags.items()
        if value is not None and value is not False
    )


def _task_capacity(wanted: int, longest: int) -> int:
    if longest > MOST_TASK_TOKENS:
        raise PraxisError(
            f"a task has {longest} tokens, and the limit is {MOST_TASK_TOKENS}. Shorten it."
        )
    return wanted if longest <= wanted else math.ceil(longest / 16) * 16


def _say(message: str) -> None:
    print(message, file=sys.stderr)
