"""The shapes of a synthetic checkpoint, and the Praxis-1 config with those shapes."""

from dataclasses import dataclass, replace
from typing import Any

from lerobot.policies.praxis.praxis_core import checkpoint as lerobot_format
from lerobot.policies.praxis.praxis_core.action_expert import (
    FLEX_DYNAMIC_KERNEL_OPTIONS,
    tap_blocks_for,
)

from export_tools.synthetic.statistics import STATISTICS
from praxis_ros.rigs import get_rig

TILES = {"droid": (224, 416), "yam": (256, 416), "so101": (288, 416)}
Q99_DIMS = {"droid": [0, 1, 2, 9], "yam": [0, 1, 2, 9, 10, 11, 12, 19], "so101": [0, 1, 2, 3, 4, 5]}


@dataclass(frozen=True)
class Recipe:
    """The defaults are the published model's."""

    rig: str
    seed: int
    tile: tuple[int, int]  # height and width of one view on the canvas
    camera: tuple[int, int]  # height and width of the frames that the policy declares
    stored: bool = False  # False: the weights are generated when they are read
    action_spread: float = 0.35  # deviation of the normalised actions, roughly
    vae_width: int = 160
    text_width: int = 2048
    dim: int = 3072
    head_dim: int = 128
    kv_heads: int = 8
    dense_hidden: int = 11520
    experts: int = 128
    top_k: int = 8
    expert_hidden: int = 1280
    encoder_depth: int = 14
    encoder_dense: int = 2
    decoder_depth: int = 6
    decoder_dense: int = 1
    action_dim: int = 1024
    action_layers: int = 16  # cut to twice the encoder's depth: every other layer reads a block
    outliers: bool = False  # a few channels, tokens and hidden units are as large as trained ones


def make_recipe(rig: str, size: str, seed: int) -> Recipe:
    full = Recipe(rig=rig, seed=seed, tile=TILES[rig], camera=get_rig(rig).native_view)
    if size == "full":
        return full
    return replace(
        full,
        # LeRobot takes the tile of the other rigs from the camera, so only DROID's can shrink.
        tile=(64, 128) if rig == "droid" else full.tile,
        stored=True,
        action_spread=0.1,
        vae_width=16,
        text_width=64,
        dim=64,
        head_dim=32,
        kv_heads=1,
        dense_hidden=128,
        experts=8,
        top_k=2,
        expert_hidden=32,
        encoder_depth=3,
        encoder_dense=1,
        decoder_depth=2,
        action_dim=128,
        action_layers=4,
    )


def model_config(recipe: Recipe) -> dict[str, Any]:
    """The `model_config` of LeRobot's `config.json`."""
    embodiment = get_rig(recipe.rig).embodiment
    q01, q99, mean, deviation = (list(row) for row in zip(*STATISTICS[recipe.rig], strict=True))
    action_layers = min(recipe.action_layers, 2 * recipe.encoder_depth)
    return {
        "format_version": 2,
        "model_type": "praxis",
        "embodiment": embodiment,
        "torch_dtype": "bfloat16",
        "fp32_tensors": ["*.ffn.expert_bias"],
        "source": {
            "synthetic": {
                "seed": recipe.seed,
                "stored": recipe.stored,
                "vae_width": recipe.vae_width,
                "action_spread": recipe.action_spread,
            }
            | ({"outliers": True} if recipe.outliers else {})
        },
        "backbone": _backbone(recipe, taps=action_layers // 2),
        "action_expert": _action_expert(recipe, action_layers, row_width=len(q01)),
        "chunking": {
            "n_chunks": 4,
            "action_chunk": 24,
            "action_frames_per_token": 4,
            "latents_per_chunk": 6,
            "grid_hz": 15.0,
            "proprio_frames": 1,
        },
        "video": {
            "canvas": "tiles",
            "views": list(lerobot_format.RIG_VIEWS[embodiment]),
            "tile_height": recipe.tile[0],
            "tile_width": recipe.tile[1],
            "antialias": True,
            "aspect_tol": 0.03,
            "latent_channels": 48,
            "vae_stride": [4, 16, 16],
            "patch_size": [1, 2, 2],
        },
        "text_encoder": {
            "hidden_layer": -3,
            "pad_to_multiple_of": 32,
            "hidden_dim": recipe.text_width,
            "uncond": "blank_caption",
            "blank_caption": " ",
        },
        "action_space": {"dim": len(q01)},
        "pose_frame": lerobot_format.RIG_POSE_FRAMES[embodiment],
        "normalization": {
            "action_q01": q01,
            "action_q99": q99,
            "proprio_mean": mean,
            "proprio_std": deviation,
            "q99_normed_dims": Q99_DIMS[recipe.rig],
        },
    }


def _backbone(recipe: Recipe, taps: int) -> dict[str, Any]:
    return {
        "dim": recipe.dim,
        "timestep_dim": 128,
        "num_registers": 4,
        "modulation_dtype": "mixed",
        "norm_eps": 1e-6,
        "dense_ffn_hidden": recipe.dense_hidden,
        "layout": "chunk_causal",
        "attention": {
            "num_heads": recipe.dim // recipe.head_dim,
            "num_kv_heads": recipe.kv_heads,
            "head_dim": recipe.head_dim,
            "gated": True,
            "qk_norm_eps": 1e-6,
            "rope_after_norm": False,
            "flex_block_size": 128,
            "backend": "flash",
        },
        "rope": {
            "base": 26_000_000,
            "dim": recipe.head_dim,
            "effective_dim": recipe.head_dim // 2,
            "efficient_cache_max": 1_000_000,
            "max_intra": 360,
            "max_inter": 129_600,
            "ref_placement": "group",
        },
        "moe": {
            "num_experts": recipe.experts + 1,
            "num_routed_experts": recipe.experts,
            "shared_expert": True,
            "top_k": recipe.top_k + 1,
            "top_k_routed": recipe.top_k,
            "expert_hidden": recipe.expert_hidden,
            "router_activation": "sigmoid",
            "routed_scaling_factor": 2.5,
            "dispatch_chunk_size": 16384,
        },
        "encoder": {
            "depth": recipe.encoder_depth,
            "dense_blocks": list(range(recipe.encoder_dense)),
            "tap_blocks": list(tap_blocks_for(recipe.encoder_depth, taps)),
            "positive_zero_residual_add": True,
            "input_projections": {
                "TextEncodingTensor": {"c_in": recipe.text_width},
                "VideoTensor": {"c_in": 192},
            },
            "output_projections": {"VideoTensor": {"c_out": recipe.dim}},
        },
        "decoder": {
            "depth": recipe.decoder_depth,
            "dense_blocks": list(range(recipe.decoder_dense)),
            "modulation_dim": recipe.dim,
            "unpatch_factor": [1, 2, 2],
            "positive_zero_residual_add": True,
            "input_projections": {"VideoTensor": {"c_in": 48}},
            "output_projections": {"VideoTensor": {"c_out": 48}},
        },
    }


def _action_expert(recipe: Recipe, layers: int, row_width: int) -> dict[str, Any]:
    return {
        "dim": recipe.action_dim,
        "num_layers": layers,
        "num_heads": recipe.action_dim // 64,
        "head_dim": 64,
        "trunk_dim": recipe.dim,
        "action_patch_dim": 4 * row_width,
        "proprio_patch_dim": row_width,
        "num_future_per_chunk": 8,
        "max_chunks": 16,
        "max_action_tokens": 64,
        "tap_norm": True,
        "clean_only_conditioning": False,
        "absolute_positions": True,
        "action_pos_table": False,
        "future_chunk_offset": "zero",
        "global_order": ["register", "anchor", "text"],
        "rope": dict(lerobot_format.EXPERT_TRUNK_ROPE),
        "attention": "flex_dynamic",
        "flex_kernel_options": dict(FLEX_DYNAMIC_KERNEL_OPTIONS),
        "head_plus_zero": True,
        "layout_stamp": lerobot_format.LAYOUT_STAMP_CHUNK_CAUSAL,
    }
