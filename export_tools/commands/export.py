"""`praxis export`: turn a checkpoint into a bundle."""

import argparse
import sys
from pathlib import Path
from typing import get_args

from export_tools.common import options
from export_tools.targets.backends import BACKENDS
from praxis_ros.bundle import lerobot_bundle
from praxis_ros.bundle.chips import TARGETS
from praxis_ros.bundle.manifest import Backend, Runtime
from praxis_ros.bundle.writer import BundleWriter
from praxis_ros.errors import PraxisError

EXAMPLE = (
    "praxis export runwayml/praxis-1-droid-nvfp4 --target thor --quantize nvfp4 "
    '--task "Open the drawer" --output bundle'
)
DESCRIPTION = """\
The export checks the bundle against LeRobot. If that fails or is interrupted, it saves its
work in OUTPUT.failed, and the next export to the same output resumes from there.
Compiled programs are cached in $PRAXIS_CACHE (default: ~/.cache/praxis_ros), and downloads
in $HF_HOME. Options with . or _ are lerobot-export's spellings."""
LEROBOT_OUTPUT = "outputs/export/praxis"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.description = f"{parser.description}.\n\n{DESCRIPTION}"
    add = parser.add_argument
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument(
        "checkpoint",
        nargs="?",
        metavar="CHECKPOINT",
        help="The policy: a folder in LeRobot's or Runway's format, or a Hugging Face repository "
        "(owner/name or owner/name@revision). A LoRA adapter is merged into its base.",
    )
    alias = "The same as CHECKPOINT. No other --policy.* option is accepted."
    source.add_argument("--policy.path", dest="policy_path", metavar="CHECKPOINT", help=alias)
    output = (
        "The folder to write the bundle to, which must not exist yet. With --policy.path and "
        f"--backend the default is {LEROBOT_OUTPUT}_BACKEND."
    )
    add("--output", "--output_dir", metavar="DIR", help=output)
    task = "An instruction for the robot. Repeat the option for more; the first is the default."
    add("--task", action="append", required=True, metavar="TEXT", help=task)
    target = (
        "The robot's GPU, which this machine need not have (default: this machine's own). The "
        "export then does not run the bundle: do that on the robot, with `praxis verify`."
    )
    add("--target", type=str.lower, choices=list(TARGETS), help=target)
    aliases = ", ".join(f"{old} for {new}" for old, new in lerobot_bundle.BACKENDS.items())
    add(
        "--backend",
        "--backend.type",
        type=_backend,
        metavar="|".join(get_args(Backend)),
        help="What to compile for (default: cuda with --target or a GPU, else cpu). "
        + "".join(f"With {backend.option}: {backend.summary}. " for backend in BACKENDS)
        + f"lerobot-export's names are accepted: {aliases}.",
    )
    runtime = "What runs a cuda bundle (default: graph). Only graph works with --target or --dense."
    add("--runtime", type=str.lower, choices=get_args(Runtime), help=runtime)
    quantize = (
        "Store the routed experts' weights in 8 bits, in 4, or in 4 with the sensitive ones in 8 "
        "(default: not quantized). Use nvfp4 for a checkpoint that was trained for it, and fp8 or "
        "mixed for others. On a GPU those two need compute capability 8.9 or later."
    )
    add("--quantize", type=str.lower, choices=list(map(str, options.Format)), help=quantize)
    dense = (
        "Compute the other large layers and the VAE's convolutions in 8 bits (default: 16). Needs "
        "the cpu backend, or the graph runtime and compute capability 8.9 or later."
    )
    add("--dense", type=str.lower, choices=["fp8"], help=dense)
    steps = (
        f"The sampler's steps for each chunk, 1 to {options.MOST_STEPS} (default: the "
        "checkpoint's). Fewer are faster and change the actions; the check reports by how much."
    )
    add("--steps", type=options.whole_number(1, options.MOST_STEPS), metavar="N", help=steps)
    guidance = (
        "The scale of the video's text guidance, 0 or more (default: the checkpoint's). 1 turns "
        "it off, which is faster and changes the actions."
    )
    add("--video-guidance", type=float, metavar="G", help=guidance)
    views = (
        "The cameras that the bundle reads (default: the checkpoint's). Only an SO-101 has a "
        "choice: 1 leaves out its wrist camera, as Runway's client does by default."
    )
    add("--views", type=options.whole_number(1, 3), metavar="N", help=views)
    history = (
        "The played chunks that the policy reads, 0 to 3 (default: the checkpoint's, or 1). It is "
        "max_context_chunks in LeRobot and in Runway's server. More are slower."
    )
    add("--history-chunks", type=options.whole_number(0, 3), metavar="N", help=history)
    frozen = "The {}, as a path or as {} (default: the one that the checkpoint names)."
    add("--vae", metavar="FILE", help=frozen.format("Wan2.2 VAE", "owner/name[:file]"))
    add("--text-encoder", metavar="DIR", help=frozen.format("text encoder", "owner/name"))
    free_text = (
        "Put the text encoder (3.5 GB) into the bundle, so that it takes any sentence of up to "
        "--max-task-tokens as its task. The robot then needs the free-text extra."
    )
    add("--free-text", action="store_true", help=free_text)
    check = parser.add_mutually_exclusive_group()
    tolerance = (
        "The error allowed against float32 LeRobot, as a fraction of the action range. It limits "
        "the largest error on cpu (default: 0.001) and the mean error on a GPU or with "
        "--quantize or --dense (default: twice LeRobot's when it rounds as the bundle does). It "
        "does not change the limits of the stages."
    )
    check.add_argument("--tolerance", type=options.tolerance, metavar="T", help=tolerance)
    unchecked = "Skip the comparison with LeRobot. Each load then warns that it is unchecked."
    check.add_argument("--no-check", action="store_true", help=unchecked)
    add(
        "--max-task-tokens",
        "--max_task_tokens",
        type=options.whole_number(1, options.MOST_TASK_TOKENS),
        default=options.DEFAULT_TASK_TOKENS,
        metavar="N",
        help=f"Tokens in the longest task to be added later, up to {options.MOST_TASK_TOKENS} "
        "(default: %(default)s). It grows to fit each --task.",
    )
    ignored = "Accepted as in lerobot-export, and ignored: weights are always inputs of programs."
    add("--weights_as_inputs", nargs="?", type=str.lower, choices=("true", "false"), help=ignored)


def _backend(word: str) -> str:
    backend = lerobot_bundle.BACKENDS.get(word, word)
    if backend not in get_args(Backend):
        known = ", ".join([*get_args(Backend), *lerobot_bundle.BACKENDS])
        raise argparse.ArgumentTypeError(f"there is no backend {word!r}; choose from {known}")
    return backend


def _output(arguments: argparse.Namespace) -> str:
    if arguments.output is not None:
        return str(arguments.output)
    if arguments.policy_path is None or arguments.backend is None:
        raise PraxisError("no output was given. Name the bundle's folder with --output DIR.")
    return f"{LEROBOT_OUTPUT}_{arguments.backend}"


def _explain_differences(arguments: argparse.Namespace) -> None:
    """Warns about options that mean something else in lerobot-export."""
    if arguments.weights_as_inputs == "false":
        print("--weights_as_inputs=false is ignored: no program holds weights.", file=sys.stderr)
    if arguments.policy_path is not None and arguments.tolerance is not None:
        print(
            "lerobot-export's --tolerance limits the largest error. Here it limits the mean error "
            "of any bundle that is not float32, which is looser: leave it out to get the default.",
            file=sys.stderr,
        )


def run(arguments: argparse.Namespace) -> int:
    tasks = options.clean_tasks(arguments.task)
    source = arguments.policy_path if arguments.checkpoint is None else arguments.checkpoint
    # These two checks come before the import of torch, which takes seconds.
    lerobot_bundle.refuse_lerobot_bundle(Path(source).expanduser())
    output = BundleWriter(_output(arguments)).output
    _explain_differences(arguments)
    from export_tools.export import export_bundle

    bundle = export_bundle(
        source,
        output,
        tasks,
        arguments.backend,
        quantize=arguments.quantize,
        dense=arguments.dense,
        tolerance=arguments.tolerance,
        checked=not arguments.no_check,
        max_task_tokens=arguments.max_task_tokens,
        runtime=arguments.runtime,
        target=arguments.target,
        steps=arguments.steps,
        video_guidance=arguments.video_guidance,
        views=arguments.views,
        history_chunks=arguments.history_chunks,
        vae=arguments.vae,
        text_encoder=arguments.text_encoder,
        free_text=arguments.free_text,
    )
    size = sum(file.size for file in bundle.manifest.files.values())
    print(f"Wrote {bundle.path} ({size / 1e6:,.0f} MB).")
    if check := bundle.manifest.check:
        print(
            f"Error against float32 LeRobot over {check.chunks} chunks: largest "
            f"{check.max_error:.2g}, mean {check.mean_error:.2g} of the action range."
        )
    if reference := bundle.manifest.reference:
        if reference.quantization_error is not None:
            print(
                f"Rounding the weights and the activations to {bundle.manifest.precision} costs "
                f"{reference.quantization_error:.2g} of the action range in the mean."
            )
        if reference.sampler_error is not None:
            print(
                f"This sampler's actions differ from those of the checkpoint's own by "
                f"{reference.sampler_error:.2g} of the action range in the mean."
            )
    if stages := bundle.manifest.stage_checks:
        worst = max(stages.stages, key=lambda stage: stage.rounding_error)
        if worst.rounding_error:
            print(
                f"Of all stages, {worst.name} loses most to rounding: {worst.rounding_error:.1%}."
            )
    if arguments.target:
        against = ", against LeRobot's actions that it holds" if reference else ""
        print(f"It has not run yet. On the robot, check it with `praxis verify`{against}.")
    for notice in bundle.notices():
        print(notice, file=sys.stderr)
    return 0
