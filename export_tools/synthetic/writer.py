"""Writes a synthetic checkpoint folder."""

import shutil
import tempfile
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import torch
from lerobot.configs import FeatureType, PolicyFeature
from lerobot.policies.praxis.configuration_praxis import PraxisConfig
from lerobot.policies.praxis.modeling_praxis import PraxisPolicy
from lerobot.policies.praxis.praxis_core import vae
from lerobot.policies.praxis.processor_praxis import make_praxis_pre_post_processors

from export_tools.checkpoint.config import SAMPLERS
from export_tools.synthetic.recipe import Recipe, make_recipe, model_config
from export_tools.synthetic.text_encoder import write_text_encoder
from export_tools.synthetic.weights import SyntheticWeights
from praxis_ros.errors import PraxisError
from praxis_ros.rigs import get_rig

VAE_FILE = "vae.pth"
TEXT_ENCODER_FOLDER = "text_encoder"


def synthesize(
    folder: str | Path, rig: str = "droid", size: str = "tiny", seed: int = 0, /, **overrides: Any
) -> Path:
    """Write a checkpoint with random weights and return its folder.

    `overrides` are fields of `Recipe` (`encoder_depth=4`) or of LeRobot's `PraxisConfig`
    (`num_steps=3`, `max_context_chunks=2`).
    """
    folder = Path(folder).expanduser().resolve()
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise PraxisError(f"{folder} already exists. Choose another folder, or remove it first.")
    shapes = {f.name: overrides.pop(f.name) for f in fields(Recipe)[2:] if f.name in overrides}
    recipe = replace(make_recipe(rig, size, seed), **shapes)
    config = _policy_config(recipe, folder, overrides)

    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix=f".{folder.name}.") as scratch:
        staging = Path(scratch) / "checkpoint"
        write_text_encoder(staging / TEXT_ENCODER_FOLDER, recipe.text_width, seed)
        for processor in make_praxis_pre_post_processors(config):
            processor.save_pretrained(staging)
        config.save_pretrained(staging)
        if recipe.stored:
            _write_weights(staging, config, recipe.vae_width)
        # File by file, since the folder may be a mount or a shell's working directory. The config
        # is moved last, so an interrupted folder never opens as a checkpoint.
        folder.mkdir(exist_ok=True)
        for path in sorted(staging.iterdir(), key=lambda path: path.name == "config.json"):
            shutil.move(path, folder)
    return folder


def _policy_config(recipe: Recipe, folder: Path, overrides: dict[str, Any]) -> PraxisConfig:
    config = PraxisConfig(
        model_config=model_config(recipe),
        device="cpu",
        # LeRobot resolves these against the working directory, so they must be absolute.
        vae_id=str(folder / VAE_FILE),
        text_encoder_id=str(folder / TEXT_ENCODER_FOLDER),
        **(SAMPLERS[recipe.rig] | overrides),
    )
    values = (len(get_rig(recipe.rig).value_names),)
    config.input_features = {
        "observation.state": PolicyFeature(FeatureType.STATE, values),
        **{k: PolicyFeature(FeatureType.VISUAL, (3, *recipe.camera)) for k in config.image_keys},
    }
    config.output_features = {"action": PolicyFeature(FeatureType.ACTION, values)}
    return config


def _write_weights(folder: Path, config: PraxisConfig, vae_width: int) -> None:
    weights = SyntheticWeights(config.model_config, config.num_steps, config.t_shift)

    def generate(module: torch.nn.Module, prefix: str = "") -> dict[str, torch.Tensor]:
        return {
            name: weights.tensor(prefix + name, tuple(tensor.shape), "cpu")
            for name, tensor in module.state_dict().items()
        }

    policy = PraxisPolicy(config)
    policy.model.load_state_dict(generate(policy.model), assign=True)
    policy.save_pretrained(folder)

    with torch.device("meta"):
        autoencoder = vae.Autoencoder()
        autoencoder.encoder, autoencoder.decoder = vae.Encoder(vae_width), vae.Decoder(vae_width)
    tensors = generate(autoencoder, "vae.")
    torch.save({name: tensor.float() for name, tensor in tensors.items()}, folder / VAE_FILE)
