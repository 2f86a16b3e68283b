"""The export's check: its tolerances, what travels with a bundle, and what a failure keeps."""

import re
import shlex
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from msgspec import UNSET
from msgspec.structs import replace
from support import manifests
from support.small import TASK, small_checkpoint, ticks_of

from export_tools import export
from export_tools.backends import graph
from export_tools.backends.eager import eager_player
from export_tools.checkpoint import Checkpoint
from export_tools.common import progress
from export_tools.pipeline import network
from export_tools.synthetic.writer import synthesize
from export_tools.targets.target import Target
from export_tools.verify import check, expectation
from export_tools.verify.episodes import open_episode
from export_tools.verify.expectation import LeRobot
from export_tools.verify.reference import LeRobotPolicy
from export_tools.verify.streaming import StreamedWeights
from praxis_ros.bundle.chips import TARGETS
from praxis_ros.bundle.folder import Bundle
from praxis_ros.bundle.launch_list import LaunchList
from praxis_ros.bundle.weights import read_tensors
from praxis_ros.checks import self_test
from praxis_ros.cli import main
from praxis_ros.errors import PraxisError
from praxis_ros.policy.playback import play
from praxis_ros.rigs import get_rig

THOR = Target.of(TARGETS["thor"])


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return small_checkpoint(tmp_path_factory.mktemp("check"))


def off_by(offset, value=6):
    """Three chunks with one value of 7 off by this share of its range (the gripper's is 0.5)."""
    return [np.full((rows, 7), offset / 2) * np.eye(7)[value] for rows in (21, 24, 24)]


class Pretended:
    """In float32 it gives zeros, and with a bundle's rounding it is `off_by` this offset."""

    def __init__(self, offset):
        self.offset = offset

    def play(self, checkpoint, like=None):
        return off_by(self.offset if like and like.precision != "float32" else 0)


@pytest.mark.parametrize(
    ("target", "given", "offset", "good", "bad"),
    [
        (Target.of(None), None, 0, 0.0009, 0.0011),
        (THOR, None, 0.01, 0.019, 0.021),
        (Target.of(THOR.chip, "fp8"), None, 0.04, 0.079, 0.081),
        (THOR, 0.1, 0, 0.29, 0.31),  # a mean of 0.044, but one value is far off
    ],
)
def test_tolerances(checkpoint, tmp_path, target, given, offset, good, bad):
    manifest = manifests.write_bundle(tmp_path / "bundle").manifest
    manifest = replace(manifest, precision=target.precision, policy=checkpoint.settings)
    expected = expectation.expectation(Pretended(offset), checkpoint, target, given)
    record = check.check_bundle(off_by(good), manifest, expected)
    assert record.max_error == pytest.approx(7 * record.mean_error)
    with pytest.raises(PraxisError, match=r"over the tolerance|in gripper"):
        check.check_bundle(off_by(bad), manifest, expected)
    with pytest.raises(PraxisError, match="bundle's actions are not finite"):
        check.check_bundle(off_by(np.nan), manifest, expected)


def test_wide_limits_still_refuse_holding_still_and_the_reverse(checkpoint):
    rig, episode = get_rig("droid"), open_episode(checkpoint.settings)
    still = np.repeat([episode[tick].state for tick in (0, 21, 45)], (21, 24, 24), axis=0)
    motion, noise = np.random.default_rng(0).normal(size=(2, 69, 7)) * rig.action_ranges

    def expect(moves, errs, tolerance=None):
        def play(_, like=None):
            return np.split(still + moves * motion + errs * noise * bool(like), [21, 45])

        return expectation.expectation(SimpleNamespace(play=play), checkpoint, THOR, tolerance)

    def problem(actions):
        exact = np.concatenate(expected.chunks)
        return self_test.against_lerobot(rig, actions, exact, expected.reference, expected.still)

    expected = expect(0.1, 0.1)
    assert rig.errors(still, still + 0.1 * motion).mean() < expected.reference.mean_tolerance
    assert problem(still + 0.1 * (motion - noise)) is None
    assert "nearer to holding still" in problem(still)
    assert problem(still - 0.1 * motion)
    with pytest.raises(PraxisError, match=r"would pass a bundle that holds still.*--tolerance"):
        expect(0.01, 0.1)
    with pytest.raises(PraxisError, match=r"would refuse a right bundle.*wider format"):
        expect(1, 0.5)
    assert expect(0.01, 0.1, tolerance=0.2).still is None


def test_the_rebuild_command_keeps_the_runtime(tmp_path):
    bundle = manifests.write_bundle(tmp_path / "bundle")
    assert "--runtime" not in bundle.export_command()
    manifest = replace(bundle.manifest, backend="cuda", gpu=THOR.gpu)
    with pytest.raises(PraxisError, match=r"on this kind of GPU: .* --runtime executorch$"):
        Bundle(bundle.path, manifest, bundle.digest).require_gpu(90, "H100")


def test_no_tolerance_comes_from_actions_that_are_not_finite(checkpoint):
    with pytest.raises(PraxisError, match="LeRobot's actions are not finite"):
        expectation.expectation(Pretended(np.nan), checkpoint, THOR)


@pytest.mark.parametrize("stored", [True, False])
def test_streaming_the_experts_changes_no_action_and_holds_none(tmp_path, stored):
    source = Checkpoint.open(synthesize(tmp_path / "tiny", tile=(32, 64), stored=stored))
    weights, ticks = StreamedWeights(source, "cpu", spare_bytes=0), ticks_of(source)
    streamed = LeRobotPolicy(source, TASK, weights=weights.tensors())
    expected = play(LeRobotPolicy(source, TASK, streamed=False), ticks, 2)
    np.testing.assert_allclose(play(streamed, ticks, 2)[1], expected[1], atol=1e-6)
    assert not weights._cached
    assert not [name for name in streamed.policy.state_dict() if ".routed." in name]


def test_an_expert_that_cannot_be_read_ends_the_run_and_leaves_torch_its_threads(checkpoint):
    def damaged(name, tensor):
        if ".routed." in name:
            raise PraxisError("a damaged shard")
        return tensor

    threads = torch.get_num_threads()
    weights = StreamedWeights(checkpoint, "cpu", spare_bytes=0, rounding=damaged)
    torch.set_num_threads(2)
    try:
        with pytest.raises(PraxisError, match="a damaged shard"):
            play(
                LeRobotPolicy(checkpoint, TASK, weights=weights.tensors()), ticks_of(checkpoint), 1
            )
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(threads)


def test_a_gpu_that_is_too_small_hands_over_to_the_cpu(checkpoint, monkeypatch, capsys):
    def tensors(weights, read=StreamedWeights.tensors):
        if weights.device == "cuda":
            raise torch.OutOfMemoryError
        return read(weights)

    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (1 << 30, 1 << 30))
    monkeypatch.setattr(StreamedWeights, "tensors", tensors)
    monkeypatch.setattr(LeRobot, "_run", lambda *_: off_by(0.5))
    assert LeRobot(TASK, "cuda", {}, 3).play(checkpoint)[0][0, 6] == 0.25
    assert "goes on with the CPU" in capsys.readouterr().err


class TestAnExportForAnotherChip:
    """Its programs are empty here: nothing runs them."""

    @pytest.fixture(autouse=True)
    def no_compiler(self, monkeypatch, tmp_path):
        (folder := tmp_path / "program").mkdir()
        (folder / "program.cubins").touch()
        (folder / "program.json").touch()
        monkeypatch.setattr(network, "compile_stages", lambda s, _: ((n, folder) for n in s))
        monkeypatch.setattr(graph, "read_launch_list", lambda _: LaunchList((), (), 0))
        monkeypatch.setattr(network, "kernel_checks", lambda *_: {})

    @pytest.fixture
    def no_stages(self, monkeypatch):
        monkeypatch.setattr(LeRobot, "stages", lambda *_: SimpleNamespace(tensors={}))
        monkeypatch.setattr(export, "stage_checks", lambda *_, **__: UNSET)

    @pytest.fixture
    def words(self, checkpoint, tmp_path):
        output = ["--output", str(tmp_path / "bundle")]
        return ["export", str(checkpoint.folder), *output, "--task", TASK, "--target", "Thor"]

    @pytest.mark.slow
    def test_it_holds_lerobots_actions_and_its_options(self, words, checkpoint, tmp_path, capsys):
        assert main([*words, "--quantize=nvfp4", "--steps=1", "--video-guidance=1"]) == 0
        assert "praxis verify" in capsys.readouterr().out
        bundle = Bundle.open(tmp_path / "bundle")
        manifest, reference = bundle.manifest, bundle.manifest.reference
        assert manifest.check is None and manifest.self_test.reference is None
        assert manifest.gpu.compute_capability == 110 and manifest.policy.sampler.steps == 1
        assert reference.sampler_error > 0 and reference.quantization_error > 0
        assert "unchecked" not in " ".join(bundle.notices())

        player = partial(eager_player, task=TASK, quantize="nvfp4")
        stored = read_tensors(bundle.path / manifest.self_test.file)

        def problem(source):
            actions = self_test.play_stored(played := player(source), stored, reference.chunks)
            expected = stored[self_test.LEROBOT_ACTIONS]
            return self_test.against_lerobot(played.rig, actions, expected, reference)

        assert problem(checkpoint.with_sampler(1, 1)) is None
        assert "differ from float32 LeRobot's" in problem(checkpoint)

        options = {"--target=thor", "--steps=1", "--video-guidance=1.0", "nvfp4"}
        assert options < set(shlex.split(bundle.export_command()))
        with pytest.raises(PraxisError, match=r"any machine: .* --target=rtx4090 --steps=1"):
            bundle.require_gpu(89, "NVIDIA GeForce RTX 4090")

    @pytest.mark.usefixtures("no_stages")
    def test_a_log_gets_a_line_as_each_stage_starts(self, words, monkeypatch, capsys):
        monkeypatch.setattr(LeRobot, "_run", lambda *_: off_by(0.01))
        monkeypatch.setattr(progress, "LOG_INTERVAL_S", 0.0)
        assert main(words) == 0
        log = capsys.readouterr().err
        stages = ["Exporting", "Compiling", "Writing weight", "Computing", "Running LeRobot"]
        assert re.search(".*^".join([*stages, "Writing the self-test"]), log, re.M | re.S)
        assert re.search(r"^Compiling programs: (\d+) of \1 done", log, re.M)
        assert "\r" not in log

    def test_without_the_check_it_says_so_and_keeps_an_episode(self, words, tmp_path, capsys):
        assert main([*words, "--no-check"]) == 0
        assert "unchecked" in capsys.readouterr().err
        bundle = Bundle.open(tmp_path / "bundle")
        assert read_tensors(bundle.path / bundle.manifest.self_test.file).keys() == {
            "tiles",
            "states",
        }
        assert "--no-check" in bundle.export_command()

    @pytest.mark.parametrize("damaged", [False, True])
    @pytest.mark.usefixtures("no_stages")
    def test_an_interrupted_check_loses_nothing(self, words, tmp_path, monkeypatch, damaged):
        runs, builds, build = [], [], export.build_network

        def run(self, title, *_):
            runs.append(title)
            if len(runs) == 2:
                raise KeyboardInterrupt
            return off_by(0.01 * len(runs))

        monkeypatch.setattr(LeRobot, "_run", run)
        monkeypatch.setattr(export, "build_network", lambda *a: builds.append(a) or build(*a))
        assert main(words) == 130
        kept = tmp_path / "bundle.failed"
        assert "KeyboardInterrupt" in (kept / "cause.txt").read_text()
        with pytest.raises(PraxisError, match="not a bundle"):
            Bundle.open(kept)
        if damaged:
            file = kept / "weights/vae.safetensors"
            file.write_bytes(file.read_bytes()[:-1] + b"!")
        assert main(words) == 0
        assert runs == ["float32 LeRobot", "bfloat16 LeRobot", "bfloat16 LeRobot"]
        assert len(builds) == 1 + damaged and not kept.exists()
        assert Bundle.open(tmp_path / "bundle", verify_all=True).manifest.reference

    @pytest.mark.usefixtures("no_stages")
    def test_work_saved_with_other_options_is_not_resumed(self, words, tmp_path, monkeypatch):
        monkeypatch.setattr(LeRobot, "_run", lambda *_: off_by(np.nan))
        assert main(words) == 2
        assert main([*words, "--quantize=fp8", "--no-check"]) == 0
        assert Bundle.open(tmp_path / "bundle").manifest.quantize == "fp8"

    def test_a_users_folder_is_not_mistaken_for_saved_work(self, words, tmp_path, capsys):
        (tmp_path / "bundle.failed").mkdir()
        assert main(words) == 2
        assert "holds something else" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("target", "quantize", "advice"),
    [
        ("rtx4090", None, r"52 GiB .* RTX 4090 has 24\. Use --quantize nvfp4 \(1\d GiB\)"),
        ("rtx4090", "fp8", "Use --quantize nvfp4 .* or --quantize mixed"),
        ("l40s", None, "Use --quantize fp8 .* or --quantize nvfp4"),
    ],
)
def test_a_format_that_cannot_fit_is_refused_with_those_that_can(
    tmp_path, target, quantize, advice
):
    source = synthesize(tmp_path / "full", "droid", "full")
    with pytest.raises(PraxisError, match=advice):
        export.export_bundle(source, tmp_path / "b", [TASK], target=target, quantize=quantize)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"tolerance": 0.1, "checked": False}, "--no-check skips it"),
        ({"steps": 0}, "--steps is 0"),
        ({"video_guidance": float("nan")}, "--video-guidance is nan"),
    ],
)
def test_options_that_mean_nothing_are_refused_at_once(tmp_path, options, cause):
    with pytest.raises(PraxisError, match=cause):
        export.export_bundle("unread", tmp_path / "bundle", [TASK], "cpu", **options)
