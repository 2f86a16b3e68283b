import json
import shutil

import huggingface_hub
import pytest
import torch
from safetensors.torch import load_file, save_file
from support import built

from export_tools.checkpoint import Checkpoint
from export_tools.checkpoint.fields import setup_warnings
from export_tools.synthetic.writer import synthesize
from praxis_ros.errors import PraxisError

EXPERTS = "backbone.encoder.core.blocks.1.ffn.routed.down_weight"


@pytest.fixture
def folder(tiny_checkpoint, tmp_path):
    return shutil.copytree(tiny_checkpoint, tmp_path / "moved here")


def edit_config(folder, change):
    config = json.loads((folder / "config.json").read_text())
    change(config)
    (folder / "config.json").write_text(json.dumps(config))


def edit_weights(folder, change):
    path = folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    change(tensors)
    save_file(tensors, path)


def shard(folder, prefix="model."):
    """Split the weights with the function that LeRobot saves with."""
    stored = load_file(folder / "model.safetensors")
    tensors = {prefix + k[6:]: v.clone() for k, v in stored.items() if k.startswith("model.")}
    (folder / "model.safetensors").unlink()
    huggingface_hub.save_torch_state_dict(tensors, folder, max_shard_size="1MB")
    shards = sorted(folder.glob("model-*.safetensors"))
    assert len(shards) > 2
    return shards


def cut(path):
    path.write_bytes(path.read_bytes()[:-100])


def assert_same(checkpoint, original):
    expected = Checkpoint.open(original)
    assert (checkpoint.names, checkpoint.settings) == (expected.names, expected.settings)
    for name in expected.names:
        assert torch.equal(checkpoint.tensor(name), expected.tensor(name)), name


def test_tensors_are_the_stored_ones(tiny_checkpoint):
    checkpoint = Checkpoint.open(tiny_checkpoint)
    stored = load_file(tiny_checkpoint / "model.safetensors")
    assert torch.equal(checkpoint.tensor(EXPERTS), stored[f"model.{EXPERTS}"])
    assert torch.equal(checkpoint.expert(EXPERTS, 5), stored[f"model.{EXPERTS}"][5])
    assert checkpoint.shape(EXPERTS) == (8, 32, 64)


def test_vae_is_rounded_through_float16_as_in_lerobot(folder):
    tensors = torch.load(folder / "vae.pth", weights_only=True)
    tensors["conv1.bias"][0] = 1 + 2**-8 + 2**-13  # bfloat16 alone would round this up
    torch.save(tensors, folder / "vae.pth")
    assert Checkpoint.open(folder).tensor("vae.conv1.bias")[0] == 1


def test_given_frozen_models_replace_those_of_the_same_name_in_the_checkpoint(folder, tmp_path):
    tensors = torch.load(folder / "vae.pth", weights_only=True)
    tensors["conv1.bias"][0] = 7
    torch.save(tensors, vae := tmp_path / "vae.pth")
    encoder = shutil.copytree(folder / "text_encoder", tmp_path / "text_encoder")
    checkpoint = Checkpoint.open(folder, vae=str(vae), text_encoder=str(encoder))
    assert checkpoint.tensor("vae.conv1.bias")[0] == 7
    assert checkpoint.text_encoder_folder == encoder


def test_settings_are_the_checkpoints_own(folder):
    changes = {"num_steps": 5, "t_shift": 8.0, "cfg_scale": 3.0, "seed": 7}
    edit_config(folder, lambda config: config.update(changes, max_context_chunks=3, device="cuda"))
    settings = Checkpoint.open(folder).settings
    sampler = settings.sampler
    assert (sampler.steps, sampler.time_shift, sampler.action_guidance) == (5, 8.0, 3.0)
    assert (settings.played_rows, settings.seed, settings.max_context_chunks) == (24, 7, 3)
    assert (settings.rig, settings.views) == ("droid", ("exterior", "wrist"))


def test_a_moved_checkpoint_uses_its_own_text_encoder(folder):
    checkpoint = Checkpoint.open(folder)
    assert checkpoint.origin.text_encoder == str(folder / "text_encoder")
    task, padded, blank = checkpoint.encode_text(["Wave", " Wave\n", checkpoint.blank_caption])
    assert (task.shape, blank.shape) == ((4, 64), (1, 64))
    assert torch.equal(task, padded)


@pytest.mark.parametrize("prefix", ["model.", "", "_orig_mod.model.", "model._orig_mod."])
def test_shards_give_the_same_tensors(folder, tiny_checkpoint, prefix):
    shard(folder, prefix)
    assert_same(Checkpoint.open(folder), tiny_checkpoint)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows_reads_the_same(folder, tiny_checkpoint, encoding):
    path = folder / "config.json"
    path.write_text(path.read_text(), encoding=encoding, newline="\r\n")
    assert_same(Checkpoint.open(folder), tiny_checkpoint)


def model_config(change):
    return lambda folder: edit_config(folder, lambda config: change(config["model_config"]))


def test_fields_that_only_pick_kernels_refuse_nothing(folder, tiny_checkpoint):
    def change(config):
        config["attention_backend"], model = "newer", config["model_config"]
        model["backbone"]["attention"]["backend"] = model["video"]["vae_encode_impl"] = "newer"
        model["action_expert"].update(attention="newer", flex_kernel_options={"newer": 1})

    edit_config(folder, change)
    assert_same(Checkpoint.open(folder), tiny_checkpoint)


def test_what_the_robots_settings_must_match_is_reported(tmp_path):
    assert not setup_warnings(Checkpoint.open(synthesize(tmp_path / "usual", "so101")).config)
    own = {"grip_open": 60.0, "camera_keys": ["observation.images.wrist"]}
    grip, view = setup_warnings(
        Checkpoint.open(synthesize(tmp_path / "own", "so101", **own)).config
    )
    assert "60 % as open" in grip
    assert "view exterior" in view and "observation.images.wrist" in view


@pytest.mark.parametrize(
    ("rig", "video", "field"),
    [
        ("yam", {"antialias": False}, "antialias = false"),
        ("so101", {"antialias": False}, "antialias = false"),
        ("so101", {"tile_height": 224, "height": 224}, "tile_width = .224, 416"),
    ],
)
def test_a_canvas_that_the_rig_cannot_have_is_refused(tmp_path, rig, video, field):
    shutil.copy(built.checkpoint(rig) / "config.json", tmp_path)
    model_config(lambda config: config["video"].update(video))(tmp_path)
    with pytest.raises(PraxisError, match=field):
        Checkpoint.open(tmp_path)


def add_step(folder, step):
    path = folder / "policy_postprocessor.json"
    path.write_text(json.dumps({"steps": [*json.loads(path.read_text())["steps"], step]}))


def as_distributed(folder):
    (folder / "model.safetensors").unlink()
    (folder / "pytorch_model_fsdp_0").mkdir()


FAULTS = {
    "lerobot-convert-dcp --checkpoint_dir=": as_distributed,
    "LoRA layers among": lambda f: edit_weights(f, lambda t: t.update({"a.lora_A": torch.ones(1)})),
    "norm_eps = 0.001": model_config(lambda c: c["backbone"].update(norm_eps=1e-3)),
    "hidden_layer = -1": model_config(lambda c: c["text_encoder"].update(hidden_layer=-1)),
    "dense_blocks = .1": model_config(lambda c: c["backbone"]["encoder"].update(dense_blocks=[1])),
    'ACTION = "MEAN_STD"': lambda f: edit_config(
        f, lambda c: c["normalization_mapping"].update(ACTION="MEAN_STD")
    ),
    "the step absolute_actions": lambda f: add_step(f, {"registry_name": "absolute_actions"}),
    "does not exist": shutil.rmtree,
    "has no config.json": lambda f: (f / "config.json").unlink(),
    "is not valid JSON": lambda f: cut(f / "config.json"),
    "base checkpoint": model_config(lambda c: c.update(embodiment="base")),
    "format_version 3": model_config(lambda c: c.update(format_version=3)),
    "'dim' is missing": model_config(lambda c: c["backbone"].pop("dim")),
    "num_steps must be": lambda f: edit_config(f, lambda c: c.update(num_steps=0)),
    "novelty": lambda f: edit_config(f, lambda c: c.update(novelty=1)),
    "neither model.safetensors": lambda f: (f / "model.safetensors").unlink(),
    r"model-00002.* is missing": lambda f: shard(f)[1].unlink(),
    r"model-00002.* is truncated": lambda f: cut(shard(f)[1]),
    "git lfs pull": lambda f: shard(f)[0].write_text("version https://git-lfs.github.com/spec/v1"),
    f"lacks 1 .*{EXPERTS}": lambda f: edit_weights(f, lambda t: t.pop(f"model.{EXPERTS}")),
    "has the shape": model_config(lambda c: c["backbone"]["moe"].update(expert_hidden=48)),
    "not a whole Wan2.2 VAE": lambda f: cut(f / "vae.pth"),
    "more than tensors": lambda f: torch.save(
        {"encoder.conv1.weight": shutil.Error()}, f / "vae.pth"
    ),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_faulty_checkpoint_is_refused_in_one_line(folder, message):
    FAULTS[message](folder)
    with pytest.raises(PraxisError, match=message) as raised:
        Checkpoint.open(folder)
    assert "\n" not in str(raised.value)
