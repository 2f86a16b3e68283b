"""`praxis verify` and `praxis tune` as a user runs them, and their effect on later loads."""

import shutil
from functools import partial

import numpy as np
import pytest
from msgspec.structs import replace
from support import pretend_gpu
from support.kernels import ON_GPU
from support.small import TASK, small_checkpoint

from export_tools import export
from export_tools.backends.graph.program import compile_stage
from export_tools.pipeline import network
from export_tools.targets import chips, target
from praxis_ros import Policy, PraxisError, loading
from praxis_ros.bundle import folder
from praxis_ros.bundle.files import hash_files
from praxis_ros.bundle.folder import Bundle
from praxis_ros.bundle.manifest import Reference
from praxis_ros.bundle.tuning import PORTABLE
from praxis_ros.checks import self_test, tune
from praxis_ros.checks.kernel_cases import CaseResult, CaseRunner
from praxis_ros.checks.self_test import against_lerobot
from praxis_ros.cli import main
from praxis_ros.doctor import machine
from praxis_ros.inference.endpoint import InProcess
from praxis_ros.policy import playback
from praxis_ros.recording.journal import Run, decode, encode
from praxis_ros.rigs import get_rig
from praxis_ros.runtime.graphs import GraphRuntime
from praxis_ros.settings import make_settings


@pytest.fixture(autouse=True)
def first_load(tmp_path, monkeypatch):
    monkeypatch.setenv("PRAXIS_STATE", str(tmp_path / "state"))


def fake_self_tests(monkeypatch, differing):
    """The runs with these numbers, from 1, differ by one bit. The real one takes seconds."""
    played = []

    def run(player):
        played.append(np.ones((93, 7), np.float32))
        played[-1][5, 2] += np.float32(2**-23) * (len(played) in differing)
        return played[-1]

    for module in (self_test, loading):
        monkeypatch.setattr(module, "run_self_test", run)
    return played


def test_loads_must_repeat_the_verified_actions_bit_for_bit(tiny_bundle, monkeypatch, capsys):
    played = fake_self_tests(monkeypatch, differing=(4, 6))
    assert main(["verify", str(tiny_bundle)]) == 0
    assert "every load here now has to" in capsys.readouterr().out and len(played) == 2
    Policy.load(tiny_bundle)
    with pytest.raises(PraxisError, match="bit for bit"):
        Policy.load(tiny_bundle)
    assert main(["verify", str(tiny_bundle)]) == 2  # its own two runs differ


def test_verify_compares_its_two_runs_when_the_state_cannot_be_written(
    tiny_bundle, tmp_path, monkeypatch, capsys
):
    (tmp_path / "state").touch()  # a file, where the folder should be
    fake_self_tests(monkeypatch, differing=(2,))
    assert main(["verify", str(tiny_bundle)]) == 2
    assert "the same in two runs" in capsys.readouterr().err
    assert main(["verify", str(tiny_bundle)]) == 0
    assert "a second run gave the same bits\n" in capsys.readouterr().out


def test_a_flipped_bit_in_large_weights_is_reported(tiny_bundle, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(folder, "QUICK_HASH_BYTES", 0)
    copy = shutil.copytree(tiny_bundle, tmp_path / "copy")
    content = bytearray((file := copy / "weights/encoder.1.safetensors").read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)
    assert main(["verify", str(copy)]) == 2
    assert "weights/encoder.1.safetensors was edited or damaged" in capsys.readouterr().err


def test_each_value_has_its_own_limit():
    rig, expected = get_rig("droid"), np.zeros((21, 7), np.float32)
    limits = Reference(description="", chunks=1, mean_tolerance=0.02, tolerances=(0.04,) * 7)
    actions = np.zeros((45, 7), np.float32)
    actions[:, 2] = 0.05 * rig.action_ranges[2]
    problem = against_lerobot(rig, actions, expected, limits)
    assert f"by 0.05 in {rig.value_names[2]} (the limit is 0.04)" in problem
    assert problem.count("the limit") == 1
    assert against_lerobot(rig, actions, expected, replace(limits, tolerances=(0.06,) * 7)) is None


@pytest.fixture
def idle_gpu_bundle(tmp_path, monkeypatch):
    """A whole policy on a GPU that computes nothing, and takes a unit of time for each block."""

    def compile_stages(stages, target):
        for name, stage in stages.items():
            (place := tmp_path / name).mkdir()
            compile_stage(stage, place, target)
            yield name, place

    def run(_, grid, __):
        gpu.clock += np.prod(grid)

    (gpu := pretend_gpu.Gpu()).install(monkeypatch)
    monkeypatch.setattr(gpu, "run", run)
    tokens = np.random.default_rng(0).normal(size=(6, 40)).astype(np.float32)
    monkeypatch.setattr(GraphRuntime, "download", lambda *_: tokens)
    monkeypatch.setattr(CaseRunner, "run", lambda *_: CaseResult(None, 0.0))
    monkeypatch.setattr(network, "compile_stages", compile_stages)
    monkeypatch.setattr(network, "kernel_checks", lambda *_: {})
    monkeypatch.setattr(
        tune, "time_reactions", partial(playback.time_reactions, sleep=lambda _: None)
    )
    monkeypatch.setattr(tune, "ROUNDS", 1)
    tile = chips.Tile(128, 128, 64, 4, 3)
    small, large = tile._replace(rows=16), tile._replace(rows=256)
    monkeypatch.setitem(chips.VARIANTS, 90, ({"linear.short": small}, {"linear.short": large}))
    monkeypatch.setattr(target, "FIRST_BLACKWELL", 90)
    source, output = small_checkpoint(tmp_path).folder, tmp_path / "bundle"
    return export.export_bundle(source, output, [TASK], target="h100", checked=False).path


@pytest.mark.skipif(ON_GPU, reason="the kernels are not interpreted beside a GPU")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_tuning_is_kept_outside_the_bundle_and_named_in_recordings(idle_gpu_bundle, capsys):
    def files():
        return hash_files([path for path in idle_gpu_bundle.rglob("*") if path.is_file()])

    def findings():
        return str(list(machine.check_machine(Bundle.open(idle_gpu_bundle))))

    before, untuned = files(), Bundle.open(idle_gpu_bundle)
    assert "praxis tune" in findings()
    assert main(["tune", str(idle_gpu_bundle)]) == 0
    labels = [line[:10].strip() for line in capsys.readouterr().out.splitlines()]
    assert labels[-3:] == ["chunk", "reaction", "overlap"]
    tuned = Bundle.open(idle_gpu_bundle)
    assert set(tuned.tuning.values()) == {2} and tuned.identity != untuned.identity
    assert files() == before and "praxis tune" not in findings()
    assert main(["verify", str(idle_gpu_bundle)]) == 0

    run = Run.of(make_settings({}), InProcess(tuned).description, has_frames=True)
    recorded = decode(encode(run), Run)
    assert main(["tune", str(idle_gpu_bundle), "--reset"]) == 0
    elsewhere = InProcess(Bundle.open(idle_gpu_bundle))
    assert elsewhere.description.tuning == {}
    elsewhere.tune_as_recorded(recorded.tuning)
    elsewhere.load(lambda: False)
    assert elsewhere.policy.bundle.tuning == tuned.tuning

    capsys.readouterr()
    assert main(["verify", str(idle_gpu_bundle), "--portable"]) == 0
    assert ", portable)" in capsys.readouterr().out and not Bundle.open(idle_gpu_bundle).tuning
    assert main(["tune", str(idle_gpu_bundle), "--portable"]) == 0
    portable = Bundle.open(idle_gpu_bundle)
    assert set(portable.tuning.values()) == {PORTABLE} and "portable kernels run" in findings()


@pytest.mark.parametrize("command", ["verify", "tune"])
def test_portable_is_refused_for_a_bundle_without_such_kernels(tiny_bundle, command, capsys):
    assert main([command, str(tiny_bundle), "--portable"]) == 2
    assert "has no portable kernels" in capsys.readouterr().err
