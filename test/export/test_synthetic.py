import math

import numpy as np
import pytest
import torch
from support.episode import TASK, droid_episode, play

from export_tools.checkpoint import Checkpoint
from export_tools.synthetic import random
from export_tools.synthetic.writer import synthesize
from export_tools.verify.reference import LeRobotPolicy
from export_tools.verify.routing import count_routing, spread
from praxis_ros.cli import main


def test_values_are_normal_and_independent():
    first, second = (random.normal(key, (1000, 501)).flatten() for key in "ab")
    assert abs(first.mean()) < 0.01
    assert first.std() == pytest.approx(1, abs=0.01)
    assert (first**4).mean() == pytest.approx(3, abs=0.05)
    for other in (second, first.roll(1), first.roll(2), first.roll(501)):
        assert abs((first * other).mean()) < 0.01


def test_values_do_not_depend_on_a_devices_step(monkeypatch):
    expected = random.normal("a", (7, 143))
    monkeypatch.setitem(random.STEP, "cpu", 16)
    assert torch.equal(random.normal("a", (7, 143)), expected)


def test_no_tensor_is_left_at_its_initial_value(tiny_checkpoint):
    checkpoint = Checkpoint.open(tiny_checkpoint)
    for name in checkpoint.names:
        if checkpoint.shape(name):
            assert checkpoint.tensor(name).float().std() > 0, name


def test_generated_weights_equal_stored_ones_and_follow_the_seed(tiny_checkpoint, tmp_path):
    stored = Checkpoint.open(tiny_checkpoint)
    same, other = (
        Checkpoint.open(synthesize(tmp_path / str(seed), "droid", "tiny", seed, stored=False))
        for seed in (0, 1)
    )
    for name in stored.names:
        assert torch.equal(same.tensor(name), stored.tensor(name)), name
        assert name.endswith(".s") or not torch.equal(other.tensor(name), stored.tensor(name))


@pytest.mark.parametrize(("rig", "tile_height"), [("droid", 224), ("yam", 256), ("so101", 288)])
def test_full_size_has_the_published_shapes_and_stores_no_weights(tmp_path, rig, tile_height):
    assert main(["synth", str(tmp_path), "--size", "full", "--rig", rig]) == 0
    checkpoint = Checkpoint.open(tmp_path)
    policy = [name for name in checkpoint.names if not name.startswith("vae.")]
    assert 2 * sum(math.prod(checkpoint.shape(name)) for name in policy) / 1e9 == pytest.approx(
        54.4, abs=0.05
    )
    assert (checkpoint.settings.tile_height, checkpoint.settings.tile_width) == (tile_height, 416)
    assert checkpoint.origin.synthetic
    assert sum(path.stat().st_size for path in tmp_path.rglob("*")) < 100e6


def test_a_folder_with_files_is_left_alone(tmp_path, capsys):
    (tmp_path / "notes.txt").write_text("mine")
    assert main(["synth", str(tmp_path)]) == 2
    assert "already exists" in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


def test_twenty_layers_keep_the_experts_busy_and_the_actions_unclipped(tmp_path, data_dir):
    shapes = {"dim": 256, "head_dim": 64, "experts": 32, "encoder_depth": 14, "decoder_depth": 6}
    checkpoint = Checkpoint.open(synthesize(tmp_path, stored=False, top_k=8, **shapes))
    reference = LeRobotPolicy(checkpoint, TASK, streamed=False)
    episode = droid_episode(data_dir, (72, 128))
    with count_routing(reference.policy.model) as counts:
        actions = play(reference, episode, 2)[1]
    routing = spread(counts)
    assert routing["fewest_experts_used"] == 32
    assert routing["heaviest_load"] < 2.2
    assert np.abs(actions[:, :3] - episode[21].state[:3]).max() < 0.14  # clipping starts at 0.149
    assert 0 < actions[:, 6].min() < actions[:, 6].max() < 1


def test_spread_shows_a_collapsed_router():
    assert spread([torch.tensor([2, 2, 2, 2]), torch.tensor([8, 0, 0, 0])]) == {
        "experts": 4,
        "fewest_experts_used": 1,
        "lightest_load": 0,
        "heaviest_load": 4,
        "load_deviation": 1,
    }
