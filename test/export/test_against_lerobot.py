"""Exported CPU bundles against float32 LeRobot, from raw frames to absolute targets."""

import json
import shutil

import numpy as np
import pytest
from safetensors.torch import load_file, save_file
from support import built
from support.episode import TASK, Observation, droid_episode, play

from export_tools.backends.eager import eager_player
from export_tools.checkpoint import Checkpoint
from export_tools.export import export_bundle
from export_tools.verify.episodes import ResizedTicks, open_episode
from export_tools.verify.reference import LeRobotPolicy
from praxis_ros import Policy
from praxis_ros.rigs import get_rig

TOLERANCE = 1e-4  # metres, radians and gripper closure
VISIBLE = 10 * TOLERANCE


def difference(chunks, others, rig="droid"):
    assert [len(chunk) for chunk in chunks] == [len(chunk) for chunk in others]
    return np.abs(get_rig(rig).difference(np.concatenate(chunks), np.concatenate(others))).max()


@pytest.fixture(scope="module")
def policy(tiny_bundle):
    return Policy.load(tiny_bundle)


@pytest.fixture(scope="module")
def reference(tiny_checkpoint):
    return LeRobotPolicy(Checkpoint.open(tiny_checkpoint), TASK)


@pytest.fixture(scope="module")
def episode(data_dir):
    """At the videos' own size, from where the arm moves."""
    whole = droid_episode(data_dir, (192, 320))
    return [whole[index] for index in range(60, 300)]


@pytest.fixture(scope="module")
def baseline(policy, episode):
    return play(policy, episode, 2)


def test_three_chunks_of_the_real_episode_at_720p(policy, reference, data_dir):
    chunks = play(policy, droid_episode(data_dir), 3)
    assert [chunk.shape for chunk in chunks] == [(21, 7), (24, 7), (24, 7)]
    assert difference(chunks, play(reference, droid_episode(data_dir), 3)) < TOLERANCE


def other_frame(view):
    return lambda tick, other: Observation(tick.frames | {view: other.frames[view]}, tick.state)


def other_pose(tick, other):
    """Closing the gripper moves no absolute target by itself: only the network can."""
    return Observation(tick.frames, np.append(tick.state[:6], np.float32(1) - tick.state[6]))


@pytest.mark.parametrize(
    ("index", "change", "chunk"),
    [
        pytest.param(0, other_frame("exterior"), 0, id="exterior frame"),
        pytest.param(0, other_frame("wrist"), 0, id="wrist frame"),
        pytest.param(10, other_frame("wrist"), 1, id="history"),
        pytest.param(21, other_pose, 1, id="pose"),
    ],
)
def test_actions_follow_each_input(policy, reference, episode, baseline, index, change, chunk):
    ticks = list(episode)
    ticks[index] = change(ticks[index], ticks[-1])
    actions = play(policy, ticks, chunk + 1)
    assert difference(actions[chunk:], baseline[chunk : chunk + 1]) > VISIBLE
    assert difference(actions, play(reference, ticks, chunk + 1)) < TOLERANCE


def test_actions_follow_the_task(tiny_bundle, tiny_checkpoint, episode, baseline):
    task = built.TASKS[1]
    actions = play(Policy.load(tiny_bundle, task), episode, 2)
    assert difference(actions, baseline) > VISIBLE
    expected = play(LeRobotPolicy(Checkpoint.open(tiny_checkpoint), task), episode, 2)
    assert difference(actions, expected) < TOLERANCE


def test_actions_follow_one_experts_weights(tiny_checkpoint, tmp_path, episode, baseline):
    folder = shutil.copytree(tiny_checkpoint, tmp_path / "checkpoint")
    tensors = load_file(tiny_checkpoint / "model.safetensors")
    name = "model.backbone.encoder.core.blocks.1.ffn.routed.down_weight"
    tensors[name] = tensors[name].clone()
    tensors[name][3] *= -1
    save_file(tensors, folder / "model.safetensors")
    bundle = export_bundle(folder, tmp_path / "bundle", [TASK], "cpu", checked=False)
    actions = play(Policy.load(bundle.path), episode, 2)
    assert difference(actions, baseline) > VISIBLE
    expected = play(LeRobotPolicy(Checkpoint.open(folder), TASK), episode, 2)
    assert difference(actions, expected) < TOLERANCE


def test_a_chunk_that_is_cut_short_is_always_a_cold_start(tiny_checkpoint, tmp_path):
    folder = shutil.copytree(tiny_checkpoint, tmp_path / "checkpoint")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"n_action_steps": 12}))
    checkpoint = Checkpoint.open(folder)
    episode = open_episode(checkpoint.settings)
    expected = play(LeRobotPolicy(checkpoint, TASK), episode, 3)  # the third has 24 ticks behind it
    assert [len(chunk) for chunk in expected] == [12] * 3
    assert difference(play(eager_player(checkpoint, TASK), episode, 3), expected) < TOLERANCE


@pytest.mark.parametrize("rig", ["yam", "so101"])
@pytest.mark.slow
def test_the_other_rigs_on_real_frames(rig, data_dir):
    """Compiling takes minutes a rig, so the schedules run in PyTorch unless a bundle is ready."""
    checkpoint = Checkpoint.open(built.checkpoint(rig))
    ready = built.ready_bundle(rig)
    ours = Policy.load(ready) if ready else eager_player(checkpoint, TASK)
    recorded = open_episode(checkpoint.settings, data_dir / "droid" / "dreamzero")
    episode = ResizedTicks(recorded.ticks, built.OVERRIDES[rig]["camera"], "")
    chunks = checkpoint.settings.max_context_chunks + 2
    expected = play(LeRobotPolicy(checkpoint, TASK), episode, chunks, seed=11)
    assert difference(play(ours, episode, chunks, seed=11), expected, rig) < TOLERANCE
