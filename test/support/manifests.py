"""Policy settings and small bundles that need no export: their programs are not real."""

import numpy as np
from msgspec.structs import replace

from praxis_ros.bundle.manifest import (
    Call,
    Check,
    Manifest,
    Normalization,
    Origin,
    PolicySettings,
    Program,
    Sampler,
    TensorSpec,
)
from praxis_ros.bundle.writer import BundleWriter, EncodedTask
from praxis_ros.rigs import get_rig

TILES = {"droid": (224, 416), "yam": (256, 416), "so101": (288, 416)}
ROW_WIDTHS = {"droid": 10, "yam": 20, "so101": 6}
Q99_DIMS = {"droid": (0, 1, 2, 9), "yam": (0, 1, 2, 9, 10, 11, 12, 19), "so101": tuple(range(6))}
TASKS = ("pick up the cup", "Öffne die Tür")


def policy_settings(rig="droid", **changes):
    """The published tile sizes, with statistics that differ in every dimension."""
    random = np.random.default_rng(0)

    def draw(low, high):
        return tuple(random.uniform(low, high, ROW_WIDTHS[rig]).astype(np.float32).tolist())

    settings = PolicySettings(
        rig=rig,
        views=get_rig(rig).views,
        tile_height=TILES[rig][0],
        tile_width=TILES[rig][1],
        antialias=True,
        aspect_tolerance=0.03,
        rate_hz=15.0,
        played_rows=24,
        max_context_chunks=1,
        seed=0,
        normalization=Normalization(
            action_q01=draw(-0.3, -0.1),
            action_q99=draw(1.05, 1.3),
            q99_dims=Q99_DIMS[rig],
            proprio_mean=draw(-0.5, 0.5),
            proprio_std=draw(0.2, 0.5),
        ),
        sampler=Sampler(steps=2, time_shift=12.5, action_guidance=1.0, video_guidance=4.0),
    )
    return replace(settings, **changes)


def encoded_task(text, tokens=3):
    return EncodedTask(text, tokens, {"text": np.full((8, 4), len(text), np.float32)})


def stage_bundle(writer, **changes):
    """Write the files of a small bundle, and return its manifest."""
    vector = TensorSpec(dtype="float32", shape=(4,))
    writer.path("programs/add.pte").write_bytes(bytes(range(256)))
    writer.write_tensors("weights/all.safetensors", {"bias": np.arange(1000, dtype=np.float32)})
    writer.write_tensors("text_projection.safetensors", {"weight": np.eye(4, dtype=np.float32)})
    manifest = Manifest(
        backend="cpu",
        precision="float32",
        gpu=None,
        origin=Origin(synthetic=False, checkpoint="lab/run", text_encoder="enc", text_padding=32),
        policy=policy_settings(),
        check=Check(reference="LeRobot", chunks=3, max_error=2e-6, mean_error=1e-7, tolerance=1e-4),
        max_task_tokens=8,
        tasks=tuple(writer.write_task(encoded_task(text)) for text in TASKS),
        programs={
            "add": Program(file="programs/add.pte", inputs=(vector, vector), outputs=(vector,))
        },
        schedules={"step": (Call(program="add", inputs=("x", "bias"), outputs=("y",)),)},
        weight_files=("weights/all.safetensors",),
        text_projection_file="text_projection.safetensors",
        files={},
    )
    return replace(manifest, **changes)


def write_bundle(output, **changes):
    with BundleWriter(output) as writer:
        return writer.commit(stage_bundle(writer, **changes))
