"""A LoRA adapter as PEFT saves it, merged into its base checkpoint's tensors as they are read."""

import math
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Self

from safetensors.torch import load_file
from torch import Tensor

from export_tools.checkpoint.stored import (
    WRAPPERS,
    Shape,
    has_weights,
    read_header,
    read_json,
    refuse_distributed,
    tensor_name,
)
from praxis_ros.errors import PraxisError

CONFIG_FILE, WEIGHTS_FILE = "adapter_config.json", "adapter_model.safetensors"
PREFIX = "base_model.model."  # PEFT puts it before the policy's own names
FACTORS = (".lora_A.weight", ".lora_B.weight")
# Not weights: LeRobot's step counter, and what `bias="all"` saves again of a layer trained whole.
UNUSED = re.compile(r"^train_counter\.|\.(original_module|modules_to_save)\.bias$")
# Options that make a layer anything other than `weight + scale * B @ A`, such as `use_dora`.
VARIANT_OPTIONS = re.compile(
    r"use_(?!rslora)\w+|\w+_config|alora_\w+|layer_replication|target_parameters|trainable_\w+"
    r"|lora_bias"
)
# The others, such as PiSSA, change the base weights too.
PLAIN_INITIALIZATIONS = (True, False, "gaussian", "orthogonal")
MERGE_ELSEWHERE = "Merge it with PEFT's `merge_and_unload`, and export the result."


class AdapterConfig:
    def __init__(self, folder: Path, beside_weights: bool) -> None:
        self.folder, self._fields = folder, read_json(folder / CONFIG_FILE)
        self._beside_weights = beside_weights
        fields = self._fields
        variants = [name for name in fields if VARIANT_OPTIONS.fullmatch(name) and fields[name]]
        if fields.get("peft_type") != "LORA":
            variants.append("peft_type")
        if fields.get("init_lora_weights", True) not in PLAIN_INITIALIZATIONS:
            variants.append("init_lora_weights")
        if variants:
            raise PraxisError(
                f"the adapter in {folder} has {variants[0]}={fields.get(variants[0])}, and only "
                f"plain LoRA can be merged here. {MERGE_ELSEWHERE}"
            )

    @classmethod
    def find(cls, folder: Path, use_peft: bool, listed: Collection[str] = ()) -> Self | None:
        """`use_peft` is the policy's field, without which LeRobot ignores an adapter.

        `listed` names files of the folder that may not have been downloaded yet.
        """
        if not any((folder / name).is_file() for name in (CONFIG_FILE, WEIGHTS_FILE)):
            return None
        if not (folder / CONFIG_FILE).is_file():
            raise PraxisError(f"{folder} holds an adapter without its {CONFIG_FILE}. Restore it.")
        beside_weights = has_weights(folder, listed)
        if not use_peft and beside_weights:
            raise PraxisError(
                f"{folder} holds whole weights and an adapter that config.json does not use. To "
                'merge the adapter, set "use_peft": true. If the weights include it already, '
                f"remove {CONFIG_FILE} and {WEIGHTS_FILE}."
            )
        return cls(folder, beside_weights)

    def base(self) -> str:
        """The folder or Hub repository of the weights that the adapter was trained on."""
        named = str(self._fields.get("base_model_name_or_path") or "")
        path = Path(named).expanduser()
        moved_here = [self.folder] if path.name == self.folder.name else []
        for folder in (self.folder / path, path, *moved_here) if named else ():
            if has_weights(folder) or (folder == self.folder and self._beside_weights):
                return str(folder.resolve())
            if folder != self.folder:
                refuse_distributed(folder)
        if len(path.parts) != 2 or path.is_absolute():
            raise PraxisError(
                f"the adapter in {self.folder} was trained on {named or 'an unnamed checkpoint'}, "
                f"which is not on this machine. In {CONFIG_FILE}, set base_model_name_or_path to "
                'that checkpoint\'s folder or repository, or to "." if its weights are beside it.'
            )
        revision = self._fields.get("revision")
        return f"{named}@{revision}" if revision else named

    def scale(self, module: str, rank: int) -> float:
        """`module` is named as in LeRobot's policy."""
        try:
            patterns = (self._fields.get("alpha_pattern") or {}).items()
            own = (alpha for key, alpha in patterns if re.fullmatch(rf"(.*\.)?({key})", module))
            alpha = float(next(own, self._fields["lora_alpha"]))
        except (AttributeError, KeyError, TypeError, ValueError, re.error) as error:
            raise PraxisError(
                f"{self.folder / CONFIG_FILE} has no valid lora_alpha for {module}. Restore it."
            ) from error
        return alpha / (math.sqrt(rank) if self._fields.get("use_rslora") else rank)


class Adapter:
    """Its factors, and the tensors that were trained whole, such as a new rig's action head."""

    def __init__(self, config: AdapterConfig, shapes: Mapping[str, Shape]) -> None:
        """`shapes` are the policy's. A tensor of the adapter that fits none of them is refused."""
        self.file = config.folder / WEIGHTS_FILE
        if not self.file.is_file():
            refuse_distributed(config.folder)
        read_header(self.file)  # explains a missing or damaged file
        saved = load_file(self.file)
        tensors = {WRAPPERS.sub("", key).removeprefix(PREFIX): x for key, x in saved.items()}
        self._factors: dict[str, tuple[Tensor, Tensor, float]] = {}
        for module in [key.removesuffix(FACTORS[0]) for key in tensors if key.endswith(FACTORS[0])]:
            name = f"{tensor_name(module)}.weight"
            a, b = (tensors.get(module + suffix) for suffix in FACTORS)
            if a is None or b is None or b.shape[1:] != a.shape[:1]:
                continue
            if (len(b), *a.shape[1:]) == shapes.get(name):
                self._factors[name] = (a, b, config.scale(module, len(a)))
                del tensors[module + FACTORS[0]], tensors[module + FACTORS[1]]
        self.whole = {
            tensor_name(key.replace(".base_layer.", ".")): tensor
            for key, tensor in tensors.items()
            if not UNUSED.search(key)
        }
        for name, tensor in self.whole.items():
            if tuple(tensor.shape) != shapes.get(name) or ".ffn.routed." in name:
                raise PraxisError(
                    f"the adapter {self.file} has the tensor {name} of shape "
                    f"{tuple(tensor.shape)}, which fits no linear layer of this policy. Check that "
                    f"config.json is the one that was saved with it. {MERGE_ELSEWHERE}"
                )
        if not self._factors and not self.whole:
            raise PraxisError(f"the adapter {self.file} holds no weights. Save it again.")

    def merged(self, name: str, base: Tensor) -> Tensor:
        """In float32, since bfloat16 would round a small update away."""
        if name not in self._factors:
            return base
        a, b, scale = self._factors[name]
        return base.float() + (scale * b.float() @ a.float()).to(base.device)
