"""A checkpoint's `config.json`, in LeRobot's format or in Runway's own, as policy settings."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import draccus
from lerobot.policies.praxis.configuration_praxis import PraxisConfig
from lerobot.policies.praxis.praxis_core import so101
from lerobot.policies.praxis.praxis_core.checkpoint import (
    RIG_VIEWS,
    CheckpointError,
    model_variant,
    validate_config,
)
from lerobot.policies.praxis.praxis_core.sampler import check_guidance

from export_tools.checkpoint.fields import refuse_unsupported, use_published_kernels
from export_tools.checkpoint.stored import read_json
from praxis_ros.bundle.manifest import Normalization, PolicySettings, Sampler
from praxis_ros.errors import PraxisError
from praxis_ros.rigs import RIGS, Rig

CONFIG_FILE = "config.json"
# The sampler settings that Runway serves each rig with, under LeRobot's names.
SAMPLERS: dict[str, dict[str, Any]] = {
    "droid": {"num_steps": 2, "t_shift": 12.5, "cfg_scale": 1.0, "cfg_video_scale": 4.0},
    "yam": {"num_steps": 2, "t_shift": 1.0, "cfg_scale": 1.0, "cfg_video_scale": 1.0},
    "so101": {"num_steps": 4, "t_shift": 12.5, "cfg_scale": 1.0, "cfg_video_scale": 4.0},
}
# Runway's format names no VAE or text encoder. These files, if present, replace the defaults.
LOCAL_FROZEN_MODELS = {"vae_id": "vae.pth", "text_encoder_id": "text_encoder"}
# What LeRobot and draccus raise for a config with a wrong, missing or unknown field.
CONFIG_ERRORS = (
    CheckpointError,
    draccus.utils.DraccusException,
    ValueError,
    TypeError,
    LookupError,
    AssertionError,
    AttributeError,
)


def read_config(folder: Path, name: str, overrides: Mapping[str, Any]) -> PraxisConfig:
    """LeRobot's config for either format. `overrides` are its fields."""
    if not (folder / CONFIG_FILE).is_file():
        inner = folder / "pretrained_model"
        raise PraxisError(
            f"{name} has no {CONFIG_FILE}, so it is not a checkpoint. Give "
            + (str(inner) if inner.is_dir() else "the folder that holds it and the weights")
            + "."
        )
    fields = read_json(folder / CONFIG_FILE)
    policy_type = fields.pop("type", None)
    is_runways = policy_type is None and fields.get("model_type") == "praxis"
    if policy_type != "praxis" and not is_runways:
        kind = f"of the policy {json.dumps(policy_type)}" if policy_type else "of no LeRobot policy"
        raise PraxisError(f'{name} is a checkpoint {kind}. Give a Praxis-1 one ("type": "praxis").')
    model = fields if is_runways else fields.get("model_config")
    if isinstance(model, dict) and model.get("embodiment") == "base":
        raise PraxisError(
            f"{name} is the base checkpoint, which has no action head and cannot drive a "
            "robot. Fine-tune it for your rig in LeRobot first."
        )
    with config_errors(name):
        use_published_kernels(model or {})
        fields = _to_lerobot_fields(fields, folder) if is_runways else fields
        config: PraxisConfig = draccus.decode(
            PraxisConfig, {**fields, **overrides, "device": "cpu", "attention_backend": "auto"}
        )
        config.validate_features()
        validate_config(config.model_config)
        check_guidance(config.cfg_scale, config.cfg_video_scale)
        refuse_unsupported(config, folder, name)
    return config


def set_inputs(config: PraxisConfig, views: int | None, history_chunks: int | None) -> None:
    """Sets what a session of Runway's server can choose. None keeps the checkpoint's setting."""
    if views is not None:
        keys = config.image_keys
        possible = range(1 if config.embodiment == "so101" else len(keys), len(keys) + 1)
        if views not in possible:
            raise PraxisError(
                f"--views is {views}, and this policy reads {' or '.join(map(str, possible))}. "
                "Only an SO-101 policy can do without its wrist camera. Leave out --views."
            )
        config.camera_keys = keys[:views]
        for key in keys[views:]:
            del config.input_features[key]
    if history_chunks is not None:
        plays_all = config.n_action_steps == config.chunk_size
        most = config.model_config["chunking"].get("n_chunks", 4) - 1 if plays_all else 0
        if not 0 <= history_chunks <= most:
            why = "" if plays_all else ", because its n_action_steps is below a whole chunk"
            raise PraxisError(
                f"--history-chunks is {history_chunks}, and this policy can read 0 to {most}{why}."
            )
        config.max_context_chunks = history_chunks


def _to_lerobot_fields(model: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Runway's config holds only the network. The rest is set as in Runway's server."""
    validate_config(model)
    rig = _rig_of(model["embodiment"])
    camera, tile = rig.native_view, model_variant(model).tile_size
    if rig.fit_box and so101.fit_tile_sizes([camera]) != [tile]:
        camera = tile  # it was trained on cameras with the tile's aspect ratio
    keys = [f"observation.images.{view}" for view in RIG_VIEWS[rig.embodiment]]
    values, rows = [len(rig.value_names)], model["chunking"]["action_chunk"]
    local = {field: name for field, name in LOCAL_FROZEN_MODELS.items() if (folder / name).exists()}
    return (
        SAMPLERS[rig.name]
        | {field: str(folder / name) for field, name in local.items()}
        | {
            "model_config": model,
            "chunk_size": rows,
            "n_action_steps": rows,
            "text_pad_to_multiple_of": model.get("text_encoder", {}).get("pad_to_multiple_of", 32),
            "camera_keys": keys,
            "input_features": {key: {"type": "VISUAL", "shape": [3, *camera]} for key in keys}
            | {"observation.state": {"type": "STATE", "shape": values}},
            "output_features": {"action": {"type": "ACTION", "shape": values}},
        }
    )


@contextmanager
def config_errors(name: str) -> Iterator[None]:
    """Turns LeRobot's errors about the config of checkpoint `name` into a `PraxisError`."""
    try:
        yield
    except CONFIG_ERRORS as error:
        cause: BaseException = error
        while isinstance(cause, draccus.utils.DraccusException) and cause.__cause__:
            cause = cause.__cause__
        reason = f"the field {cause} is missing" if isinstance(cause, KeyError) else str(cause)
        raise PraxisError(
            f"{CONFIG_FILE} of {name} is not one that LeRobot 0.7.1 can run: "
            f"{' '.join(reason.split())[:400].rstrip('.')}. Restore the file, or save the policy "
            "again."
        ) from error


def _rig_of(embodiment: str) -> Rig:
    (rig,) = (rig for rig in RIGS.values() if rig.embodiment == embodiment)
    return rig


def policy_settings(config: PraxisConfig) -> PolicySettings:
    variant = model_variant(config.model_config)
    statistics = config.model_config["normalization"]
    tile = variant.tile_size
    if config.embodiment == "so101":  # its tile follows the cameras that the policy declares
        cameras = [config.image_features[key].shape[1:] for key in config.image_keys]
        tile, *others = so101.fit_tile_sizes(cameras)
        if any(other != tile for other in others):
            raise ValueError(f"cameras of different aspects, {cameras}, are not supported")
    width = config.model_config["action_expert"]["proprio_patch_dim"]
    all_but_rotations = [d for d in range(width) if width == 6 or d % 10 in (0, 1, 2, 9)]
    return PolicySettings(
        rig=_rig_of(config.embodiment).name,
        views=RIG_VIEWS[config.embodiment][: len(config.image_keys)],
        tile_height=tile[0],
        tile_width=tile[1],
        antialias=variant.antialias,
        aspect_tolerance=variant.aspect_tol,
        rate_hz=float(config.model_config["chunking"].get("grid_hz", 15.0)),
        played_rows=config.n_action_steps,
        # LeRobot keeps no history when it plays only part of each chunk.
        max_context_chunks=(
            config.max_context_chunks if config.n_action_steps == config.chunk_size else 0
        ),
        seed=config.seed,
        normalization=Normalization(
            action_q01=tuple(map(float, statistics["action_q01"])),
            action_q99=tuple(map(float, statistics["action_q99"])),
            q99_dims=tuple(statistics.get("q99_normed_dims", all_but_rotations)),
            proprio_mean=tuple(map(float, statistics["proprio_mean"])),
            proprio_std=tuple(map(float, statistics["proprio_std"])),
        ),
        sampler=Sampler(
            steps=config.num_steps,
            time_shift=config.t_shift,
            action_guidance=config.cfg_scale,
            video_guidance=config.cfg_video_scale,
        ),
    )
