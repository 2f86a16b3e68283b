"""Training: what it computes is what its checkpoint computes."""

import contextlib
import subprocess
import sys
from pathlib import Path
from queue import SimpleQueue

import numpy as np
import pytest
import torch
from lerobot.policies.praxis.modeling_praxis import PraxisPolicy
from lerobot.policies.praxis.praxis_core import vae

from export_tools.checkpoint import Checkpoint
from export_tools.demo.cache import CHECKPOINT
from export_tools.verify.reference import LeRobotPolicy
from praxis_ros.policy.decoding import decode_actions, normalize_state
from praxis_ros.rigs import get_rig
from praxis_ros.sim.scene import TASKS
from training.actor import Actor
from training.demonstrations import SETTINGS, demonstrate
from training.store import Store
from training.train import train
from training.vision import Vision

RIG = get_rig("droid")
STATE = np.array([0.5, 0.05, 0.3, 3.1, 0.02, -0.7, 0.1])


@pytest.fixture(scope="module")
def demonstration():
    whole = demonstrate(1)
    return type(whole)(*(part[:24] for part in whole))


@pytest.fixture(scope="module")
def trained(demonstration, tmp_path_factory):
    output, arriving = tmp_path_factory.mktemp("trained"), SimpleQueue()
    arriving.put(demonstration)
    train(arriving, output, seconds=1e-3, batch=2)
    return output


def test_lerobot_runs_the_checkpoint_as_training_ran_its_models(trained, demonstration):
    checkpoint = Checkpoint.open(trained / "checkpoint")
    assert checkpoint.settings == SETTINGS
    vision, actor = Vision("cpu"), Actor(checkpoint, "cpu")
    state = torch.load(trained / "state.pt")
    for name, tensor in (vision | actor).items():
        tensor.data.copy_(state[name])
    store = Store(demonstration, 24, "cpu")
    store.encode(vision, 24)
    normalized = torch.from_numpy(normalize_state(RIG, SETTINGS.normalization, STATE))[None]

    reference = LeRobotPolicy(checkpoint, TASKS[1])
    for now, canvas in enumerate(demonstration.canvases[:22]):
        reference.observe(dict(zip(SETTINGS.views, np.hsplit(canvas, 2), strict=True)), STATE)
        if now in (0, 21):
            depth = torch.tensor([now // 21])
            with torch.no_grad():
                latents = store.window(torch.tensor([now]), depth)
                rows, _ = actor.act(latents, depth, torch.tensor([1]), normalized)
            ours = decode_actions(
                RIG, SETTINGS.normalization, rows[0].numpy(), STATE, cold=now == 0
            )
            theirs = reference.predict()
            assert np.abs(ours[:, :3] - STATE[:3]).max() > 0.02
            np.testing.assert_allclose(theirs[:, :3], ours[:, :3], atol=0.002)


def test_lerobot_agrees_with_itself_on_the_shipped_checkpoint_in_its_16_bit_types(demonstration):
    checkpoint, chunks = Checkpoint.open(CHECKPOINT), []
    frames = dict(zip(SETTINGS.views, np.hsplit(demonstration.canvases[0], 2), strict=True))
    for precision in ("float32", "bfloat16"):
        reference = LeRobotPolicy(checkpoint, TASKS[1], precision)
        reference.observe(frames, STATE)
        chunks.append(reference.predict()[:, :3])
    assert np.abs(chunks[0] - chunks[1]).max() < 0.01


def test_the_command_starts_from_a_clone_and_refuses_an_existing_folder(tmp_path):
    command = [sys.executable, "-m", "training", tmp_path]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 2 and "exists already" in done.stderr


def test_lerobots_own_loader_takes_the_checkpoint(trained, monkeypatch):
    for module in (vae.Encoder, vae.Decoder):  # it builds the published width, whatever the file's
        monkeypatch.setattr(module.__init__, "__defaults__", (16, module.__init__.__defaults__[1]))
    with contextlib.chdir(trained / "checkpoint"):
        policy = PraxisPolicy.from_pretrained(".")
    stored = Checkpoint.open(trained / "checkpoint").tensor("action_expert.head.weight")
    assert torch.equal(policy.model.action_expert.head.weight, stored)
