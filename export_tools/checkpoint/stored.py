"""The weight files of a checkpoint: safetensors shards and the VAE's `.pth`."""

import functools
import json
import math
import re
import zipfile
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from export_tools.checkpoint.checksums import Checksums
from export_tools.common.arrays import to_torch
from praxis_ros.bundle.weights import list_tensors
from praxis_ros.errors import PraxisError

Shape = tuple[int, ...]

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
DISTRIBUTED_FOLDER = "pytorch_model_fsdp_0"
# What torch.compile, activation checkpointing and FSDP insert into a module's names.
WRAPPERS = re.compile(r"\b(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")
FETCH_AGAIN = "Copy or download the checkpoint again."


class StoredWeights:
    """Reads only headers until a tensor is asked for."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._places: dict[str, tuple[Path, str]] = {}  # name -> file, name in that file
        self._shapes: dict[str, Shape] = {}
        self._vae: dict[str, Tensor] = {}
        self._layout = functools.cache(list_tensors)
        self.files = _shards(folder)
        for path in self.files:
            for key, shape in read_header(path).items():
                name = tensor_name(key)
                self._places[name], self._shapes[name] = (path, key), shape
        self.checksums = Checksums(folder, self.files)

    def add_vae(self, path: Path) -> int:
        """Add the VAE's tensors under `vae.`, and return the width of its encoder."""
        try:
            tensors = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
            width = int(tensors["encoder.conv1.weight"].shape[0])
            self._vae = {f"vae.{name}": tensor for name, tensor in tensors.items()}
            self._shapes |= {name: tuple(tensor.shape) for name, tensor in self._vae.items()}
        except Exception as error:  # a truncated or unrelated pickle fails in many ways
            raise PraxisError(
                f"{path} is not a whole Wan2.2 VAE, or holds more than tensors. Download it again."
            ) from error
        self.files.append(path)
        return width

    def require(self, shapes: Mapping[str, Shape]) -> None:
        missing = [name for name in shapes if name not in self._shapes]
        if any(".lora_" in name for name in self._shapes):
            raise PraxisError(
                f"the weights in {self._folder} have LoRA layers among them. Save the adapter with "
                "`save_pretrained`, or merge it with `merge_and_unload`, and export that."
            )
        if missing:
            raise PraxisError(
                f"{self._folder} lacks {len(missing)} of the policy's tensors, such as "
                f"{missing[0]}. {FETCH_AGAIN}"
            )
        for name, shape in shapes.items():
            if self._shapes[name] != shape:
                raise PraxisError(
                    f"{name} in {self._folder} has the shape {self._shapes[name]}, and config.json "
                    f"asks for {shape}. Use the config that was saved with these weights."
                )

    def tensor(self, name: str, shape: Shape, device: str | torch.device) -> Tensor:
        if name in self._vae:
            return self._vae[name].half().bfloat16().to(device)
        path, key = self._places[name]
        self.checksums.require(path)
        with safe_open(path, "pt") as shard:  # opened each time, so that its memory map is released
            tensor: Tensor = shard.get_tensor(key)
        return tensor.view(shape).to(device)

    def row(self, name: str, shape: Shape, index: int, device: str | torch.device) -> Tensor:
        path, key = self._places[name]
        self.checksums.require(path)
        dtype, _, start = self._layout(path)[key]
        size = math.prod(shape[1:]) * dtype.itemsize
        data = np.fromfile(path, np.uint8, size, offset=start + index * size)
        return to_torch(data.view(dtype)).view(shape[1:]).to(device)


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())  # from bytes, json detects a BOM and UTF-16
    except ValueError as error:
        raise PraxisError(f"{path} is not valid JSON ({error}). {FETCH_AGAIN}") from error
    if not isinstance(content, dict):
        raise PraxisError(f"{path} does not hold a JSON object. {FETCH_AGAIN}")
    return content


def tensor_name(key: str) -> str:
    """A stored tensor's name in the network."""
    return WRAPPERS.sub("", key).removeprefix("model.")


def has_weights(folder: Path, listed: Collection[str] = ()) -> bool:
    return any(name in listed or (folder / name).is_file() for name in (SINGLE_FILE, INDEX_FILE))


def refuse_distributed(folder: Path) -> None:
    if (folder / DISTRIBUTED_FOLDER).is_dir():
        raise PraxisError(
            f"{folder} is a distributed checkpoint, with no safetensors. Convert it with "
            f"`lerobot-convert-dcp --checkpoint_dir={folder}`, and export it again."
        )


def _shards(folder: Path) -> list[Path]:
    if (folder / SINGLE_FILE).is_file():
        return [folder / SINGLE_FILE]
    if (folder / INDEX_FILE).is_file():
        files = read_json(folder / INDEX_FILE).get("weight_map")
        if not isinstance(files, dict):
            raise PraxisError(f"{folder / INDEX_FILE} has no weight_map. {FETCH_AGAIN}")
        return [folder / name for name in sorted({str(name) for name in files.values()})]
    refuse_distributed(folder)
    raise PraxisError(f"{folder} has neither {SINGLE_FILE} nor {INDEX_FILE}. {FETCH_AGAIN}")


def read_header(path: Path) -> dict[str, Shape]:
    if not path.is_file():
        raise PraxisError(f"the shard {path} is missing. {FETCH_AGAIN}")
    try:
        with safe_open(path, "pt") as shard:  # verifies that the header covers the file exactly
            keys = shard.keys()
            return {key: tuple(shard.get_slice(key).get_shape()) for key in keys}
    except SafetensorError as error:
        with path.open("rb") as file:
            is_pointer = file.read(32).startswith(b"version https://git-lfs")
        if is_pointer:
            raise PraxisError(f"{path} is a Git LFS pointer. Run `git lfs pull` there.") from error
        raise PraxisError(f"{path} is truncated or damaged ({error}). {FETCH_AGAIN}") from error
