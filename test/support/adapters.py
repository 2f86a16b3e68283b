"""A LoRA adapter in the files and names that PEFT gives one of LeRobot's Praxis-1 policy."""

import json

import torch
from safetensors.torch import save_file

MODULE = "action_expert.blocks.0.to_q"
ADAPTED, RANK = f"{MODULE}.weight", 4
PREFIX = "base_model.model.model."


def write_adapter(folder, base, extra=(), **fields):
    """Returns the product of its factors. `extra` holds more tensors, by the network's names."""
    random = torch.Generator().manual_seed(0)
    a, b = (torch.randn(shape, generator=random) / 30 for shape in ((RANK, 128), (128, RANK)))
    tensors = {f"{MODULE}.lora_A.weight": a, f"{MODULE}.lora_B.weight": b} | dict(extra)
    counter = {"base_model.model.train_counter.steps": torch.tensor(7)}
    named = {PREFIX + name: tensor for name, tensor in tensors.items()}
    save_file(named | counter, folder / "adapter_model.safetensors")
    about = {"peft_type": "LORA", "r": RANK, "lora_alpha": 8, "use_dora": False}
    about["base_model_name_or_path"] = str(base)
    (folder / "adapter_config.json").write_text(json.dumps(about | fields))
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"use_peft": True}))
    return b @ a
