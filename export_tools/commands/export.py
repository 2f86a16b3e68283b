"""`praxis export`: turn a checkpoint into a bundle."""

import argparse
import sys
from pathlib import Path
from typing import get_args

from export_tools.common import options
from praxis_ros.bundle import lerobot_bundle
from praxis_ros.bundle.chips import TARGETS
from praxis_ros.bundle.manifest import TENSORRT_STATUS, Backend, Runtime
from praxis_ros.bundle.writer import BundleWriter
from praxis_ros.errors import PraxisError

EXAMPLE = (
    "praxis export runwayml/praxis-1-droid-nvfp4 --target thor --quantize nvfp4 "
    '--task "Open the drawer" --output bundle'
)
RECIPE_OUTPUT = "outputs/export/praxis"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        f"{parser.description}. Options with . or _ are lerobot-export's spellings."
    )
    source = parser.add_mutually_exclusive_group(required=True)
    policy = "The policy to export: a folder in LeRobot's or Runway's format, or a Hub repository."
    source.add_argument("checkpoint", nargs="?", metavar="CHECKPOINT", help=policy)
    source.add_argument("--policy.path", dest="policy_path", metavar="CHECKPOINT", help=policy)
    parser.add_argument(
        "--output",
        "--output_dir",
        metavar="DIR",
        help="The folder to write the bundle to, which must not exist yet. With --policy.path and "
        f"--backend the default is {RECIPE_OUTPUT}_BACKEND.",
    )
    parser.add_argument(
        "--task",
        action="append",
        required=True,
        metavar="TEXT",
        help="An instruction for the robot. Repeat the option for more; the first is the default.",
    )
    parser.add_argument(
        "--target",
        type=str.lower,
        choices=list(TARGETS),
        help="The robot's GPU, which this machine need not have (default: this machine's own).",
    )
    parser.add_argument(
        "--backend",
        "--backend.type",
        type=_backend,
        metavar="|".join(get_args(Backend)),
        help="What to compile for (default: cuda if there is a GPU, else cpu). "
        f"The tensorrt backend is {TENSORRT_STATUS}.",
    )
    parser.add_argument(
        "--runtime",
        type=str.lower,
        choices=get_args(Runtime),
        help="What runs a cuda bundle: CUDA graphs (the default, and faster) or ExecuTorch.",
    )
    parser.add_argument(
        "--quantize",
        type=str.lower,
        choices=list(map(str, options.Format)),
        help="Store the routed experts' weights in 8 bits, in 4, or in 4 with the sensitive "
        "ones in 8 (default: not quantized).",
    )
    parser.add_argument(
        "--dense",
        type=str.lower,
        choices=["fp8"],
        help="Compute the other large layers and the VAE's convolutions in 8 bits (default: 16).",
    )
    parser.add_argument(
        "--steps",
        type=options.whole_number(1, options.MOST_STEPS),
        metavar="N",
        help="The sampler's steps for each chunk; fewer are faster (default: the checkpoint's).",
    )
    parser.add_argument(
        "--video-guidance",
        type=float,
        metavar="G",
        help="The scale of the video's text guidance; 1 turns it off, which is faster (default: "
        "the checkpoint's).",
    )
    frozen = "The {}, as a path or a repository id (default: the one that the checkpoint names)."
    parser.add_argument("--vae", metavar="FILE", help=frozen.format("Wan2.2 VAE"))
    parser.add_argument("--text-encoder", metavar="DIR", help=frozen.format("text encoder"))
    parser.add_argument(
        "--free-text",
        action="store_true",
        help="Put the text encoder (3.5 GB) into the bundle, so that it takes any sentence as its "
        "task, without PyTorch.",
    )
    check = parser.add_mutually_exclusive_group()
    check.add_argument(
        "--tolerance",
        type=options.tolerance,
        metavar="T",
        help="The error allowed against float32 LeRobot, as a fraction of the action range. It "
        "limits the largest error on cpu (default: 0.001) and the mean error on a GPU (default: "
        "twice bfloat16 LeRobot's). With --quantize it always limits the mean, and the default "
        "adds up to three times the error that quantizing the weights alone is measured to cause.",
    )
    unchecked = "Skip the comparison with LeRobot. The bundle will say that it is unchecked."
    check.add_argument("--no-check", action="store_true", help=unchecked)
    parser.add_argument(
        "--max-task-tokens",
        "--max_task_tokens",
        type=options.whole_number(1, options.MOST_TASK_TOKENS),
        default=options.DEFAULT_TASK_TOKENS,
        metavar="N",
        help="Tokens in the longest task to add later (default: %(default)s, grown to fit --task).",
    )
    parser.add_argument(
        "--weights_as_inputs",
        nargs="?",
        type=str.lower,
        choices=("true", "false"),
        help="Accepted as in lerobot-export, and ignored: weights are always inputs of programs.",
    )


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
    return f"{RECIPE_OUTPUT}_{arguments.backend}"


def _explain_differences(arguments: argparse.Namespace) -> None:
    """Where a line written for lerobot-export does not mean here what it meant there."""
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
    # Both refusals come before seconds of imports.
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
                f"Quantizing the weights alone costs {reference.quantization_error:.2g} of the "
                "action range in the mean; the bundle also rounds activations."
            )
        if reference.sampler_error is not None:
            print(
                f"This sampler's actions differ from those of the checkpoint's own by "
                f"{reference.sampler_error:.2g} of the action range in the mean."
            )
    if arguments.target:
        against = ", against LeRobot's actions that it holds" if reference else ""
        print(f"It has not run yet. On the robot, check it with `praxis verify`{against}.")
    for notice in bundle.notices():
        print(notice, file=sys.stderr)
    return 0
