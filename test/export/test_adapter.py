import shutil

import numpy as np
import pytest
import torch
from lerobot.policies.praxis.modeling_praxis import PraxisPolicy
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from support.adapters import ADAPTED, MODULE, write_adapter

from export_tools.backends.eager import eager_player
from export_tools.checkpoint import Checkpoint
from export_tools.verify.episodes import open_episode
from export_tools.verify.reference import LeRobotPolicy
from praxis_ros.errors import PraxisError
from praxis_ros.policy.playback import play

HEAD = "action_expert.head.bias"


@pytest.fixture
def beside(tiny_checkpoint, tmp_path):
    return shutil.copytree(tiny_checkpoint, tmp_path / "tuned")


@pytest.fixture
def alone(beside):
    (beside / "model.safetensors").unlink()
    return beside


@pytest.mark.parametrize(
    ("fields", "scale"),
    [({}, 2), ({"use_rslora": True}, 4), ({"alpha_pattern": {"o_q": 1, r"0\.to_q": 12}}, 3)],
)
def test_an_adapter_is_merged_into_the_base_that_it_names(alone, tiny_checkpoint, fields, scale):
    update = write_adapter(alone, tiny_checkpoint, **fields)
    tuned, base = Checkpoint.open(alone), Checkpoint.open(tiny_checkpoint)
    torch.testing.assert_close(tuned.tensor(ADAPTED), base.tensor(ADAPTED) + scale * update)
    assert all(torch.equal(tuned.tensor(n), base.tensor(n)) for n in base.names if n != ADAPTED)


@pytest.mark.parametrize("wrap", [lambda policy: policy, torch.compile], ids=["plain", "compiled"])
def test_what_peft_saves_gives_the_weights_of_its_own_merge(alone, tiny_checkpoint, wrap):
    base = Checkpoint.open(tiny_checkpoint)
    base.config.dtype = torch.float32
    policy = PraxisPolicy.from_pretrained(base.folder, config=base.config, load_frozen_parts=False)
    lora = LoraConfig(
        target_modules=policy.PEFT_TARGETS["expert"],
        modules_to_save=[*policy.PEFT_SAVED_MODULES, *policy.PEFT_HEAD_MODULES],
        rank_pattern={"to_q": 2},
        alpha_pattern={"blocks.1.mlp_in": 40},
        use_rslora=True,
        bias="all",
    )
    tuned, random = get_peft_model(wrap(policy), lora), torch.Generator().manual_seed(0)
    for parameter in filter(lambda each: each.requires_grad, tuned.parameters()):
        parameter.data += torch.randn(parameter.shape, generator=random) / 30
    lora.base_model_name_or_path = str(tiny_checkpoint)
    tuned.save_pretrained(alone)
    tuned.merge_and_unload()
    ours = Checkpoint.open(alone)
    assert not torch.equal(ours.tensor(HEAD), base.tensor(HEAD).float())
    for name, theirs in policy.model.state_dict().items():
        torch.testing.assert_close(ours.tensor(name).float(), theirs.float(), msg=name)


@pytest.mark.parametrize("base", [".", "/before/the/move/tuned"])
def test_one_beside_its_base_changes_the_actions_as_in_lerobot(beside, tiny_checkpoint, base):
    write_adapter(beside, base)
    tuned, untuned = Checkpoint.open(beside), Checkpoint.open(tiny_checkpoint)
    players = [eager_player(tuned, "Wave"), *(LeRobotPolicy(x, "Wave") for x in (tuned, untuned))]
    ours, theirs, before = (play(each, open_episode(tuned.settings), 1)[0] for each in players)
    assert np.abs(ours - theirs).max() < 1e-5 < np.abs(ours - before).max()


def test_it_may_bring_the_heads_that_its_base_lacks(alone, tiny_checkpoint, tmp_path):
    tensors = load_file(tiny_checkpoint / "model.safetensors")
    head = tensors.pop(f"model.{HEAD}") + 1
    (tmp_path / "base").mkdir()
    save_file(tensors, tmp_path / "base/model.safetensors")
    write_adapter(alone, tmp_path / "base", {HEAD: head})
    assert torch.equal(Checkpoint.open(alone).tensor(HEAD), head)


def test_saved_work_is_not_resumed_with_another_adapter(beside):
    write_adapter(beside, ".")
    before = Checkpoint.open(beside).fingerprint
    write_adapter(beside, ".", lora_alpha=16)
    assert Checkpoint.open(beside).fingerprint != before


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"use_dora": True}, "use_dora=True"),
        ({"peft_type": "IA3"}, "peft_type=IA3"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights=pissa"),
        ({"lora_alpha": None}, "no valid lora_alpha"),
        ({"base_model_name_or_path": "/gone"}, "trained on /gone, which is not on this machine"),
        ({"lora_bias": True}, "lora_bias=True"),
        ({"extra": {"a.lora_embedding_A": torch.ones(4, 16)}}, "embedding_A .*merge_and_unload"),
        ({"extra": {f"{MODULE}.lora_B.weight": torch.ones(64, 4)}}, "fits no linear layer"),
    ],
)
def test_what_cannot_be_merged_is_refused(beside, fields, cause):
    write_adapter(beside, ".", **fields)
    with pytest.raises(PraxisError, match=cause):
        Checkpoint.open(beside)


def test_an_adapter_that_may_be_in_the_weights_already_is_refused(beside, tiny_checkpoint):
    write_adapter(beside, ".")
    shutil.copy(tiny_checkpoint / "config.json", beside)
    with pytest.raises(PraxisError, match='set "use_peft": true'):
        Checkpoint.open(beside)


def test_a_distributed_adapter_gets_the_command_that_converts_it(alone, tiny_checkpoint):
    write_adapter(alone, tiny_checkpoint)
    (alone / "adapter_model.safetensors").unlink()
    (alone / "pytorch_model_fsdp_0").mkdir()
    with pytest.raises(PraxisError, match="lerobot-convert-dcp"):
        Checkpoint.open(alone)


def test_so_does_a_distributed_base(alone, tmp_path):
    (tmp_path / "base/pytorch_model_fsdp_0").mkdir(parents=True)
    write_adapter(alone, tmp_path / "base")
    with pytest.raises(PraxisError, match=f"convert-dcp --checkpoint_dir={tmp_path}/base"):
        Checkpoint.open(alone)
