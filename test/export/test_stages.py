"""The check of each stage: on the tiny bundle, and on chaotic weights in a GPU's formats."""

import shutil
from dataclasses import replace
from types import SimpleNamespace

import msgspec
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from support import chaos
from support.small import TASK, small_checkpoint

from export_tools.backends.eager import eager_player
from export_tools.checkpoint import Checkpoint
from export_tools.common.arrays import to_numpy
from export_tools.model.schedules import trace
from export_tools.synthetic.writer import synthesize
from export_tools.targets.target import Target
from export_tools.verify.episodes import open_episode
from export_tools.verify.expectation import LeRobot, expectation
from export_tools.verify.stages import stage_checks
from praxis_ros import Policy
from praxis_ros.bundle.folder import Bundle
from praxis_ros.bundle.manifest_file import read_manifest, write_manifest
from praxis_ros.checks import self_test, stages
from praxis_ros.cli import main
from praxis_ros.errors import PraxisError
from praxis_ros.policy.bundle_player import BundlePlayer
from praxis_ros.policy.canvas import Canvas
from praxis_ros.policy.playback import play

FAULTS = chaos.faults(encoder=1, decoder=1)
DENSE = Target.of(None).with_dense("fp8")


@pytest.fixture
def copy(tiny_bundle, tmp_path):
    return shutil.copytree(tiny_bundle, tmp_path / "bundle")


@pytest.mark.parametrize("fault", FAULTS)
def test_verify_names_the_stage_of_a_fault_with_valid_digests(copy, fault, capsys):
    group, change, stage = FAULTS[fault]
    with chaos.planted(copy, group, change):
        assert main(["verify", str(copy)]) == 2
    assert f"effect: {stage} by" in capsys.readouterr().err


def test_other_statistics_are_refused_at_a_first_load_in_fewer_bits(copy):
    manifest, change = read_manifest(copy)[0], msgspec.structs.replace
    statistics = change(manifest.policy.normalization, proprio_mean=(0.0,) * 10)
    policy = change(manifest.policy, normalization=statistics)
    write_manifest(copy, change(manifest, policy=policy, precision="float32+fp8"))
    with pytest.raises(PraxisError, match="the normalisation of states and actions by"):
        Policy.load(copy)


def test_the_stages_leave_the_weights_as_they_were(tiny_bundle):
    player = BundlePlayer(Bundle.open(tiny_bundle))
    before = self_test.run_self_test(player)
    assert len(stages.verify_stages(player)) > 20
    np.testing.assert_array_equal(self_test.run_self_test(player), before)


class Eager:
    """A bundle's weights and schedules, with the plain definitions in place of programs."""

    def __init__(self, checkpoint, quantize=None, dense=None):
        target = replace(Target.of(None, quantize).with_dense(dense), dtype=torch.bfloat16)
        graph, settings = trace(checkpoint, target, 64), checkpoint.settings
        manifest = SimpleNamespace(
            schedules=graph.schedules,
            programs=graph.stages,
            policy=settings,
            dtype="bfloat16",
            precision=target.precision,
        )
        lerobot = LeRobot(TASK, "cpu", {}, 3)
        exact = lerobot.stages(checkpoint, manifest)
        rounded = lerobot.stages(checkpoint, manifest, target, exact)
        self.checks = stage_checks(manifest, exact, rounded)
        frames, state = open_episode(settings)[0]  # these checkpoints read no history
        tiles = Canvas(settings).tiles(list(frames.values()))
        self.stored = exact.tensors | {"tiles": [tiles], "states": [state]}
        formats = {"dtype": torch.bfloat16, "quantize": quantize, "dense": dense}
        self.player = eager_player(checkpoint, TASK, **formats)
        self.runtime = self.player._network._runtime

    def failures(self, group=None, change=None):
        held = self.runtime._buffers
        block = {name: to_numpy(x) for name, x in held.items() if name.startswith(f"{group}.")}
        before = {name: x.copy() for name, x in block.items()}
        if change:
            change({name.removeprefix(f"{group}."): x for name, x in block.items()})
        results = list(stages.measure_stages(self.player, self.runtime, self.checks, self.stored))
        for name, x in block.items():
            x[...] = before[name]
        return [stage.name for stage, error in results if not error <= stage.limit]


@pytest.mark.slow
@pytest.mark.parametrize("formats", [(), ("nvfp4", "fp8")])
def test_chaotic_weights_pass_and_each_fault_is_named(tmp_path, formats):
    with chaos.chaotic_weights():
        source = synthesize(tmp_path / "tiny", tile=(64, 128), max_context_chunks=0)
    eager = Eager(Checkpoint.open(source), *formats)
    assert eager.failures() == []
    for group, change, stage in FAULTS.values():
        if group:
            assert eager.failures(group, change)[0] == stage
    eager.checks = msgspec.structs.replace(eager.checks, views=eager.checks.views[::-1])
    assert eager.failures() == [eager.checks.vae.name]


@pytest.mark.slow
def test_chaotic_actions_pass_and_holding_still_does_not(tmp_path):
    shapes = {"encoder_depth": 4, "action_spread": 0.35, "max_context_chunks": 0, "tile": (32, 64)}
    with chaos.chaotic_weights():
        checkpoint = Checkpoint.open(synthesize(tmp_path / "tiny", **shapes))
    target = replace(Target.of(None), dtype=torch.bfloat16)
    chunks, reference, still = expectation(LeRobot(TASK, "cpu", {}, 3), checkpoint, target)
    assert reference.mean_tolerance > 2 * 0.05  # so bfloat16 LeRobot errs as on trained weights
    player = eager_player(checkpoint, TASK, dtype=torch.bfloat16)
    actions = np.concatenate(play(player, open_episode(checkpoint.settings), 3))
    limits = (np.concatenate(chunks), reference, still)
    assert self_test.against_lerobot(player.rig, actions, *limits) is None
    assert self_test.against_lerobot(player.rig, still, *limits)


def edited(folder, change, **settings):
    source = synthesize(folder / "tiny", max_context_chunks=0, **settings)
    for file, load, save in (
        ("model.safetensors", load_file, save_file),
        ("vae.pth", torch.load, torch.save),
    ):
        tensors = load(source / file)
        for name, tensor in tensors.items():
            change(name, tensor)
        save({name: x.clone() for name, x in tensors.items()}, source / file)
    return Checkpoint.open(source)


def test_experts_that_no_token_chooses_are_checked_too(tmp_path):
    def unused(name, tensor):
        if name.endswith("encoder.core.blocks.1.ffn.expert_bias"):
            tensor[[2, 5]] = -1

    # One step and action guidance, so the encoder's stages are read from its last tap.
    eager = Eager(edited(tmp_path, unused, num_steps=1, cfg_scale=3.0))
    assert eager.failures() == []
    (stage,) = eager.failures("encoder.1", chaos.swap_experts)
    assert stage == "encoder block 1's feed-forward, with evenly used experts"


def test_the_cost_of_a_format_includes_its_activations(tmp_path, monkeypatch):
    checkpoint = small_checkpoint(tmp_path, max_context_chunks=0)
    monkeypatch.setattr("export_tools.verify.expectation.rounded", lambda _, x, target: x)
    lerobot = LeRobot(TASK, "cpu", {}, 1)
    exact, fp8, nvfp4, dense = (
        lerobot.play(checkpoint, like)[0]
        for like in (None, Target.of(None, "fp8"), Target.of(None, "nvfp4"), DENSE)
    )
    assert 1e-5 < np.abs(fp8 - exact).mean() < np.abs(nvfp4 - exact).mean()
    assert np.abs(dense - exact).mean() > 1e-5


def huge_channel(name, tensor):
    """The convolution scales it back, but it sets the scale of all channels."""
    if name.endswith("downsamples.1.residual.0.gamma"):
        tensor[0] *= 5e4
    elif name.endswith("downsamples.1.residual.2.weight"):
        tensor[:, 0] /= 5e4


def closed_gates(name, tensor):
    """Every token has a large first channel, which shuts the gates of attention."""
    if name.endswith("encoder.core.blocks.0.mha.out_proj.bias"):
        tensor[0] = 100
    elif name.endswith("encoder.core.blocks.1.mha.gate_proj.weight"):
        tensor[:, 0] = -2


@pytest.mark.parametrize(
    ("change", "layer"),
    [(huge_channel, "the VAE's"), (closed_gates, "encoder block 1's attention output")],
)
def test_values_that_fall_below_a_fixed_scale_are_refused(tmp_path, change, layer):
    checkpoint = edited(tmp_path, change, tile=(32, 64))
    with pytest.raises(PraxisError, match=f"input of {layer}.* loses .* Leave out --dense"):
        LeRobot(TASK, "cpu", {}, 1).play(checkpoint, DENSE)
