"""Synthetic weights that magnify rounding as trained ones do, and faults to plant in a bundle."""

import contextlib
from unittest import mock

import numpy as np
from msgspec.structs import replace

from export_tools.synthetic import weights
from praxis_ros.bundle.files import hash_files
from praxis_ros.bundle.manifest_file import read_manifest, write_manifest
from praxis_ros.bundle.weights import list_tensors


@contextlib.contextmanager
def chaotic_weights(sharpness=1.8, gain=2.0):
    """Synthetic tensors that are generated in here have sharp attention and strong branches."""
    branches = next(pattern for pattern in weights.GAINS if "out_proj" in pattern)
    with (
        mock.patch.dict(weights.VECTORS, {r"[qk]_norm\.weight": (sharpness, 0.1)}),
        mock.patch.dict(weights.GAINS, {branches: gain}),
    ):
        yield


def swap_experts(block):
    for name, stack in block.items():
        if name.startswith(("up", "down")) and stack.ndim > 2 and len(stack) > 1:
            stack[[2, 5]] = stack[[5, 2]]


def transpose_matrix(block):
    block["attention_out"][:] = block["attention_out"].T.copy()


def double_scales(block):
    block["down_scale" if "down_scale" in block else "feed_scale"][:] *= 2


def skip_block(block):
    for name in ("attention_out", "attention_bias", "down", "down_codes"):
        if name in block:
            block[name][:] = 0


def faults(encoder, decoder):
    """Each one's weight group, change and the stage to be named. Both blocks have experts."""
    first, second = f"encoder block {encoder}'s", f"decoder block {decoder}'s"
    return {
        "two experts swapped": (f"encoder.{encoder}", swap_experts, f"{first} feed-forward"),
        "a matrix transposed": ("encoder.0", transpose_matrix, "encoder block 0's attention"),
        "scales doubled": (f"decoder.{decoder}", double_scales, f"{second} feed-forward"),
        "a block skipped": ("decoder.0", skip_block, "decoder block 0's attention"),
        "two views swapped": (None, None, "the camera views and the VAE"),
    }


@contextlib.contextmanager
def planted(folder, group, change):
    """The bundle has this fault inside the block, and valid digests."""
    original, _ = read_manifest(folder)
    if group is None:
        faulty = replace(
            original, policy=replace(original.policy, views=original.policy.views[::-1])
        )
    else:
        path = folder / (file := f"weights/{group}.safetensors")
        content = np.memmap(path, mode="r+")
        before = np.array(content)
        change(
            {
                name.removeprefix(f"{group}."): np.ndarray(shape, dtype, content, offset)
                for name, (dtype, shape, offset) in list_tensors(path).items()
            }
        )
        faulty = replace(original, files=original.files | {file: hash_files([path])[path]})
    write_manifest(folder, faulty)
    try:
        yield
    finally:
        if group is not None:
            content[:] = before
        write_manifest(folder, original)
