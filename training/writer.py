"""Writes the trained models as a LeRobot checkpoint with the tiny synthetic one's shapes."""

import contextlib
import copy
import shutil
from pathlib import Path

import msgspec
import torch
from lerobot.policies.praxis.processor_praxis import make_praxis_pre_post_processors
from safetensors.torch import load_file, save_file

from export_tools.checkpoint import Checkpoint
from export_tools.synthetic.writer import TEXT_ENCODER_FOLDER, VAE_FILE
from training.actor import Actor
from training.as_flow_model import flow_model
from training.demonstrations import NORMALIZATION
from training.vision import Vision

NOTICE = (
    "This policy knows only the simulated cell of praxis_ros, and says nothing of Praxis-1's own "
    "skill. Do not let it move a real arm."
)


def write_checkpoint(folder: Path, base: Checkpoint, vision: Vision, actor: Actor) -> None:
    """The text encoder and the decoder tower stay those of `base`, a synthetic checkpoint."""
    shutil.copytree(base.text_encoder_folder, folder / TEXT_ENCODER_FOLDER)
    tensors = load_file(base.folder / "model.safetensors")
    for name, tensor in flow_model(actor.detached(), base).items():
        tensors[f"model.{name}"] = tensor.to(tensors[f"model.{name}"].dtype).contiguous()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})

    shapes = {n: t.shape for n, t in torch.load(base.folder / VAE_FILE, weights_only=True).items()}
    # The VAE's decoder only draws predicted frames. Zeros that share one value take no space.
    zero = torch.zeros((), dtype=torch.bfloat16)
    vae = {name: zero.expand(shape) for name, shape in shapes.items()}
    vae |= {name: tensor.bfloat16() for name, tensor in vision.tensors(shapes).items()}
    torch.save(vae, folder / VAE_FILE)

    config = copy.deepcopy(base.config)
    config.vae_id, config.text_encoder_id = VAE_FILE, TEXT_ENCODER_FOLDER
    statistics = {name: list(row) for name, row in msgspec.to_builtins(NORMALIZATION).items()}
    statistics["q99_normed_dims"] = statistics.pop("q99_dims")
    config.model_config |= {"normalization": statistics, "source": {"notice": NOTICE}}
    with contextlib.chdir(folder):  # where LeRobot looks for the relative paths
        for processor in make_praxis_pre_post_processors(config):
            processor.save_pretrained(Path())
        config.save_pretrained(Path())
