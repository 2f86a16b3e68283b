"""The reference is only an oracle if it is LeRobot as a user would run it."""

import numpy as np
import pytest
import torch
from lerobot.configs import PreTrainedConfig
from lerobot.policies.factory import make_pre_post_processors
from lerobot.policies.praxis.modeling_praxis import PraxisPolicy
from lerobot.policies.praxis.praxis_core import vae

from export_tools.checkpoint import Checkpoint
from export_tools.verify.episodes import open_episode
from export_tools.verify.reference import LeRobotPolicy
from praxis_ros.policy.playback import play


@pytest.fixture(scope="module")
def checkpoint(tiny_checkpoint):
    return Checkpoint.open(tiny_checkpoint)


@pytest.fixture(scope="module")
def ticks(checkpoint):
    episode = open_episode(checkpoint.settings)
    return [
        ({view: frame[::8, ::8].copy() for view, frame in frames.items()}, state)
        for frames, state in (episode[index] for index in range(46))
    ]


@pytest.fixture
def stock_policy(tiny_checkpoint, monkeypatch):
    for module in (vae.Encoder, vae.Decoder):
        monkeypatch.setattr(module.__init__, "__defaults__", (16, module.__init__.__defaults__[1]))
    config = PreTrainedConfig.from_pretrained(tiny_checkpoint)
    config.dtype = torch.float32
    return PraxisPolicy.from_pretrained(tiny_checkpoint, config=config)


def test_it_equals_lerobots_loader_and_control_loop(checkpoint, ticks, stock_policy):
    reference = LeRobotPolicy(checkpoint, "Wave")
    stock_policy._frozen.vae = reference.policy.vae  # the one intended difference
    before, after = make_pre_post_processors(stock_policy.config, str(checkpoint.folder))
    expected = []
    for frames, state in ticks:
        observation = {
            f"observation.images.{view}": torch.from_numpy(frame).permute(2, 0, 1) / 255
            for view, frame in frames.items()
        }
        observation |= {"observation.state": torch.from_numpy(state), "task": "Wave"}
        expected.append(after(stock_policy.select_action(before(observation)))[0].numpy())
    chunks = play(reference, ticks, 3)
    assert [len(chunk) for chunk in chunks] == [21, 24, 24]
    np.testing.assert_allclose(np.concatenate(chunks)[:46], expected, rtol=0, atol=1e-6)


def test_the_float32_vae_is_lerobots_without_its_rounding(checkpoint, stock_policy):
    frames = torch.rand(1, 3, 9, 32, 32, generator=torch.Generator().manual_seed(0)) * 255
    latents = LeRobotPolicy(checkpoint, "Wave").policy.vae.encode(frames)
    stock = stock_policy.vae.encode(frames)
    assert latents.dtype == torch.float32
    assert (latents - stock).norm() < 0.01 * latents.norm()
    assert torch.equal(
        LeRobotPolicy(checkpoint, "Wave", "bfloat16").policy.vae.encode(frames), stock
    )


def test_upcasting_block_by_block_is_exact(checkpoint, ticks):
    streamed = LeRobotPolicy(checkpoint, "Wave")
    plain = LeRobotPolicy(checkpoint, "Wave", streamed=False)
    np.testing.assert_array_equal(play(streamed, ticks, 2)[1], play(plain, ticks, 2)[1])
    block = streamed.policy.model.backbone.encoder.core.blocks[1]
    assert {parameter.dtype for parameter in block.parameters()} == {torch.bfloat16}


def test_a_chunks_seed_can_be_given(checkpoint, ticks):
    reference = LeRobotPolicy(checkpoint, "Wave")
    expected = play(reference, ticks, 2, seed=4)[1]
    assert not np.array_equal(play(reference, ticks, 1, seed=0)[0], expected[:21])
    for tick in ticks[1:22]:
        reference.observe(*tick)
    np.testing.assert_array_equal(reference.predict(seed=5), expected)
