"""Fields of a checkpoint's configs that a bundle does not hold.

One that would change an action is refused or reported. One that only picks a kernel is replaced.
"""

import json
from pathlib import Path
from typing import Any

from lerobot.policies.praxis.configuration_praxis import PraxisConfig
from lerobot.policies.praxis.praxis_core import so101
from lerobot.policies.praxis.praxis_core.action_expert import FLEX_DYNAMIC_KERNEL_OPTIONS
from lerobot.policies.praxis.praxis_core.checkpoint import RIG_VIEWS, model_variant

from export_tools.checkpoint.stored import read_json
from praxis_ros.errors import PraxisError

# Of `model_config`, with their published values. LeRobot refuses values that it does not know.
KERNEL_FIELDS: dict[str, Any] = {
    "backbone.attention.backend": "flash",
    "backbone.attention.flex_block_size": 128,
    "backbone.moe.dispatch_chunk_size": 16384,
    "action_expert.attention": "flex_dynamic",
    "action_expert.flex_kernel_options": FLEX_DYNAMIC_KERNEL_OPTIONS,
    "video.vae_encode_impl": "megakernel",
    "video.vae_megakernel_chunk_frames": 16,
}
# LeRobot and the bundle both compute with these values, whatever `model_config` says. So the
# export's check could not notice another.
FIXED_FIELDS: dict[str, Any] = {
    "backbone.norm_eps": 1e-6,
    "backbone.attention.gated": True,
    "backbone.attention.qk_norm_eps": 1e-6,
    "backbone.attention.rope_after_norm": False,
    "backbone.rope.max_intra": 360,
    "backbone.rope.max_inter": 129_600,
    "backbone.rope.chunked_video_layout": True,
    "backbone.rope.time_scale": 1.0,
    "backbone.rope.n_tiles": None,
    "backbone.moe.shared_expert": True,
    "backbone.moe.router_activation": "sigmoid",
    "backbone.moe.no_expert_slots": False,
    "backbone.moe.routed_weight_layout": "expert_first",
    "backbone.encoder.input_projections.TextEncodingTensor.timestep_modulated": False,
    "backbone.encoder.input_projections.VideoTensor.timestep_modulated": True,
    "backbone.decoder.input_projections.VideoTensor.timestep_modulated": True,
    "backbone.decoder.unpatch_factor": [1, 2, 2],
    "chunking.action_chunk": 24,
    "chunking.action_frames_per_token": 4,
    "chunking.latents_per_chunk": 6,
    "chunking.global_frame_anchor": True,
    "chunking.contiguous_chunks": True,
    "chunking.context_format": "vxt",
    "chunking.proprio_frames": 1,
    "video.layout": "hstack",
    "video.vae": "Wan2.2",
    "video.latent_channels": 48,
    "video.vae_stride": [4, 16, 16],
    "video.patch_size": [1, 2, 2],
    "text_encoder.hidden_layer": -3,
    "text_encoder.trim_padding": True,
}
PROCESSOR_FILES = ("policy_preprocessor.json", "policy_postprocessor.json")
# The steps of LeRobot's own pipelines for this policy, without their `_processor`.
PROCESSOR_STEPS = {
    *("rename_observations", "to_batch", "device", "normalizer", "unnormalizer"),
    *("praxis_tile_views", "praxis_pose", "praxis_tokenizer", "praxis_command"),
}


def use_published_kernels(model: dict[str, Any]) -> None:
    for path, value in KERNEL_FIELDS.items():
        section, key = _section_of(model, path)
        section[key] = value


def refuse_unsupported(config: PraxisConfig, folder: Path, name: str) -> None:
    def refuse(field: str, found: object, supported: object) -> None:
        if found != supported:
            raise PraxisError(
                f"{name} has {field} = {json.dumps(found)}, and a bundle can only compute "
                f"{json.dumps(supported)}, so its actions would be wrong. Export a checkpoint "
                "that was trained with that value."
            )

    for path, value in FIXED_FIELDS.items():
        section, key = _section_of(config.model_config, path)
        refuse(path, section.get(key, value), value)
    for tower in ("encoder", "decoder"):
        dense = config.model_config["backbone"][tower]["dense_blocks"]
        refuse(f"backbone.{tower}.dense_blocks", sorted(dense), list(range(len(dense))))
    variant = model_variant(config.model_config)
    if config.embodiment != "single_arm":  # these rigs' tiles are always antialiased
        refuse("video.antialias", variant.antialias, True)
    if config.embodiment == "so101":  # LeRobot's rule; a bundle's tile follows the cameras
        refuse("video.tile_height and tile_width", variant.tile_size, so101.TILE_SIZE)
    for kind, mode in config.normalization_mapping.items():
        refuse(f"normalization_mapping.{kind}", mode.value, "IDENTITY")
    for file in (file for file in PROCESSOR_FILES if (folder / file).is_file()):
        for step in read_json(folder / file)["steps"]:
            kind = step.get("registry_name") or step["class"]
            if kind.removesuffix("_processor") not in PROCESSOR_STEPS:
                raise PraxisError(
                    f"{file} of {name} has the step {kind}, which a bundle does not run. If the "
                    "policy's actions do not depend on it, remove it from that file."
                )
            for feature, mode in step.get("config", {}).get("norm_map", {}).items():
                refuse(f"norm_map.{feature} in {file}", mode, "IDENTITY")


def setup_warnings(config: PraxisConfig) -> list[str]:
    """What the robot's own settings must match, where the checkpoint differs from the defaults."""
    warnings, views = [], RIG_VIEWS[config.embodiment]
    grip, usual = (config.grip_closed, config.grip_open), so101.GripRange()
    if config.embodiment == "so101" and grip != (usual.closed, usual.open):
        warnings.append(
            f"This policy was trained with {grip[0]:g} % of the gripper's travel as closed and "
            f"{grip[1]:g} % as open. Set arm.gripper.closed and arm.gripper.open to those points, "
            "or a session's grip_closed and grip_open."
        )
    for view, key in zip(views, config.image_keys, strict=False):
        if key.rpartition(".")[2] in set(views) - {view}:
            warnings.append(f"Give the view {view} the camera that this policy knows as {key}.")
    return warnings


def _section_of(model: dict[str, Any], path: str) -> tuple[dict[str, Any], str]:
    """The object that holds the path's last key. An empty one if the config lacks it."""
    *parents, key = path.split(".")
    for parent in parents:
        model = model.get(parent, {})
    return model, key
