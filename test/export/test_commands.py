"""`praxis export` and `praxis add-task`. Programs come from the cache that `tiny_bundle` filled."""

import shutil
import subprocess
import sys
import time

import numpy as np
import pytest
from support.built import TASKS

from export_tools import export
from export_tools.checkpoint import Checkpoint
from export_tools.synthetic.text_encoder import write_text_encoder
from export_tools.verify import expectation
from export_tools.verify.episodes import open_episode
from export_tools.verify.reference import LeRobotPolicy
from praxis_ros import Policy
from praxis_ros.bundle.folder import Bundle
from praxis_ros.cli import main
from praxis_ros.errors import PraxisError
from praxis_ros.policy.playback import play


@pytest.fixture
def output(tmp_path):
    (tmp_path / "bundles").mkdir()
    return tmp_path / "bundles" / "mine"


def export_words(checkpoint, output, *more):
    return ["export", str(checkpoint), "--output", str(output), "--backend", "cpu", *more]


def refusal(capsys, words):
    assert main(words) == 2
    return capsys.readouterr().err.splitlines()[-1]


def test_the_manifest_records_the_check_and_the_origin(tiny_bundle):
    manifest = Bundle.open(tiny_bundle, verify_all=True).manifest
    assert 0 < manifest.check.mean_error < manifest.check.max_error < manifest.check.tolerance
    assert manifest.check.chunks == 2
    assert manifest.origin.synthetic
    assert tuple(task.text for task in manifest.tasks) == TASKS


@pytest.mark.usefixtures("tiny_bundle")
@pytest.mark.slow
def test_a_failed_check_keeps_its_cause_and_the_work(tiny_checkpoint, output, capsys, monkeypatch):
    words = export_words(tiny_checkpoint, output, "--task", " Öffne\r", "--task", "O\u0308ffne")
    assert "over the tolerance of 1e-09" in refusal(capsys, [*words, "--tolerance=1e-9"])
    (kept,) = output.parent.iterdir()
    assert "over the tolerance of 1e-09" in (kept / "cause.txt").read_text()
    monkeypatch.setattr(export, "build_network", lambda *_: pytest.fail("it compiled again"))
    monkeypatch.setattr(expectation.LeRobot, "_run", lambda *_: pytest.fail("LeRobot ran again"))
    assert main(words) == 0
    assert list(output.parent.iterdir()) == [output]
    assert Policy.load(output).tasks == ("Öffne",)


@pytest.mark.usefixtures("tiny_bundle")
@pytest.mark.slow
def test_a_killed_export_leaves_nothing_that_loads(tiny_checkpoint, output):
    words = export_words(tiny_checkpoint, output, "--task", "Wave")
    with subprocess.Popen([sys.executable, "-m", "praxis_ros", *words]) as process:
        while not list(output.parent.glob(".*/manifest.json")):  # whole, and being checked
            assert process.poll() is None
            time.sleep(0.02)
        process.kill()
    (left,) = output.parent.iterdir()
    for folder in (output, left):
        with pytest.raises(PraxisError, match=r"does not exist|interrupted export"):
            Policy.load(folder)
    assert main([*words, "--no-check"]) == 0
    assert list(output.parent.iterdir()) == [output]


class TestMistakesAreRefusedBeforeAnyWork:
    @pytest.fixture(autouse=True)
    def no_compiling(self, monkeypatch):
        monkeypatch.setattr(export, "build_network", lambda *_: pytest.fail("it compiled"))

    def test_existing_output(self, tiny_checkpoint, output, capsys):
        output.mkdir()
        (output / "notes.txt").write_text("mine")
        words = export_words(tiny_checkpoint, output, "--task", "Wave")
        assert "already exists" in refusal(capsys, words)
        assert [path.name for path in output.iterdir()] == ["notes.txt"]

    def test_another_policy(self, tmp_path, output, capsys):
        (tmp_path / "config.json").write_text('{"type": "smolvla"}')
        assert '"smolvla"' in refusal(capsys, export_words(tmp_path, output, "--task", "Wave"))
        assert not list(output.parent.iterdir())

    @pytest.mark.parametrize(
        ("task", "message"), [(" ", "empty"), ("\udcff", "UTF-8"), ("a" * 513, "limit is 512")]
    )
    def test_bad_task(self, tiny_checkpoint, output, capsys, task, message):
        assert message in refusal(capsys, export_words(tiny_checkpoint, output, "--task", task))

    def test_too_little_memory_for_the_check(self, tiny_checkpoint, output, capsys, monkeypatch):
        memory = expectation.psutil.virtual_memory()._replace(available=1000)
        monkeypatch.setattr(expectation.psutil, "virtual_memory", lambda: memory)
        assert "--no-check" in refusal(capsys, export_words(tiny_checkpoint, output, "--task", "a"))

    def test_full_disk(self, tiny_checkpoint, output, capsys, monkeypatch):
        usage = shutil.disk_usage(output.parent)._replace(free=1000)
        monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
        assert "GB free" in refusal(capsys, export_words(tiny_checkpoint, output, "--task", "a"))

    @pytest.mark.parametrize("value", ["nan", "inf", "-1", "0,001"])
    def test_an_invalid_tolerance(self, tiny_checkpoint, output, value):
        with pytest.raises(SystemExit, match="2"):
            main(export_words(tiny_checkpoint, output, "--task", "a", f"--tolerance={value}"))


def test_the_token_limit_grows_to_fit_the_longest_task(tiny_checkpoint, output, monkeypatch):
    def build_network(checkpoint, writer, target, tasks, max_task_tokens):
        raise InterruptedError(max_task_tokens)

    monkeypatch.setattr(export, "build_network", build_network)
    with pytest.raises(InterruptedError, match=r"^80$"):
        export.export_bundle(tiny_checkpoint, output, ["a", "b" * 65], "cpu")


class TestAddTask:
    @pytest.fixture
    def bundle(self, tiny_bundle, tmp_path):
        return shutil.copytree(tiny_bundle, tmp_path / "bundle")

    def test_a_new_task_gives_lerobots_actions(self, bundle, tiny_checkpoint):
        task = "Öffne die Tür " + "x" * 48  # all 64 tokens
        assert main(["add-task", str(bundle), "--task", task, "--task", TASKS[0]]) == 0
        manifest = Bundle.open(bundle, verify_all=True).manifest
        assert [entry.text for entry in manifest.tasks] == [*TASKS, task]
        assert manifest.tasks[-1].tokens == manifest.max_task_tokens
        episode = open_episode(manifest.policy)
        policy = Policy.load(bundle, task)
        expected = play(LeRobotPolicy(Checkpoint.open(tiny_checkpoint), task), episode, 1)
        assert np.abs(policy.rig.difference(play(policy, episode, 1), expected)).max() < 1e-4

    def test_one_task_too_long_adds_none(self, bundle, capsys):
        before = Bundle.open(bundle).digest
        words = ["add-task", str(bundle), "--task", "Wave", "--task", "a" * 65]
        assert "65 tokens" in refusal(capsys, words)
        assert Bundle.open(bundle).digest == before

    @pytest.mark.parametrize(("width", "seed"), [(64, 1), (32, 0)])
    def test_another_text_encoder_is_noticed(self, bundle, tmp_path, capsys, width, seed):
        write_text_encoder(tmp_path / "other", width, seed)
        words = ["add-task", str(bundle), "--task", "a", "--text-encoder", str(tmp_path / "other")]
        assert "does not reproduce" in refusal(capsys, words)
